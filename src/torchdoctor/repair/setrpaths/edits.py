"""Decides what one ELF file should say afterwards."""

import os

from torchdoctor.core.changes import ElfEdit, SearchPath, entry_key
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.file import ElfFile
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.linkage import Linkage
from torchdoctor.repair.setrpaths.request import Prefix, Request


@frozen
class _Loader:
    name: str
    standard_folder: str
    lsb_name: str

    def is_standard(self, interpreter: str) -> bool:
        return interpreter.startswith(f"{self.standard_folder}/{self.name}")

    def is_kin(self, interpreter: str) -> bool:
        return self.name in interpreter or self.lsb_name in interpreter


_LOADERS = {
    c.EM_X86_64: _Loader("ld-linux-x86-64.so.2", "/lib64", "ld-lsb-x86-64.so.3"),
    c.EM_AARCH64: _Loader("ld-linux-aarch64.so.1", "/lib", "ld-lsb-aarch64.so.3"),
}


@frozen
class Decision:
    edit: ElfEdit | None = None
    skipped: str | None = None  # why a file that one might expect to change does not
    is_damaged: bool = False


def decide(elf: ElfFile, request: Request) -> Decision:
    try:
        header, layout = elf.image.header, elf.image.layout
        if header.e_type not in (c.ET_DYN, c.ET_EXEC):
            return Decision()
        linkage = elf.linkage
    except ElfError as error:
        return Decision(skipped=f"it {error}", is_damaged=True)
    # A loader or a static program needs nothing, and glibc's abort if they find an RPATH.
    if not elf.image.dynamic or not (linkage.interpreter or linkage.needed):
        return Decision()
    loader = _LOADERS.get(header.e_machine)
    if loader is None or (layout.bits, layout.order) != (64, "little"):
        return Decision(skipped=f"it is for {layout.bits}-bit {elf.machine}")
    interpreter = None
    if linkage.interpreter and request.prefix:
        wanted = _prefix_loader(request.prefix, loader, request.force)
        if wanted is None and _has_some_loader(request.prefix):
            return Decision(skipped=f"it is for {elf.machine}, and the software stack is not")
        if linkage.interpreter != wanted:
            if reason := _why_kept(linkage.interpreter, loader, request):
                return Decision(skipped=reason)
            interpreter = wanted or _no_loader(request.prefix, loader)
    edit = ElfEdit(_search_path(linkage, request), interpreter=interpreter)
    return Decision(edit if linkage.after(edit) != linkage else None)


def _search_path(linkage: Linkage, request: Request) -> SearchPath | None:
    front: dict[str, str] = {}
    for entry in (*request.folders, *(["$ORIGIN"] if request.add_origin else [])):
        front.setdefault(entry_key(entry), entry)
    old = linkage.search_path.entries
    entries = (*front.values(), *(entry for entry in old if entry_key(entry) not in front))
    if entries == old and not request.folders:  # the original leaves even the tag alone
        return None
    return SearchPath("rpath", entries)


def _why_kept(interpreter: str, loader: _Loader, request: Request) -> str | None:
    if not loader.is_kin(interpreter):
        return f"its interpreter, {interpreter}, is not glibc's"
    if not (request.any_interpreter or loader.is_standard(interpreter)):
        return f"its interpreter is {interpreter}; --any_interpreter would replace that"
    return None


def _places(prefix: Prefix, loader: _Loader) -> list[str]:
    return [os.path.join(prefix.root, folder, loader.name) for folder in prefix.loader_folders]


def _prefix_loader(prefix: Prefix, loader: _Loader, force: bool) -> str | None:
    places = _places(prefix, loader)
    assumed = places[0] if force and not _has_some_loader(prefix) else None
    return next(filter(os.path.isfile, places), assumed)


def _has_some_loader(prefix: Prefix) -> bool:
    return any(os.path.isfile(p) for loader in _LOADERS.values() for p in _places(prefix, loader))


def _no_loader(prefix: Prefix, loader: _Loader) -> str:
    raise TorchDoctorError(
        f"{prefix.variable} is {prefix.root}, but there is no {_places(prefix, loader)[0]}, "
        "and a program pointed at it would not start",
        f"Load the software stack's module, or unset {prefix.variable} to keep the interpreters.",
        "To write that path anyway, use --force.",
    )
