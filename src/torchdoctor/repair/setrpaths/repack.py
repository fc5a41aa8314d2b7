"""Writes a zip file again, with some members replaced."""

import copy
import os
import struct
import warnings
from collections.abc import Callable, Mapping
from typing import BinaryIO
from zipfile import ZipFile, ZipInfo

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.repair.copying import Progress
from torchdoctor.repair.setrpaths.zips import CHUNK

_UTF8_NAME, _ZIP64_FIELD = 0x800, 1


def repack(
    archive: ZipFile, destination: str, replacements: Mapping[ZipInfo, str], progress: Progress
) -> None:
    """Keeps the order, names, times, modes and comments. `replacements` name files."""
    members = archive.infolist()
    done, total = 0, sum(member.file_size for member in members)

    def advance(length: int) -> None:
        nonlocal done
        done += length
        progress(min(done, total - 1), total)

    with open(destination, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        _copy_prefix(archive, file)
        with ZipFile(file, "w") as result, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Duplicate name")
            result.comment = archive.comment
            for member in members:
                _copy_member(archive, member, replacements.get(member), result, advance)
    with ZipFile(destination) as written:
        if damaged := written.testzip():
            raise TorchDoctorError(f"{damaged} did not read back from the new {archive.filename}")
    progress(total, total)


def _copy_prefix(archive: ZipFile, file: BinaryIO) -> None:
    """A runnable jar starts with a script."""
    remaining = min(member.header_offset for member in archive.infolist())
    with open(str(archive.filename), "rb") as original:
        while remaining and (chunk := original.read(min(remaining, CHUNK))):
            remaining -= file.write(chunk)


def _copy_member(
    archive: ZipFile,
    member: ZipInfo,
    replacement: str | None,
    result: ZipFile,
    advance: Callable[[int], None],
) -> None:
    header = _Header.like(member)
    if replacement:
        header.file_size = os.path.getsize(replacement)
    with (
        open(replacement, "rb") if replacement else archive.open(member) as source,
        result.open(header, "w") as target,
    ):
        while chunk := source.read(CHUNK):
            advance(target.write(chunk))
    header.external_attr = member.external_attr  # zipfile fills in a missing mode


class _Header(ZipInfo):
    """Writes a name with the bytes that it had; zipfile would re-encode one that is not UTF-8."""

    encoding = "utf-8"

    @classmethod
    def like(cls, member: ZipInfo) -> "_Header":
        header = cls()
        for name in ZipInfo.__slots__:
            if hasattr(member, name):
                setattr(header, name, copy.copy(getattr(member, name)))
        header.extra = _without_zip64(member.extra)
        header.encoding = "utf-8" if member.flag_bits & _UTF8_NAME else "cp437"
        return header

    def _encodeFilenameFlags(self) -> tuple[bytes, int]:
        flag = _UTF8_NAME if self.encoding == "utf-8" else 0
        return self.orig_filename.encode(self.encoding), self.flag_bits & ~_UTF8_NAME | flag


def _without_zip64(extra: bytes) -> bytes:
    """That field holds the old sizes; zipfile adds a new one where it is needed."""
    kept = b""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        kept += extra[: 4 + length] if kind != _ZIP64_FIELD else b""
        extra = extra[4 + length :]
    return kept
