"""Patches to moto, where it behaves differently from AWS or is too slow.

Importing a module of this package applies its patches to the whole process.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Replacement = TypeVar("Replacement", bound=Callable[..., Any])


def patch(owner: type) -> Callable[[Replacement], Replacement]:
    """Replace `owner`'s method or property of the same name with the decorated function.

    The function gets the original as its first argument after `self`.
    """

    def replace(replacement: Replacement) -> Replacement:
        member = getattr(owner, replacement.__name__)
        original: Any = member.fget if isinstance(member, property) else member

        @functools.wraps(replacement)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return replacement(self, functools.partial(original, self), *args, **kwargs)

        setattr(owner, replacement.__name__, property(method) if isinstance(member, property) else method)
        return replacement

    return replace
