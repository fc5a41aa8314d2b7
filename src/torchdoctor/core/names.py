"""Reads what a library's file name says: its stem, its version and whether it is torch's."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from torchdoctor.core import limits

DRIVER = "libcuda.so.1"

# auditwheel and LibTorch write libfoo-1a2b3c4d.so.1; torchvision writes libfoo.1a2b3c4d.so.1.
_HASH = re.compile(r"(?:[-.][0-9a-f]{8}){1,8}(?=\.so(\.|$))")
_LIBRARY = re.compile(r".+\.so(\.\d[\w.]*)?")


@lru_cache(maxsize=4096)  # Each check asks about every library.
def without_hash(name: str) -> str:
    """Removes the hash that a wheel or LibTorch adds to the name of a bundled library."""
    return _HASH.sub("", name)


def stem(name: str) -> str:
    """Gives a name without hash or suffix: libcudart, for libcudart-09529672.so.12."""
    return without_hash(name).partition(".so")[0]


def major(name: str) -> str:
    """Gives a name's major version: 12 for libcudart.so.12.6.77, or "" if it has none."""
    return name.partition(".so.")[2].partition(".")[0]


def looks_like_library(name: str) -> bool:
    """Tells whether a file's name ends in .so, with or without a version after it."""
    return len(name) <= limits.FILE_NAME_BYTES and _LIBRARY.fullmatch(name) is not None


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Asks `fnmatch` about each pattern whose plain text is in the name.

    It compiles a regular expression for each pattern that it sees, and the tables have hundreds.
    """
    return any(
        (text := _longest_plain_text(pattern)) in name
        and (name.startswith(text) if pattern == f"{text}*" else fnmatchcase(name, pattern))
        for pattern in patterns
    )


@lru_cache(maxsize=4096)
def _longest_plain_text(pattern: str) -> str:
    return max(re.split(r"[*?]", pattern.partition("[")[0]), key=len)


def is_torch_library(name: str) -> bool:
    """Tells whether a file's name is that of libtorch, libc10 or one of their parts."""
    return name.startswith(("libtorch.", "libtorch_", "libc10.", "libc10_"))


def names_stubs(*spellings: str) -> bool:
    """Tells whether any spelling of a path goes through a folder of stubs, as CUDA has."""
    return any("stubs" in spelling.split("/") for spelling in spellings)
