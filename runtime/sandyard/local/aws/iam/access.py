"""Refuse the calls that IAM would refuse. A cloud that has been given no simulator allows every call."""

import json
import logging
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache

from cachetools import LRUCache
from werkzeug import Request, Response

from sandyard.local.aws.iam.actions import Permission, required_permissions
from sandyard.local.aws.iam.calls import Call, append_call
from sandyard.local.aws.iam.likeness import likeness
from sandyard.local.aws.iam.policies import Policies, policies_for
from sandyard.local.aws.iam.simulator import Simulator
from sandyard.local.aws.wire import ACCOUNT_ID, access_denied, scope_of, signer_of
from sandyard.local.environment import ADMINISTRATOR
from sandyard.local.state import StateDirectory

_CACHE_SIZE = 16384

log = logging.getLogger(__name__)


class Access:
    """The IAM check in front of the API. It caches its decisions, and logs each."""

    def __init__(self, state: StateDirectory) -> None:
        self._state = state
        self._simulator: Simulator | None = None
        self._starting = threading.Lock()
        # The policies are part of the key, so a change to one takes effect at once.
        self._decide_once = lru_cache(_CACHE_SIZE)(self._decide)
        self._answers: LRUCache[Hashable, str | None] = LRUCache(_CACHE_SIZE)
        self._asking = threading.Lock()

    def apply(self, request: Request, perform: Callable[[], Response]) -> Response:
        """Perform the call if IAM would allow it, and otherwise return an access-denied error."""
        caller, (region, service) = signer_of(request), scope_of(request)
        if caller == ADMINISTRATOR or not self._is_enforced():
            return perform()
        try:
            permissions = required_permissions(request, region, service)
            refused = self._first_refused(caller, permissions, region)
        except Exception as error:  # what cannot be judged must not pass
            log.exception("cannot judge %s %s", request.method, request.path)
            return self._refuse(request, _call(caller, Permission(f"{service}:?", request.path), repr(error)))
        if refused:
            return self._refuse(request, refused)
        response = perform()
        if response.status_code == 404 and [permission.action for permission in permissions] == ["s3:GetObject"]:
            # S3 says that an object is missing only to those who may list its bucket, with its key as the prefix.
            bucket, _, key = permissions[0].resource.partition("/")
            listing = Permission("s3:ListBucket", bucket, (("s3:prefix", (key,)),))
            if refused := self._first_refused(caller, [listing], region):
                response.close()
                return self._refuse(request, refused.model_copy(update={"refusal": f"{request.path} is missing"}))
        return response

    def _is_enforced(self) -> bool:
        with self._starting:
            if self._simulator is None and self._state.simulator.exists():
                self._simulator = Simulator(json.loads(self._state.simulator.read_text()))
        return self._simulator is not None

    def _first_refused(self, caller: str, permissions: list[Permission], region: str) -> Call | None:
        calls = (
            self._decide_once(caller, permission, region, policies_for(caller, permission, region))
            for permission in permissions
        )
        return next((call for call in calls if call.refusal), None)

    def _decide(self, caller: str, permission: Permission, region: str, policies: Policies | None) -> Call:
        reason = self._ask(permission, region, policies) if policies else "there is no such role or user"
        call = _call(caller, permission, reason)
        append_call(self._state.calls, call)
        return call

    def _ask(self, permission: Permission, region: str, policies: Policies) -> str | None:
        assert self._simulator
        question = likeness(permission, policies), region, policies
        with self._asking:
            if question not in self._answers:
                self._answers[question] = refusal(self._simulator, policies, permission, region)
            return self._answers[question]

    def _refuse(self, request: Request, call: Call) -> Response:
        log.warning("%s", call)
        append_call(self._state.refusals, call)
        return access_denied(request, str(call))


def _call(caller: str, permission: Permission, reason: str | None) -> Call:
    return Call(
        caller=caller,
        action=permission.action,
        resource=permission.resource,
        context=dict(permission.context),
        refusal=reason,
    )


def refusal(simulator: Simulator, policies: Policies, permission: Permission, region: str) -> str | None:
    """Return the reason why IAM would refuse the permission, or None if it would allow it."""
    context = {
        "aws:SecureTransport": "true",  # this cloud is plain HTTP, but the SDKs use TLS with AWS
        "aws:RequestedRegion": region,
        "aws:PrincipalArn": policies.principal,
        "aws:PrincipalAccount": ACCOUNT_ID,
        "aws:ResourceAccount": ACCOUNT_ID,
        **{f"aws:PrincipalTag/{name}": value for name, value in policies.tags},
        **{key: values for key, values in permission.context if values},
    }
    call = {"account": ACCOUNT_ID, "action": permission.action, "resource": permission.resource, "context": context}
    reason: str | None = simulator.ask("refusal", **call, **policies._asdict())
    return reason
