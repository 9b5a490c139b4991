"""Reads the platform's settings, which `pulumi up` writes to the bucket."""

import logging
import threading
import time
from typing import TYPE_CHECKING

from botocore.exceptions import BotoCoreError, ClientError
from pydantic import ValidationError

from sandyard.spec.runtime.settings import SETTINGS_KEY, PlatformSettings
from sandyard.store.objects import error_code

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import GetObjectOutputTypeDef

log = logging.getLogger(__name__)

MAX_AGE_SECONDS = 5


class SettingsUnavailableError(Exception):
    """The settings cannot be read, and this process has no earlier copy of them."""


class SettingsSource:
    """A cache of the platform's settings, which keeps serving the last copy while S3 is unreachable."""

    def __init__(self, s3: "S3Client", bucket: str) -> None:
        self._s3 = s3
        self._bucket = bucket
        self._lock = threading.Lock()
        self._settings: PlatformSettings | None = None
        self._etag = ""
        self._checked_at = 0.0

    def current(self, max_age: float = MAX_AGE_SECONDS) -> PlatformSettings:
        """Return the settings, read again if older than `max_age` seconds. It is the same object until they change."""
        with self._lock:
            # The wall clock, because the monotonic one may stand still while Lambda freezes a worker.
            if self._settings is None or not 0 <= time.time() - self._checked_at < max_age:
                self._settings = self._read()
                self._checked_at = time.time()
            return self._settings

    def _read(self) -> PlatformSettings:
        try:
            if (reply := self._get_if_changed()) is None:
                assert self._settings is not None
                return self._settings
            settings = PlatformSettings.model_validate_json(reply["Body"].read())
        except (BotoCoreError, ClientError, ValidationError) as error:
            if self._settings is None:
                raise SettingsUnavailableError(
                    f"cannot read the platform's settings; has `pulumi up` finished? ({error})"
                ) from error
            log.warning("keeping the last settings: %s", error)
            return self._settings
        self._etag = reply["ETag"]
        return settings

    def _get_if_changed(self) -> "GetObjectOutputTypeDef | None":
        """Get the settings' object. S3 sends nothing if it is the one that was read last."""
        if self._settings is None:
            return self._s3.get_object(Bucket=self._bucket, Key=SETTINGS_KEY)
        try:
            return self._s3.get_object(Bucket=self._bucket, Key=SETTINGS_KEY, IfNoneMatch=self._etag)
        except ClientError as error:
            if error_code(error) == "304":
                return None
            raise
