"""Runs a command line, and decides what becomes of an exception.

It imports little at the top, and no dependency, so that preflight can still start the job when the
rest cannot be imported.
"""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torchdoctor.core import interrupts, memory
from torchdoctor.core.errors import (
    COULD_NOT_RUN,
    CannotCheck,
    TorchDoctorError,
    describe_bug,
    system_failures_explained,
)
from torchdoctor.core.handover import become, split_command
from torchdoctor.output import streams
from torchdoctor.output.terminal import show_or_drop
from torchdoctor.report.lines import Line

_COMPLETION_VARIABLE = "_TORCHDOCTOR_COMPLETE"
_TYPER_WAS_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # Nearly all that a command makes lives to its end.


def carry_out(argv: Sequence[str]) -> int:
    """Runs a process's command line, and turns any error into a message and an exit status."""
    is_setrpaths = os.path.basename(argv[0]) in ("setrpaths", "setrpaths.sh")
    words = ["setrpaths", *argv[1:]] if is_setrpaths else argv[1:]
    with _process_settings(), streams.prepared():
        try:
            try:
                with system_failures_explained():
                    return run(words)
            finally:
                sys.stdout.flush()
        except streams.OutputLost as error:
            return _fail(f"the output could not be written: {error}")
        except CannotCheck as error:
            _let_the_job_run(words, error.message)
            return _fail(error.message, *error.hints)
        except TorchDoctorError as error:
            return _fail(error.message, *error.hints)
        except Exception as error:  # Python's own status 1 would read as "the install is broken".
            interrupts.check()  # The error may be a wrapped KeyboardInterrupt.
            _let_the_job_run(words, message := describe_bug(error))
            return _fail(message, "Run it again with TORCHDOCTOR_DEBUG=1, and report the output.")


def run(words: Sequence[str]) -> int:
    """Runs the command that `words` name, and gives its exit status."""
    from torchdoctor.cli import shortcut
    from torchdoctor.cli.declarations import COMMAND_NAMES, Command

    if words and words[0] in COMMAND_NAMES and _COMPLETION_VARIABLE not in os.environ:
        command = Command(words[0])
        if (given := shortcut.read(command, words[1:])) is not None:
            return command.run(given, words[1:])
    from torchdoctor.cli.parser import build_app

    try:
        return int(build_app()(list(words), prog_name="torchdoctor"))
    except SystemExit as ending:
        if ending.code == _TYPER_WAS_INTERRUPTED:
            raise KeyboardInterrupt from None
        raise


@contextmanager
def _process_settings() -> Iterator[None]:
    thresholds = gc.get_threshold()
    on_closed_pipe = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `tree | head` ends quietly.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(_spare_the_last_collection)
    try:
        yield
    finally:
        signal.signal(signal.SIGPIPE, on_closed_pipe)
        if not memory.is_never_freed():
            gc.set_threshold(*thresholds)


def _spare_the_last_collection() -> None:
    """Keeps Python from freeing a scan's objects one by one as it exits."""
    if "lief" not in sys.modules:  # LIEF's bindings report whatever is not freed as a leak.
        gc.freeze()


def _let_the_job_run(words: Sequence[str], reason: str) -> None:
    """Lets a job run unchecked. It returns if the command starts no job, or has --strict."""
    if words[:1] not in (["preflight"], ["trace"]):
        return
    own, command = split_command(words[1:])
    if "--strict" in own and "--warn-only" not in own:
        return
    show_or_drop([f"torchdoctor {words[0]} not checked: {reason}"], sys.stderr)
    if command:
        become(command)
    sys.exit(0)


def _fail(message: str, *hints: str) -> int:
    first: Line = [("torchdoctor: ", "bold red"), message]
    show_or_drop([first, *(f"  {hint}" for hint in hints)], sys.stderr)
    return COULD_NOT_RUN
