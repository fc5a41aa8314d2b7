"""The one place that wires the layers together."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from torchdoctor.checks.elsewhere import on_saved_node
from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.checks.survey import Survey, opened_earlier, survey
from torchdoctor.core.disk import Disk
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.findings import Finding, Skipped
from torchdoctor.core.rules import Rules
from torchdoctor.elf.file import ElfStore
from torchdoctor.installs import discover
from torchdoctor.installs.model import Session, World
from torchdoctor.installs.sessions import Hosting, sessions
from torchdoctor.loader.settings import System
from torchdoctor.node import variables
from torchdoctor.node.documents import read_document, recorded_variables
from torchdoctor.node.facts import read_node
from torchdoctor.node.gpus import Demand, GpuFacts
from torchdoctor.node.job import Job
from torchdoctor.node.saved import SavedNode, read_saved_node
from torchdoctor.repair import automatic
from torchdoctor.repair.outcome import Outcome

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
    env_from: Path | None = None
    node: Path | None = None


@dataclass(frozen=True)
class Report:
    diagnoses: tuple[Diagnosis, ...]
    strict: bool
    gpus: GpuFacts | None = field(default=None, kw_only=True)  # where the driver has been asked
    saved: SavedNode | None = field(default=None, kw_only=True)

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

    outcome: Outcome
    dry_run: bool


@dataclass(frozen=True)
class PreflightReport(Report):
    unchecked: tuple[str, ...] = ()  # why the job may fail although no error was found

    @property
    def ok(self) -> bool:
        return super().ok and not (self.strict and self.unchecked)


def scan(paths: Paths = (), options: Options | None = None) -> Report:
    """Diagnoses installs. Changes nothing, and runs none of the code that it reads."""
    options = options or Options()
    saved = _saved_node(options)
    look = _survey(paths, options, "scan", saved)
    diagnoses = _advised(look.diagnoses(), look)
    if saved:
        diagnoses = tuple(on_saved_node(d, saved, look.inquiry.ignored) for d in diagnoses)
    return Report(diagnoses, options.strict, gpus=saved.gpus if saved else None, saved=saved)


def preflight(
    paths: Paths = (),
    options: Options | None = None,
    *,
    command: Sequence[Path] = (),
    gpus: int | None = None,
    devices: Sequence[int] = (),
    min_capability: tuple[int, int] | None = None,
    require: Sequence[str] = (),
    probe: bool = False,
    timeout: float = 30,
) -> PreflightReport:
    """Judges a job on this node. `command` picks the host and the install, and is not run."""
    demand = Demand(gpus, tuple(devices), min_capability)
    job = Job(tuple(_texts(command)), demand, tuple(require), probe, timeout)
    *_, report = preflight_stages(paths, options or Options(), job)
    return report


def preflight_stages(paths: Paths, options: Options, job: Job) -> Iterator[PreflightReport]:
    """Ever fuller reports, of which each can stand if there is no time for the next."""
    from torchdoctor.checks.job import judgements

    check_usage(options, job)
    if sys.platform != "linux":
        reason = f"torchdoctor checks jobs on Linux only, and this is {sys.platform}"
        yield PreflightReport((), options.strict, (reason,))
        return
    saved = _saved_node(options)
    world = _world(options, saved)
    inquiry = _inquiry(world, options, "preflight")
    for each in judgements(world, inquiry, _texts(paths), job, saved, automatic.with_advice):
        yield PreflightReport(
            each.diagnoses, options.strict, each.unchecked, gpus=each.gpus, saved=saved
        )


def check_usage(options: Options, job: Job) -> None:
    if options.node is not None and job.probe:
        raise TorchDoctorError("--probe loads torch on this machine, so it cannot go with --node")
    if options.env_from is not None and options.node is None:
        raise TorchDoctorError(
            "preflight would run the libraries that the report's variables point to",
            "Add --node FILE, with which nothing is run, or use `torchdoctor scan --env-from`.",
        )


def describe_node(options: Options, timeout: float) -> tuple[World, SavedNode]:
    from torchdoctor.evidence import system

    world = _world(options)
    return world, system.describe_node(world, timeout)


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
    from torchdoctor.repair import requested, run

    options = options or Options()
    edits = requested.checked_edits(
        _world(options),
        add=["$ORIGIN"] * add_origin + _texts(add_path),
        remove=_texts(remove_path),
        interpreter=None if set_interpreter is None else os.fspath(set_interpreter),
        clear_stack=clear_execstack,
        force=force,
    )
    look = partial(_survey, paths, options, "fix")
    first = look()
    if dry_run:
        outcome = run.rehearse(first, edits, engine)
    else:
        outcome = run.carry_out(first, look, edits, engine, progress)
    return FixReport(_advised(outcome.left, first), options.strict, outcome, dry_run)


def model(paths: Paths, options: Options, verb: str) -> list[Session]:
    """The modelled processes alone, with no checks."""
    look = _survey(paths, options, verb)
    return [s for i in look.installs for s in sessions(look.world, i, look.inquiry.hosting)]


def default_roots() -> list[str]:
    """Where `fix` with no PATH would keep its backups."""
    from torchdoctor.repair.writing import roots_of

    world = _world(Options())
    return [root for install in discover.without_paths(world) for root in roots_of(world, install)]


def _survey(paths: Paths, options: Options, verb: str, saved: SavedNode | None = None) -> Survey:
    if options.node is not None and saved is None:
        raise TorchDoctorError(f"only scan and preflight take a saved node, and {verb} does not")
    world = _world(options, saved)
    return survey(world, _inquiry(world, options, verb), _texts(paths), verb)


def _inquiry(world: World, options: Options, verb: str) -> Inquiry:
    earlier = [opened_earlier(world, *opened, verb) for opened in _opened_earlier(options)]
    hosting = Hosting(None if options.host is None else os.fspath(options.host), tuple(earlier))
    return Inquiry(hosting, frozenset(options.ignore), _as_arguments(options))


def _opened_earlier(options: Options) -> list[tuple[str, bool]]:
    """Each with whether it is global. One that is in both lists has its place in `after`."""
    ordered, published = _texts(options.after), _texts(options.after_global)
    first = [path for path in published if path not in ordered]
    return [(path, path in published) for path in first + ordered]


def _advised(diagnoses: Sequence[Diagnosis], look: Survey) -> tuple[Diagnosis, ...]:
    return tuple(automatic.with_advice(diagnosis, look.inquiry) for diagnosis in diagnoses)


def _world(options: Options, saved: SavedNode | None = None) -> World:
    def adjusted(env: Mapping[str, str]) -> dict[str, str]:
        return {**{name: env[name] for name in env if name not in options.unset}, **options.env}

    env = adjusted(os.environ)
    rules = Rules(_texts(options.rules), env)
    if options.env_from is not None:
        recorded = recorded_variables(read_document(os.fspath(options.env_from)))
        env = adjusted(variables.replaced(os.environ, recorded, rules))
    disk = Disk(None if options.sysroot is None else os.fspath(options.sysroot))
    return World(System(ElfStore(FileView(disk)), saved.node if saved else read_node()), env, rules)


def _saved_node(options: Options) -> SavedNode | None:
    return None if options.node is None else read_saved_node(os.fspath(options.node))


def _texts(paths: Paths) -> list[str]:
    return [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _as_arguments(options: Options) -> tuple[str, ...]:
    values = {
        "--host": _texts(options.host or ()),
        "--env-from": _texts(options.env_from or ()),
        "--env": [f"{name}={value}" for name, value in options.env.items()],
        "--unset": options.unset,
        "--sysroot": _texts(options.sysroot or ()),
        "--rules": _texts(options.rules),
    }
    pairs = [(flag, value) for flag, own in values.items() for value in own]
    for path, is_global in _opened_earlier(options):
        pairs.append(("--after-global" if is_global else "--after", path))
    return tuple(word for pair in pairs for word in pair)
