"""Reads rules/, which lies in the package, in a zipapp, or at the top of a checkout."""

import os
from functools import cache
from typing import Any

_LOADER: Any = __spec__.loader
ARCHIVE: str | None = getattr(_LOADER, "archive", None)  # The zipapp, if this is one.
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
FOLDER = f"{_PACKAGE}/rules"
if not (ARCHIVE or os.path.isdir(FOLDER)):
    FOLDER = os.path.normpath(f"{_PACKAGE}/../../rules")


@cache
def names(subfolder: str) -> list[str]:
    """Lists the files in one folder of the shipped rules, in no particular order."""
    folder = os.path.join(FOLDER, subfolder)
    if not ARCHIVE:
        return os.listdir(folder)
    members = _LOADER.get_data(f"{ARCHIVE}/members").decode().split("\n")
    places = (os.path.split(f"{ARCHIVE}/{member}") for member in members if "/rules/" in member)
    return [name for above, name in places if above == folder.rstrip("/")]


def read(relative: str) -> bytes:
    """Reads a shipped file, given its path below rules/."""
    return bytes(_LOADER.get_data(f"{FOLDER}/{relative}"))
