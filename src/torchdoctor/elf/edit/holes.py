"""The parts of a sparse file that hold data."""

import errno
import os
from collections.abc import Iterator


def data_ranges(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    """(start, end) pairs, in order. Moves the descriptor's position."""
    # Some network file systems have reported data that was not yet flushed as a hole,
    # so holes are looked for only in a file that has fewer blocks than bytes.
    is_sparse = os.fstat(descriptor).st_blocks * 512 < size
    at = 0
    while is_sparse and at < size:
        try:
            start = os.lseek(descriptor, at, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:  # nothing but a hole is left
                return
            break
        if end <= start:
            break
        yield min(start, size), min(end, size)
        at = end
    if at < size:
        yield at, size
