"""Quick answers to the calls that a running platform makes most, from moto's own state.

moto spends milliseconds on routing, parsing and copying. A fast path takes only the plain forms of a call, changes
nothing until it knows the whole answer, and leaves everything else to moto, every malformed call included.
tests/local/aws/test_fast_paths.py checks that the two agree.
"""


class UnusualCallError(Exception):
    """A call is not one that a fast path takes."""


def require(is_plain: object) -> None:
    if not is_plain:
        raise UnusualCallError
