"""Recognises secrets that nobody declared: by their shape, or by the name of the file that holds them.

Every repetition in these patterns is bounded or consumes what it reads, so matching takes linear time.
"""

import posixpath
import re

_KEYWORDS = rb"(?:secret|token|passw(?:or)?d|(?:api|secret|access|private)[_-]?key)"
_PRIVATE_KEY = (
    rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]){1,80}+"
    rb"[A-Za-z](?:[^-]++|-(?!----))*+(?:-----END [A-Z0-9 ]{1,50}-----)?"
)
_TOKENS = (
    rb"(?:AKIA|ASIA)[A-Z0-9]{16}\b|gh[pousr]_\w{36,}|github_pat_\w{40,}|glpat-[\w-]{20,}|sk-[\w-]{32,}"
    rb"|[sr]k_live_\w{20,}|xox[abprs]-[\w-]{20,}|e2b_[0-9a-f]{40}|AIza[\w-]{35}|hf_[A-Za-z]{34}\b|npm_[A-Za-z0-9]{36}"
)
# The name of the mask, and a pattern whose group is the secret.
_SHAPES = [
    (name, re.compile(pattern))
    for name, pattern in [
        ("private-key", rb"(%s)" % _PRIVATE_KEY),
        ("token", rb"(?<![\w-])(%s)" % _TOKENS),
        ("token", rb"[Bb]earer ([\w.~+/=-]{20,})"),
        ("password", rb"://[^\s/:@]{1,100}:([^\s/@${<]{4,200})@"),
        # In a shell or a .env file, where anything without a `$` is a literal.
        ("secret", rb"%s=([^\s\"'`$(\\;&<\[]{8,})" % _KEYWORDS.upper()),
        # In code and in settings: a quoted literal, or a bare word with a digit that is not part of an expression.
        ("secret", rb"(?i:%s)\\?[\"']?[ \t]{0,8}[:=][ \t]{0,8}\\?[\"']([^\s\"'$\\{<\[]{8,500}+)\\?[\"']" % _KEYWORDS),
        ("secret", rb"(?i:%s)[ \t]{0,8}[:=][ \t]{0,8}((?=[\w/+-]{0,99}\d)[\w/+=@-]{8,500}+)(?![.(\[])" % _KEYWORDS),
    ]
]

_DOTENV = r".*\.env|\.envrc|\.env[._-](?!(example|sample|template|dist)$).*"
_SECRET_FILE = re.compile(
    rf"{_DOTENV}|\.(netrc|npmrc|pypirc|pgpass|git-credentials|htpasswd)|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig"
    r"|.*\.(pem|key|p12|pfx|jks|keystore|tfvars|tfstate)"
    r"|(.*[._-])?(credentials?|secrets?|token|passwords?|api[_-]?key)(\.(json|ya?ml|toml|ini|txt))?"
)
_SECRET_PATHS = (".kube/config", ".docker/config.json")
_ASSIGNMENT = re.compile(r"^[ \t]{0,40}(?:export )?(\w{1,64})[ \t]{0,8}=[ \t]{0,8}(.*)", re.MULTILINE)


def find(data: bytes) -> list[tuple[int, int, str]]:
    """The start and end of each, and a name for its mask."""
    return [(*match.span(1), name) for name, pattern in _SHAPES for match in pattern.finditer(data)]


def is_secret_file(path: str) -> bool:
    return path.endswith(_SECRET_PATHS) or bool(_SECRET_FILE.fullmatch(posixpath.basename(path)[-255:].lower()))


def values_in_secret_file(text: str) -> dict[str, str]:
    """By name: the variables that it sets, as a .env file does, or else its content if that is one word."""
    variables = {name: value.partition(" #")[0].strip().strip("\"'") for name, value in _ASSIGNMENT.findall(text)}
    is_one_word = len(text.split(maxsplit=1)) == 1 and not any(value.strip("=") for value in variables.values())
    return {"secret-file": text.strip()} if is_one_word else variables
