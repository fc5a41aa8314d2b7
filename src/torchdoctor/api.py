"""The one place that wires the layers together."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.checks.survey import Survey, opened_earlier, survey
from torchdoctor.core.disk import Disk
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.findings import Finding, Skipped
from torchdoctor.core.rules import Rules
from torchdoctor.elf.file import ElfStore
from torchdoctor.installs import discover
from torchdoctor.installs.model import Session, World
from torchdoctor.installs.sessions import Hosting, sessions
from torchdoctor.loader.settings import System
from torchdoctor.node.facts import read_node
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

    outcome: Outcome
    dry_run: bool


def scan(paths: Paths = (), options: Options | None = None) -> Report:
    """Diagnoses installs. Changes nothing, and runs none of the code that it reads."""
    options = options or Options()
    look = _survey(paths, options, "scan")
    return Report(_advised(look.diagnoses(), look), options.strict)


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


def _survey(paths: Paths, options: Options, verb: str) -> Survey:
    world = _world(options)
    earlier = [opened_earlier(world, path, True, verb) for path in _texts(options.after_global)]
    earlier += [opened_earlier(world, path, False, verb) for path in _texts(options.after)]
    hosting = Hosting(None if options.host is None else os.fspath(options.host), tuple(earlier))
    inquiry = Inquiry(hosting, frozenset(options.ignore), _as_arguments(options))
    return survey(world, inquiry, _texts(paths), verb)


def _advised(diagnoses: Sequence[Diagnosis], look: Survey) -> tuple[Diagnosis, ...]:
    return tuple(automatic.with_advice(diagnosis, look.inquiry) for diagnosis in diagnoses)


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
