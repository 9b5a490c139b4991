import base64
import hashlib
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandyard.spec.runtime.trace import MAX_KEPT_TAIL
from sandyard.store.traces import shapes
from sandyard.store.traces.kept_output import KeptBytes
from sandyard.store.traces.masking import LEAD_IN_BYTES, MaskedDigest, Masker, secrets_in
from sandyard.store.traces.search import ValueSearch

# Two letters, so that secrets overlap each other and themselves. Among many, they are searched for in another way.
others = st.sampled_from([[], [f"other-value-{number}" for number in range(60)]])
secrets = st.builds(list.__add__, st.lists(st.text("01", min_size=8, max_size=21), min_size=1, max_size=3), others)
BODY = ["MIIEvQIBADANBgkqhkiG9w0BAQEFAASC", "bm90IGEgcmVhbCBrZXkgYXQgYWxsIQ+/", "c2hvcnQ="]


def masker_of(*values):
    return Masker(dict.fromkeys(values, "KEY"))


def masked_naively(values, text):
    """Every occurrence of every value, tried at every position. Older traces' digests were taken of this."""
    result, masked_until = "", 0
    for position, character in enumerate(text):
        ends = [position + len(value) for value in values if text.startswith(value, position)]
        if position >= masked_until:
            result += "[masked]" if ends else character
        masked_until = max([masked_until, *ends])
    return result


@settings(max_examples=150)
@given(secrets, st.data())
def test_every_occurrence_is_masked_and_the_digest_ignores_how_a_stream_is_split(secrets, data):
    runs = st.builds(lambda unit, times: unit * times, st.text("01", min_size=1, max_size=3), st.integers(1, 20))
    text = "".join(data.draw(st.lists(st.sampled_from(secrets[:3]) | runs | st.text("01x", max_size=9), max_size=8)))
    stream, expected = text.encode(), masked_naively(secrets, text).encode()
    assert masker_of(*secrets).mask(stream).replace(b":KEY", b"") == expected

    digest, size = MaskedDigest(secrets), data.draw(st.integers(1, 60))
    for start in range(0, len(stream), size):
        digest.update(stream[start : start + size])
    assert digest.finish() == hashlib.sha256(expected).hexdigest()


@settings(max_examples=60)
@given(secrets, st.text("xy", max_size=5), st.integers(4, 21))
def test_a_secret_cut_off_anywhere_is_masked(secrets, before, length):
    assert masker_of(*secrets).mask((before + secrets[0][:length]).encode(), cut_short=True).decode() == (
        f"{before}[masked:KEY]"
    )


def test_only_a_long_text_may_have_been_cut_off():
    assert masker_of("hunter2hunter2").mask_text("/" * 250 + "hunter") == "/" * 250 + "[masked:KEY]"
    assert masker_of("production").mask_text("/prod") == "/prod"


def test_a_mask_names_its_variable_unless_the_name_is_unsafe():
    env = {
        "MODE": "production",
        "a]\x1b": "odd-name",
        "x" * 65: "long-name",
        "is_production": "holds-one",
        "S": "1234567",
    }
    assert (
        Masker(secrets_in(env)).mask_text(" ".join(env.values())) == f"[masked:MODE]{' [masked:variable]' * 3} 1234567"
    )
    assert secrets_in({"MODE": "production", "KEY": "12345678"}, plain=["MODE"]) == {"12345678": "KEY"}


def test_common_forms():
    masker, pem = masker_of("Pass/Word +1", "from-a-file\n", 'a"b\\cdé-1'), "\n".join(BODY) + "\n"
    for form in ("Pass%2FWord%20%2B1", "Pass%2FWord+%2B1", "pass/word +1", "from-a-file", r"a\"b\\cd\u00e9-1"):
        assert masker.mask_text(f"<{form}>") == "<[masked:KEY]>"
    assert masker.mask(base64.b64encode(b"Pass/Word +1")) == b"[masked:KEY]"
    assert masker_of(pem).mask_text(json.dumps({"k": pem})) == '{"k": "[masked:KEY]"}'
    assert masker_of(pem).mask_text(pem.replace("\n", "\r\n")) == "[masked:KEY]"
    assert masker_of(pem).mask_text(f"  {BODY[0]}\n  {BODY[1]}") == "  [masked:KEY]\n  [masked:KEY]"


class Counted(bytes):
    """Counts the searches made of it."""

    searches = 0

    def find(self, *arguments):
        self.searches += 1
        return super().find(*arguments)


def test_searches_grow_neither_with_repetition_nor_with_values_that_do_not_occur():
    data = Counted(b"ab" * 2_000_000 + b"!")
    assert [match[:2] for match in ValueSearch([b"ab" * 30_000], 0).matches(data)] == [(0, 4_000_000)]
    assert data.searches <= 3
    values = [hashlib.sha256(b"%d" % number).hexdigest().encode() for number in range(4000)]
    data = Counted(b"-" * 1_000_001 + values[7])
    assert [match[2] for match in ValueSearch(values, 0).matches(data)] == [values[7]]
    assert data.searches <= 3


def test_what_is_too_costly_to_mask_is_left_out():
    alike = [f"{'a' * 8}{number}{'a' * 8}" for number in range(4000)]
    assert masker_of(*alike).mask(b"a" * 60_000 + alike[5].encode()) == b"[masked:too-many-values]"
    for values, stream in ((alike, b"a" * 60_000), (["12345678"], b"12345678 " * 20_000)):
        digest = MaskedDigest(values, may_give_up=True)
        digest.update(stream)
        assert digest.finish() is None


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("-----BEGIN RSA " + "PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY-----\nx", "[masked:private-key]\nx"),
        ("-----BEGIN " + "PRIVATE KEY-----\\nMIIEcut", "[masked:private-key]"),
        (f"use ghp_{'a' * 36}, sk-ant-{'b' * 40}", "use [masked:token], [masked:token]"),
        (f"Authorization: Bearer {'c' * 24}", "Authorization: Bearer [masked:token]"),
        ("postgres://app:hunter22@db/app", "postgres://app:[masked:password]@db/app"),
        ("export DB_PASSWORD=correcthorse; ls", "export DB_PASSWORD=[masked:secret]; ls"),
        ('{"apiKey": "correcthorse"}', '{"apiKey": "[masked:secret]"}'),
        ("client_secret: correct4horse\n", "client_secret: [masked:secret]\n"),
    ],
)
def test_what_is_shaped_like_a_credential_is_masked(text, masked):
    assert Masker({}).mask_text(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        'API_KEY = os.environ["API_KEY"]',
        "TOKEN=$GITHUB_TOKEN make; SECRET=$(cat secret)",
        "token = tokenizer2.next(); password: SecretStr",
        "secret = base64_decode(value)",
        'if line == "-----BEGIN " + "PRIVATE KEY-----":'.replace('" + "', ""),
        "https://example.com:8443/a@b task-" + "a" * 40,
    ],
)
def test_ordinary_code_is_not(text):
    assert Masker({}).mask_text(text) == text


def test_files_that_are_named_like_secrets():
    named = [
        ".env",
        "app/.env.local",
        "prod.env",
        "/root/.ssh/id_ed25519",
        ".aws/credentials",
        "tls.KEY",
        ".kube/config",
        "/tmp/.sandyard-sessions/6f6e65/state",
    ]
    others = ["/app/state", ".env.example", "env", "env.py", "id_rsa.pub", "secrets.py", "tokenizer.json", "config"]
    assert [path for path in named + others if shapes.is_secret_file(path)] == named


def capitals(count, spaced=False):
    return "".join(random.Random(count).choices("QWXZJVU" + " " * spaced, k=count)).strip()


def private_key(lines):
    return "\n".join(["-----BEGIN PRIVATE KEY-----", *[capitals(64)] * lines, "-----END PRIVATE KEY-----"])


@pytest.mark.parametrize(
    ("printed", "is_known"),
    [
        (capitals(30), True),
        (capitals(40_000, spaced=True), True),
        (f"Bearer {capitals(40)}", False),
        (f"Bearer {capitals(30_000)}", False),
        (f"password = '{capitals(20)}'", False),
        (private_key(30), False),
        (private_key(400), False),
    ],
    ids=lambda value: len(value) if isinstance(value, str) else None,
)
def test_no_part_of_a_secret_is_in_a_tail_wherever_the_cut_falls(printed, is_known):
    masker = masker_of(*[printed] * is_known)
    for into_tail in {*range(1, len(printed), len(printed) // 20), len(printed) - 1}:
        if (after := MAX_KEPT_TAIL - into_tail - len("\nverdict")) >= 0:
            kept = KeptBytes(10, with_tail=True)
            for chunk in ("." * LEAD_IN_BYTES, " " * 100, printed, " " * after, "\nverdict"):
                kept.add(chunk.encode())
            tail = masker.mask_tail(bytes(kept.tail)).decode()
            assert (kept.has_gap, tail.endswith("\nverdict"), set(tail) & set("QWXZJVU")) == (True, True, set())


@given(st.lists(st.integers(0, 40_000), max_size=6), st.integers(1, 50_000))
@settings(max_examples=30)
def test_head_and_tail_do_not_depend_on_the_chunks(sizes, keep):
    kept, chunks = KeptBytes(keep, with_tail=True), [random.Random(size).randbytes(size) for size in sizes]
    for chunk in chunks:
        kept.add(chunk)
    whole = b"".join(chunks)
    assert (kept.head, kept.tail) == (whole[:keep], whole[keep:][-LEAD_IN_BYTES - MAX_KEPT_TAIL :])
