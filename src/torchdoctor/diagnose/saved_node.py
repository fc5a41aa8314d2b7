"""Carries a diagnosis over to a saved node.

The model reads this machine's files. Shared ones are the same on the node, but its own system
folders and local disks are not, and the node file knows only the names of its system libraries.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.findings import (
    LOADING_CHECK,
    Evidence,
    Finding,
    Remedy,
    Severity,
    Skipped,
    worst_first,
)
from torchdoctor.core.text import count, listing
from torchdoctor.core.versions import numbers
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.diagnose.occasions import on_occasion, remoteness
from torchdoctor.elf import constants as c
from torchdoctor.installs.model import Call, Simulation
from torchdoctor.loader.faults import BadFile, MissingVersion, NotFound, UnboundSymbol
from torchdoctor.loader.objects import LoadedObject, Lookup
from torchdoctor.machine.facts import SavedNode
from torchdoctor.machine.sites import is_below_any

_SYSTEM_FOLDERS = ("/usr", "/lib", "/lib64", "/bin", "/etc")
_SYSTEM_SEARCH = ("cache", "default")


def on_saved_node(
    diagnosis: Diagnosis,
    saved: SavedNode,
    ignored: frozenset[str],
    dispensable: Sequence[Call] = (),
) -> Diagnosis:
    """Drops the findings that may not hold on a saved node, and adds those that hold only there.

    The failure of a call in `dispensable` is at most a warning.
    """
    comparisons = [
        _NodeComparison(simulation, saved, dispensable) for simulation in diagnosis.simulations
    ]
    findings, skipped = [], list(diagnosis.skipped)
    for finding in diagnosis.findings:
        reasons = filter(None, (each.reason_to_skip(finding) for each in comparisons))
        if reason_to_skip := next(reasons, None):
            skipped.append(reason_to_skip)
        else:
            findings.append(finding)
    known = {finding.key for finding in findings}
    for finding in (found for each in comparisons for found in each.node_findings()):
        placed = replace(finding, install=diagnosis.install.root)
        if placed.rule not in ignored and placed.key not in known:
            known.add(placed.key)
            findings.append(placed)
    if borrowed := list(dict.fromkeys(name for each in comparisons for name in each.borrowed())):
        reason = (
            f"this machine's copies of {count(len(borrowed), 'library', 'libraries')} were read, "
            f"not those on {saved.node.name}: {listing(borrowed)}"
        )
        skipped.append(Skipped("node-local libraries", reason))
    return replace(diagnosis, findings=tuple(worst_first(findings)), skipped=tuple(skipped))


class _NodeComparison:
    """This compares one process, as it was modelled here, with what is known of a saved node."""

    def __init__(
        self, simulation: Simulation, saved: SavedNode, dispensable: Sequence[Call]
    ) -> None:
        self._dispensable = dispensable
        self._world = simulation.world
        self._simulation = simulation
        self._saved = saved
        self._name = saved.node.name
        sites = self._world.rules.sites.values()
        self._local = [*_SYSTEM_FOLDERS, *(folder for site in sites for folder in site.node_local)]

    def reason_to_skip(self, finding: Finding) -> Skipped | None:
        """Says why a finding that was made here may not hold on the saved node."""
        check = LOADING_CHECK if finding.severity == "error" else finding.rule
        for fault in (fault for call in self._simulation.calls for fault in call.faults):
            local = None
            if isinstance(fault, NotFound) and finding.subject == fault.lookup.name:
                drivers = {file.name: file.path for file in self._saved.gpus.files}
                if path := drivers.get(finding.subject):
                    return Skipped("driver symbols", f"{path} is on {self._name}, and not here")
                local = self._where_it_may_be(fault.lookup)
            elif isinstance(fault, MissingVersion | UnboundSymbol) and fault.provider:
                is_same_glibc = finding.subject.startswith("GLIBC_") and self._has_same_glibc()
                if finding.object == fault.requester.path and not is_same_glibc:
                    is_about_it = finding.rule in ("missing-version", "undefined-symbol")
                    local = self._if_local(fault.provider.path) if is_about_it else None
            elif isinstance(fault, BadFile) and finding.object == fault.path:
                local = self._if_local(fault.path)
            if local:
                reason = (
                    f"here, {finding.message}; {local} on {self._name} cannot be read from here"
                )
                return Skipped(check, reason)
        return None

    def borrowed(self) -> Iterator[str]:
        """Yields the names of this machine's libraries that were read in place of the node's."""
        return (o.file_name for o in self._simulation.objects[1:] if self._if_local(o.path))

    def node_findings(self) -> Iterator[Finding]:
        """Yields what would fail on the node alone: its architecture, libraries or glibc."""
        simulation, saved = self._simulation, self._saved
        elf, machine = self._world.store.find(simulation.target), saved.node.cpu.machine
        if elf and elf.machine != machine and machine in ("x86_64", "aarch64"):
            message = f"{simulation.target} is for {elf.machine}, and {self._name} is {machine}"
            remedy = Remedy(f"install a build for {machine}, or choose another partition")
            yield Finding(
                "invalid-object", "error", simulation.target, machine, message, (), (remedy,)
            )
        elif simulation.process and simulation.process.settings.build.path == saved.loader:
            for call in simulation.calls:
                if call.role != "optional":
                    yield from self._absent_libraries(call)
                    yield from self._old_glibc(call)

    def _absent_libraries(self, call: Call) -> Iterator[Finding]:
        for lookup in call.load.lookups:
            found, name = lookup.found, lookup.name
            if not found or lookup.reused or found.place.via not in _SYSTEM_SEARCH:
                continue
            is_absent = name not in self._saved.libraries and self._if_local(found.path)
            is_left_to_gpu_checks = call.role == "late" and self._world.rules.library(name).driver
            if is_absent and not is_left_to_gpu_checks and not self._where_it_may_be(lookup):
                finding = Finding(
                    "late-library-missing" if call.role == "late" else "missing-library",
                    self._severity(call),
                    lookup.requester.path,
                    name,
                    f"{lookup.requester.file_name} needs {name}, which {self._name} does not have",
                    (Evidence("found", f"{found.path}, which is on this machine only"),),
                    (Remedy("load a module that has it, or ask support to install it there"),),
                )
                yield self._rated(finding, call, {found})

    def _old_glibc(self, call: Call) -> Iterator[Finding]:
        glibc = self._saved.glibc
        if not glibc or self._has_same_glibc():
            return
        needs = [
            (version.name, loaded)
            for loaded in call.load.objects
            if not self._if_local(loaded.path)
            for version in loaded.elf.versions.needed
            if version.name.startswith("GLIBC_2") and not version.flags & c.VER_FLG_WEAK
        ]
        if unmet := [(name, each) for name, each in needs if numbers(name)[:2] > numbers(glibc)]:
            _, name, path = max((numbers(name), name, each.path) for name, each in unmet)
            message = f"{path} needs version {name}, and {self._name} has glibc {glibc}"
            remedy = Remedy("use a build for that glibc, such as one made on the node itself")
            finding = Finding(
                "missing-version", self._severity(call), path, name, message, (), (remedy,)
            )
            yield self._rated(finding, call, {each for _, each in unmet})

    def _rated(self, finding: Finding, call: Call, unfit: set[LoadedObject]) -> Finding:
        """Goes by the surest call that needs an `unfit` file, which may not be the first one."""
        occasions = [call.occasion]
        for other in () if call.occasion.certainty == "certain" else self._simulation.calls:
            opened = (request.found for request in other.load.requests if request.found)
            is_needed = other.role not in ("optional", "late")
            if is_needed and any(unfit.intersection(each.closure()) for each in opened):
                occasions.append(other.occasion)
        return on_occasion(finding, min(occasions, key=remoteness))

    def _has_same_glibc(self) -> bool:
        process = self._simulation.process
        return bool(process and process.settings.build.release_text == self._saved.glibc)

    def _where_it_may_be(self, lookup: Lookup) -> str | None:
        for attempt in lookup.attempts:
            if attempt.place.via in _SYSTEM_SEARCH:
                if lookup.name in self._saved.libraries:
                    return lookup.name
            elif local := self._if_local(attempt.path):
                return local
        return None

    def _if_local(self, path: str) -> str | None:
        is_local = is_below_any(self._world.view.real(path), self._local)
        is_named = path == self._simulation.target or self._simulation.is_own(path)
        return self._world.view.absolute(path) if is_local and not is_named else None

    def _severity(self, call: Call) -> Severity:
        return "warning" if call.role == "late" or call in self._dispensable else "error"
