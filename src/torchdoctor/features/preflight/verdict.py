"""Rates each finding for the job: an error stops it only if nothing unseen could prevent that."""

from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.core.findings import (
    LOADING_CHECK,
    Evidence,
    Finding,
    Remedy,
    Severity,
    worst_first,
)
from torchdoctor.core.text import command
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.diagnose.node.job import CPU_BUILD, Demand
from torchdoctor.diagnose.node_findings import is_superseded
from torchdoctor.diagnose.saved_node import on_saved_node
from torchdoctor.features.preflight.probe.findings import DISAGREEMENT
from torchdoctor.features.preflight.request import Job
from torchdoctor.features.preflight.required import for_job, spare_calls, unsure_imports
from torchdoctor.features.preflight.subjects import Subject
from torchdoctor.machine.facts import GpuFacts, SavedNode

# An import that finds the wrong file works, so a trial says nothing of it.
_BEYOND_TRIALS = "shadowed-install"
_MAY_FAIL = "an import would fail, and it is not sure that the job depends on it"


class Verdict:
    """What a subject means for the job, with what has been learnt so far."""

    def __init__(
        self, subject: Subject, job: Job, saved: SavedNode | None, gpus: GpuFacts | None
    ) -> None:
        self._subject, self._job, self._gpus = subject, job, gpus or GpuFacts()
        diagnosis, ignored = for_job(subject.diagnosis, job.required), subject.settings.ignored
        if saved:
            spare = [call for s in diagnosis.simulations for call in spare_calls(s, job.required)]
            diagnosis = on_saved_node(diagnosis, saved, ignored, spare)
        unsure = [] if subject.is_imported else unsure_imports(diagnosis, job.required)
        self.unchecked = [*filter(None, [subject.host_doubt]), *subject.gaps]
        self.unchecked += (item.reason for item in diagnosis.skipped if item.check == LOADING_CHECK)
        self.unchecked += (item.reason for item in unsure)
        of_model = (f for f in diagnosis.findings if not is_superseded(f, subject.findings))
        of_node = (replace(f, install=diagnosis.install.root) for f in subject.findings)
        findings = [
            *(self._of_model(finding) for finding in of_model if finding.rule not in ignored),
            *(self._of_node(finding) for finding in of_node if finding.rule not in ignored),
        ]
        is_warned = any(finding.severity == "warning" for finding in diagnosis.findings)
        if is_warned and not self.unchecked and subject.opinion != "disagrees":
            self.unchecked += [_MAY_FAIL] if any(s.may_fail for s in diagnosis.simulations) else []
        skipped = tuple(dict.fromkeys([*diagnosis.skipped, *unsure, *subject.skipped]))
        self.diagnosis = replace(diagnosis, findings=tuple(worst_first(findings)), skipped=skipped)

    def _of_model(self, finding: Finding) -> Finding:
        subject = self._subject
        if finding.severity != "error":
            is_unsure = finding.severity == "warning" and "unsure" in dict(finding.evidence)
            return self._with_trace(finding) if is_unsure else finding
        if subject.opinion == "disagrees" and finding.rule != _BEYOND_TRIALS:
            level: Severity = "note" if self._job.command else "warning"
            return _lowered(finding, "the trial load worked all the same", level)
        if subject.host_doubt and not subject.doubt:
            return _lowered(finding, "an error, if the job loads this install in this program")
        if subject.doubt and not subject.is_damage(finding):
            return self._in_doubt(finding, subject.doubt)
        if subject.opinion == "awaited" and finding.rule != _BEYOND_TRIALS:
            return _lowered(finding, "an error, but no trial load has confirmed it")
        tried = [Evidence("tried", subject.real_error)] if subject.real_error else []
        return replace(finding, evidence=(*finding.evidence, *tried))

    def _of_node(self, finding: Finding) -> Finding:
        subject, job, rehearsal = self._subject, self._job, self._subject.rehearsal
        if finding.severity != "error":
            return finding
        is_unseen = rehearsal and not rehearsal.imports_torch and not subject.doubt
        is_of_trial = finding.rule == "load-failed"
        if is_unseen and not is_of_trial and not job.probe and job.demand == Demand():
            return _lowered(
                finding, "an error, if the job imports torch, which it is not seen to do"
            )
        doubt = subject.doubt or (None if is_of_trial else _doubt_of_model(subject))
        return self._in_doubt(finding, doubt) if doubt and not self._is_firm(finding) else finding

    def _is_firm(self, finding: Finding) -> bool:
        """Tells whether a fault stays whatever variables or libraries a job brings."""
        gpus = self._gpus
        if finding.rule in ("gpu-unsupported", "cpu-unsupported") or finding.subject == CPU_BUILD:
            is_asked_for = finding.rule == "gpu-unsupported" and self._job.demand.min_capability
            return self._subject.is_named or bool(is_asked_for)
        if finding.rule == "gpu-unavailable":
            return gpus.visible is None or len(gpus.installed) <= len(gpus.devices)
        return finding.rule == "driver-missing" and not gpus.installed

    def _in_doubt(self, finding: Finding, doubt: str) -> Finding:
        self.unchecked.append(doubt)
        return self._with_trace(_lowered(finding, f"an error, unless the job cures it: {doubt}"))

    def _with_trace(self, finding: Finding) -> Finding:
        words = self._job.command
        line = command("torchdoctor", "trace", "--", *words) if words else None
        text = (
            "if the job fails, see what it really loads"
            if words
            else "put the job's command after --, to have that checked"
        )
        return replace(
            finding, remedies=(*finding.remedies, Remedy(text, line, is_additional=True))
        )


def triable_errors(subject: Subject, job: Job) -> list[Finding]:
    """Lists the model's errors that would stop the job, and that a trial load can refute."""
    errors = (
        f for f in for_job(subject.diagnosis, job.required).errors if f.rule != _BEYOND_TRIALS
    )
    errors = (finding for finding in errors if finding.rule not in subject.settings.ignored)
    return [f for f in errors if job.probe or not subject.doubt or subject.is_damage(f)]


def noteworthy(diagnosis: Diagnosis) -> Iterator[str]:
    """Yields the subjects of the notes that even the shortest report has to show.

    They say that the model was wrong, or that an import fails which the job itself may come to.
    """
    occasions = [call.occasion for each in diagnosis.simulations for call in each.calls]
    occasions += (step.occasion for each in diagnosis.simulations for step in each.failed_imports)
    triggers = {Evidence("only if", each.trigger) for each in occasions if each.is_undecided}
    for note in (finding for finding in diagnosis.findings if finding.severity == "note"):
        if note.subject == DISAGREEMENT or not triggers.isdisjoint(note.evidence):
            yield note.subject


def _doubt_of_model(subject: Subject) -> str | None:
    """Says why the libraries that the node was checked against may not be the job's."""
    if subject.opinion == "disagrees":
        return "the job loads other libraries than the model does"
    calls = (call for each in subject.diagnosis.simulations for call in each.calls)
    unknown = (c for c in calls if c.role == "torch" and c.occasion.certainty == "unknown")
    return next((call.occasion.trigger for call in unknown), None)


def _lowered(finding: Finding, remark: str, level: Severity = "warning") -> Finding:
    return replace(
        finding, severity=level, evidence=(*finding.evidence, Evidence("outcome", remark))
    )
