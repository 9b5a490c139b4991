from tests.support.control_plane.platform import make_settings, publish


def test_settings_are_downloaded_again_only_when_they_have_changed(store):
    statuses = []
    first = store.settings.current(max_age=0)
    store.settings._s3.meta.events.register("after-call", lambda http_response, **_: statuses.append(http_response))
    assert store.settings.current(max_age=0) is first
    assert [each.status_code for each in statuses] == [304]
    publish(store, make_settings().model_copy(update={"domain": "changed.example.com"}))
    assert store.settings.current(max_age=0).domain == "changed.example.com"
