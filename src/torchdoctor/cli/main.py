"""The entry point: the list of commands, and what becomes of an exception."""

import io
import os
import signal
import sys
import traceback

import typer

from torchdoctor import __version__
from torchdoctor.cli import diff, fix, inside, node, preflight, scan, setrpaths, undo
from torchdoctor.cli.options import COULD_NOT_RUN
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.report.terminal import Line, show

app = typer.Typer(
    help="Finds out why a torch install will not load, and repairs it.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (scan.scan, inside.tree, inside.why, fix.fix, undo.undo):
    app.command()(command)
app.command(context_settings=setrpaths.CONTEXT_SETTINGS)(setrpaths.setrpaths)
app.command(cls=preflight.WithCommand)(preflight.preflight)
for command in (node.node, diff.diff):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        show([f"torchdoctor {__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    _version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `torchdoctor tree | head` ends quietly
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        is_setrpaths = os.path.basename(sys.argv[0]) in ("setrpaths", "setrpaths.sh")
        app(["setrpaths"] * is_setrpaths + sys.argv[1:], prog_name="torchdoctor")
    except TorchDoctorError as error:
        _fail(error.message, *error.hints)
    except Exception as error:  # status 1 would read as "the install is broken"
        if os.environ.get("TORCHDOCTOR_DEBUG"):
            traceback.print_exc()
        message = f"a bug in torchdoctor stopped it: {type(error).__name__}: {error}"
        if sys.argv[1:2] == ["preflight"]:
            preflight.stand_aside(sys.argv[2:], message)
        _fail(message, "Run it again with TORCHDOCTOR_DEBUG=1, and report the output.")


def _fail(message: str, *hints: str) -> None:
    headline: Line = [("torchdoctor: ", "bold red"), message]
    show([headline, *(f"  {hint}" for hint in hints)], sys.stderr)
    sys.exit(COULD_NOT_RUN)
