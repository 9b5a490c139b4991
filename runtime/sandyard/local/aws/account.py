"""The AWS account: the locks on moto's state, and the `Deployment` that is read from that state."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from moto.autoscaling.models import autoscaling_backends
from moto.elbv2.models import elbv2_backends
from moto.s3.exceptions import MissingBucket
from moto.s3.models import s3_backends

from sandyard.local.aws.cloudfront.service import CloudFront
from sandyard.local.aws.patches import (  # noqa: F401
    autoscaling,
    compliance,
    expressions,
    load_balancing,
    records,
    scale,
    security_groups,
    web_acls,
)
from sandyard.local.aws.read import in_use, read_deployment
from sandyard.local.aws.wire import ACCOUNT_ID
from sandyard.local.deployment import Deployment, Target
from sandyard.local.errors import CloudError

DEPLOYING_SERVICES = {"autoscaling", "cloudfront", "ec2", "elasticloadbalancing", "lambda", "scheduler"}


class Account:
    """The cloud's one account. It calls `on_change` whenever an API call has changed `deployment`."""

    def __init__(
        self,
        open_port: Callable[[], socket.socket],
        health: Mapping[tuple[str, str], bool],
        on_change: Callable[[], None],
        cloudfront: CloudFront,
    ) -> None:
        self.cloudfront = cloudfront
        load_balancing.connect(open_port, health)
        self.deployment = Deployment()
        self._on_change = on_change
        self._shared_lock = threading.Lock()
        self._own_locks = {service: threading.Lock() for service in ("dynamodb", "s3", "secretsmanager")}

    @contextmanager
    def using(self, service: str) -> Iterator[None]:
        """Lock a service's state for one call, and afterwards update `deployment`.

        moto is not thread-safe. Taking one call at a time also makes conditional writes atomic.
        """
        with self._own_locks.get(service, self._shared_lock):
            yield
            if service in DEPLOYING_SERVICES and (deployment := self._read()) != self.deployment:
                self.deployment = deployment
                self._on_change()

    def _read(self) -> Deployment:
        return replace(read_deployment(), distributions=self.cloudfront.distributions())

    def read_object(self, bucket: str, key: str) -> bytes:
        with self.using("s3"):
            try:
                found = s3_backends[ACCOUNT_ID]["aws"].get_object(bucket, key)
            except MissingBucket:
                found = None
            if found is None:
                raise CloudError(f"s3://{bucket}/{key} does not exist")
            return bytes(found.value)

    def finish_draining(self, targets: list[Target]) -> None:
        """Deregister these drained targets, and end the terminating instances that no longer drain."""
        with self.using("autoscaling"):
            for backend in in_use(elbv2_backends):
                for target in targets:
                    if group := backend.target_groups.get(target.group_arn):
                        group.terminated_targets.pop(target.id, None)
            for backend in in_use(autoscaling_backends):
                autoscaling.finish_terminating(backend)
