"""Reads a zip file that may be hostile, and writes it again with some members replaced.

No member's name is ever used as a path on the disk.
"""

import copy
import os
import shutil
import stat
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import size

# Real wheels unpack to a few times their size. Small files of padding do much better.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 64 << 20
CHUNK = 1 << 20
_ENCRYPTED, _UTF8_NAME, _ZIP64_FIELD = 0x1, 0x800, 1
_BY_HAND = "If you trust it, unpack it, run setrpaths on the folder, and pack it again."


@contextmanager
def opened(path: str) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            _check(path, archive)
            yield archive
    except (BadZipFile, zlib.error, EOFError, UnicodeError, NotImplementedError) as error:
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


def repack(
    archive: ZipFile,
    destination: str,
    replacements: Mapping[ZipInfo, str],
    progress: Callable[[int, int], None],
) -> None:
    """Keeps the order, names, times, modes and comments. `replacements` name files."""
    members = archive.infolist()
    done, total = 0, sum(member.file_size for member in members)
    with open(destination, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        with open(str(archive.filename), "rb") as original:  # a runnable jar starts with a script
            remaining = min(member.header_offset for member in members)
            while remaining and (chunk := original.read(min(remaining, CHUNK))):
                remaining -= file.write(chunk)
        with ZipFile(file, "w") as result, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Duplicate name")
            result.comment = archive.comment
            for member in members:
                new, header = replacements.get(member), _Header.like(member)
                header.file_size = os.path.getsize(new) if new else member.file_size
                with (
                    open(new, "rb") if new else archive.open(member) as source,
                    result.open(header, "w") as target,
                ):
                    while chunk := source.read(CHUNK):
                        done += target.write(chunk)
                        progress(min(done, total - 1), total)
                header.external_attr = member.external_attr  # zipfile fills in a missing mode
        file.flush()
        os.fsync(file.fileno())
    with ZipFile(destination) as written:
        if damaged := written.testzip():
            raise TorchDoctorError(f"{damaged} did not read back from the new {archive.filename}")
    progress(total, total)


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
        return self.orig_filename.encode(self.encoding), self.flag_bits | flag


def _without_zip64(extra: bytes) -> bytes:
    """That field holds the old sizes; zipfile adds a new one where it is needed."""
    kept = b""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        kept += extra[: 4 + length] if kind != _ZIP64_FIELD else b""
        extra = extra[4 + length :]
    return kept


def _check(path: str, archive: ZipFile) -> None:
    packed = os.path.getsize(path)
    for member in archive.infolist():
        name = member.filename
        if name.startswith(("/", "\\")) or ".." in name.replace("\\", "/").split("/"):
            problem = "would be unpacked outside the archive's folder"
        elif member.flag_bits & _ENCRYPTED:
            problem = "is encrypted"
        elif member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            problem = "is not compressed with deflate"  # zipfile puts no bound on the others
        elif not 0 <= member.header_offset < packed:
            problem = "lies outside the file"
        else:
            continue
        raise TorchDoctorError(f"refusing {path}: its member {name} {problem}", _BY_HAND)
    # zipfile stops at the declared size, so the sum is a true bound even if members overlap.
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * packed):
        raise TorchDoctorError(
            f"refusing {path}: its {size(packed)} would unpack to {size(unpacked)}, "
            "like a zip bomb",
            _BY_HAND,
        )
