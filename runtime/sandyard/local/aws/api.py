"""The HTTP endpoint that serves every AWS service."""

import logging
import socket
import ssl
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response

from sandyard.local.aws import assumed_roles, wsgi_server
from sandyard.local.aws.account import Account
from sandyard.local.aws.cloudfront import protocol as cloudfront
from sandyard.local.aws.deduplication import Deduplicator
from sandyard.local.aws.extra_services.firewall_endpoints import FirewallEndpoints
from sandyard.local.aws.extra_services.quotas import answer_about_quota
from sandyard.local.aws.extra_services.services import ExtraServices
from sandyard.local.aws.fast_paths import dynamodb, s3
from sandyard.local.aws.faults import Faults
from sandyard.local.aws.iam.access import Access
from sandyard.local.aws.invoke import INVOKE_PATH, Invoker, invoke
from sandyard.local.aws.sessions import is_signed_by_a_function
from sandyard.local.aws.wire import error_for, has_token, path_style, scope_of

# In the order that a first `pulumi up` needs them. Each takes up to a second to load.
PRELOADED = ("sts", "ec2", "ssm", "iam", "s3", "s3control", "dynamodb", "logs", "elbv2", "lambda", "autoscaling")
NO_TOKEN = 'These are not the credentials of this local cloud. Run: eval "$(sandyard env)"'

log = logging.getLogger(__name__)


class Api:
    """The WSGI application for AWS calls: it checks the token, injects faults, enforces IAM and then answers."""

    def __init__(self, account: Account, invoker: Invoker, faults: Faults, access: Access, token: str) -> None:
        self._account, self._invoker, self._faults, self._access = account, invoker, faults, access
        self._token = token
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.extra_services = ExtraServices(FirewallEndpoints)
        self._deduplicator = Deduplicator()

    def start(self, listeners: list[socket.socket], tls: ssl.SSLContext) -> None:
        for listener in listeners:
            wsgi_server.start(self, listener, tls)
        threading.Thread(target=self._preload, name="preload", daemon=True).start()

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        request = Request(path_style(environ), populate_request=False)
        if not (has_token(request, self._token) or is_signed_by_a_function(request, self._token)):
            refusal = error_for(request, scope_of(request)[1], "InvalidClientTokenId", NO_TOKEN, 403)
            return refusal(environ, start_response)
        answer_if_allowed = partial(self._access.apply, request, partial(self._answer, request))
        return self._faults.apply(request, answer_if_allowed)(environ, start_response)

    def _answer(self, request: Request) -> Response:
        """Answer an allowed call, under its service's lock. Lambda's Invoke takes no lock."""
        region, service = scope_of(request)
        if service == "lambda" and (path := INVOKE_PATH.fullmatch(request.path)):
            return invoke(request, region, path[1], self._account.deployment, self._invoker)
        with self._account.using(service):
            return self._deduplicator.once(request, lambda: self._perform(request, region, service))

    def _perform(self, request: Request, region: str, service: str) -> Response:
        """Pass the call to whatever implements its service, which is moto unless we have our own."""
        try:
            if service == "dynamodb" and (answer := dynamodb.answer(request, region)):
                return answer
            if service == "s3" and (answer := s3.answer(request)):
                return answer
            if service == "sts" and (answer := assumed_roles.answer(request, self._token)):
                return answer
            if service in self.extra_services.services:
                return self.extra_services.answer(region, service, request)
            if service == "cloudfront":
                return cloudfront.answer(self._account.cloudfront.operations, request)
            if quota := answer_about_quota(request, service):
                return quota
            return Response.from_app(self._moto, request.environ | {"RAW_URI": request.environ["REQUEST_URI"]})
        except Exception as error:
            # Trying again would not help, and after a 500 the provider does so for a quarter of an hour.
            log.exception("%s failed", service)
            message = f"The local cloud's {service} cannot do this: {error!r}. See its cloud.log."
            return error_for(request, service, "NotImplemented", message)

    def _preload(self) -> None:
        """Load moto's most used services ahead of their first call."""
        for service in PRELOADED:
            with self._account.using(service), self._moto.lock:
                if service not in self._moto.app_instances:
                    self._moto.app_instances[service] = create_backend_app(service)  # type: ignore[arg-type]
