"""Records the dlopen calls that a host makes."""

from dataclasses import dataclass, field

from torchdoctor.core.findings import Skipped
from torchdoctor.installs.model import Host, Role, Step, World
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.loader.process import Load, Mode, Process


@dataclass
class Replay:
    world: World
    host: Host | None
    process: Process
    role: Role = "torch"  # of the install being loaded
    loads: list[tuple[Role, Load, str]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def open(
        self,
        path: str,
        mode: Mode = Mode.NOW,
        *,
        role: Role | None = None,
        label: str = "",
        caller: LoadedObject | None = None,
    ) -> Load:
        """A failure that the host would not survive is kept, so that later calls are checked."""
        role = role or self.role
        load = self.process.dlopen(path, mode, caller, keep_failed=role not in ("optional", "late"))
        return self.record(load, role, label)

    def record(self, load: Load, role: Role, label: str = "") -> Load:
        self.loads.append((role, load, label))
        return load

    def skip(self, check: str, reason: str) -> None:
        self.skipped.append(Skipped(check, reason))

    def steps(self) -> tuple[Step, ...]:
        return tuple(
            Step(role, load, tuple(self.process.lasting(load)), label)
            for role, load, label in self.loads
        )
