"""A build's context, which is joined from the archives that a client uploaded."""

import io
import tarfile

import pytest

from sandyard.base_files.errors import BuildError
from sandyard.host.images.sources import Sources
from sandyard.spec.image.model import ImageSpec
from sandyard.spec.runtime.settings import ImageSettings
from tests.support.oci.layers import tar_of


@pytest.fixture
def joined(store, tmp_path):
    def joined(*archives):
        keys = [f"uploads/red/contexts/{number}/context.tar" for number in range(len(archives))]
        for key, archive in zip(keys, archives, strict=True):
            store.s3.put_object(Bucket=store.bucket, Key=key, Body=archive)
        return Sources(store, ImageSettings(spec=ImageSpec(), context_keys=keys, team="red"), tmp_path)

    return joined


def test_a_copy_finds_its_files_in_all_of_the_archives(joined):
    sources = joined(tar_of({"./src/a": b"1"}), tar_of({"src/a": b"again", "src/é b": b"2", "other": b"3"}))
    with (
        sources.archive_for(None, "src") as (_, chunks),
        tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as chosen,
    ):
        assert {each.name: chosen.extractfile(each).read() for each in chosen} == {"src/a": b"1", "src/é b": b"2"}
    assert sources.files == {}  # so nothing is copied that no step asks for


@pytest.mark.parametrize(
    ("archive", "words"), [(tar_of({"../a": b""}), "leads out"), (tar_of({"a": bytes(2000)})[:1000], "cut short")]
)
def test_a_harmful_archive_fails_the_build(joined, archive, words):
    with pytest.raises(BuildError, match=words):
        joined(archive)
