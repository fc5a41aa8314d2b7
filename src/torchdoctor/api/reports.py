"""What scan, fix and preflight give back."""

from dataclasses import field
from typing import TYPE_CHECKING

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.findings import Finding, Skipped, any_fails
from torchdoctor.core.values import frozen

if TYPE_CHECKING:
    from torchdoctor.node.gpus import GpuFacts
    from torchdoctor.node.saved import SavedNode
    from torchdoctor.repair.outcome import Outcome


@frozen
class Report:
    diagnoses: tuple[Diagnosis, ...]
    strict: bool
    gpus: "GpuFacts | None" = field(default=None, kw_only=True)  # where the driver has been asked
    saved: "SavedNode | None" = field(default=None, kw_only=True)

    @property
    def findings(self) -> list[Finding]:
        return [finding for diagnosis in self.diagnoses for finding in diagnosis.findings]

    @property
    def skipped(self) -> list[Skipped]:
        return list(dict.fromkeys(item for d in self.diagnoses for item in d.skipped))

    @property
    def ok(self) -> bool:
        return not any_fails(self.findings, self.strict)


@frozen
class FixReport(Report):
    """The findings are those that are left, or that would be after a dry run."""

    outcome: "Outcome"
    dry_run: bool


@frozen
class PreflightReport(Report):
    unchecked: tuple[str, ...] = ()  # why the job may fail although no error was found

    @property
    def ok(self) -> bool:
        return super().ok and not (self.strict and self.unchecked)


def is_forecast(report: Report) -> bool:
    """Whether its findings are those of changes that have not been made."""
    return isinstance(report, FixReport) and report.dry_run and bool(report.outcome.changes)
