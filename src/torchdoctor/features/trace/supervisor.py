"""Starts the job, stands in for it towards the caller, and ends as it did.

The job gets the caller's own streams, process group and terminal. A signal that is sent to this
process alone is passed on, and one that the job has had too is not.
"""

import fcntl
import os
import resource
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from torchdoctor.core import interrupts
from torchdoctor.core.children import start_forked
from torchdoctor.core.handover import become
from torchdoctor.features.trace.folder import TraceFolder
from torchdoctor.features.trace.launchers import write_stand_ins
from torchdoctor.features.trace.live import any_is_traced_to, start_time

# These categories give the caller, the files tried, the scope and the binding of each call.
_CATEGORIES = "files,libs,scopes,reloc"
_LAST_SHELL_DESCRIPTOR = 9
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGSTOP}
_HELD = signal.valid_signals() - _STOPS - {signal.SIGKILL}
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25
_BROADCAST_SECONDS = 0.1  # Slurm signals a job's processes one after another.
_DISMISSED = b"\0"


class Supervisor:
    """Making one starts the job, or raises OSError. With no folder, the job is not traced."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        folder: TraceFolder | None,
    ) -> None:
        self._folder = folder
        self.signals: list[int] = []  # Those that came from outside while the job ran.
        settings = _settings(env, folder) if folder else []
        interrupts.check()
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # SIG_IGN loses the status.

        def restore() -> None:
            signal.signal(signal.SIGCHLD, on_child)
            if callable(signal.getsignal(signal.SIGINT)):
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        def job() -> None:
            if folder:
                _occupy_low_descriptors()
            restore()
            become([*settings, *command])

        if folder:
            folder.announce_new_files()
        try:
            self.pid = start_forked(job)
        except OSError:
            if folder:
                folder.stop_announcing()
            restore()
            raise
        self._witness = folder and _Witness.start(folder, self.pid)

    def wait(self) -> int:
        """Waits for the job, and gives its status, which is negative for a signal."""
        pause = _SHORTEST_PAUSE
        while not (ending := os.waitpid(self.pid, os.WNOHANG))[0]:
            with suppress(Exception):  # Nothing that goes wrong with the trace may end the wait.
                if self._folder:
                    self._folder.look()
            came = signal.sigtimedwait(_HELD, pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)
            if came is None or came.si_signo == signal.SIGCHLD:
                continue
            if came.si_signo == signal.SIGIO and came.si_code > 0:  # A process has started.
                pause = _SHORTEST_PAUSE
            elif came.si_pid not in (self.pid, os.getpid()):
                self.signals = [*self.signals[-8:], came.si_signo]
                if not (self._witness and self._witness.has_had(came.si_signo)):
                    with suppress(OSError):  # The job may have become another user's.
                        os.kill(self.pid, came.si_signo)
        if self._folder:
            self._folder.stop_announcing()
        while came := signal.sigtimedwait(_HELD, 0):  # The job has answered for these already.
            if came.si_signo not in (signal.SIGCHLD, signal.SIGIO):
                self.signals = [*self.signals[-8:], came.si_signo]
        # Only a further Ctrl-C cuts the diagnosis short. Slurm's SIGTERM leaves time for one.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT} - self._mask)
        return os.waitstatus_to_exitcode(ending[1])

    def tidy_up(self) -> None:
        """Removes the folder, or leaves that to the witness while any process may still use it."""
        if self._folder is None:
            return
        if self._witness and any_is_traced_to(self._folder.output):
            self._folder.empty()
            self._witness.leave()
            return
        self._folder.remove()
        if self._witness:
            self._witness.dismiss()


class _Witness:
    """An idle process beside the job. A signal that it gets was sent to all, the job included.

    It also outlives this process: to kill the job if this one was killed, and to remove the folder.
    """

    def __init__(self, pid: int, questions: int, answers: int) -> None:
        self._pid, self._questions, self._answers = pid, questions, answers

    @classmethod
    def start(cls, folder: TraceFolder, job: int) -> "_Witness | None":
        """Starts it, unless no more processes or descriptors are allowed."""
        try:
            (asked, questions), (answers, answering) = os.pipe(), os.pipe()
            pid = start_forked(partial(_witness, folder, job, start_time(job), asked, answering))
        except OSError:
            return None
        os.close(asked)
        os.close(answering)
        return cls(pid, questions, answers)

    def has_had(self, number: int) -> bool:
        """Asks whether it has had a signal, or gets it in the next moment."""
        try:
            os.write(self._questions, bytes([number]))
            return os.read(self._answers, 1) == b"\1"
        except OSError:
            return False

    def leave(self) -> None:
        """Tells it that the job has ended, so that it only has to tidy up."""
        with suppress(OSError):
            os.write(self._questions, _DISMISSED)

    def dismiss(self) -> None:
        """Ends it."""
        with suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _witness(folder: TraceFolder, job: int, began: list[bytes], asked: int, answering: int) -> None:
    # A caller may wait for the end of any pipe that it has handed down.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))):
        if descriptor not in (asked, answering, folder.descriptor):
            with suppress(OSError):
                os.close(descriptor)
    os.chdir("/")
    while (question := os.read(asked, 1)) not in (b"", _DISMISSED):
        came = signal.sigtimedwait([question[0]], _BROADCAST_SECONDS)
        with suppress(OSError):
            os.write(answering, b"\1" if came else b"\0")
    if not question and began and start_time(job) == began:
        with suppress(OSError):
            os.kill(job, signal.SIGKILL)
    os.setsid()
    pause = _BROADCAST_SECONDS
    while any_is_traced_to(folder.output):
        folder.empty()
        time.sleep(pause)
        pause = min(2 * pause, 5)
    folder.remove()


def _settings(env: Mapping[str, str], folder: TraceFolder) -> list[str]:
    path = [f"PATH={folder.path}:{env['PATH']}"] if write_stand_ins(env, folder.path) else []
    return [f"LD_DEBUG={_CATEGORIES}", f"LD_DEBUG_OUTPUT={folder.output}", *path]


def _occupy_low_descriptors() -> None:
    """Keeps the loader's file off the numbers that scripts reuse, as in `exec 3>results`.

    The loader would go on writing to that number, and so into the script's own file.
    """
    for number in range(_LAST_SHELL_DESCRIPTOR + 1):
        with suppress(OSError):
            if not fcntl.fcntl(number, fcntl.F_GETFD) & fcntl.FD_CLOEXEC:
                continue
        with suppress(OSError):
            nothing = os.open(os.devnull, os.O_RDWR if number <= 2 else os.O_RDONLY)
            os.set_inheritable(os.dup2(nothing, number), True)


def end_as(status: int) -> int:
    """Dies by the signal that ended the job, or else gives the job's exit status."""
    if status >= 0:
        return status
    with suppress(OSError, AttributeError):
        sys.stderr.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the job's core file.
    if -status in signal.valid_signals():
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return 128 - status  # A container's first process cannot be killed from inside.
