"""The options of every command that models a process."""

import enum
import functools
import inspect
import re
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchdoctor.core.errors import TorchDoctorError

if TYPE_CHECKING:
    from torchdoctor.api import Options, Report

ERRORS_FOUND = 1
COULD_NOT_RUN = 2
_LONGEST_WAIT = 86400


class Format(str, enum.Enum):
    text = "text"
    json = "json"


def seconds(value: float) -> float:
    if not 0 < value <= _LONGEST_WAIT:
        raise typer.BadParameter(f"give more than 0 seconds, and at most {_LONGEST_WAIT}")
    return value


def repeatable(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} Repeatable.", show_default=False)


Paths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PATH]...",
        help="A library, a program, a folder of libraries, an R library or package, an "
        "environment or a LibTorch tree. By default, the torch that this shell would load.",
        show_default=False,
    ),
]
ReportFormat = Annotated[Format, typer.Option("--format", help="How to print the report.")]
Timeout = Annotated[
    float,
    typer.Option("--timeout", metavar="SECONDS", callback=seconds, help="The time limit."),
]
NodeFile = Annotated[
    str | None,
    typer.Option("--node", metavar="FILE", help="Check for the node that this file describes."),
]


def _modelling(
    host: Annotated[
        str | None,
        typer.Option(
            "--host",
            metavar="EXE",
            help="The program that loads it, or `none` for each file as its own program.",
        ),
    ] = None,
    after: Annotated[
        list[str] | None,
        repeatable("--after", "FILE", "A library or an install that the host opened earlier."),
    ] = None,
    after_global: Annotated[
        list[str] | None, repeatable("--after-global", "FILE", "The same, with RTLD_GLOBAL.")
    ] = None,
    env: Annotated[
        list[str] | None, repeatable("--env", "NAME=VALUE", "As if this variable were set.")
    ] = None,
    unset: Annotated[
        list[str] | None, repeatable("--unset", "NAME", "As if this variable were not set.")
    ] = None,
    env_from: Annotated[
        str | None,
        typer.Option(
            "--env-from", metavar="REPORT", help="Use the variables that a JSON report recorded."
        ),
    ] = None,
    sysroot: Annotated[
        str | None,
        typer.Option("--sysroot", metavar="DIR", help="Take DIR, an unpacked image, as the root."),
    ] = None,
    rules: Annotated[
        list[str] | None, repeatable("--rules", "DIR", "A folder of your own rule files.")
    ] = None,
    ignore: Annotated[list[str] | None, repeatable("--ignore", "RULE", "Leave a rule out.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Let warnings fail too.")] = False,
) -> "Options":
    from torchdoctor.api import Options

    settings = {}
    for setting in env or ():
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise TorchDoctorError(f"--env takes NAME=VALUE, not {setting}")
        settings[name] = value
    return Options(
        host,
        sorted([*(after or ()), *(after_global or ())], key=_place_among_after_options),
        after_global or (),
        settings,
        unset or (),
        sysroot,
        rules or (),
        ignore or (),
        strict,
        env_from,
    )


def _place_among_after_options(value: str) -> int:
    # The parser keeps the order within one option, but not between two.
    words = [word for text in sys.argv for word in re.split(r"(?<=^--after)=|(?<=-global)=", text)]
    values = [word for flag, word in pairwise(words) if flag in ("--after", "--after-global")]
    return values.index(value) if value in values else 0


def with_modelling_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the shared options in place of a command's first parameter, and fills it."""
    shared = inspect.signature(_modelling).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        command(_modelling(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*own, *shared.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def finish(report: "Report", report_format: Format) -> None:
    """Prints a report, and exits with its verdict."""
    if report_format is Format.json:
        import json

        from torchdoctor.report.json import to_json

        print(json.dumps(to_json(report), indent=2))
    else:
        from torchdoctor.report.terminal import show
        from torchdoctor.report.text import report_lines

        show(report_lines(report))
    raise typer.Exit(0 if report.ok else ERRORS_FOUND)
