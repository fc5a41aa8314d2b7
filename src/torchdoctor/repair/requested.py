"""The edits that the user named, once they have passed their checks."""

from collections.abc import Sequence

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen
from torchdoctor.elf.image import ElfError
from torchdoctor.installs.model import World
from torchdoctor.repair.entries import is_origin_relative
from torchdoctor.repair.folders import check_added_folder


@frozen
class Edits:
    add: tuple[str, ...] = ()  # absolute, or starting with $ORIGIN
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
    loader = None if interpreter is None else _checked_interpreter(world, interpreter, force)
    return Edits(_checked_folders(world, add, force), tuple(remove), loader, clear_stack, force)


def _checked_folders(world: World, folders: Sequence[str], force: bool) -> tuple[str, ...]:
    entries = []
    for folder in folders:
        if not force or not folder or ":" in folder:  # those two cannot be written as asked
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
