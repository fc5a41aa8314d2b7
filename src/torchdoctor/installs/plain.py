"""Libraries and programs that belong to no torch install."""

import contextlib
import os

from torchdoctor.core.names import looks_like_library
from torchdoctor.elf import constants as c
from torchdoctor.elf.identify import is_for_another_system, is_linker_script
from torchdoctor.elf.image import ElfError
from torchdoctor.installs.model import Install, World

_USUAL_SUBFOLDERS = ("lib", "lib64", "libs", "bin")


def single_file(path: str) -> Install:
    folder = os.path.dirname(path)
    return Install("plain", folder, path, folder, homes=(folder,), editable=(path,), files=(path,))


def folder_of_files(world: World, folder: str) -> Install | None:
    """What a folder holds, directly or in its usual subfolders. No tree is walked."""
    places = [folder, *(f"{folder}/{name}" for name in _USUAL_SUBFOLDERS)]
    files = elf_files(world, places) or foreign_files(world, places)
    if not files:
        return None
    lib_folder = os.path.dirname(files[0])
    return Install(
        "plain", folder, files[0], lib_folder, homes=(folder,), editable=(folder,), files=files
    )


def elf_files(world: World, folders: list[str]) -> tuple[str, ...]:
    """One name for each library or program, damaged ones included."""
    view = world.view
    paths = [os.path.join(folder, name) for folder in folders for name in view.names(folder)]
    chosen: dict[object, str] = {}
    for path in sorted(paths, key=view.is_link):
        file = view.find(path)
        if file and not file.is_folder and file.real_path not in chosen and is_code(world, path):
            chosen[file.real_path] = path
    return tuple(sorted(chosen.values()))


def foreign_files(world: World, folders: list[str]) -> tuple[str, ...]:
    """Libraries for macOS or Windows."""
    named = (f"{folder}/{name}" for folder in folders for name in world.view.names(folder))
    found = []
    for path in (path for path in named if path.endswith((".dylib", ".dll", ".pyd"))):
        with contextlib.suppress(OSError, ElfError):
            found += [path] * is_for_another_system(world.store.open(path).image.head)
    return tuple(found)


def is_code(world: World, path: str) -> bool:
    """A library or program, or a damaged file that is named like one."""
    is_named_so = looks_like_library(os.path.basename(path))
    try:
        image = world.store.open(path).image
        if not image.head.startswith(c.ELF_MAGIC):
            return is_named_so and not is_linker_script(image.head)
        dynamic = image.segment(c.PT_DYNAMIC)
        is_linked = image.header.e_type in (c.ET_DYN, c.ET_EXEC) and dynamic and dynamic.p_filesz
    except (OSError, ElfError):
        return is_named_so
    return bool(is_linked) or (is_named_so and not path.endswith(".debug"))
