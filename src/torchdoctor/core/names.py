"""What a library's file name says."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torchdoctor.core import limits

DRIVER = "libcuda.so.1"

# auditwheel and LibTorch write libfoo-1a2b3c4d.so.1; torchvision writes libfoo.1a2b3c4d.so.1.
_HASH = re.compile(r"(?:[-.][0-9a-f]{8}){1,8}(?=\.so(\.|$))")
_LIBRARY = re.compile(r".+\.so(\.\d[\w.]*)?")


def without_hash(name: str) -> str:
    return _HASH.sub("", name)


def stem(name: str) -> str:
    """libcudart, for libcudart-09529672.so.12."""
    return without_hash(name).partition(".so")[0]


def major(name: str) -> str:
    """12, for libcudart.so.12.6.77; empty if the name has no version."""
    return name.partition(".so.")[2].partition(".")[0]


def looks_like_library(name: str) -> bool:
    return len(name) <= limits.FILE_NAME_BYTES and _LIBRARY.fullmatch(name) is not None


def matches(name: str, pattern: str) -> bool:
    """As fnmatchcase, but with no regular expression to compile where `*` is the only wildcard."""
    if "?" in pattern or "[" in pattern:
        start = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        return name.startswith(start) and fnmatchcase(name, pattern)
    first, star, rest = pattern.partition("*")
    if not (star and name.startswith(first)):
        return not star and name == pattern
    *middle, last = rest.split("*")
    at = len(first)
    for piece in middle:
        if (at := name.find(piece, at)) < 0:
            return False
        at += len(piece)
    return name.endswith(last, at)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key that puts 12.10 after 12.9."""
    return [(int(number or 0), rest) for number, rest in re.findall(r"(\d{0,18})(\D*)", text)]
