"""libstdc++ has two kinds of std::string, and a function's mangled name says which it takes."""

import re
from collections.abc import Iterator

from torchdoctor.elf.file import ElfFile
from torchdoctor.elf.image import ElfError

_OLD_STRING = b"Ss"
_RETURNS_NEW_STRING = b"B5cxx11"  # a return type is not mangled, so it leaves this tag instead
_LENGTH = re.compile(rb"\d{1,6}")


def uses_new_string(mangled: bytes) -> bool:
    return b"cxx11" in mangled


def string_abi(elf: ElfFile, prefix: bytes) -> bool | None:
    """Whether a file's functions that start with `prefix` use the new string, if they tell."""
    has_old_string = False
    for name in _exports(elf, prefix):
        if uses_new_string(name):
            return True
        has_old_string = has_old_string or _OLD_STRING in name
    return False if has_old_string else None


def has_other_string_abi(elf: ElfFile, mangled: bytes) -> bool:
    """Whether a file has the same function, with the other kind of string."""
    start = _qualified_name(mangled)
    for namesake in _exports(elf, start) if start else ():
        old, new = sorted([mangled, namesake], key=uses_new_string)
        has_string = _OLD_STRING in old[len(start) :] or _RETURNS_NEW_STRING in new
        if has_string and uses_new_string(new) and not uses_new_string(old):
            return True
    return False


def _exports(elf: ElfFile, prefix: bytes) -> Iterator[bytes]:
    try:
        yield from elf.symbols.hashed_names(prefix)
    except ElfError:
        return


def _qualified_name(mangled: bytes) -> bytes:
    """The start of a mangled name, up to where its parameters or template arguments begin."""
    prefix = re.match(rb"_ZN?K?", mangled)
    at = prefix.end() if prefix else 0
    while prefix and (length := _LENGTH.match(mangled, at)):
        at = length.end() + int(length.group())
    return mangled[:at] if prefix and at > prefix.end() else b""
