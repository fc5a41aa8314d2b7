"""All that is known of a job once it has ended."""

import fcntl
import os
import re
import signal
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from torchdoctor.core.values import frozen_by_identity
from torchdoctor.features.trace.folder import TraceFile
from torchdoctor.features.trace.live import Sample
from torchdoctor.features.trace.reader import TracedProcess

_LAST_BYTES = 1 << 15
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGFPE)
_SHELL_OFFSET = 128  # A shell adds this to the number of the signal that ended its command.


@frozen_by_identity
class Member:
    """One of the job's processes, with the file that it wrote."""

    process: TracedProcess
    file: TraceFile

    @property
    def sample(self) -> Sample | None:
        """What /proc showed of it, unless it ended too soon."""
        return self.file.samples.get(self.process.program)


@frozen_by_identity
class EndedJob:
    """A job that has ended."""

    command: tuple[str, ...]
    env: Mapping[str, str]
    pid: int
    status: int  # It is negative for a signal.
    members: tuple[Member, ...]  # In the order in which they started.
    output: str | None  # The end of what it printed, where that can be read back.
    received: tuple[int, ...] = ()  # The signals that were sent to it from outside.
    shows_crash: bool = False  # Its output tells of a crash, which its status may not.
    has_launched: bool = False  # It has run srun or the like, whose tasks were not traced.
    was_full: bool = False
    dropped: int = 0  # The number of files that had to go.

    @property
    def fatal_signal(self) -> int | None:
        """The signal that ended the job, or by its status, the last command of a script."""
        if self.status < 0:
            return -self.status
        number = self.status - _SHELL_OFFSET
        return number if 0 < number < signal.SIGRTMIN else None

    @property
    def has_crashed(self) -> bool:
        """Whether it ended by a fault of its own code."""
        return self.fatal_signal in _CRASHES or (self.shows_crash and self.fatal_signal is None)

    def is_cut_short(self, member: Member) -> bool:
        """Tells whether a child may have crashed, behind a launcher that hides its status.

        A launcher kills the other workers of one that fails, so a twin that exited rules that out.
        """
        process, sample = member.process, member.sample
        if process.has_exited or process.is_fork or process.pid == self.pid or not sample:
            return False
        twins = (m for m in self.members if m.sample and m.sample.arguments == sample.arguments)
        has_ended = bool(process.calls) and not member.file.is_live and not self.was_stopped
        return has_ended and not any(twin.process.has_exited for twin in twins)

    @property
    def was_stopped(self) -> bool:
        """Whether something else ended it: a person, a scheduler, or the kernel."""
        endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
        is_signalled = self.fatal_signal is not None or not endings.isdisjoint(self.received)
        return is_signalled and not self.has_crashed


def program_of(command: Sequence[str]) -> str:
    """Gives a command's first word that sets no variable."""
    return next((word for word in command if not re.match(r"\w+=", word)), command[0])


class Logs:
    """The job's standard output and error, as far as they are files that can be read back.

    A pipe or a terminal could be read only by standing between it and the job.
    """

    def __init__(self) -> None:
        self._starts = dict(_files())

    def last_output(self) -> str | None:
        """Gives the end of what was written since the start, or None unless stderr is a file."""
        texts = {}
        for descriptor, start in self._starts.items():
            with suppress(OSError), open(f"/proc/self/fd/{descriptor}", "rb") as file:
                file.seek(max(start, file.seek(0, os.SEEK_END) - _LAST_BYTES))
                texts[descriptor] = os.fsdecode(file.read(_LAST_BYTES))
        return "\n".join(dict.fromkeys(texts.values())) if 2 in texts else None


def _files() -> Iterator[tuple[int, int]]:
    """Yields each stream that is a file, with the offset at which the job will begin to write."""
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode):
                appends = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
                yield (
                    descriptor,
                    status.st_size if appends else os.lseek(descriptor, 0, os.SEEK_CUR),
                )
