import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.egress import keyring
from sandyard.egress.address_book import AddressBook
from sandyard.egress.authority import Authority
from sandyard.egress.scrubber import Scrubber
from sandyard.spec.credentials import Credential, KeyUnusableError

KEY = "sk-ab/c d"


@given(st.lists(st.sampled_from([KEY, "sk-", "sk-ab/c ", "d", "\n", "x"]), max_size=12), st.sets(st.integers(0, 80)))
def test_a_key_is_scrubbed_wherever_the_chunks_end(pieces, cuts):
    text, scrubber = "".join(pieces).encode(), Scrubber([KEY])
    sent = held = b""
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        ready, held = scrubber.part(held + text[start:end])
        sent += ready
    assert sent + held == text.replace(KEY.encode(), b"*" * len(KEY))


def test_what_is_held_back_says_nothing_about_the_key():
    scrubber = Scrubber([KEY])
    assert [scrubber.part(guess)[0] for guess in (b'"sk-a', b'"sk-z', b'"sk-a\n')] == [b'"', b'"', b'"sk-a\n']


def test_json_and_url_spellings_are_scrubbed():
    assert Scrubber([KEY]).text(r"sk-ab\/c d,sk-ab%2Fc%20d,sk-ab/c%20d").replace("*", "") == ",,"


def test_names_never_share_an_address_and_old_ones_are_forgotten():
    book = AddressBook(1000)
    addresses = {name: book.address_of(name) for name in map(str, range(1500))}
    assert all(book.name_at(addresses[name]) == name for name in map(str, range(500, 1500)))
    assert "499" not in book


def test_the_authoritys_key_is_its_own(tmp_path):
    Authority(tmp_path / "ca.pem").context_for("api.test")
    assert {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {
        "ca.pem": 0o644,
        "ca-key.pem": 0o600,
    }
    assert "PRIVATE" not in (tmp_path / "ca.pem").read_text()


async def test_a_secret_is_read_rarely_but_is_never_a_minute_old(monkeypatch):
    clock, stored, reads = SimpleNamespace(now=1000.0), {"key": "first"}, []
    monkeypatch.setattr(keyring, "time", SimpleNamespace(monotonic=lambda: clock.now))
    ring = keyring.Keyring(SimpleNamespace(get=lambda name: reads.append(name) or stored.get(name)), None, None)

    async def key():
        credential = Credential(host="a.test", secret="key", header="k", only="GET /")
        return (await ring.key_for(credential, "red", "a.test", "/")).value

    assert (set(await asyncio.gather(*(key() for _ in range(20)))), reads) == ({"first"}, ["key"])
    stored["key"] = "second"
    clock.now += 59
    assert await key() == "second"
    for unusable, shown in (("two\nlines", "one line"), (None, "has no value")):
        stored["key"] = unusable
        clock.now += 59
        with pytest.raises(KeyUnusableError, match=shown):
            await key()
