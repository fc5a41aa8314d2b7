"""Turns the paths that a user names into installs, or into an error that says what was meant."""

import errno
import os
import re
from collections.abc import Sequence

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import quote
from torchdoctor.installs.discovery import (
    at_path,
    combine_installs,
    default_installs,
    in_customary_libraries,
)
from torchdoctor.installs.model import Install
from torchdoctor.installs.plain import elf_files
from torchdoctor.installs.python.job_files import refuse_wheel
from torchdoctor.installs.world import World, expand_home, on_path

_MAX_GUESSES = 3


def installs_named(world: World, paths: Sequence[str], verb: str) -> list[Install]:
    """Finds the installs at resolved paths, or with no paths those that this shell would load.

    `verb` is the command that error messages suggest, as shell text.
    """
    if not paths:
        installs = default_installs(world)
        if not installs:
            raise _nothing_found(world, verb)
        return installs
    installs = []
    for path in paths:
        found = at_path(world, path)
        if not found:
            raise _nothing_at(world, path)
        installs += found
    return combine_installs(world, installs)


def resolve_argument(world: World, path: str, verb: str) -> str:
    """Makes a path absolute inside the sysroot, or raises an error that says what was meant."""
    refuse_wheel(world, path, verb)
    view = world.view
    spellings = [path]
    if view.disk.sysroot and path:
        spellings.insert(0, view.disk.inside(path) or path)
    for spelling in spellings:
        if view.has_name(spelling):
            return view.absolute(spelling)
    raise _no_such_path(world, path, verb)


def _nothing_found(world: World, verb: str) -> TorchDoctorError:
    from torchdoctor.installs.r.jobs.naming import is_in_project, why_unseen

    hints = ["Looked in this folder, R's libraries, TORCH_HOME and the active Python."]
    hints += why_unseen(world)
    unseen = [] if is_in_project(world) else in_customary_libraries(world)[-_MAX_GUESSES:]
    for install in unseen:
        library = os.path.dirname(install.package or install.root)
        hints += install.kind.hints_if_unseen(world, install) or [
            f"R does not look in {library}, which has one. To use that:",
            f"  export R_LIBS={quote(library)} && torchdoctor {verb}",
        ]
    hints.append(f"{'Or load' if unseen else 'Load'} R's module, or activate the environment.")
    hints.append(f"Or name the install: torchdoctor {verb} PATH")
    if elf_files(world, [world.view.cwd]):
        hints.append(f"For the libraries in this folder: torchdoctor {verb} .")
    return TorchDoctorError("nothing to scan: no torch install was found", *hints)


def _nothing_at(world: World, path: str) -> TorchDoctorError:
    if not world.view.is_folder(path):
        return TorchDoctorError(f"nothing to scan: {path} is not a library or a program")
    if not os.access(world.view.disk.sysroot + path, os.R_OK | os.X_OK):
        return TorchDoctorError(f"nothing to scan: this user may not read the folder {path}")
    return TorchDoctorError(
        f"nothing to scan: {path} holds no torch install and no libraries",
        "Name a library, a program, an R library, an environment or a LibTorch tree.",
    )


def _no_such_path(world: World, path: str, verb: str) -> TorchDoctorError:
    view, hints = world.view, []
    problem = (
        f"{path} does not exist" if path else "the path is empty, as if a variable were not set"
    )
    try:
        view.stat(path)
    except PermissionError:
        problem = f"this user may not open {path}"
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            problem = f"{path} cannot be opened: {error.strerror}"
    # "$R_LIBS/torch/lib" with a list in R_LIBS puts the ending on the last entry only.
    *firsts, last = path.split(":")
    ending = last[last.rfind("/torch") :] if "/torch" in last else ""
    guesses = [expand_home(world, guess) for guess in (*(f + ending for f in firsts), last)]
    existing = (view.absolute(guess) for guess in guesses if view.find(guess))
    meant = [install for guess in existing for install in at_path(world, guess)]
    if firsts:
        hints.append("It looks as if a variable such as R_LIBS holds a list of folders, not one.")
    elif re.match(r"/+torch(/|$)", path):
        hints.append(f"That is what $R_LIBS{path} becomes when R_LIBS is not set.")
        meant = default_installs(world) or in_customary_libraries(world)
        if not meant:
            hints.append("To find the install: Rscript -e 'find.package(\"torch\")'")
    elif path and "/" not in path and (program := next(on_path(world, path), None)):
        if verb == "preflight":
            hint = "To run it after the checks, put -- before it."
        else:
            hint = f"For the program of that name: torchdoctor {verb} {quote(program)}"
        return TorchDoctorError(problem, hint)
    for install in meant[: 1 if firsts else None] or default_installs(world):
        hints.append(f"Did you mean: torchdoctor {verb} {quote(install.root)}")
    if path == "torch" and not hints:
        hints.append(f"To have torch found for you, give no path: torchdoctor {verb}")
    return TorchDoctorError(problem, *hints)
