"""Standard output and error, which may be closed, full, or unable to spell a name."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


class OutputLost(OSError):
    """Standard output or error could not be written to. Its message is the system's reason."""


class _Output(io.TextIOWrapper):
    """Tells its own failure from any other OSError, and tells of it once."""

    _is_lost = False

    def write(self, text: str) -> int:
        with self._failure_told_once():
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with self._failure_told_once():
            super().flush()

    @contextmanager
    def _failure_told_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._is_lost:
                self._is_lost = True
                raise OutputLost(error.strerror) from error


class _Closed(io.RawIOBase):
    """Stands for a closed stdout. It has no descriptor, so stdout stays closed for a job."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))


@contextmanager
def prepared() -> Iterator[None]:
    """Puts streams of our own in place of Python's for a block. A notebook's are left alone.

    They have their own buffers, so what cannot be written is not tried again as Python exits.
    """
    before = sys.stdout, sys.stderr
    if sys.stdout is None:
        sys.stdout = _Output(io.BufferedWriter(_Closed()), "utf-8", "backslashreplace")
    elif sys.stdout is sys.__stdout__:
        sys.stdout = _like(sys.stdout)
    if sys.stderr is not None and sys.stderr is sys.__stderr__:
        sys.stderr = _like(sys.stderr)
    ours = [new for new in (sys.stdout, sys.stderr) if new not in before]
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before
        for stream in ours:
            with suppress(OSError):
                stream.close()


def _like(old: Any) -> TextIO:
    old.flush()
    buffer = io.BufferedWriter(io.FileIO(old.fileno(), "w", closefd=False))
    is_prompt = old.line_buffering or old.write_through
    return _Output(buffer, old.encoding, "backslashreplace", line_buffering=is_prompt)
