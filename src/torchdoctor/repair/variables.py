"""Tries changes to the variables on the model, and finds those that remove a cause."""

import os
from collections.abc import Iterator
from functools import cached_property

from torchdoctor.core.actions import Drop, VariableChange, entries_of
from torchdoctor.core.findings import Finding
from torchdoctor.diagnose.examine import CheckSettings, Diagnosis
from torchdoctor.repair.harm import harm_of
from torchdoctor.repair.plan import Plan, Proposal, rank

# A trial is a whole scan, and a forged install can have any number of findings.
_MAX_TRIALS, _MAX_REMOVALS = 24, 6


class VariableTrials:
    """Each change is tried once, however many findings it is offered for."""

    def __init__(self, diagnosis: Diagnosis, settings: CheckSettings) -> None:
        self.diagnosis, self.settings = diagnosis, settings
        self.start = Plan.following(diagnosis, settings)
        self._plans: dict[VariableChange, Plan] = {}

    def objection(self, change: VariableChange, finding: Finding) -> str | None:
        """Says why a change is not to be offered for a finding, or gives None if it is."""
        if change not in self._plans:
            if len(self._plans) >= _MAX_TRIALS:
                return "there are too many others to try"
            self._plans[change] = self.start.then((finding.key, Proposal("", variables=(change,))))
        before, after = self.diagnosis, self._plans[change].after
        is_lighter = rank(after, finding.key) < rank(before, finding.key)
        if finding.key in after.severities and not is_lighter:
            return "it cures nothing"
        harm = harm_of(before, after, is_for_an_error=finding.severity == "error")
        return f"then {harm}" if harm else None

    def removal(self, finding: Finding) -> Drop | None:
        """Finds the entries of LD_PRELOAD or LD_LIBRARY_PATH without which a finding is gone."""
        suspects = sorted(self._removals, key=lambda drop: not self._holds(drop, finding.object))
        tried = suspects[:_MAX_REMOVALS]
        return next((drop for drop in tried if not self.objection(drop, finding)), None)

    @cached_property
    def _removals(self) -> list[Drop]:
        diagnosis = self.diagnosis
        preloads = filter(None, entries_of(diagnosis.world.env, "LD_PRELOAD"))
        drops = [*(Drop("LD_PRELOAD", (entry,)) for entry in preloads), *_path_removals(diagnosis)]
        return list(dict.fromkeys(drops))

    def _holds(self, drop: Drop, path: str) -> bool:
        view = self.diagnosis.world.view
        places = (path, os.path.dirname(path))
        return any(view.same(entry or ".", place) for entry in drop.entries for place in places)


def _path_removals(diagnosis: Diagnosis) -> Iterator[Drop]:
    """Yields each entry that has supplied a file, alone and with those that would do so next."""
    view, entries = diagnosis.world.view, entries_of(diagnosis.world.env, "LD_LIBRARY_PATH")
    supplied: dict[str, set[str]] = {}
    for simulation in diagnosis.simulations:
        for _, lookup in simulation.lookups():
            last = lookup.attempts[-1].place if lookup.attempts else None
            if last and last.via == "ld_library_path" and last.entry in entries:
                supplied.setdefault(last.entry, set()).add(lookup.name)
    for entry, names in supplied.items():
        yield Drop("LD_LIBRARY_PATH", (entry,))
        alike = (e for e in entries if any(view.exists(f"{e or '.'}/{name}") for name in names))
        yield Drop("LD_LIBRARY_PATH", tuple(dict.fromkeys([entry, *alike])))
