"""The Python API, which also carries out the commands of the same names.

A function imports what only it needs, since start-up is much of a scan's time. None of them
holds a descriptor once it has returned or raised.
"""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError, system_failures_explained
from torchdoctor.core.options import Options, PathArgument, Paths, texts
from torchdoctor.diagnose.selection import Selection, select_installs
from torchdoctor.diagnose.summary import summarise
from torchdoctor.fs.disk import closing_files
from torchdoctor.installs.python.job_files import is_wheel, refuse_wheel
from torchdoctor.installs.world import make_world
from torchdoctor.machine.saved import read_saved_node
from torchdoctor.repair.advice import with_advice
from torchdoctor.results import FixReport, PreflightReport, Report

if TYPE_CHECKING:
    from torchdoctor.features.audit.result import AuditReport
    from torchdoctor.features.undo.result import UndoReport


@closing_files()
@system_failures_explained()
def scan(paths: Paths = (), options: Options | None = None) -> Report:
    """Diagnoses installs or wheels. It changes nothing, and runs none of the code that it reads."""
    options = options or Options()
    saved = None if options.node is None else read_saved_node(os.fspath(options.node))
    world = make_world(options, saved)
    if any(is_wheel(world, path) for path in texts(paths)):
        from torchdoctor.features.wheels.trials import scan_wheels

        return scan_wheels(world, texts(paths), options, saved)
    selection = select_installs(world, paths, options, "scan")
    diagnoses = [with_advice(each, selection.settings) for each in selection.diagnoses()]
    memory.keep(diagnoses)
    if saved:
        from torchdoctor.diagnose.saved_node import on_saved_node

        diagnoses = [on_saved_node(each, saved, selection.settings.ignored) for each in diagnoses]
    return summarise(Report, diagnoses, options.strict, saved, saved.gpus if saved else None)


@closing_files()
@system_failures_explained()
def fix(
    paths: Paths = (),
    options: Options | None = None,
    *,
    add_path: Paths = (),
    remove_path: Paths = (),
    add_origin: bool = False,
    set_interpreter: PathArgument | None = None,
    clear_execstack: bool = False,
    dry_run: bool = False,
    force: bool = False,
    engine: Literal["builtin", "lief"] = "builtin",
    progress: Callable[[str, int, int], None] | None = None,
) -> FixReport:
    """Makes the edits that are named, or else plans the repairs. It writes all of them or none."""
    from torchdoctor.repair import requested, run

    options = options or Options()
    if options.node is not None:
        raise TorchDoctorError("fix repairs for this machine, so it takes no saved node")
    world = make_world(options)
    for path in texts(paths):
        refuse_wheel(world, path, "fix")
    edits = requested.checked_edits(
        world,
        add=["$ORIGIN", *texts(add_path)] if add_origin else texts(add_path),
        remove=texts(remove_path),
        interpreter=None if set_interpreter is None else os.fspath(set_interpreter),
        clear_stack=clear_execstack,
        force=force,
    )

    def look() -> Selection:
        return select_installs(make_world(options), paths, options, "fix")

    if dry_run:
        return run.rehearse(look(), edits, engine, options.strict)
    return run.carry_out(look, edits, engine, options.strict, progress)


@closing_files()
@system_failures_explained()
def preflight(
    paths: Paths = (),
    options: Options | None = None,
    *,
    command: Sequence[PathArgument] = (),
    gpus: int | None = None,
    devices: Sequence[int] = (),
    min_capability: tuple[int, int] | None = None,
    require: Sequence[str] = (),
    probe: bool = False,
    timeout: float = 30,
) -> PreflightReport:
    """Judges a job on this node. `command` is not run, but its imports may be tried for real."""
    from torchdoctor.diagnose.node.job import Demand
    from torchdoctor.features.preflight.request import Job
    from torchdoctor.features.preflight.stages import stages

    if isinstance(devices, str):
        raise TorchDoctorError(f"devices takes a list of numbers such as [0, 1], not {devices!r}")
    demand = Demand(gpus, tuple(devices), min_capability)
    job = Job(tuple(texts(command)), demand, tuple(texts(require)), probe, timeout)
    *_, report = stages(paths, options or Options(), job)
    return report


@closing_files()
@system_failures_explained()
def audit(
    folders: Paths = (),
    options: Options | None = None,
    *,
    depth: int = 10,
    jobs: int | None = None,
    timeout: float = 60,
    all_nodes: bool = False,
    progress: Callable[[str, int, int | None], None] | None = None,
) -> "AuditReport":
    """Finds and checks every install below some folders, in forks. It runs and writes nothing."""
    from torchdoctor.features.audit import run

    return run.audit(
        texts(folders), options or Options(), depth, jobs, timeout, all_nodes, progress
    )


def to_json(report: "Report | AuditReport") -> dict[str, Any]:
    """Gives the object that `--format json` prints."""
    from torchdoctor.features.audit.render import audit_json
    from torchdoctor.report import json

    return json.to_json(report) if isinstance(report, Report) else audit_json(report)


@closing_files()
@system_failures_explained()
def undo(paths: Paths = (), *, forget: bool = False) -> "UndoReport":
    """Puts back what `fix` and `setrpaths` changed, or with `forget`, drops their backups."""
    from torchdoctor.features.undo import run

    named = texts(paths)
    nearby = [] if named else run.default_places()
    return run.undo(run.with_places_of_jobs(named), forget=forget, nearby=nearby)
