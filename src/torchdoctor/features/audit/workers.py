"""Gives tasks to forked workers, so that one which hangs or crashes costs only that task.

The parent never touches an audited file system, since a dead server can hold a process for good.
"""

import gc
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic, TypeVar

from torchdoctor.core import interrupts, memory
from torchdoctor.core.children import Worker, confine, describe_status, run_forked
from torchdoctor.core.errors import TorchDoctorError, describe_bug, system_failures_explained
from torchdoctor.core.values import frozen
from torchdoctor.features.audit.disk import HungMount, Whereabouts
from torchdoctor.store.mounts import mount_point, mount_table

_Task = TypeVar("_Task")
_Answer = TypeVar("_Answer")
PROBE_SECONDS = 10


@frozen
class Failure:
    """Why a task has no answer."""

    reason: str
    hung_mount: str | None = None


class _Seat:
    """One worker, its connection, and the task that it is on."""

    def __init__(self, serve: Callable[[Connection, Whereabouts], None], others: list["_Seat"]):
        self.connection, theirs = Pipe()
        self.whereabouts = Whereabouts()
        self.task: Any = None
        self.deadline = 0.0

        def work() -> None:
            for seat in (self, *others):  # A worker ends once no parent holds its other end.
                seat.connection.close()
            serve(theirs, self.whereabouts)

        with theirs:
            self._worker = Worker(work)

    def stop(self) -> int | None:
        """Ends the worker, and gives its status unless it is stuck."""
        self.connection.close()
        return self._worker.stop()


class Pool(Generic[_Task, _Answer]):
    """Each worker calls `start` once, and then the function that this gives for each task."""

    def __init__(
        self,
        start: Callable[[Whereabouts], Callable[[_Task], _Answer]],
        jobs: int | None,
        seconds: float,
        hung_mounts: list[str],
    ) -> None:
        """The pool adds to `hung_mounts` each file system that it finds to be hung."""
        self._start, self._seconds, self._hung_mounts = start, seconds, hung_mounts
        self._jobs = jobs or len(os.sched_getaffinity(0))  # In a job, these are the job's cores.
        self._idle: list[_Seat] = []
        self._busy: dict[Connection, _Seat] = {}

    def answers(self, pending: list[_Task]) -> Iterator[tuple[_Task, _Answer | Failure]]:
        """Takes tasks from the end of a list until it is empty. The caller may add to it."""
        try:
            while pending or self._busy:
                interrupts.check()
                while pending and len(self._busy) < self._jobs:
                    self._give(pending.pop())
                soonest = min(self._busy.values(), key=lambda seat: seat.deadline)
                ready = wait(list(self._busy), max(0, soonest.deadline - time.monotonic()))
                for seat in [each for each in self._busy.values() if each.connection in ready]:
                    yield seat.task, self._take(seat)
                if soonest.connection not in ready and time.monotonic() >= soonest.deadline:
                    yield soonest.task, self._give_up(soonest)
        finally:
            for seat in (*self._idle, *self._busy.values()):
                seat.stop()

    def _give(self, task: _Task) -> None:
        while self._idle and self._idle[-1].connection.poll():  # It has been killed meanwhile.
            self._idle.pop().stop()
        seat = self._idle.pop() if self._idle else _Seat(self._serve, list(self._busy.values()))
        seat.task, seat.deadline = task, time.monotonic() + self._seconds
        self._busy[seat.connection] = seat
        with suppress(OSError):  # `_take` then finds it dead.
            seat.connection.send((task, self._hung_mounts))

    def _take(self, seat: _Seat) -> _Answer | Failure:
        del self._busy[seat.connection]
        try:
            answer: _Answer | Failure = seat.connection.recv()
        except (EOFError, OSError):
            status = seat.stop()
            if status is None or status == -signal.SIGALRM:
                return self._out_of_time(seat)
            return Failure(f"the check came to a sudden end: {describe_status(status)}")
        if isinstance(answer, Failure) and not answer.hung_mount:
            seat.stop()  # What it has kept may be large, or only half read.
        else:
            self._idle.append(seat)
        return answer

    def _give_up(self, seat: _Seat) -> Failure:
        del self._busy[seat.connection]
        seat.stop()
        return self._out_of_time(seat)

    def _out_of_time(self, seat: _Seat) -> Failure:
        """Asks whether the whole file system is hung, so that no later task waits for it too."""
        path = seat.whereabouts.path
        mount = mount_point(path, mount_table())
        # Nothing would work without the root, so that is never given up.
        if mount not in ("", "/", *self._hung_mounts) and _hangs(mount, self._seconds):
            self._hung_mounts.append(mount)
        if mount in self._hung_mounts:
            return Failure(HungMount(mount).message, mount)
        where = f", last at {path}" if path else ""
        return Failure(f"the time limit of {self._seconds:g} s ran out{where}; see --timeout")

    def _serve(self, connection: Connection, whereabouts: Whereabouts) -> None:
        gc.freeze()  # Collections then leave alone the pages that are shared with the parent.
        carry_out = self._start(whereabouts)
        while True:
            task, whereabouts.hung_mounts = connection.recv()
            confine(time.monotonic() + self._seconds)
            answer = _guarded(carry_out, task)
            signal.alarm(0)
            connection.send(answer)


def _guarded(carry_out: Callable[[_Task], _Answer], task: _Task) -> _Answer | Failure:
    try:
        with system_failures_explained(), memory.limited():
            return carry_out(task)
    except HungMount as error:
        return Failure(error.message, error.mount)
    except TorchDoctorError as error:
        return Failure(error.message)
    except Exception as error:
        return Failure(describe_bug(error))


def _hangs(mount: str, seconds: float) -> bool:
    """A client may answer other requests from its cache, but has to pass this one on."""

    def ask(_: object) -> None:
        os.statvfs(mount)

    return run_forked(ask, time.monotonic() + min(seconds, PROBE_SECONDS)).status is None
