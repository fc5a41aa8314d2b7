"""The one place that wires the layers together."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torchdoctor.checks.examine import Diagnosis, Inquiry, examine
from torchdoctor.core.changes import Change
from torchdoctor.core.disk import Disk
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.findings import Finding, Remedy, Skipped
from torchdoctor.core.rules import Rules
from torchdoctor.elf.file import ElfStore
from torchdoctor.installs import discover
from torchdoctor.installs.model import Install, Session, World
from torchdoctor.installs.sessions import Earlier, Hosting, sessions
from torchdoctor.loader.settings import System
from torchdoctor.node.facts import read_node
from torchdoctor.repair import automatic
from torchdoctor.repair.planner import Plan
from torchdoctor.repair.proposals import describe

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


@dataclass(frozen=True)
class Options:
    """How processes are modelled. Each field is the command-line option of the same name."""

    host: Path | None = None
    after: Sequence[Path] = ()
    after_global: Sequence[Path] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    unset: Sequence[str] = ()
    sysroot: Path | None = None
    rules: Sequence[Path] = ()
    ignore: Sequence[str] = ()
    strict: bool = False


@dataclass(frozen=True)
class Report:
    diagnoses: tuple[Diagnosis, ...]
    strict: bool

    @property
    def findings(self) -> list[Finding]:
        return [finding for diagnosis in self.diagnoses for finding in diagnosis.findings]

    @property
    def skipped(self) -> list[Skipped]:
        return list(dict.fromkeys(item for d in self.diagnoses for item in d.skipped))

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return all(finding.severity not in failing for finding in self.findings)


@dataclass(frozen=True)
class FixReport(Report):
    """The findings are those that are left, or that would be after a dry run."""

    changes: tuple[tuple[Change, str], ...]  # each with its description
    dry_run: bool
    caveats: tuple[str, ...] = ()
    follow_ups: tuple[Remedy, ...] = ()
    backup_bytes: int = 0
    undo_paths: tuple[str, ...] = ()


def scan(paths: Paths = (), options: Options | None = None) -> Report:
    """Diagnoses installs. Changes nothing, and runs none of the code that it reads."""
    job = _Job(paths, options or Options(), "scan")
    return Report(job.advised(job.diagnoses()), job.options.strict)


def fix(
    paths: Paths = (),
    options: Options | None = None,
    *,
    add_path: Paths = (),
    remove_path: Paths = (),
    add_origin: bool = False,
    set_interpreter: Path | None = None,
    clear_execstack: bool = False,
    dry_run: bool = False,
    force: bool = False,
    engine: Literal["builtin", "lief"] = "builtin",
    progress: Callable[[str, int, int], None] | None = None,
) -> FixReport:
    """Makes the edits that are named, or else plans the repairs. Writes all of them or none."""
    from torchdoctor.repair import fixing, requested, writing
    from torchdoctor.repair.store.transaction import transaction

    options = options or Options()
    world = _world(options)
    edits = requested.Edits(
        add=requested.checked_folders(world, ["$ORIGIN"] * add_origin + _texts(add_path), force),
        remove=tuple(_texts(remove_path)),
        interpreter=None
        if set_interpreter is None
        else requested.checked_interpreter(world, os.fspath(set_interpreter), force),
        clear_stack=clear_execstack,
        force=force,
    )

    def prepare(job: _Job) -> list[Plan]:
        if edits:
            plans = fixing.plan_requested(job.diagnoses(), job.inquiry, edits, job.paths)
        else:
            plans = fixing.plan_bare(
                job.diagnoses(), job.inquiry, were_named=bool(job.paths), force=force
            )
        fixing.refuse_read_only(plans, job.inquiry, edits)
        return plans

    job = _Job(paths, options, "fix", world)
    recovered = None if dry_run else writing.settle_interrupted(world, job.installs)
    job = job if recovered is None else _Job(paths, options, "fix")
    plans = prepare(job)
    roots, caveats, backup_bytes = writing.locked_roots(plans), recovered or (), 0
    left = [plan.after for plan in plans]
    if dry_run:
        caveats = writing.foreseen_caveats(plans, engine)
    elif roots:
        with transaction(roots) as held:
            plans = prepare(_Job(paths, options, "fix"))  # another run may have come first
            report = _fix_report(plans, options, dry_run)
            applied = held.apply(writing.disk_changes(plans), engine, progress)
        caveats, backup_bytes = (*caveats, *held.recovered, *applied.caveats), applied.backup_bytes
        left = [examine(_world(options), plan.before.install, job.inquiry) for plan in plans]
    if dry_run or not roots:
        report = _fix_report(plans, options, dry_run)
    return replace(
        report,
        diagnoses=job.advised(left),
        caveats=caveats,
        backup_bytes=backup_bytes,
        undo_paths=tuple(roots),
    )


def model(paths: Paths, options: Options, verb: str) -> list[Session]:
    """The modelled processes alone, with no checks."""
    job = _Job(paths, options, verb)
    return [s for i in job.installs for s in sessions(job.world, i, job.inquiry.hosting)]


def default_roots() -> list[str]:
    """Where `fix` with no PATH would keep its backups."""
    from torchdoctor.repair.writing import roots_of

    world = _world(Options())
    return [root for install in discover.without_paths(world) for root in roots_of(world, install)]


class _Job:
    """One look at the files. What it has read is never read again, so a write needs a new one."""

    def __init__(self, paths: Paths, options: Options, verb: str, world: World | None = None):
        self.options = options
        self.world = world or _world(options)
        self.paths = [discover.resolve(self.world, path, verb) for path in _texts(paths)]
        self.installs: list[Install] = discover.discover(self.world, self.paths, verb)
        for rule in options.ignore:
            if rule not in self.world.rules.names:
                known = ", ".join(self.world.rules.names)
                raise TorchDoctorError(f"there is no rule called {rule}", f"The rules: {known}")
        earlier = [self._earlier(path, True, verb) for path in _texts(options.after_global)]
        earlier += [self._earlier(path, False, verb) for path in _texts(options.after)]
        host = None if options.host is None else os.fspath(options.host)
        hosting = Hosting(host, tuple(earlier))
        self.inquiry = Inquiry(hosting, frozenset(options.ignore), _as_arguments(options))

    def diagnoses(self) -> list[Diagnosis]:
        return [examine(self.world, install, self.inquiry) for install in self.installs]

    def advised(self, diagnoses: Sequence[Diagnosis]) -> tuple[Diagnosis, ...]:
        return tuple(automatic.with_advice(diagnosis, self.inquiry) for diagnosis in diagnoses)

    def _earlier(self, path: str, is_global: bool, verb: str) -> Earlier:
        if "/" not in path and not self.world.view.find(path):
            return Earlier(path, is_global)  # a name for the loader to search for
        path = discover.resolve(self.world, path, f"{verb} --after")
        if not self.world.view.is_folder(path):
            return Earlier(path, is_global)
        installs = [i for i in discover.at_path(self.world, path) if i.kind != "plain"]
        if not installs:
            raise TorchDoctorError(
                f"--after takes a library or a torch install, and {path} is neither"
            )
        return Earlier(installs[0], is_global)


def _fix_report(plans: Sequence[Plan], options: Options, dry_run: bool) -> FixReport:
    changes = tuple((c, describe(plan.before, c)) for plan in plans for c in plan.changes)
    follow_ups = tuple(filter(None, map(automatic.cmake_remedy, plans)))
    return FixReport((), options.strict, changes, dry_run, follow_ups=follow_ups)


def _world(options: Options) -> World:
    env = {name: value for name, value in os.environ.items() if name not in options.unset}
    env |= options.env
    disk = Disk(None if options.sysroot is None else os.fspath(options.sysroot))
    system = System(ElfStore(FileView(disk)), read_node())
    return World(system, env, Rules(_texts(options.rules), env))


def _texts(paths: Paths) -> list[str]:
    return [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _as_arguments(options: Options) -> tuple[str, ...]:
    values = {
        "--host": _texts(options.host or ()),
        "--after-global": _texts(options.after_global),
        "--after": _texts(options.after),
        "--env": [f"{name}={value}" for name, value in options.env.items()],
        "--unset": options.unset,
        "--sysroot": _texts(options.sysroot or ()),
        "--rules": _texts(options.rules),
    }
    return tuple(word for flag, own in values.items() for value in own for word in (flag, value))
