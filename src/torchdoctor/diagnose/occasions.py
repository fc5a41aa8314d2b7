"""Says in a finding which imports lead to it, and rates it no higher than those are sure."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from torchdoctor.core.findings import SEVERITIES, Evidence, Finding, Severity
from torchdoctor.installs.model import Call, Simulation
from torchdoctor.installs.sequence import Certainty, Occasion
from torchdoctor.loader.faults import BadFile, Mismatch, NotFound

_CEILINGS: dict[Certainty, Severity] = {
    "certain": "error",
    "unknown": "warning",
    "likely": "warning",
    "possible": "note",
}
_CHAIN_ENDS = 3


class Occasions:
    """Holds what each call of one simulation concerns, since there may be thousands of findings."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def rated(self, finding: Finding) -> Finding:
        """Goes by the surest call that a finding concerns, or else by the import of torch."""
        simulation, named = self._simulation, {finding.object, finding.subject}
        failing = [
            call
            for call, loaded, at_fault in self._calls
            if call.faults and (finding.object in loaded or named & at_fault)
        ]
        calls = failing or [call for call, loaded, _ in self._calls if finding.object in loaded]
        has_broken_host = simulation.host and simulation.host.defect
        if not calls and simulation.install.job and not has_broken_host:
            calls = [call for call in simulation.calls if call.role == "torch"]
        if not calls:
            return finding
        occasion = min((call.occasion for call in calls), key=remoteness)
        return on_occasion(finding, occasion) if occasion.chain else finding

    @cached_property
    def _calls(self) -> list[tuple[Call, set[str], set[str]]]:
        """Each call comes with the paths that it loaded, and the names that its faults blame."""
        return [
            (call, {loaded.path for loaded in call.load.objects}, set(_names_at_fault(call)))
            for call in self._simulation.calls
        ]


def on_occasion(finding: Finding, occasion: Occasion) -> Finding:
    """Adds the chain and the trigger to a finding's evidence, and lowers its severity to fit."""
    level = max(finding.severity, _CEILINGS[occasion.certainty], key=SEVERITIES.index)
    return replace(finding, severity=level, evidence=(*_evidence(occasion), *finding.evidence))


def _evidence(occasion: Occasion) -> Iterator[Evidence]:
    chain = list(occasion.chain)
    if len(chain) > 3 * _CHAIN_ENDS:
        chain[2 * _CHAIN_ENDS - 1 : -_CHAIN_ENDS] = ["..."]
    if chain:
        yield Evidence("imports", " > ".join(chain))
    if occasion.certainty == "unknown":
        yield Evidence("unsure", occasion.trigger)
    elif occasion.trigger:
        yield Evidence("only if", occasion.trigger)


def remoteness(occasion: Occasion) -> int:
    """Ranks occasions, the surest first."""
    return list(_CEILINGS).index(occasion.certainty)


def _names_at_fault(call: Call) -> Iterator[str]:
    for fault in call.faults:
        if isinstance(fault, NotFound):
            yield from (fault.lookup.name, os.path.basename(fault.lookup.name))
        elif isinstance(fault, BadFile):
            yield fault.path
        elif isinstance(fault, Mismatch) and fault.provider:
            yield fault.provider.path
