"""Describes what is at a path, in a form that can be written down and compared later."""

import hashlib
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Literal

from torchdoctor.core.values import frozen
from torchdoctor.store.layout import is_reachable, is_readable_file

_VERSION_FILES = ("DESCRIPTION", "build-version", "build-hash", "version.py")

DigestMethod = Literal["sha256", "crc32s"]

# SHA-256 takes longer than a copy does, and three times that on a CPU with no SHA instructions.
LARGE_FILE = 32 << 20
_BLOCK = 4 << 20  # The block size is part of the journal's format.
_PIECE = 1 << 20  # Larger pieces leave the CPU's cache, and smaller ones contend for the GIL.


@frozen
class PathState:
    """A state says what is at a path. Two states are equal when their content is.

    The kind `other` stands for a folder, a device, or a path whose folder cannot be reached.
    """

    kind: Literal["absent", "file", "link", "other"]
    size: int = 0
    digest: str = ""
    method: DigestMethod = "sha256"
    target: str = ""
    modified: int = field(default=0, compare=False)  # A file's time is in nanoseconds.
    # A link's owner and group are kept here, because a link has no backup to hold them.
    owner: int = field(default=-1, compare=False)
    group: int = field(default=-1, compare=False)


ABSENT = PathState("absent")

OTHER = PathState("other")


class Sha256:
    """This digest is the SHA-256 of a file, and can follow the file as it grows."""

    method: DigestMethod = "sha256"

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._length = 0

    def up_to(self, descriptor: int, end: int) -> str:
        """Returns the digest of the first `end` bytes, reading only what no earlier call has."""
        for piece in _pieces(descriptor, self._length, end):
            self._hash.update(piece)
            self._length += len(piece)
        return self._hash.hexdigest()


class Crc32s:
    """This digest is the SHA-256 of the big-endian CRC-32 of each block of a file."""

    method: DigestMethod = "crc32s"

    def __init__(self) -> None:
        self._sums: dict[int, int] = {}  # The keys are the offsets of blocks.

    def up_to(self, descriptor: int, end: int) -> str:
        """Returns the digest of a file of size `end`, reading only blocks with no known sum."""
        offsets = range(0, end, _BLOCK)
        # Reading from the back defeats read-ahead, so it is done only to meet a thread that is
        # working from the front in `block_by_block`.
        order = reversed(offsets) if self._sums else offsets
        sums = {offset: self._sum(descriptor, offset, end).to_bytes(4, "big") for offset in order}
        return hashlib.sha256(b"".join(sums[offset] for offset in offsets)).hexdigest()

    def block_by_block(self, descriptor: int) -> Iterator[int]:
        """Works out one block's sum for each item taken, so that `up_to` has less to read."""
        end = os.fstat(descriptor).st_size
        return (self._sum(descriptor, offset, end) for offset in range(0, end, _BLOCK))

    def for_copy(self, written: Sequence[range]) -> "Crc32s":
        """Starts the digest of a copy that differs only in `written`, with the other sums."""
        other = Crc32s()
        other._sums = {
            offset: crc
            for offset, crc in self._sums.copy().items()  # Another thread may be adding sums.
            if not any(span.start < offset + _BLOCK and offset < span.stop for span in written)
        }
        return other

    def _sum(self, descriptor: int, offset: int, end: int) -> int:
        if offset not in self._sums:
            crc = 0
            for piece in _pieces(descriptor, offset, min(offset + _BLOCK, end)):
                crc = zlib.crc32(piece, crc)
            self._sums[offset] = crc
        return self._sums[offset]


Digest = Sha256 | Crc32s


def state_of(path: str, method: DigestMethod = "sha256", likely: PathState = ABSENT) -> PathState:
    """Reads the state of a path.

    A file with the size and the time of `likely` is taken to be in that state, and is not read.
    """
    return state_with_digest(path, new_digest(method), likely)


def state_with_digest(path: str, digest: Digest, likely: PathState = ABSENT) -> PathState:
    """Reads a state as `state_of` does, with a digest that may know part of the file already."""
    if not is_reachable(path):
        return OTHER
    try:
        info = os.lstat(path)
    except FileNotFoundError:
        return ABSENT
    if stat.S_ISLNK(info.st_mode):
        return PathState("link", target=os.readlink(path), owner=info.st_uid, group=info.st_gid)
    if not stat.S_ISREG(info.st_mode):
        return OTHER
    if likely.kind == "file" and (likely.size, likely.modified) == (info.st_size, info.st_mtime_ns):
        return likely
    content = finish_digest(digest, path)
    return PathState("file", info.st_size, content, digest.method, modified=info.st_mtime_ns)


def is_in_state(path: str, state: PathState, *, quick: bool = False) -> bool:
    """Tells whether a path is in a state. With `quick`, a file's size and time are trusted."""
    return state_of(path, state.method, state if quick else ABSENT) == state


def stat_fingerprint(path: str) -> tuple[int, ...]:
    """Returns a cheap value that differs after anything has written to `path` or replaced it.

    Its first item is the inode.
    """
    try:
        info = os.lstat(path)
    except FileNotFoundError:
        return ()
    return info.st_ino, info.st_size, info.st_mtime_ns


def release_stamp(root: str) -> str:
    """Digests the version files at `root`, so that another release there can be noticed.

    The stamp is empty for a plain folder, which has no such files.
    """
    paths = [os.path.join(root, name) for name in _VERSION_FILES]
    digests = [digest_of(path) for path in paths if is_readable_file(path)]
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests else ""


def method_for(size: int) -> DigestMethod:
    """Chooses the digest for a file of that size: SHA-256, unless the file is large."""
    return "crc32s" if size >= LARGE_FILE else "sha256"


def new_digest(method: DigestMethod) -> Digest:
    """Starts a digest that has read nothing yet."""
    return Sha256() if method == "sha256" else Crc32s()


def digest_of(path: str, method: DigestMethod = "sha256") -> str:
    """Reads a whole file, and returns its digest in hexadecimal."""
    return finish_digest(new_digest(method), path)


def finish_digest(digest: Digest, path: str) -> str:
    """Reads what `digest` has not yet seen of a file, and returns the result in hexadecimal."""
    with open_descriptor(path) as descriptor:
        return digest.up_to(descriptor, os.fstat(descriptor).st_size)


@contextmanager
def open_descriptor(path: str) -> Iterator[int]:
    """Opens a file for reading, without blocking if a FIFO has been put in its place."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _pieces(descriptor: int, start: int, end: int) -> Iterator[memoryview]:
    """Yields a range of a file through one buffer, so each piece is overwritten by the next."""
    buffer = memoryview(bytearray(max(0, min(_PIECE, end - start))))
    while start < end and (length := os.preadv(descriptor, [buffer[: end - start]], start)):
        yield buffer[:length]
        start += length
