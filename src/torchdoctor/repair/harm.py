"""Compares an install before and after a change, to find what the change has made worse."""

from collections.abc import Iterator

from torchdoctor.core.findings import Finding, Severity
from torchdoctor.core.names import names_stubs
from torchdoctor.core.text import count
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.loader.faults import UnboundSymbol
from torchdoctor.repair.plan import rank

# These warnings say that libraries from two places meet, which is what a variable brings about.
# Any other was there all along, behind the error that has been cured.
_MEETINGS = ("shadowed-library", "mixed-family", "duplicate-runtime", "symbol-clash")


def new_findings(before: Diagnosis, after: Diagnosis, severity: Severity) -> Iterator[Finding]:
    """Yields the findings of one severity that were absent before, or less severe."""
    for finding in after.findings:
        if finding.severity == severity and rank(before, finding.key) < rank(after, finding.key):
            yield finding


def harm_to_loads(before: Diagnosis, after: Diagnosis) -> str | None:
    """Asks the loads themselves, since a finding can be ignored, or be shared by several files."""
    if failing := _failing_targets(after) - _failing_targets(before):
        return f"{min(failing)} would not load"
    known = _unbound(before)
    if unbound := [fault for key, fault in _unbound(after).items() if key not in known]:
        such_as = wording.symbol_list([unbound[0].symbol])
        return f"{count(len(unbound), 'symbol')} would be left unbound, such as {such_as}"
    return None


def harm_of(before: Diagnosis, after: Diagnosis, *, is_for_an_error: bool) -> str | None:
    """Says what is wrong after a change to the variables that was not wrong before."""
    warnings = new_findings(before, after, "warning")
    brought = [
        *new_findings(before, after, "error"),
        *(each for each in warnings if each.rule in _MEETINGS or not is_for_an_error),
    ]
    if brought:
        return brought[0].message
    # To a scan, an absent driver is only a note, since a login node has none.
    if lost := _drivers(before) - _drivers(after):
        return f"the GPU driver's {min(lost)} would not be found"
    return harm_to_loads(before, after)


def _drivers(diagnosis: Diagnosis) -> set[str]:
    """Names the parts of the real GPU driver that are found."""
    library = diagnosis.world.rules.library
    parts = (loaded for loaded in diagnosis.all_objects() if library(loaded.path).driver)
    return {part.name for part in parts if not names_stubs(part.path, part.file.real_path)}


def _failing_targets(diagnosis: Diagnosis) -> set[str]:
    """Gives the targets that do not load, and leaves extensions to their findings."""
    return {s.target for s in diagnosis.simulations if s.failing_roles - {"extension"}}


def _unbound(diagnosis: Diagnosis) -> dict[tuple[str, bytes], UnboundSymbol]:
    faults = (fault for simulation in diagnosis.simulations for fault in simulation.unbound_calls)
    return {(fault.requester.file_name, fault.symbol.name): fault for fault in faults}
