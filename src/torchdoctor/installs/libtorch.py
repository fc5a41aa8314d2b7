"""LibTorch trees, and the C++ programs that are built against them."""

import os

from torchdoctor.core.filesystem import FileView
from torchdoctor.elf.file import ElfFile
from torchdoctor.installs.build_info import build_version, cuda_major
from torchdoctor.installs.model import Install, World
from torchdoctor.loader.process import Process
from torchdoctor.loader.start import start

_CORE = ("libtorch.so", "libtorch_cpu.so", "libc10.so")


def links_to_torch(elf: ElfFile) -> bool:
    return any(is_torch_library(os.path.basename(name)) for name in elf.linkage.needed)


def is_torch_library(name: str) -> bool:
    return name.startswith(("libtorch.", "libtorch_", "libc10.", "libc10_"))


def is_dedicated(view: FileView, root: str) -> bool:
    """Whether a tree holds only LibTorch, unlike a conda prefix or /usr."""
    is_named_so = "torch" in os.path.basename(root).lower()
    return view.is_file(f"{root}/build-version") or (
        is_named_so and not view.find(f"{root}/conda-meta")
    )


def recognise(world: World, root: str, named: str) -> Install | None:
    view, lib_folder = world.view, f"{root}/lib"
    if not any(view.find(f"{lib_folder}/{name}") for name in _CORE[:2]):
        return None
    dedicated = is_dedicated(view, root)
    if not (dedicated or named in (root, lib_folder) or is_torch_library(os.path.basename(named))):
        return None
    version, cuda = build_version(view, root)
    own = filter(is_torch_library, view.names(lib_folder))
    return Install(
        kind="libtorch",
        root=root,
        main=f"{lib_folder}/libtorch.so",
        lib_folder=lib_folder,
        version=version,
        libtorch=version,
        cuda=cuda or cuda_major(world.store, lib_folder),
        homes=(root,),
        editable=(root,) if dedicated else tuple(f"{lib_folder}/{name}" for name in own),
    )


def program(world: World, path: str) -> Install | None:
    """A program that needs LibTorch, directly or through a library of its own."""
    process, view = start(world.system, path, world.env, binds=False), world.view
    objects = process.objects if isinstance(process, Process) else []
    if not any(map(links_to_torch, [world.store.open(path), *(o.elf for o in objects)])):
        return None
    folder = os.path.dirname(path)
    found = next((view.absolute(o.path) for o in objects if o.file_name in _CORE), None)
    tree = recognise(world, os.path.dirname(os.path.dirname(found)), found) if found else None
    if tree is None:
        lib_folder = os.path.dirname(found or path)
        return Install("libtorch", folder, path, lib_folder, is_program=True, editable=(path,))
    # A Python package's libraries are not this program's to change.
    is_own = is_dedicated(view, tree.root) and not view.is_file(f"{tree.root}/__init__.py")
    return Install(
        kind="libtorch",
        root=tree.root,
        main=path,
        lib_folder=tree.lib_folder,
        version=tree.version,
        libtorch=tree.version,
        cuda=tree.cuda,
        is_program=True,
        homes=tree.homes,
        editable=(path, *(tree.editable if is_own else ())),
    )
