"""One process under examination, and the faults that no check has explained yet."""

import os
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from torchdoctor.core.findings import Remedy, Severity
from torchdoctor.core.rules import Rules
from torchdoctor.core.text import command
from torchdoctor.core.values import frozen_by_identity
from torchdoctor.evidence.dossier import Dossier
from torchdoctor.installs.model import Install, Role, Session
from torchdoctor.loader import trace
from torchdoctor.loader.faults import Fault, UnboundSymbol
from torchdoctor.loader.objects import Attempt, LoadedObject

F = TypeVar("F", bound=Fault, covariant=True)
K = TypeVar("K")


@frozen_by_identity
class Problem(Generic[F]):
    fault: F
    role: Role
    label: str = ""

    @property
    def stops_the_load(self) -> bool:
        return self.fault.fatal and self.role != "late"


class Case:
    """Specific checks run first and claim faults, so that each cause is reported once."""

    def __init__(
        self, session: Session, dossier: Dossier, rules: Rules, options: tuple[str, ...]
    ) -> None:
        self.session = session
        self.install = session.install
        self.dossier = dossier
        self.around = dossier.around
        self.rules = rules
        self._options = options
        self._open: list[Problem[Fault]] = [
            Problem(fault, step.role, step.label)
            for step in session.steps
            for fault in step.faults
            if step.role != "optional"
            # What the host itself may never call is no concern of the install's.
            and not (step.role == "host" and isinstance(fault, UnboundSymbol) and not fault.fatal)
        ]
        if session.start_fault:
            self._open.append(Problem(session.start_fault, "torch"))
        self.all_problems = tuple(self._open)

    def claim(
        self, kind: type[F], test: Callable[[Problem[F]], object] = lambda _: True
    ) -> list[Problem[F]]:
        claimed, left = [], []
        for problem in self._open:
            fault = problem.fault
            typed = Problem(fault, problem.role, problem.label) if isinstance(fault, kind) else None
            if typed and test(typed):
                claimed.append(typed)
            else:
                left.append(problem)
        self._open = left
        return claimed

    @property
    def fails(self) -> bool:
        return any(problem.stops_the_load for problem in self.all_problems)

    def passed_over(self, winner: LoadedObject) -> list[Attempt]:
        """The copies of a library that lay further along the paths of those who got `winner`."""
        process = self.session.process
        lookups = (lookup for _, lookup in self.session.lookups() if lookup.found is winner)
        return [a for lookup in lookups if process for a in trace.passed_over(process, lookup)]

    def command(self, verb: str, *arguments: str) -> str:
        """A torchdoctor command for this install, with the options of the present one."""
        return command("torchdoctor", verb, *arguments, *self._paths, *self._options)

    @property
    def _paths(self) -> list[str]:
        return [self.session.target] if self.install.kind == "plain" else spelling(self.install)

    def command_for(self, path: str, verb: str, *arguments: str) -> str:
        return command("torchdoctor", verb, path, *arguments, *self._options)

    def why(self, name: str) -> str:
        if not name.startswith("-"):
            return self.command("why", name)
        return command("torchdoctor", "why", *self._options, "--", name, *self._paths)

    def inspect(self, name: str) -> Remedy:
        return Remedy(
            f"see every place that was tried for {name}", self.why(name), is_last_resort=True
        )

    def reinstall(self, path: str) -> Remedy | None:
        """How to get a good copy of one of the install's own files."""
        packages = self.dossier.packages
        if self.install.kind == "r-torch" and self.around.is_own(path):
            return r_install("download LibTorch and lantern again", reinstall=True)
        if owner := packages.owner(path):
            wanted = f"{owner.name}=={owner.version}"
            return Remedy(f"reinstall {owner.name}", packages.install_command(wanted, force=True))
        return None


def spelling(install: Install) -> list[str]:
    """The paths that name an install on the command line."""
    if install.kind == "plain":
        return list(install.editable)
    if install.is_program:
        return [install.main]
    return [install.root, *install.files]


def r_install(text: str, reinstall: bool, module: str | None = None) -> Remedy:
    call = f"torch::install_torch({'reinstall = TRUE' if reinstall else ''})"
    loading = f"{command('module', 'load', module)} && " if module else ""
    return Remedy(text, loading + command("Rscript", "-e", call))


def severity(problems: Iterable[Problem[Fault]]) -> Severity:
    return "error" if any(problem.stops_the_load for problem in problems) else "warning"


def grouped(
    problems: Iterable[Problem[F]], key: Callable[[Problem[F]], K]
) -> dict[K, list[Problem[F]]]:
    groups: dict[K, list[Problem[F]]] = {}
    for problem in problems:
        groups.setdefault(key(problem), []).append(problem)
    return groups


def name_of(path: str) -> str:
    return os.path.basename(path)
