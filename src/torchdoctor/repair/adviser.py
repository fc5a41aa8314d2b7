"""Puts first among a finding's remedies those that have worked on the model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from torchdoctor.core.actions import Drop, VariableChange, entries_of, together
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import listing
from torchdoctor.diagnose.case import Case
from torchdoctor.diagnose.examine import CheckSettings, Diagnosis
from torchdoctor.repair.automatic import cmake_remedy, fix_command, host_doubt, plan_repairs
from torchdoctor.repair.plan import Plan, Repair
from torchdoctor.repair.reordering import better_order, with_remedy
from torchdoctor.repair.variables import VariableTrials
from torchdoctor.repair.workarounds import links_by_hand, plan_workaround


class Adviser:
    """An adviser plans the repairs of one install once, and then advises on each finding."""

    def __init__(
        self, diagnosis: Diagnosis, settings: CheckSettings, repairs: Sequence[Repair] | None = None
    ) -> None:
        self._diagnosis, self._settings = diagnosis, settings
        self._trials = VariableTrials(diagnosis, settings)
        self._start = plan = self._trials.start
        if repairs is None:
            plan = plan_repairs(plan)
        elif repairs:
            plan = plan.then(*repairs)
        self._plan = plan
        self._fix = fix_command(diagnosis, settings)
        self._first_proposals = dict(reversed(plan.repairs))
        self._is_automatic = not host_doubt(diagnosis)
        self._cmake = cmake_remedy(plan)
        self._is_read_only = plan.read_only_folder is not None
        self._order = better_order(diagnosis, settings)

    def advised(self, finding: Finding) -> Finding:
        """Orders the remedies: a repair, the removal of the cause, and only then an override.

        A change to the variables that does not cure, or that does harm, is left out.
        """
        finding = self._without_failures(finding)
        if finding.severity == "note":
            return finding
        is_repaired = self._plan.cures(finding) and not self._is_read_only
        first = self._by_fix(finding) if is_repaired else links_by_hand(self._start, finding)
        evidence, removing, last = finding.evidence, self._trials.removal(finding), []
        if removing:
            evidence = (*_blame(finding, removing), *evidence)
            if _is_in_this_shell(removing):
                first += _by_removal(finding, removing, "here and in the job script")
            else:
                last = _by_removal(finding, removing, "just before the program starts")
        if not first:
            first = self._by_override(finding)
        if not (first or last) and (reason := self._plan.rejected.get(finding.key)):
            evidence += (Evidence("tried", reason),)
        finding = replace(finding, evidence=evidence, remedies=self._ordered(first, finding, last))
        return with_remedy(finding, self._order)

    def _without_failures(self, finding: Finding) -> Finding:
        kept, evidence = [], list(finding.evidence)
        for remedy in finding.remedies:
            change = remedy.action if isinstance(remedy.action, VariableChange) else None
            if change and (objection := self._trials.objection(change, finding)):
                if not remedy.is_last_resort:
                    evidence.append(Evidence("tried", f"to {remedy.text}: {objection}"))
            else:
                kept.append(remedy)
        return replace(finding, evidence=tuple(evidence), remedies=tuple(kept))

    def _by_fix(self, finding: Finding) -> list[Remedy]:
        proposal = self._first_proposals.get(finding.key)
        text = proposal.text if proposal else "the same repair cures this too"
        remedy = Remedy(text, self._fix, automatic=self._is_automatic)
        return [remedy, self._cmake] if proposal and self._cmake else [remedy]

    def _by_override(self, finding: Finding) -> list[Remedy]:
        """What no edit of the install's own files can cure, a variable still may."""
        is_needed = self._is_read_only or any(f.cures for f in self._plan.after.errors)
        if not (is_needed and self._workaround.cures(finding)):
            return []
        change = together(*self._workaround.variables)
        if self._trials.objection(change, finding):
            return []
        if self._is_read_only:
            return [Remedy("the install is read-only, so set this before starting", action=change)]
        is_said = any(r.action == change and not r.is_last_resort for r in finding.remedies)
        return [] if is_said else [Remedy("set this before starting", action=change)]

    @cached_property
    def _workaround(self) -> Plan:
        return plan_workaround(self._trials)

    def _ordered(
        self, first: list[Remedy], finding: Finding, last: list[Remedy]
    ) -> tuple[Remedy, ...]:
        """Puts a check's own remedies between those that are known to work."""
        said = {remedy.command for remedy in (*first, *last)}
        # A check may name `fix` for a cure that the planner has then turned down.
        if first or self._is_read_only or finding.key in self._plan.rejected:
            said.add(self._fix)
        own = [remedy for remedy in finding.remedies if remedy.command not in said]
        if first or last:
            return (*first, *(remedy for remedy in own if not remedy.is_last_resort), *last)
        simulation = self._diagnosis.simulations[0]
        return tuple(own) or (Case(simulation, self._settings.options).ask_for_help(),)


def _is_in_this_shell(removal: Drop) -> bool:
    """An entry that a launcher or another process has set is not cured by a line in this shell."""
    return set(removal.entries) <= set(entries_of(os.environ, removal.variable))


def _by_removal(finding: Finding, removal: Drop, where: str) -> list[Remedy]:
    """A check's own change has been tried by now, and one that removes the cause comes first."""
    own = [r for r in finding.remedies if isinstance(r.action, VariableChange) and r.action.removes]
    if any(remedy.action == removal for remedy in own):
        return own
    text = "stop preloading it" if removal.variable == "LD_PRELOAD" else "take that entry out"
    return [*own, Remedy(f"{text}, {where}", action=removal)]


def _blame(finding: Finding, removal: Drop) -> list[Evidence]:
    if finding.rule == "shadowed-library":  # Its message says so already.
        return []
    entries = listing([entry or "an empty entry" for entry in removal.entries])
    outcome = "it loads" if finding.severity == "error" else "this is gone"
    return [Evidence("because", f"{removal.variable} has {entries}, and without that {outcome}")]
