"""A case holds one process under examination, and the faults that no check has explained yet."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Generic, TypeVar, cast

from torchdoctor.core.findings import Remedy, Severity
from torchdoctor.core.text import command
from torchdoctor.core.values import frozen_by_identity
from torchdoctor.diagnose.bundled_glibc import BundledGlibc, bundled_glibc
from torchdoctor.diagnose.copies import CopyFinder
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.linkage import SymbolVersion
from torchdoctor.elf.symbols import Symbol
from torchdoctor.installs.model import Simulation
from torchdoctor.installs.sequence import CERTAIN, Occasion, Role
from torchdoctor.loader import provenance
from torchdoctor.loader.binding import definition
from torchdoctor.loader.faults import Fault, UnboundSymbol
from torchdoctor.loader.objects import Attempt, LoadedObject

_F = TypeVar("_F", bound=Fault, covariant=True)
_K = TypeVar("_K")


@frozen_by_identity
class Problem(Generic[_F]):
    """A problem is a fault of the loader, with the role and label of the call that met it."""

    fault: _F
    role: Role
    label: str = ""
    occasion: Occasion = CERTAIN

    @property
    def stops_the_load(self) -> bool:
        """Whether the fault is fatal, and is sure to come while loading."""
        return self.fault.fatal and self.role != "late" and self.occasion.certainty == "certain"


class Case:
    """A case is what every check receives: one modelled process and its unexplained faults.

    Specific checks run first and claim faults, so that each cause is reported once.
    """

    def __init__(self, simulation: Simulation, options: tuple[str, ...] = ()) -> None:
        self.simulation = simulation
        self.install = simulation.install
        self.world = simulation.world
        self.view = self.world.view
        self.rules = self.world.rules
        self.finder = CopyFinder(simulation)
        self._options = options
        self._unclaimed: list[Problem[Fault]] = [
            Problem(fault, call.role, call.label, call.occasion)
            for call in simulation.calls
            for fault in call.faults
            if call.role != "optional"
            # What the host itself may never call is no concern of the install's.
            and not (call.role == "host" and isinstance(fault, UnboundSymbol) and not fault.fatal)
        ]
        if simulation.start_fault:
            self._unclaimed.append(Problem(simulation.start_fault, "torch"))
        self.all_problems = tuple(self._unclaimed)

    def claim(
        self, kind: type[_F], test: Callable[[Problem[_F]], object] = lambda _: True
    ) -> list[Problem[_F]]:
        """Takes the open problems of a kind that pass `test`, so that no later check sees them."""
        claimed, left = [], []
        for problem in self._unclaimed:
            fault = problem.fault
            typed = cast(Problem[_F], problem) if isinstance(fault, kind) else None
            if typed and test(typed):
                claimed.append(typed)
            else:
                left.append(problem)
        self._unclaimed = left
        return claimed

    @property
    def fails(self) -> bool:
        """Whether any problem, claimed or not, stops the load."""
        return any(problem.stops_the_load for problem in self.all_problems)

    @cached_property
    def bundled_glibc(self) -> BundledGlibc | None:
        """The pieces of glibc in the install's own folder, if it has any."""
        return bundled_glibc(self.world, self.simulation)

    def supplies(self, path: str, needs: Iterable[Symbol | SymbolVersion]) -> bool:
        """Tells whether a file defines every one of some symbols and versions."""
        elf = self.world.store.find(path)
        try:
            return elf is not None and all(
                elf.versions.defines(need)
                if isinstance(need, SymbolVersion)
                else definition(elf.symbols, need.name, need.version)
                for need in needs
            )
        except ElfError:
            return False

    def passed_over(self, winner: LoadedObject) -> list[Attempt]:
        """Lists the copies of a library that lay later on the search paths than `winner`."""
        process = self.simulation.process
        lookups = (lookup for _, lookup in self.simulation.lookups() if lookup.found is winner)
        return [a for lookup in lookups if process for a in provenance.passed_over(process, lookup)]

    def command(self, verb: str, *arguments: str) -> str:
        """Spells a torchdoctor command for this install, with the options of the present one."""
        options = (*self.install.options, *self._options)
        return command("torchdoctor", verb, *arguments, *self._paths, *options)

    @property
    def _paths(self) -> list[str]:
        is_whole = self.install.is_torch or self.install.job
        return self.install.arguments if is_whole else [self.simulation.target]

    def command_for(self, path: str, verb: str, *arguments: str) -> str:
        """Spells a torchdoctor command for one file, with the options of the present one."""
        return command("torchdoctor", verb, path, *arguments, *self._options)

    def why(self, name: str) -> str:
        """Spells the `why` command for a library or symbol, even one that starts with a dash."""
        if not name.startswith("-"):
            return self.command("why", name)
        options = (*self.install.options, *self._options)
        return command("torchdoctor", "why", *options, "--", name, *self._paths)

    def inspect(self, name: str) -> Remedy:
        """Makes the remedy of last resort, which shows where a library was sought."""
        return Remedy(
            f"see every place that was tried for {name}", self.why(name), is_last_resort=True
        )

    def ask_for_help(self, advice: str = "ask your help desk") -> Remedy:
        """Makes the remedy for what only a site's staff can supply, or can look into."""
        line = self.command("scan", "--format", "markdown")
        return Remedy(f"{advice}. For a report to send them", line, is_last_resort=True)

    def reinstall(self, path: str) -> Remedy | None:
        """Says how to get a good copy of a file, if it is the install's own or a package's."""
        if remedy := self.install.kind.reinstall(self.simulation, path):
            return remedy
        owner = self.simulation.installers.reinstall_file(path)
        return Remedy(f"reinstall {owner[0]}", action=owner[1]) if owner else None

    def restore(self, loaded: LoadedObject) -> Remedy | None:
        """Reinstalls a file that does not suit another, if it may have been replaced."""
        is_intact = self.simulation.installers.is_as_installed(loaded.path)
        return None if is_intact else self.reinstall(loaded.path)


def defines(loaded: LoadedObject, name: bytes) -> bool:
    """Tells whether a file defines a symbol. One whose symbols cannot be read does not."""
    try:
        return definition(loaded.elf.symbols, name, None) is not None
    except ElfError:
        return False


def severity(problems: Iterable[Problem[Fault]]) -> Severity:
    """Rates a finding by its problems. It is a note if all are in steps that are only possible."""
    problems = list(problems)
    if any(problem.stops_the_load for problem in problems):
        return "error"
    is_remote = problems and all(each.occasion.certainty == "possible" for each in problems)
    return "note" if is_remote else "warning"


def grouped(
    problems: Iterable[Problem[_F]], key: Callable[[Problem[_F]], _K]
) -> dict[_K, list[Problem[_F]]]:
    """Groups problems by a key, and keeps the order in which they were met."""
    groups: dict[_K, list[Problem[_F]]] = {}
    for problem in problems:
        groups.setdefault(key(problem), []).append(problem)
    return groups
