"""Runs every check on an install."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from torchdoctor.core import memory
from torchdoctor.core.findings import Finding, Severity, Skipped, worst_first
from torchdoctor.core.text import count
from torchdoctor.core.values import frozen
from torchdoctor.diagnose.case import Case
from torchdoctor.diagnose.checks import (
    builds,
    completeness,
    extensions,
    files,
    first_use,
    glibc,
    hosts,
    import_order,
    imports,
    libraries,
    limits,
    numpy_abi,
    packages,
    programs,
    runtimes,
    search_paths,
    shadowing,
    symbols,
    versions,
)
from torchdoctor.diagnose.occasions import Occasions
from torchdoctor.installs.model import Install, Simulation
from torchdoctor.installs.simulate import HostChoice, simulate
from torchdoctor.installs.world import World
from torchdoctor.loader.objects import LoadedObject, Lookup

# From the most specific cause to the least: an earlier check claims the faults that it explains.
_CHECKS: tuple[Callable[[Case], Iterable[Finding]], ...] = (
    hosts.wrong_hosts,
    packages.left_out_wheels,
    libraries.absent_preloads,
    completeness.incomplete_installs,
    hosts.shadowed_installs,
    programs.interpreters,
    limits.noexec_mounts,
    files.bad_files,
    glibc.glibc_conflicts,
    runtimes.two_torches,
    shadowing.shadowed_libraries,
    shadowing.mixed_families,
    builds.unusable_builds,
    extensions.extension_mismatches,
    packages.package_conflicts,
    first_use.first_uses,
    libraries.missing_libraries,
    versions.missing_versions,
    import_order.import_order,
    symbols.undefined_symbols,
    numpy_abi.numpy_mismatches,
    limits.executable_stacks,
    limits.static_tls,
    limits.address_space,
    limits.cpu_levels,
    runtimes.duplicate_runtimes,
    programs.unlinked_backends,
    search_paths.search_path_entries,
)


@frozen
class CheckSettings:
    """These settings say how installs are to be examined."""

    host_choice: HostChoice
    ignored: frozenset[str] = frozenset()
    options: tuple[str, ...] = ()  # The options to repeat in the commands that findings suggest.


@frozen
class Diagnosis:
    """A diagnosis holds the findings about one install, with the live model that they came from."""

    world: World
    install: Install
    simulations: tuple[Simulation, ...]
    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]

    @property
    def errors(self) -> list[Finding]:
        """The findings that are neither warnings nor notes."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @cached_property
    def severities(self) -> dict[tuple[str, ...], Severity]:
        """The severity of each finding, by the finding's key."""
        return {finding.key: finding.severity for finding in self.findings}

    @property
    def first_started(self) -> Simulation | None:
        """The first of its processes that the model could start."""
        return next((simulation for simulation in self.simulations if simulation.process), None)

    def all_objects(self) -> Iterator[LoadedObject]:
        """Yields the files that each of its processes maps."""
        return (loaded for simulation in self.simulations for loaded in simulation.all_objects)

    def lookups_of(self, name: str) -> Sequence[tuple[Simulation, Lookup]]:
        """Lists the requests for a library of this name, each with the process that made it."""
        return self._lookups.get(name, ())

    @cached_property
    def _lookups(self) -> dict[str, list[tuple[Simulation, Lookup]]]:
        by_name: dict[str, list[tuple[Simulation, Lookup]]] = {}
        for simulation in self.simulations:
            for _, lookup in simulation.lookups():
                by_name.setdefault(lookup.name, []).append((simulation, lookup))
        return by_name


def examine(world: World, install: Install, settings: CheckSettings) -> Diagnosis:
    """Models an install's processes, runs every check on each, and merges equal findings."""
    modelled = tuple(simulate(world, install, settings.host_choice))
    found: list[Finding] = []
    for simulation in modelled:
        case, occasions = Case(simulation, settings.options), Occasions(simulation)
        of_loads = (occasions.rated(each) for check in _CHECKS for each in check(case))
        for finding in chain(of_loads, imports.failed_imports(case)):
            memory.check()
            found.append(replace(first_use.with_origin(case, finding), install=install.root))
    unique: dict[tuple[str, ...], Finding] = {}
    for finding in worst_first(found):
        if finding.rule not in settings.ignored:
            unique.setdefault(finding.key, finding)
    skipped = [item for simulation in modelled for item in simulation.skipped]
    calls = [call for s in modelled for call in s.calls if call.role not in ("optional", "late")]
    if undecided := sum(c.load.undecided for c in calls if c.occasion.certainty != "possible"):
        reason = f"{count(undecided, 'symbol')} may come from a library that did not load"
        skipped.append(Skipped("undefined-symbol", reason))
    return Diagnosis(
        world, install, modelled, tuple(unique.values()), tuple(dict.fromkeys(skipped))
    )
