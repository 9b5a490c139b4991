"""What a template's build keeps in S3: the archives that clients upload, and the login for its base's registry."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from botocore.config import Config
from botocore.exceptions import ClientError
from pydantic import SecretStr, TypeAdapter

from sandyard.spec.image.registries import RegistryLogin
from sandyard.spec.runtime.templates import LOGINS_PREFIX, UPLOADS_PREFIX
from sandyard.spec.units import MIB
from sandyard.store.objects import Bucket, Objects, error_code

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

# Without these, botocore signs a URL with the old algorithm, for S3's global address, which redirects for a new bucket.
SIGNING_CONFIG = Config(
    signature_version="s3v4", s3={"addressing_style": "virtual", "us_east_1_regional_endpoint": "regional"}
)
# A URL also ends with the credentials that signed it, and a function's last for hours.
URL_SECONDS = 3600

_LOGIN: TypeAdapter[RegistryLogin] = TypeAdapter(RegistryLogin)


class Upload(NamedTuple):
    """The size and age of an uploaded archive."""

    size: int
    written_at: float


def upload_key(team: str, files_hash: str) -> str:
    """Return the key of an archive. The client chooses the hash, so each team has a folder of its own."""
    return f"{UPLOADS_PREFIX}{team}/{files_hash}"


class Uploads:
    """Signs the URLs to which clients upload archives, and looks the archives up. A lifecycle rule deletes them."""

    def __init__(self, store: Bucket, signer: Callable[[], "S3Client"]) -> None:
        self._s3 = store.s3
        self._bucket = store.bucket
        self._signer = signer

    @property
    def endpoint(self) -> str:
        """S3's address in the stack's region, for a client that signs its own requests. The bucket requires TLS."""
        return f"https://{urlsplit(self._signer().meta.endpoint_url).netloc}"

    def url(self, key: str) -> str:
        """Return a URL to which anybody may PUT this one object. Only its host is signed, as clients' headers vary."""
        return self._signer().generate_presigned_url("put_object", {"Bucket": self._bucket, "Key": key}, URL_SECONDS)

    def find(self, key: str) -> Upload | None:
        try:
            reply = self._s3.head_object(Bucket=self._bucket, Key=key)
        except ClientError as error:
            if error_code(error) == "404":
                return None
            raise
        return Upload(reply["ContentLength"], reply["LastModified"].timestamp())


class Logins:
    """Carries registry logins from the API to the hosts. They are in S3 because the table's backups would keep them."""

    def __init__(self, store: Bucket) -> None:
        self._s3 = store.s3
        self._bucket = store.bucket
        self._objects = Objects(store)

    def add(self, template_id: str, version: str, login: RegistryLogin) -> str:
        """Store the login for a build, and return its key."""
        key = f"{LOGINS_PREFIX}{template_id}/{version}"
        text = json.dumps(login.model_dump(by_alias=True), default=SecretStr.get_secret_value)
        self._objects.create(key, text.encode())
        return key

    def read(self, key: str) -> RegistryLogin | None:
        content = self._objects.read(key, MIB)
        return None if content is None else _LOGIN.validate_json(content)

    def erase(self, key: str) -> None:
        """Delete every version of a login. A plain delete would leave it in the bucket's history."""
        pages = self._s3.get_paginator("list_object_versions").paginate(Bucket=self._bucket, Prefix=key)
        for version in [version for page in pages for version in page.get("Versions", [])]:
            self._s3.delete_object(Bucket=self._bucket, Key=version["Key"], VersionId=version["VersionId"])
