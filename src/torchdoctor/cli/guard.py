"""Runs preflight's checks in a child, so that no hang, crash or bug of ours can cost a job."""

import contextlib
import fcntl
import os
import resource
import selectors
import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NoReturn

from torchdoctor.checks.verdict import Verdict, decode, encode
from torchdoctor.cli.bugs import describe_bug
from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError

# The checks give their own children the time limit. This is for writing up what they found.
GRACE_SECONDS = 1.5
_REAPING_SECONDS = 1.0
_FINISHED = b"finished"
Checks = Callable[[], Iterable[Verdict]]


def guarded(checks: Checks, seconds: float, strict: bool) -> Verdict:
    """The last verdict that `checks` gives in time."""
    was_pending = signal.SIGCHLD in signal.sigpending()
    reading, writing = map(_above_standard_streams, os.pipe())
    child = os.fork()
    if child == 0:
        os.close(reading)
        _serve(checks, writing, seconds, strict)
    os.close(writing)
    try:
        data, is_late = _read(reading, seconds + GRACE_SECONDS)
    except KeyboardInterrupt:
        _read(reading, _REAPING_SECONDS)  # the child had it too, and ends its own children
        raise
    finally:
        os.close(reading)
        status = _end(child)
    if not was_pending and signal.SIGCHLD in signal.sigpending():  # blocked: it is not the job's
        signal.sigwait([signal.SIGCHLD])
    lines = data.split(b"\n")
    last = next(filter(None, map(decode, reversed(lines))), None)
    if last and _FINISHED in lines:
        return last
    if is_late:
        return cut_short(last, f"the time limit of {seconds:g} s ran out; see --timeout", strict)
    how = signal.strsignal(os.WTERMSIG(status)) if os.WIFSIGNALED(status) else "no reason is known"
    return cut_short(last, f"the checks came to a sudden end ({how})", strict)


def cut_short(last: Verdict | None, reason: str, strict: bool) -> Verdict:
    if last and not last.unchecked:  # the checks were done, and only advice is missing
        return last
    last = last or Verdict(strict)
    unchecked = (reason, *last.unchecked)
    report = last.report and last.report | {"not_checked": list(unchecked)}
    return replace(last, unchecked=unchecked, report=report)


def _serve(checks: Checks, descriptor: int, seconds: float, strict: bool) -> NoReturn:
    try:
        _detach(seconds)
        with open(descriptor, "wb") as pipe:

            def send(verdict: Verdict) -> Verdict:
                pipe.write(encode(verdict) + b"\n")
                pipe.flush()
                return verdict

            last = None
            try:
                with memory.watched():
                    for verdict in checks():
                        last = send(verdict)
            except TorchDoctorError as error:
                reason = " ".join([f"{error.message}.", *error.hints]).removesuffix(".")
                is_misuse = last is None and not isinstance(error, memory.OutOfMemory)
                send(replace(cut_short(last, reason, strict), is_misuse=is_misuse))
            except Exception as error:
                send(cut_short(last, describe_bug(error), strict))
            pipe.write(_FINISHED + b"\n")
    finally:
        os._exit(0)


def _detach(seconds: float) -> None:
    """From the job's streams and signal settings. The alarm is in case the parent is killed."""
    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.alarm(int(seconds + GRACE_SECONDS) + 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1) if sys.stderr and os.environ.get("TORCHDOCTOR_DEBUG") else (0, 1, 2):
        os.dup2(nothing, descriptor)


def _above_standard_streams(descriptor: int) -> int:
    """A job may have closed one of them, and a new descriptor would then take its number."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(descriptor)
    return moved


def _read(descriptor: int, seconds: float) -> tuple[bytes, bool]:
    deadline, data = time.monotonic() + seconds, bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        while selector.select(max(deadline - time.monotonic(), 0)):
            if not (chunk := os.read(descriptor, 1 << 20)):
                return bytes(data), False
            data += chunk
    return bytes(data), True


def _end(child: int) -> int:
    """Its wait status. One that is stuck on a dead file server is left behind."""
    deadline = time.monotonic() + _REAPING_SECONDS
    with contextlib.suppress(ChildProcessError, ProcessLookupError):  # where SIGCHLD is ignored
        while time.monotonic() < deadline:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return status
            os.kill(child, signal.SIGKILL)
            time.sleep(0.002)
    return 0
