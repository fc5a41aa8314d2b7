"""Runs a child that may crash, flood its output, or never come back from the kernel."""

import contextlib
import json
import os
import pkgutil
import resource
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torchdoctor.core.values import frozen

MARK = "torchdoctor says "  # starts a line of ours, among whatever else a child prints
_KEPT_BYTES = 1 << 18
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.1
_LONGEST_SECONDS = 10**6


@frozen
class Ending:
    status: int | None  # negative for a signal; None if it ran out of time
    stdout: str = ""
    stderr: str = ""

    @property
    def said(self) -> dict[str, Any]:
        """The JSON objects on its marked lines, merged. A crash loses only what came after it."""
        merged: dict[str, Any] = {}
        for line in self.stdout.split("\n"):
            with contextlib.suppress(ValueError, TypeError):
                merged.update(json.loads(line.partition(MARK)[2]))
        return merged


def script(package: str, name: str) -> str:
    """A script's text. It goes on the command line, as a zipapp has no files to name."""
    return (pkgutil.get_data(package, name) or b"").decode()


def own_python(source: str, *arguments: str) -> list[str]:
    """A bare interpreter: nothing from site-packages, PYTHONPATH or the working folder."""
    return [sys.executable, "-I", "-S", "-B", "-c", source, *arguments]


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    try:
        return f"{signal.Signals(-status).name} ({signal.strsignal(-status)})"
    except ValueError:
        return f"signal {-status}"


def run_child(argv: Sequence[str], env: Mapping[str, str], deadline: float) -> Ending:
    """`deadline` is on the clock of `time.monotonic`."""
    if time.monotonic() >= deadline:
        return Ending(None)
    try:
        child = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=partial(_confine, deadline),  # noqa: PLW1509 - it takes no lock
        )
    except (OSError, ValueError) as error:
        return Ending(127, stderr=f"{argv[0]}: {getattr(error, 'strerror', None) or error}")
    try:
        return _collect(child, deadline)
    finally:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        # One that is stuck in a driver cannot even be killed, so it is not waited for.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        for pipe in filter(None, [child.stdout, child.stderr]):
            pipe.close()


def _confine(deadline: float) -> None:
    """No core file, and an alarm that ends the child even if we are killed first."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.alarm(int(min(max(deadline - time.monotonic(), 0), _LONGEST_SECONDS)) + 3)


def _collect(child: "subprocess.Popen[bytes]", deadline: float) -> Ending:
    outputs = {pipe.fileno(): b"" for pipe in (child.stdout, child.stderr) if pipe}
    with selectors.DefaultSelector() as selector:
        for descriptor in outputs:
            selector.register(descriptor, selectors.EVENT_READ)
        while (left := deadline - time.monotonic()) > 0:
            has_ended = child.poll() is not None
            pause = _POLL_SECONDS if selector.get_map() else _POLL_SECONDS / 20
            ready = selector.select(0 if has_ended else min(left, pause))
            for key, _ in ready:
                if data := os.read(key.fd, _KEPT_BYTES):
                    outputs[key.fd] = (outputs[key.fd] + data)[-_KEPT_BYTES:]
                else:
                    selector.unregister(key.fd)
            if has_ended and not ready:  # not the end of the pipes: its own children hold them
                break
    return Ending(child.poll(), *map(os.fsdecode, outputs.values()))
