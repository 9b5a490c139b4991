import threading
from unittest.mock import Mock

from sandyard.host.readiness import Readiness
from tests.support.waiting import eventually


def test_a_start_may_clear_a_versions_problem_just_as_the_version_is_dropped():
    class ClearedOnceListed(dict):
        def __iter__(self):
            names = list(self.keys())
            readiness.note_start("base:old", None)
            return iter(names)

    readiness = Readiness(Mock(), Mock(), Mock(), Mock(), on_change=Mock())
    readiness.health = "ready"
    readiness.version_problems = ClearedOnceListed({"base:old": "no disk", "base:older": "no disk"})
    readiness.update([], debian_mirror=None)
    assert readiness.version_problems == {}


def test_a_version_can_start_before_its_download_has_ended():
    has_ended, fetcher = threading.Event(), Mock()
    fetcher.download = lambda snapshot: has_ended.wait(60) and snapshot
    readiness = Readiness(Mock(), Mock(), fetcher, Mock(), on_change=Mock())
    readiness.health = "ready"
    readiness.update(["base:1"], debian_mirror=None)
    assert not eventually(lambda: readiness.versions.get("base:1")).is_whole
    has_ended.set()
    eventually(lambda: readiness.versions["base:1"].is_whole)
