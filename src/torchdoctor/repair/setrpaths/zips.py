"""Reads a zip file that may be hostile.

No member's name is ever used as a path on the disk.
"""

import io
import os
import shutil
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from torchdoctor.core import limits
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import size

CHUNK = 1 << 20
_ENCRYPTED = 0x1
_LOCAL_HEADER_BYTES = 30
_DAMAGE = (BadZipFile, zlib.error, struct.error, EOFError, UnicodeError, NotImplementedError)
_BY_HAND = "If you trust it, unpack it, run setrpaths on the folder, and pack it again."


class _Source(io.BufferedReader):
    """zipfile reads the list of members in one piece, and then makes an object of each."""

    def read(self, length: int | None = -1) -> bytes:
        if length and length > limits.ZIP_DIRECTORY_BYTES:
            raise BadZipFile(f"its list of members takes {size(length)}")
        return super().read(length)


@contextmanager
def opened(path: str) -> Iterator[ZipFile]:
    try:
        with _Source(io.FileIO(path)) as file, ZipFile(file) as archive:
            _check(path, archive)
            yield archive
    except _DAMAGE as error:
        reason = str(error) or "it is cut short"
        raise TorchDoctorError(
            f"{path} is not a readable zip archive: {reason}", "Download or build it again."
        ) from error


def is_regular(member: ZipInfo) -> bool:
    kind = stat.S_IFMT(member.external_attr >> 16)
    return kind in (0, stat.S_IFREG) and not member.filename.endswith("/")


def extract(archive: ZipFile, member: ZipInfo, destination: str) -> None:
    with archive.open(member) as source, open(destination, "xb") as file:
        shutil.copyfileobj(source, file, CHUNK)


def _check(path: str, archive: ZipFile) -> None:
    packed = end = os.path.getsize(path)
    for member in sorted(archive.infolist(), key=lambda member: -member.header_offset):
        if problem := _problem(member, end):
            message = f"refusing {path}: its member {member.filename} {problem}"
            raise TorchDoctorError(message, _BY_HAND)
        end = member.header_offset
    # zipfile stops at the declared size, so the sum is a true bound.
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(limits.ZIP_SMALL_BYTES, limits.ZIP_EXPANSION * packed):
        raise TorchDoctorError(
            f"refusing {path}: its {size(packed)} would unpack to {size(unpacked)}, "
            "like a zip bomb",
            _BY_HAND,
        )


def _problem(member: ZipInfo, end: int) -> str | None:
    """`end` is where the next member starts."""
    name = member.filename.replace("\\", "/")
    if name.startswith("/") or ".." in name.split("/"):
        return "would be unpacked outside the archive's folder"
    if member.flag_bits & _ENCRYPTED:
        return "is encrypted"
    if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        return "is not compressed with deflate"  # zipfile puts no bound on the others
    if not 0 <= member.header_offset <= end - _LOCAL_HEADER_BYTES - member.compress_size:
        return "overlaps another, or lies outside the file"
    return None
