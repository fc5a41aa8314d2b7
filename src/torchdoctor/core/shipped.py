"""The files in rules/, which lie in the package, in a zipapp, or at the top of a checkout."""

import os
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zipfile import ZipFile

ARCHIVE: str | None = getattr(__spec__.loader, "archive", None)  # the zipapp, if this is one
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
FOLDER = f"{_PACKAGE}/rules"
if not (ARCHIVE or os.path.isdir(FOLDER)):
    FOLDER = os.path.normpath(f"{_PACKAGE}/../../rules")


@cache
def names(subfolder: str) -> list[str]:
    folder = os.path.join(FOLDER, subfolder, "")
    if not ARCHIVE:
        return os.listdir(folder)
    paths = (f"{ARCHIVE}/{member}" for member in _archive().namelist())
    return [os.path.basename(path) for path in paths if os.path.dirname(path) + "/" == folder]


def read(relative: str) -> bytes:
    path = f"{FOLDER}/{relative}"
    if ARCHIVE:
        return _archive().read(path.removeprefix(f"{ARCHIVE}/"))
    with open(path, "rb") as file:
        return file.read()


@cache
def _archive() -> "ZipFile":
    from zipfile import ZipFile

    return ZipFile(ARCHIVE or "")
