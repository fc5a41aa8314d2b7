"""The entry point, and what becomes of an exception."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from torchdoctor.cli.status import COULD_NOT_RUN
from torchdoctor.core.errors import TorchDoctorError

_COMPLETION_VARIABLE = "_TORCHDOCTOR_COMPLETE"
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # nearly all that a command makes lives to its end


def main() -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `torchdoctor tree | head` ends quietly
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    is_setrpaths = os.path.basename(sys.argv[0]) in ("setrpaths", "setrpaths.sh")
    words = ["setrpaths"] * is_setrpaths + sys.argv[1:]
    try:
        status = run(words)
    except KeyboardInterrupt:  # only a death by the signal stops the calling script too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        status = 128 + signal.SIGINT
    except TorchDoctorError as error:
        status = _fail(error.message, *error.hints)
    except Exception as error:  # status 1 would read as "the install is broken"
        status = _report_bug(error, words)
    _leave(status)


def run(words: Sequence[str]) -> int:
    """Carries out a command line, and gives its exit status."""
    from torchdoctor.cli import shortcut
    from torchdoctor.cli.declarations import COMMAND_NAMES, Command

    if words and words[0] in COMMAND_NAMES and _COMPLETION_VARIABLE not in os.environ:
        command = Command(words[0])
        if (given := shortcut.read(command, words[1:])) is not None:
            return command.run(given, words[1:])
    from torchdoctor.cli.parser import build_app

    return int(build_app()(list(words), prog_name="torchdoctor"))


def _report_bug(error: Exception, words: Sequence[str]) -> int:
    from torchdoctor.cli.bugs import describe_bug, stand_aside

    message = describe_bug(error)
    if words[:1] == ["preflight"]:
        stand_aside(words[1:], message)
    return _fail(message, "Run it again with TORCHDOCTOR_DEBUG=1, and report the output.")


def _fail(message: str, *hints: str) -> int:
    from torchdoctor.report.terminal import show

    show([[("torchdoctor: ", "bold red"), message], *(f"  {hint}" for hint in hints)], sys.stderr)
    return COULD_NOT_RUN


def _leave(status: int) -> NoReturn:
    """Without freeing a scan's objects one by one, as a normal exit would."""
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    except OSError as error:
        status = _fail(f"the output could not be written: {error.strerror}")
    os._exit(status)
