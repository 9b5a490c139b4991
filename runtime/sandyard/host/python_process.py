"""Starts another Python process that finds the same code as this one."""

import os
import sys


def python_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs a module. It needs `python_environment`."""
    return [sys.executable, "-S", "-P", "-m", module, *map(str, arguments)]


def python_environment() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
