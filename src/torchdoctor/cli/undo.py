"""`torchdoctor undo`."""

import os
from collections.abc import Sequence
from typing import Annotated

from torchdoctor.cli.declarations import Argument, Option
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.report.terminal import show


def undo(
    paths: Annotated[
        Sequence[str],
        Argument(
            "[PATH]...",
            "A file, a folder, an install, an R library or an environment. "
            "By default, the working directory and the installs that this shell would use.",
        ),
    ] = (),
    forget: Annotated[
        bool, Option("--forget", "Keep the changes, and drop their backups.")
    ] = False,
) -> int:
    """Put back, byte for byte, what fix and setrpaths changed.

    Example: torchdoctor undo $R_LIBS/torch
    """
    from torchdoctor.repair.store.undo import undo as undo_changes
    from torchdoctor.report.undo import undo_lines

    nearby = [] if paths else _default_places()
    result = undo_changes(paths, forget=forget, nearby=nearby)
    show(undo_lines(result, [*paths, *nearby]))
    return 0


def _default_places() -> list[str]:
    from torchdoctor.api import default_roots

    try:
        here = os.getcwd()
    except OSError as error:
        raise TorchDoctorError(
            "the working directory no longer exists", "Name what to undo: torchdoctor undo PATH"
        ) from error
    return list(dict.fromkeys([here, *default_roots()]))
