"""Reads the whole command line with typer, which gives help, completion and error messages."""

import inspect
import shutil
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from torchdoctor import __version__
from torchdoctor.cli.declarations import COMMAND_NAMES, Argument, Command, Parameter
from torchdoctor.core.text import printable
from torchdoctor.output.terminal import show

_SUMMARY = """Finds out why a torch install will not load, and repairs it.

Start with `torchdoctor scan`. It changes nothing, and says what to type next.
"""


def build_app() -> typer.Typer:
    """Builds the typer application from the declarations of all commands."""
    app = typer.Typer(
        help=_SUMMARY,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top_level_options)
    for name in COMMAND_NAMES:
        _add_command(app, Command(name))
    app.command("help", hidden=True)(_help)
    return app


def _add_command(app: typer.Typer, command: Command) -> None:
    class KeepsWords(TyperCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            ctx.meta["words"] = tuple(args)
            try:
                return super().parse_args(ctx, command.words_to_parse(args))
            except typer.TyperException as error:
                error.message += _forgotten_separator(command, ctx.meta["words"])
                raise

        def collect_usage_pieces(self, ctx: Any) -> list[str]:
            rest = [command.unparsed.usage] if command.unparsed else []
            return [*super().collect_usage_pieces(ctx), *rest]

    def run(context: typer.Context, **given: Any) -> None:
        raise typer.Exit(command.run(given, context.meta["words"]))

    parameters = [
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        *map(_for_typer, command.parameters),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    # \b keeps a paragraph from being wrapped.
    text = inspect.cleandoc(command.function.__doc__ or "").replace("\nExample", "\n\b\nExample")
    app.command(command.name, cls=KeepsWords, help=text)(run)


def _forgotten_separator(command: Command, words: Sequence[str]) -> str:
    """Gives a hint where `--` seems forgotten, so that a job's options were taken for ours."""
    separator = command.unparsed and command.unparsed.start
    programs = (word for word in words if shutil.which(word))
    if separator and separator not in words and (program := next(programs, None)):
        return f"\nTo run {printable(program)}, put {separator} before it."
    return ""


def _for_typer(parameter: Parameter) -> inspect.Parameter:
    declared, kind, default = parameter.declared, parameter.type, parameter.default
    if not (parameter.is_switch or parameter.choices or parameter.is_required):
        kind, default = (list[str] | None if parameter.is_repeated else str | None), None
    if isinstance(declared, Argument):
        info = typer.Argument(metavar=declared.metavar, help=declared.help, show_default=False)
    else:
        info = typer.Option(
            declared.flag,
            metavar=declared.metavar,
            help=f"{declared.help} Repeatable." if parameter.is_repeated else declared.help,
            hidden=declared.is_hidden,
            show_default=bool(parameter.choices),
        )
    return inspect.Parameter(
        parameter.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, info],
    )


def _help(name: Annotated[str | None, typer.Argument(metavar="[COMMAND]")] = None) -> None:
    build_app()([*filter(None, [name]), "--help"], prog_name="torchdoctor")


def _print_version(wanted: bool) -> None:
    if wanted:
        show([f"torchdoctor {__version__}"])
        raise typer.Exit


def _top_level_options(
    _version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    pass
