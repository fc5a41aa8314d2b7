"""From findings to a plan, by trying each proposal on the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from torchdoctor.checks.examine import Diagnosis, Inquiry, examine
from torchdoctor.core.changes import Change, EditElf
from torchdoctor.core.findings import Finding
from torchdoctor.repair.proposals import Proposal

MAX_FAILED_TRIALS = 100
MAX_DEPTH = 40  # of repairs that a repair makes necessary
Key = tuple[str, ...]
Proposer = Callable[[Diagnosis, Finding], Iterable[Proposal]]


@dataclass(frozen=True)
class Plan:
    before: Diagnosis
    after: Diagnosis  # as modelled
    steps: tuple[tuple[Key, Proposal], ...] = ()
    rejected: Mapping[Key, str] = field(default_factory=dict)

    @property
    def changes(self) -> list[Change]:
        """At most one for each path, and none that would leave a file as it is."""
        merged: dict[str, Change] = {}
        for change in (change for _, proposal in self.steps for change in proposal.changes):
            earlier = merged.get(change.path)
            merged[change.path] = change
            if isinstance(earlier, EditElf) and isinstance(change, EditElf):
                merged[change.path] = EditElf(change.path, earlier.edit.then(change.edit))
        return [change for change in merged.values() if not self._is_idle(change)]

    @property
    def variables(self) -> list[tuple[str, str]]:
        return [pair for _, proposal in self.steps for pair in proposal.variables]

    def cures(self, finding: Finding) -> bool:
        return _rank(self.after, finding.key) < _rank(self.before, finding.key)

    def then(self, key: Key, proposal: Proposal, inquiry: Inquiry) -> "Plan":
        world = self.after.world
        env = {
            name: ":".join(filter(None, [value, world.env.get(name)]))
            for name, value in proposal.variables
        }
        after = examine(world.changed(proposal.changes, env), self.after.install, inquiry)
        return replace(self, after=after, steps=(*self.steps, (key, proposal)))

    def _is_idle(self, change: Change) -> bool:
        if not isinstance(change, EditElf):
            return False
        linkage = self.before.world.store.open(change.path).linkage
        return linkage.after(change.edit) == linkage


class Planner:
    def __init__(self, inquiry: Inquiry, propose: Proposer, *, accepts_progress: bool = False):
        """With `accepts_progress`, a proposal may leave newly reached libraries missing."""
        self._inquiry = inquiry
        self._propose = propose
        self._accepts_progress = accepts_progress
        self._failures = 0
        self._rejected: dict[Key, str] = {}

    def extend(self, plan: Plan) -> Plan:
        tried: set[Key] = set()
        while finding := next((f for f in _problems(plan.after) if f.key not in tried), None):
            tried.add(finding.key)
            plan = self._cure(plan, finding, 0) or plan
        return replace(plan, rejected={**plan.rejected, **self._rejected})

    def _cure(self, plan: Plan, finding: Finding, depth: int) -> Plan | None:
        second_best = None
        for proposal in self._propose(plan.after, finding):
            if self._failures >= MAX_FAILED_TRIALS or depth > MAX_DEPTH:
                break
            trial = self._try(plan, finding, proposal, depth)
            if trial and not any(_new(plan.after, trial.after, "warning")):
                return trial
            self._failures += 1
            second_best = second_best or trial
        return second_best if finding.severity == "error" else None

    def _try(self, plan: Plan, finding: Finding, proposal: Proposal, depth: int) -> Plan | None:
        trial = plan.then(finding.key, proposal, self._inquiry)
        if _rank(trial.after, finding.key) >= _rank(plan.after, finding.key):
            return None
        left: set[Key] = set()
        while errors := [e for e in _new(plan.after, trial.after, "error") if e.key not in left]:
            error = errors[0]
            is_next_link = error.rule == "missing-library"
            if is_next_link and (deeper := self._cure(trial, error, depth + 1)):
                trial = deeper
            elif is_next_link and self._accepts_progress:
                left.add(error.key)
            else:
                self._rejected.setdefault(finding.key, f"to {proposal.text}: then {error.message}")
                return None
        # Findings can be ignored, or be shared by several files, so ask the loads themselves too.
        return trial if _broken(trial.after) <= _broken(plan.after) else None


def _broken(diagnosis: Diagnosis) -> set[str]:
    """The targets that do not load, leaving extensions to their findings."""
    return {s.target for s in diagnosis.sessions if s.failing_roles - {"extension"}}


def _problems(diagnosis: Diagnosis) -> Iterator[Finding]:
    return (finding for finding in diagnosis.findings if finding.severity != "note")


def _rank(diagnosis: Diagnosis, key: Key) -> int:
    severity = next((f.severity for f in _problems(diagnosis) if f.key == key), None)
    return {"error": 2, "warning": 1}.get(severity or "", 0)


def _new(before: Diagnosis, after: Diagnosis, severity: str) -> Iterator[Finding]:
    for finding in after.findings:
        if finding.severity == severity and _rank(before, finding.key) < _rank(after, finding.key):
            yield finding
