"""Runs the command as a user does, within the memory that every scan has to keep to."""

import json
import resource

from fuzz.harness import MEMORY_BYTES
from tests.shell import Result
from tests.support import TORCHDOCTOR

CPU_SECONDS = 20


def confine():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


def run(shell, *arguments, prefix=()):
    result = shell.run(*prefix, TORCHDOCTOR, *arguments, preexec_fn=confine, timeout=300)
    assert "Traceback" not in result.stderr and "a bug" not in result.stderr, result.stderr[-3000:]
    assert result.returncode in (0, 1, 2)
    return result


def scan(shell, *arguments, **options):
    result = run(shell, "scan", *arguments, "--format", "json", **options)
    assert result.returncode < 2, result.stderr
    return Result(json.loads(result.stdout))


def messages(report):
    return [f["message"] for f in report["findings"] if f["severity"] != "note"]
