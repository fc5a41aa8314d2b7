"""Reads what torch's libraries say of their own build, whichever kind of install holds them."""

import os
import re
from collections.abc import Iterable, Iterator

from torchdoctor.core.names import is_torch_library, major, stem
from torchdoctor.elf.file import ElfFile, ElfStore
from torchdoctor.elf.mangling import string_abi
from torchdoctor.fs.view import FileView
from torchdoctor.loader.objects import LoadedObject


def links_to_torch(elf: ElfFile) -> bool:
    """Tells whether a file names one of torch's libraries as a direct dependency."""
    return any(is_torch_library(os.path.basename(name)) for name in elf.linkage.needed)


def needs_first(store: ElfStore, paths: Iterable[str]) -> Iterator[str]:
    """Orders some libraries so that each comes after those among them that it needs."""
    linkages = {path: elf.linkage if (elf := store.find(path)) else None for path in paths}
    while linkages:
        waiting = {os.path.basename(path) for path in linkages}
        waiting |= {each.soname for each in linkages.values() if each and each.soname}
        ready = [p for p, each in linkages.items() if not each or waiting.isdisjoint(each.needed)]
        for path in ready or list(linkages):  # Libraries that need each other have no order.
            del linkages[path]
            yield path


def build_version(view: FileView, root: str) -> tuple[str | None, str | None]:
    """Reads LibTorch's version and its CUDA version, from text such as `2.7.1+cu126`."""
    text = view.text(f"{root}/build-version") or ""
    match = re.match(r"\s*([0-9][\w.]{0,99})(?:\+cu([0-9]{1,3})([0-9])\b)?", text)
    if match is None:
        return _header_version(view, root), None
    return match[1], f"{match[2]}.{match[3]}" if match[2] else None


def torch_release(view: FileView, lib_folder: str) -> str | None:
    """Reads the release of the torch libraries in a folder, as their tree or package states it."""
    root = os.path.dirname(lib_folder)
    stated = re.search(r"__version__ = .([0-9][0-9.]{0,30})", view.text(f"{root}/version.py") or "")
    listed = view.glob(root, "conda-meta/libtorch-[0-9]*.json")
    by_conda = (os.path.basename(path).split("-")[1] for path in listed)
    return stated[1] if stated else build_version(view, root)[0] or next(by_conda, None)


def cuda_major(store: ElfStore, lib_folder: str) -> str | None:
    """Reads CUDA's major version from the libcudart that torch's libraries need."""
    for name in ("liblantern.so", "libc10_cuda.so", "libtorch_cuda.so"):
        elf = store.find(f"{lib_folder}/{name}")
        for needed in elf.linkage.needed if elf else ():
            if stem(needed) == "libcudart" and re.fullmatch("[0-9]{1,4}", major(needed)):
                return major(needed)
    return None


def uses_cxx11_abi(objects: tuple[LoadedObject, ...]) -> bool | None:
    """Tells which std::string the loaded torch was compiled with, where its symbols show it."""
    c10 = next((loaded for loaded in objects if loaded.file_name == "libc10.so"), None)
    return string_abi(c10.elf, b"_ZN3c10") if c10 else None


def _header_version(view: FileView, root: str) -> str | None:
    text = view.text(f"{root}/share/cmake/Torch/TorchConfigVersion.cmake") or ""
    match = re.search(r'PACKAGE_VERSION "([\w.]{1,100})"', text)
    return match[1] if match else None
