"""Reads and writes a store's JSON files, and checks the type and range of each field.

Anyone who can write to the install can write these files.
"""

import json
import os
import re
import stat
from collections.abc import Callable
from typing import Any, TypeVar

from torchdoctor.core import limits
from torchdoctor.core.decoding import decode_text
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import command, size
from torchdoctor.repair.store.layout import Store

FORMAT = 2
T = TypeVar("T")


def encode(store: Store, **fields: object) -> bytes:
    data = json.dumps({"format": FORMAT, **fields}, indent=1).encode("ascii") + b"\n"
    if len(data) > limits.JOURNAL_BYTES:  # it could not be read back
        largest = size(limits.JOURNAL_BYTES)
        raise TorchDoctorError(
            f"nothing was changed: the journal of {store.home} would grow past {largest}",
            "Name smaller folders, or drop the backups of earlier runs: "
            + command("torchdoctor", "undo", "--forget", store.home),
        )
    return data


def read(store: Store, path: str, parse: Callable[[Any], T]) -> T | None:
    """None if there is no such file. `parse` raises ValueError for damage."""
    try:
        document = json.loads(decode_text(_content(path)))
        version = integer(document, "format", range(1, 2**31))
        if version > FORMAT:
            raise TorchDoctorError(
                f"{path} is in format {version}, and this torchdoctor reads up to format {FORMAT}",
                "A newer release wrote it. Run the command with that release.",
            )
        return parse(document)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise TorchDoctorError(
            f"{path} is damaged: {error}",
            "Restore it from a backup of yours if you can.",
            f"To keep the files as they are, with no undo: {command('rm', '-r', store.folder)}",
        ) from error


def field(item: Any, name: str, kind: type[T], default: T | None = None) -> T:
    value = item.get(name, default) if isinstance(item, dict) else None
    if type(value) is not kind:  # to isinstance, `true` is an int
        raise ValueError(f'"{name}" is missing or of the wrong type')
    return value


def integer(item: Any, name: str, allowed: range, default: int | None = None) -> int:
    if (value := field(item, name, int, default)) not in allowed:
        raise ValueError(f'"{name}" is out of range')
    return value


def word(item: Any, name: str, pattern: str, default: str | None = None) -> str:
    if not re.fullmatch(pattern, value := field(item, name, str, default)):
        raise ValueError(f'"{name}" is not what torchdoctor would write')
    return value


def as_path(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("a path is not text")
    if not 0 < len(os.fsencode(value)) < limits.PATH_BYTES:
        raise ValueError("a path is empty or too long")
    return value


def _content(path: str) -> bytes:
    info = os.lstat(path)
    if not stat.S_ISREG(info.st_mode):
        raise ValueError("it is not a regular file")
    if info.st_size > limits.JOURNAL_BYTES:
        raise ValueError(f"it is larger than {size(limits.JOURNAL_BYTES)}")
    with open(path, "rb") as file:
        # Its size now, since another run may have put a longer one in its place.
        return file.read(min(os.fstat(file.fileno()).st_size, limits.JOURNAL_BYTES))
