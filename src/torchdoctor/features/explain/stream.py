"""Reads a log in pieces of bounded size, unpacked and in an encoding where ASCII is ASCII."""

import codecs
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import command

PIECE_BYTES = 1 << 20
MARGIN_BYTES = 1 << 14
_GZIP = b"\x1f\x8b"
_UNPACKERS = {
    b"\xfd7zXZ\0": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"PK\3\4": "funzip",
    **{b"BZh%d1AY&SY" % level: "bzcat" for level in range(1, 10)},
}


class CutShort(Exception):
    """The rest of the log cannot be read. The pieces that came before are good."""


class LogWindow(NamedTuple):
    """A window covers `data[start:end]`. Its margins hold what lies across those borders."""

    data: bytes
    start: int
    end: int
    first_line: int


def pieces(file: BinaryIO, name: str, size: int) -> Iterator[bytes]:
    """Yields a log's bytes, undoing gzip and UTF-16. It refuses other archives and ELF files."""
    head, stream = _peeked(_read(file, size))
    for magic, tool in _UNPACKERS.items():
        if head.startswith(magic):
            raise TorchDoctorError(
                f"cannot read {name}: it is compressed, and not with gzip",
                f"{command(tool, name)} | torchdoctor explain --log -",
            )
    if head.startswith(_GZIP):
        head, stream = _peeked(_unzipped(stream, size))
    if head.startswith(b"\x7fELF"):  # A binary may well hold the messages that it can print.
        hint = command("torchdoctor", "scan", name)
        raise TorchDoctorError(f"{name} is a library or a program, not a log", hint)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        stream = (text.encode() for text in codecs.iterdecode(stream, "utf-16", "replace"))
    yield from stream


def windows(stream: Iterable[bytes], size: int) -> Iterator[LogWindow]:
    """Regroups a log's pieces into overlapping windows, so that no message is cut in two."""
    data, start, line = b"", 0, 1
    try:
        for piece in stream:
            data += piece
            if (end := len(data) - MARGIN_BYTES) - start >= size // 2:
                yield LogWindow(data, start, end, line)
                dropped = max(end - MARGIN_BYTES, 0)
                line += data.count(b"\n", 0, dropped)
                data, start = data[dropped:], end - dropped
    except CutShort:
        yield LogWindow(data, start, len(data), line)
        raise
    yield LogWindow(data, start, len(data), line)


def _read(file: BinaryIO, size: int) -> Iterator[bytes]:
    try:
        while piece := file.read(size):
            yield piece
            if file.isatty() and len(piece) < size:  # Reading on would take a second Ctrl-D.
                return
    except OSError as error:
        raise CutShort(error.strerror or "it cannot be read") from error


def _peeked(stream: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    while len(head) < 16 and (piece := next(stream, None)) is not None:
        head += piece
    return head, itertools.chain([head], stream)


def _unzipped(stream: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Unpacks gzip data. Several members, as `gzip >>` leaves them, count as one log."""
    member = None
    for piece in stream:
        rest = piece
        while rest := rest if member else rest.lstrip(b"\0"):
            member = member or zlib.decompressobj(wbits=31)
            try:
                yield member.decompress(rest, size)
            except zlib.error as error:
                raise CutShort("its gzip data is damaged") from error
            rest = member.unused_data if member.eof else member.unconsumed_tail
            member = None if member.eof else member
    if member:
        raise CutShort("its gzip data ends too soon")
