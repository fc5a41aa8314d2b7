"""Judges a trial load against the model."""

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.findings import Finding, Skipped


def probe(
    diagnosis: Diagnosis, needs_gpu: bool, seconds: float
) -> tuple[list[Finding], list[Skipped]]:
    return [], [Skipped("load-failed", "no trial load is known for this host")]
