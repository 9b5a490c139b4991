"""Mistakes on the command line."""

from collections.abc import Callable

from sandyard.spec.units import parse_duration


class CliError(Exception):
    """Printed as it is, with no traceback. The exit code is 2."""


def duration_option(option: str, text: str, parse: Callable[[str], int] = parse_duration) -> int:
    try:
        return parse(text)
    except ValueError as error:
        raise CliError(f"{option}: {error}") from None
