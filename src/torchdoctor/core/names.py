"""What a library's file name says."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# auditwheel and LibTorch write libfoo-1a2b3c4d.so.1; torchvision writes libfoo.1a2b3c4d.so.1.
_HASH = re.compile(r"(?:[-.][0-9a-f]{8})+(?=\.so(\.|$))")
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
    return _LIBRARY.fullmatch(name) is not None


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    # Most patterns fail on their literal start, which is far cheaper than compiling them.
    starts = ((re.split(r"[*?[]", pattern, maxsplit=1)[0], pattern) for pattern in patterns)
    return any(name.startswith(start) and fnmatchcase(name, pattern) for start, pattern in starts)


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key that puts 12.10 after 12.9."""
    return [(int(number or 0), rest) for number, rest in re.findall(r"(\d{0,18})(\D*)", text)]
