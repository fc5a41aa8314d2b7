"""`torchdoctor undo`."""

import os
from typing import Annotated

import typer

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.report.terminal import show


def undo(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="A file, a folder, an install, an R library or an environment. "
            "By default, the working directory and the installs that this shell would use.",
            show_default=False,
        ),
    ] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Keep the changes, and drop their backups.")
    ] = False,
) -> None:
    """Put back, byte for byte, what fix and setrpaths changed."""
    from torchdoctor.repair.store.undo import undo as undo_changes
    from torchdoctor.report.undo import undo_lines

    nearby = [] if paths else _default_places()
    result = undo_changes(paths or [], forget=forget, nearby=nearby)
    show(undo_lines(result, paths or nearby))


def _default_places() -> list[str]:
    from torchdoctor.api import default_roots

    try:
        here = os.getcwd()
    except OSError as error:
        raise TorchDoctorError(
            "the working directory no longer exists", "Name what to undo: torchdoctor undo PATH"
        ) from error
    return list(dict.fromkeys([here, *default_roots()]))
