"""Recognises secrets that nobody declared: by their shape, or by the name of the file that holds them.

Every repetition in these patterns is bounded or consumes what it reads, so matching takes linear time.
"""

import posixpath
import re

from sandyard.spec.runtime.commands import SESSIONS_FOLDER

_PRIVATE_KEY = (
    rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]){1,80}+"
    rb"[A-Za-z](?:[^-]++|-(?!----))*+(?:-----END [A-Z0-9 ]{1,50}-----)?"
)
_TOKENS = (
    rb"A[KS]IA[A-Z0-9]{16}\b",
    rb"gh[pousr]_\w{36,}",
    rb"github_pat_\w{40,}",
    rb"glpat-[\w-]{20,}",
    rb"sk-(?:(?<![\w-]sk-)|(?<=\\nsk-))[\w-]{32,}",
    rb"sk_live_\w{20,}",
    rb"xox[abprs]-[\w-]{20,}",
    rb"e2b_[0-9a-f]{40}",
    rb"AIza[\w-]{35}",
    rb"hf_[A-Za-z]{34}\b",
    rb"npm_[A-Za-z0-9]{36}",
)
# The name of the mask, and a pattern whose group is the secret. Each starts with a literal, which `re` finds quickly.
_SHAPES = [
    ("private-key", re.compile(rb"(%s)" % _PRIVATE_KEY)),
    *(("token", re.compile(rb"(%s)" % token)) for token in _TOKENS),
    ("token", re.compile(rb"earer(?<=[Bb]earer) ([\w.~+/=-]{20,})")),
    ("password", re.compile(rb"://[^\s/:@]{1,100}:([^\s/@${<]{4,200})@")),
]

# What is left of a very long secret at the start of a text that was cut from a longer one.
_ENDS = [
    ("private-key", re.compile(rb"(?:[^-]++|-(?!----))*+-----END [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")),
    ("long-word", re.compile(rb"[\w.~+/=-]++")),
]

# How the name of a variable or a setting that holds a secret ends, in lower case.
_KEYWORDS = [
    re.compile(word + rb"(?=\\?[\"']?[ \t]{0,8}[:=])")
    for word in (
        rb"secret",
        rb"token",
        rb"passw(?:or)?d",
        rb"api[_-]?key",
        *(rb"%s[_-]?key" % kind for kind in (b"secret", b"access", b"private")),
    )
]
# After a name in capitals, as in a shell or a .env file: anything without a `$`.
_SHELL_VALUE = re.compile(rb"=([^\s\"'`$(\\;&<\[]{8,})")
# In code and in settings: a quoted literal, or a bare word with a digit that is not part of an expression.
_LITERAL_VALUE = re.compile(
    rb"\\?[\"']?[ \t]{0,8}[:=][ \t]{0,8}"
    rb"(?:\\?[\"']([^\s\"'$\\{<\[]{8,500}+)\\?[\"']|((?=[\w/+-]{0,99}\d)[\w/+=@-]{8,500}+)(?![.(\[]))"
)

_DOTENV = r".*\.env|\.envrc|\.env[._-](?!(example|sample|template|dist)$).*"
_SECRET_FILE = re.compile(
    rf"{_DOTENV}|\.(netrc|npmrc|pypirc|pgpass|git-credentials|htpasswd)|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig"
    r"|.*\.(pem|key|p12|pfx|jks|keystore|tfvars|tfstate)"
    r"|(.*[._-])?(credentials?|secrets?|token|passwords?|api[_-]?key)(\.(json|ya?ml|toml|ini|txt))?"
)
_SECRET_PATHS = (".kube/config", ".docker/config.json")
_ASSIGNMENT = re.compile(r"^[ \t]{0,40}(?:export )?(\w{1,64})[ \t]{0,8}=[ \t]{0,8}(.*)", re.MULTILINE)


def find(data: bytes) -> list[tuple[int, int, str]]:
    """Return the start, end and mask name of everything in the data that looks like a secret."""
    found = [(*match.span(1), name) for name, pattern in _SHAPES for match in pattern.finditer(data)]
    lower = data.lower()
    for keyword in _KEYWORDS:
        position = 0
        while name := keyword.search(lower, position):
            position = name.end()
            in_shell = _SHELL_VALUE.match(data, position) if data[name.start() : position].isupper() else None
            if value := in_shell or _LITERAL_VALUE.match(data, position):
                found.append((*value.span(value.lastindex or 0), "secret"))
                position = value.end()
    return found


def find_ends(data: bytes) -> list[tuple[int, int, str]]:
    """Return, as `find` does, what may be the end of a secret that began before the data."""
    return [(*match.span(), name) for name, pattern in _ENDS if (match := pattern.match(data))]


def is_secret_file(path: str) -> bool:
    if path.startswith(f"{SESSIONS_FOLDER}/") and path.endswith("/state"):
        return True  # Bash escapes the values in it, so masking would not find them all
    return path.endswith(_SECRET_PATHS) or bool(_SECRET_FILE.fullmatch(posixpath.basename(path)[-255:].lower()))


def values_in_secret_file(text: str) -> dict[str, str]:
    """Return a secret file's values by name: the variables that it sets, or its whole content if that is one word."""
    variables = {name: value.partition(" #")[0].strip().strip("\"'") for name, value in _ASSIGNMENT.findall(text)}
    is_one_word = len(text.split(maxsplit=1)) == 1 and not any(value.strip("=") for value in variables.values())
    return {"secret-file": text.strip()} if is_one_word else variables
