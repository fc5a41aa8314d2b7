"""Checks that hang, crash or raise."""

import os
import signal
import time

import pytest

from torchdoctor.checks.verdict import Verdict
from torchdoctor.cli.guard import GRACE_SECONDS, guarded
from torchdoctor.core.findings import Finding

ERROR = Finding("missing-library", "error", "/a.so", "b.so", "a.so needs b.so")
MISHAPS = {
    "time limit": lambda: time.sleep(60),
    "Killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "a bug in torchdoctor stopped it: ZeroDivisionError": lambda: 1 / 0,
}


def after(verdicts, mishap, strict=False):
    def checks():
        yield from verdicts
        MISHAPS[mishap]()

    return guarded(checks, 0.2 - GRACE_SECONDS if mishap == "time limit" else 30, strict)


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_lets_the_job_run(mishap):
    verdict = after([], mishap)
    assert (verdict.status, verdict.ok) == ("not checked", True)
    assert mishap in verdict.unchecked[0]


def test_unless_strict():
    assert not after([], "Killed", strict=True).ok


@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_error_that_was_found_before_is_kept(mishap):
    verdict = after([Verdict(findings=(ERROR,), unchecked=("the node is next",))], mishap)
    assert (verdict.status, verdict.findings) == ("failed", (ERROR,))
