"""Runs preflight's checks in a child, so that no hang, crash or bug of ours can cost a job."""

import json
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from torchdoctor.core import codec, memory
from torchdoctor.core.children import run_forked
from torchdoctor.core.errors import (
    CannotCheck,
    TorchDoctorError,
    describe_bug,
    system_failures_explained,
)
from torchdoctor.features.preflight.stages import unchecked_report
from torchdoctor.results import PreflightReport

# The checks give their own children the time limit. This is for writing up what they found.
GRACE_SECONDS = 1.5
# Measured: the reader holds each stage's bytes, their values and the report, and has no limit.
_COPIES_IN_READER = 9
_FINISHED = "finished"

Stages = Callable[[], Iterable[PreflightReport]]


def guarded(stages: Stages, seconds: float, strict: bool) -> PreflightReport:
    """Gives the last report that `stages` yields in time."""
    deadline = time.monotonic() + seconds + GRACE_SECONDS
    ending = run_forked(partial(_send_reports, stages, strict), deadline)
    lines = ending.stdout.split("\n")
    last = next(filter(None, map(decode_report, reversed(lines))), None)
    if last and _FINISHED in lines:
        return last
    if ending.status is None:
        return _cut_short(last, f"the time limit of {seconds:g} s ran out; see --timeout", strict)
    how = signal.strsignal(-ending.status) if ending.status < 0 else "no reason is known"
    return _cut_short(last, f"the checks came to a sudden end ({how})", strict)


def _cut_short(last: PreflightReport | None, reason: str, strict: bool) -> PreflightReport:
    """Adds to the last stage's report why there was no further one."""
    if last is None:
        return unchecked_report(reason, strict)
    if not last.unchecked:  # The checks were done, and only advice is missing.
        return last
    return replace(last, unchecked=(reason, *last.unchecked), interruptions=(reason,))


def encode_report(report: PreflightReport) -> str:
    """Gives one line of ASCII that `decode_report` of the same release turns back."""
    pieces = json.JSONEncoder(default=codec.plain).iterencode(report)
    return memory.join("", pieces, _COPIES_IN_READER)


def decode_report(message: str | bytes) -> PreflightReport | None:
    """Gives None for anything that `encode_report` of this release did not write."""
    try:
        report = codec.build(PreflightReport, json.loads(message), ValueError)
    except (ValueError, RecursionError):
        return None
    return None if report.is_misuse and not report.unchecked else report


def _send_reports(stages: Stages, strict: bool, pipe: BinaryIO) -> None:
    def send(line: str) -> None:
        pipe.write(line.encode())
        pipe.write(b"\n")
        pipe.flush()

    last = None
    try:
        with system_failures_explained(), memory.limited():
            for report in stages():
                send(encode_report(report))
                last = report
    except TorchDoctorError as error:
        reason = " ".join([f"{error.message}.", *error.hints]).removesuffix(".")
        is_misuse = last is None and not isinstance(error, CannotCheck)
        send(encode_report(replace(_cut_short(last, reason, strict), is_misuse=is_misuse)))
    except Exception as error:
        send(encode_report(_cut_short(last, describe_bug(error), strict)))
    send(_FINISHED)
