"""Holds the edits that the user named, and the checks that they have to pass."""

import os
import re
from collections.abc import Mapping, Sequence

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.names import names_stubs
from torchdoctor.core.values import frozen
from torchdoctor.elf.image import ElfError
from torchdoctor.fs.view import FileView
from torchdoctor.installs.world import World
from torchdoctor.repair.scope import is_origin_relative

_FORCE = "To add it anyway, use --force."
# This is left of "$SOME_ROOT/lib64" and its kin when the variable is not set.
_REMAINDER = re.compile(r"/+(lib|lib64|extras|targets|nvvm|compat)(/|$)")


@frozen
class Edits:
    """The user asked `fix` for these edits. The value is false if none was named."""

    add: tuple[str, ...] = ()  # Folders that are absolute, or start with $ORIGIN.
    remove: tuple[str, ...] = ()
    interpreter: str | None = None
    clear_stack: bool = False
    force: bool = False

    def __bool__(self) -> bool:
        return bool(self.add or self.remove or self.interpreter or self.clear_stack)


def checked_edits(
    world: World,
    *,
    add: Sequence[str],
    remove: Sequence[str],
    interpreter: str | None,
    clear_stack: bool,
    force: bool,
) -> Edits:
    """Makes the edits' paths absolute, and refuses a folder or a loader that looks wrong."""
    loader = None if interpreter is None else _checked_interpreter(world, interpreter, force)
    return Edits(_checked_folders(world, add, force), tuple(remove), loader, clear_stack, force)


def check_added_folder(view: FileView, folder: str, env: Mapping[str, str]) -> None:
    """Refuses a folder that should not go on a search path, and says what may have gone wrong."""
    if not folder:
        raise TorchDoctorError(
            "the folder to add is empty, which the loader reads as the working directory",
            *_unset_variable_hints(env),
        )
    if ":" in folder:
        raise TorchDoctorError(
            f"{folder} contains a colon, which the loader reads as the end of a folder's name",
            "Name each folder by itself, or add a symlink to it that has no colon.",
        )
    if re.fullmatch(r"/+lib(64)?/*", folder):
        name = folder.strip("/")
        raise TorchDoctorError(
            f"will not add {folder}: that is what $EBROOTCUDACORE/{name} becomes when the "
            "module is not loaded",
            *_unset_variable_hints(env),
            _FORCE,
        )
    relative = is_origin_relative(folder)
    for spelling in [folder] if relative else [folder, view.real(folder)]:
        if names_stubs(spelling):
            place = "it is" if spelling == folder else f"it leads to {spelling},"
            raise TorchDoctorError(
                f"will not add {folder}: {place} a folder of stubs, which are for linking only "
                "and would hide the real GPU driver",
                "Add the toolkit's own lib or lib64 folder instead.",
                _FORCE,
            )
    if relative or view.is_folder(folder):
        return
    if view.find(folder):
        raise TorchDoctorError(
            f"will not add {folder}: it is not a folder",
            f"Add the folder that holds it: {os.path.dirname(view.absolute(folder))}",
        )
    hints = _unset_variable_hints(env) if _REMAINDER.match(folder) else []
    if "$" in folder:
        hints = ["The shell did not expand the variable in it: use double quotes, not single."]
    raise TorchDoctorError(f"will not add {folder}: there is no such folder", *hints, _FORCE)


def _checked_folders(world: World, folders: Sequence[str], force: bool) -> tuple[str, ...]:
    entries = []
    for folder in folders:
        # Even --force cannot write an empty folder, or one with a colon, as it was asked.
        if not force or not folder or ":" in folder:
            check_added_folder(world.view, folder, world.env)
        entries.append(folder if is_origin_relative(folder) else world.view.absolute(folder))
    return tuple(dict.fromkeys(entries))


def _checked_interpreter(world: World, path: str, force: bool) -> str:
    path = world.view.absolute(path)
    try:
        build = world.system.build(path)
        is_loader = build.is_musl or bool(build.is_glibc and build.cache_file)
    except (OSError, ElfError):
        is_loader = False
    if not (is_loader or force):
        problem = "is not a dynamic loader" if world.view.find(path) else "does not exist"
        raise TorchDoctorError(
            f"will not make {path} the interpreter: it {problem}", "To set it anyway, use --force."
        )
    return path


def _unset_variable_hints(env: Mapping[str, str]) -> list[str]:
    if root := env.get("EBROOTCUDACORE"):
        return [
            f"EBROOTCUDACORE is {root} now. Check the spelling of the variable that you used,",
            "and that `module load cuda` came before the shell expanded it.",
        ]
    return ["If you used a module's variable, load the module first: module load cuda"]
