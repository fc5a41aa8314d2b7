"""Says what a file is when it is not ELF."""

import re

_MACH_O, _WINDOWS = "a macOS library (Mach-O)", "a Windows library (DLL)"
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the library itself",
    b"\xcf\xfa\xed\xfe": _MACH_O,
    b"\xce\xfa\xed\xfe": _MACH_O,
    b"\xca\xfe\xba\xbe": _MACH_O,  # for several architectures
    b"\xca\xfe\xba\xbf": _MACH_O,
    b"MZ": _WINDOWS,
    b"!<arch>\n": "a static library",
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "a gzip file",
    b"#!": "a script",
}
_LINKER_SCRIPT = re.compile(rb"\A/\* GNU ld script|^[ \t]*(INPUT|GROUP|OUTPUT_FORMAT)\s*\(", re.M)
_LINK_AS_TEXT = re.compile(rb"[\w./+-]+\.so[\w.]*\r?\n?")


def is_for_another_system(head: bytes) -> bool:
    return describe_content(head) in (_MACH_O, _WINDOWS)


def is_linker_script(head: bytes) -> bool:
    return b"\0" not in head and _LINKER_SCRIPT.search(head) is not None


def flattened_link(head: bytes) -> str | None:
    """The target of a symlink that an unzip program or a copy turned into a text file."""
    return head.decode().strip() if _LINK_AS_TEXT.fullmatch(head) else None


def describe_content(head: bytes) -> str:
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            return description
    if target := flattened_link(head):
        return f"a symlink to {target} that was unpacked as a text file"
    if is_linker_script(head):
        return "a linker script, which only a compiler can use"
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "a web page, probably the error message of a failed download"
    if not any(head):
        return "filled with zeros"
    return "not an ELF file" if b"\0" in head else "a text file"
