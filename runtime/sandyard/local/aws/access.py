"""Refuses the calls that IAM would, in a cloud that has been given a simulator. Any other cloud allows them all."""

import json
import logging
import threading
from collections.abc import Callable
from functools import lru_cache

from werkzeug import Request, Response

from sandyard.local.aws.actions import Need, needs_of
from sandyard.local.aws.calls import Call, append_call
from sandyard.local.aws.policies import Policies, policies_for
from sandyard.local.aws.simulator import Simulator
from sandyard.local.aws.wire import ACCOUNT_ID, access_denied, scope_of, signer_of
from sandyard.local.environment import PERSON
from sandyard.local.state import State

_REMEMBERED = 16384

log = logging.getLogger(__name__)


class Access:
    def __init__(self, state: State) -> None:
        self._state = state
        self._simulator: Simulator | None = None
        self._starting = threading.Lock()
        # The policies are part of the key, so a change to one takes effect at once.
        self._decide_once = lru_cache(_REMEMBERED)(self._decide)

    def apply(self, request: Request, perform: Callable[[], Response]) -> Response:
        caller, (region, service) = signer_of(request), scope_of(request)
        if caller == PERSON or not self._is_enforced():
            return perform()
        try:
            needs = needs_of(request, region, service)
            refused = self._first_refused(caller, needs, region)
        except Exception as error:  # what cannot be judged must not pass
            log.exception("cannot judge %s %s", request.method, request.path)
            return self._refuse(request, _call(caller, Need(f"{service}:?", request.path), repr(error)))
        if refused:
            return self._refuse(request, refused)
        response = perform()
        if response.status_code == 404 and [need.action for need in needs] == ["s3:GetObject"]:
            # S3 says that an object is missing only to those who may list its bucket.
            listing = Need("s3:ListBucket", needs[0].resource.partition("/")[0])
            if refused := self._first_refused(caller, [listing], region):
                response.close()
                return self._refuse(request, refused.model_copy(update={"refusal": f"{request.path} is missing"}))
        return response

    def _is_enforced(self) -> bool:
        with self._starting:
            if self._simulator is None and self._state.simulator.exists():
                self._simulator = Simulator(json.loads(self._state.simulator.read_text()))
        return self._simulator is not None

    def _first_refused(self, caller: str, needs: list[Need], region: str) -> Call | None:
        calls = (self._decide_once(caller, need, region, policies_for(caller, need, region)) for need in needs)
        return next((call for call in calls if call.refusal), None)

    def _decide(self, caller: str, need: Need, region: str, policies: Policies | None) -> Call:
        assert self._simulator
        reason = refusal(self._simulator, policies, need, region) if policies else "there is no such role or user"
        call = _call(caller, need, reason)
        append_call(self._state.calls, call)
        return call

    def _refuse(self, request: Request, call: Call) -> Response:
        log.warning("%s", call)
        append_call(self._state.refusals, call)
        return access_denied(request, str(call))


def _call(caller: str, need: Need, reason: str | None) -> Call:
    return Call(caller=caller, action=need.action, resource=need.resource, context=dict(need.context), refusal=reason)


def refusal(simulator: Simulator, policies: Policies, need: Need, region: str) -> str | None:
    """Why IAM would refuse, or None if it would allow."""
    context = {
        "aws:SecureTransport": "true",  # this cloud is plain HTTP, but the SDKs use TLS with AWS
        "aws:RequestedRegion": region,
        "aws:PrincipalArn": policies.principal,
        "aws:PrincipalAccount": ACCOUNT_ID,
        "aws:ResourceAccount": ACCOUNT_ID,
        **{f"aws:PrincipalTag/{name}": value for name, value in policies.tags},
        **{key: values for key, values in need.context if values},
    }
    call = {"account": ACCOUNT_ID, "action": need.action, "resource": need.resource, "context": context}
    reason: str | None = simulator.ask("refusal", **call, **policies._asdict())
    return reason
