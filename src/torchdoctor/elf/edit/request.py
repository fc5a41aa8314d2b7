"""Edits that make no sense for a file, whichever engine would write them."""

import os

from torchdoctor.core import limits
from torchdoctor.core.changes import ElfEdit
from torchdoctor.elf import constants as c
from torchdoctor.elf.edit.patch import SenselessEdit
from torchdoctor.elf.image import ElfError, ElfImage
from torchdoctor.elf.linkage import Linkage, read_linkage

_LOADER_NAMES = ("ld-linux", "ld-musl", "ld64.so.", "ld.so.")


def check_request(image: ElfImage, edit: ElfEdit) -> None:
    """Raises SenselessEdit, or ElfError for a damaged file."""
    if image.header.e_type not in (c.ET_DYN, c.ET_EXEC) or not image.loads:
        raise SenselessEdit("is neither a shared library nor a program")
    if any(load.p_filesz and load.p_offset + load.p_filesz > image.size for load in image.loads):
        raise ElfError("ends before the end of its segments")
    _check_names(edit)

    before = read_linkage(image)
    after = before.after(edit)
    if after.interpreter != before.interpreter and before.interpreter is None:
        raise SenselessEdit("has no interpreter to replace: it is a library or a static program")
    if _searching(after) == _searching(before):
        return
    # These two relocate themselves, and abort at start-up if they find a search path.
    if (before.soname or "").startswith(_LOADER_NAMES):
        raise SenselessEdit("is the dynamic loader itself")
    if not image.dynamic or (before.flags_1 & c.DF_1_PIE and before.interpreter is None):
        raise SenselessEdit("is not dynamically linked, so it searches for no libraries")


def _searching(linkage: Linkage) -> object:
    return linkage.rpath, linkage.runpath, linkage.dependencies


def _check_names(edit: ElfEdit) -> None:
    path = edit.search_path.text if edit.search_path else ""
    interpreter = edit.interpreter or ""
    try:
        names = [os.fsencode(name) for name in (path, interpreter, *edit.add_needed)]
    except UnicodeEncodeError:
        raise SenselessEdit("cannot hold a name that the locale cannot encode") from None
    if any(0 in name for name in names):
        raise SenselessEdit("cannot hold a name with a NUL byte in it")
    if "" in edit.add_needed:
        raise SenselessEdit("cannot need a library with an empty name")
    if len(os.fsencode(interpreter)) >= limits.PATH_BYTES:
        raise SenselessEdit(
            f"cannot start with an interpreter name of {limits.PATH_BYTES} bytes or more"
        )
