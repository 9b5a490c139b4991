"""Turns a Dockerfile into a recipe, and refuses what a build could not do as Docker would.

Words keep their quotes and variables, since their values depend on the base, which only the build sees.
"""

import re
import shlex
from dataclasses import dataclass

from e2b_dockerfile_utils import (
    DockerfileInstruction,
    DockerfileSyntaxError,
    ShellLex,
    chomp_heredoc_content,
    parse_dockerfile_ast,
    parse_heredoc,
)
from pydantic import ValidationError

from sandyard.spec.errors import ConfigError, ConfigProblem, shown
from sandyard.spec.image.recipe import Copy, Env, Recipe, RecipeStep, Run, User, Workdir
from sandyard.spec.image.registries import is_reference

# These describe a container, and change nothing in its files.
_IGNORED = ("EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_NEEDS_ADD = re.compile(r"://|^git@|[*?\[$]|\.(tar|tgz|tbz2?|txz|gz|bz2|xz|zst)[\"']?$")
_PLATFORM_ARG = re.compile(r"(TARGET|BUILD)(PLATFORM|OS|ARCH)")
_ONE_STAGE = "builds with several stages are not supported; build the image elsewhere, and name it as `base`"


@dataclass(frozen=True)
class Dockerfile:
    """What a Dockerfile says: its base, its steps, and the command of its ENTRYPOINT and CMD."""

    base: str
    recipe: Recipe
    command: str | None


def parse_dockerfile(text: str, file: str) -> Dockerfile:
    """Parse a Dockerfile's text. Raises ConfigError with `file` and the line of the first problem."""
    reader, line = _Reader(), None
    try:
        parsed = parse_dockerfile_ast(text)
        if parsed.escape_token != "\\":
            raise ValueError("the `escape` directive is not supported")
        for instruction in parsed.instructions:
            line = instruction.start_line
            reader.read(instruction)
        line = None
        return reader.result()
    except DockerfileSyntaxError as error:
        line, message = error.line, str(error).partition(": ")[2]
    except ValidationError as error:
        problem = error.errors()[0]
        message = ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
    except ValueError as error:
        message = str(error)
    raise ConfigError([ConfigProblem((), message[:300], f"{file}:{line}" if line else file)])


class _Reader:
    """Collects a Dockerfile's instructions in order. What it cannot honour raises ValueError."""

    def __init__(self) -> None:
        self._base: str | None = None
        self._steps: list[RecipeStep] = []
        self._global_args: dict[str, str] = {}  # those before FROM
        self._shell = ["/bin/sh", "-c"]
        self._argvs: dict[str, list[str]] = {"ENTRYPOINT": [], "CMD": []}

    def read(self, instruction: DockerfileInstruction) -> None:
        name, args = instruction.name, instruction.args
        if name in _IGNORED:
            return
        if name not in ("FROM", "ARG", "RUN", "COPY", "ADD", "ENV", "WORKDIR", "USER", "SHELL", *self._argvs):
            raise ValueError(f"{shown(name)} is not a supported instruction")
        if not args and name not in self._argvs:
            raise ValueError(f"{name} needs an argument")
        if self._base is None and name not in ("FROM", "ARG"):
            raise ValueError(f"{name} must come after FROM")
        flags = _flags(instruction)
        if name == "FROM":
            self._from(args)
        elif name == "ARG":
            self._arg(args)
        elif name in self._argvs:
            self._argvs[name] = args if instruction.json else [*self._shell, *args]
        elif name == "SHELL":
            if not instruction.json:
                raise ValueError('SHELL takes a JSON list, as in ["/bin/bash", "-c"]')
            self._shell = args
        else:
            self._steps += self._steps_of(instruction, flags)

    def result(self) -> Dockerfile:
        if self._base is None:
            raise ValueError("it has no FROM")
        command = shlex.join(self._argvs["ENTRYPOINT"] + self._argvs["CMD"])
        return Dockerfile(self._base, Recipe(dialect="docker", steps=self._steps), command or None)

    def _from(self, args: list[str]) -> None:
        if self._base:
            raise ValueError(_ONE_STAGE)
        if not (len(args) == 1 or (len(args) == 3 and args[1].upper() == "AS")):
            raise ValueError("FROM takes one image")
        self._base = self._expand_globally(args[0])
        if self._base == "scratch" or not is_reference(self._base):
            raise ValueError(f"got {shown(self._base)}; expected an image with a filesystem, such as ubuntu:24.04")

    def _arg(self, args: list[str]) -> None:
        for name, has_value, value in (arg.partition("=") for arg in args):
            if self._base is None:
                self._global_args[name] = self._expand_globally(value)
            elif has_value:
                self._steps.append(Env(values={name: value}, is_arg=True))
            elif name in self._global_args or _PLATFORM_ARG.fullmatch(name):
                value = shlex.quote(self._global_args[name]) if name in self._global_args else f"${name}"
                self._steps.append(Env(values={name: value}, is_arg=True))

    def _steps_of(self, instruction: DockerfileInstruction, flags: dict[str, str]) -> list[RecipeStep]:
        args = instruction.args
        match instruction.name:
            case "RUN" if instruction.json:
                return [Run(command=f"exec {shlex.join(args)}", shell=["/bin/sh", "-c"])]
            case "RUN":
                return [Run(command=_with_heredocs(instruction), shell=self._shell)]
            case "ENV":
                return [Env(values=dict(zip(args[::3], args[1::3], strict=True)))]
            case "WORKDIR":
                return [Workdir(path=args[0])]
            case "USER":
                return [User(name=args[0])]
        return _copies(instruction, flags)

    def _expand_globally(self, word: str) -> str:
        return ShellLex("\\", env=self._global_args, skip_unset_env=False).process_word(word)


def _flags(instruction: DockerfileInstruction) -> dict[str, str]:
    """Return an instruction's flags. Those that only make Docker faster are accepted, and have no effect."""
    flags: dict[str, str] = {}
    for flag in instruction.flags:
        name, _, value = flag.removeprefix("--").partition("=")
        match instruction.name, name:
            case "COPY" | "ADD", "chown" | "chmod" | "link":
                flags[name] = value
            case "COPY", "from":
                raise ValueError(_ONE_STAGE)
            case "RUN", "mount" if "type=cache" in value.split(",") and "from=" not in value:
                pass
            case "FROM", "platform" if re.fullmatch(r"\$\{?(BUILD|TARGET)PLATFORM\}?", value):
                pass
            case _:
                raise ValueError(f"{instruction.name} {shown(flag)} is not supported")
    return flags


def _copies(instruction: DockerfileInstruction, flags: dict[str, str]) -> list[RecipeStep]:
    *sources, destination = instruction.args
    if instruction.heredocs:
        raise ValueError(f"{instruction.name} of a here-document is not supported; write it with RUN cat")
    if not sources:
        raise ValueError(f"{instruction.name} needs a source and a destination")
    if instruction.name == "ADD" and any(map(_NEEDS_ADD.search, sources)):
        raise ValueError("ADD does not download or unpack here: use COPY for plain files, and RUN for the rest")
    if not re.fullmatch(r"[0-7]{1,4}", flags.get("chmod", "0")):
        raise ValueError("--chmod takes an octal mode here, such as 755")
    if len(sources) > 1 and not destination.rstrip("\"'").endswith(("/", ".")):
        destination += "/"
    return [
        Copy(source=source, destination=destination, owner=flags.get("chown") or None, mode=flags.get("chmod"))
        for source in sources
    ]


def _with_heredocs(instruction: DockerfileInstruction) -> str:
    """Return a RUN's command. A here-document that stands alone is the script, and any other is the shell's to read."""
    line, heredocs = instruction.args[0], instruction.heredocs
    if len(heredocs) != 1 or not parse_heredoc(line.strip()):
        return "\n".join([line, *(each.content + each.name for each in heredocs)])
    script = chomp_heredoc_content(heredocs[0].content) if heredocs[0].chomp else heredocs[0].content
    if script.startswith("#!"):
        raise ValueError("a here-document cannot choose its interpreter: name it, as in RUN python3 <<EOF")
    return script
