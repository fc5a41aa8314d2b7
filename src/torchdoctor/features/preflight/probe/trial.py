"""Loads an install for real, in a child, in the way that suits its host."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchdoctor.core.children import ChildResult, own_python, run_child, script
from torchdoctor.core.names import is_torch_library
from torchdoctor.core.text import command
from torchdoctor.core.values import frozen
from torchdoctor.installs.model import Host, Simulation
from torchdoctor.installs.rehearsal import Act
from torchdoctor.installs.world import World
from torchdoctor.loader.objects import dependencies_first
from torchdoctor.loader.process import Process
from torchdoctor.packages.r import r_string

EXPECTED_VALUE = 6
NO_TENSOR = "none"  # This stands for the device where only the load is tried.
_LOADER_COMPLAINT = re.compile(r"^(?!.*weak version).*(not found|undefined symbol).*$", re.M)
_SYSTEM = ("interpreter", "cache", "default")
_GLIBC = ("libc.so", "libm.so", "libdl.so", "librt.so", "libpthread.so", "libutil.so", "ld-")

_PACKAGE = "torchdoctor.features.preflight.probe"
_LOADER_LOG = re.compile(r"^ *\d+:\t(.*)\n?", re.M)


@frozen
class Trial:
    """Records how far one real load got, and how it ended."""

    host: str  # The host's name, in words.
    again: str = ""  # A command that does much the same.
    untried: str | None = None  # Why nothing was learnt.
    is_stand_in: bool = False  # Our own Python took the place of the real host.
    timed_out: bool = False
    loaded: bool = False
    loading: str | None = None  # What it last began to load.
    value: float | None = None  # The value of the tensor.
    unable: str | None = None  # Why no tensor was tried.
    error: str | None = None
    status: int | None = None  # The status of a process that ended before it had finished.
    culprit: str | None = None  # The file that a signal came from.
    is_culprit_sure: bool = False
    output: str = ""
    is_refused: bool = False  # The host itself ended with an error before the trial began.
    act: int | None = None  # The number of the last act of the rehearsal that it began.
    missed: tuple[int, ...] = ()  # Those that failed, and that the job need not die of.
    missed_error: str | None = None  # The error of the first that the job is expected to make.

    def proves(self, simulation: Simulation) -> bool:
        """Tells whether the host can load. Libraries open one by one, whatever else is absent."""
        is_whole = self.value is not None or self.act is not None or not simulation.absences
        return self.loaded and is_whole

    @property
    def failed(self) -> bool:
        """Whether the trial reported an error, or its process ended before it had finished."""
        return self.error is not None or self.status is not None


def why_untriable(simulation: Simulation) -> str | None:
    """Says why no child of ours can make the load that a simulation modelled."""
    host, process = simulation.host, simulation.process
    if simulation.world.view.disk.sysroot:
        return "nothing in a sysroot is run"
    if any(call.role == "earlier" for call in simulation.calls):
        return "a trial load cannot repeat what --after describes"
    if host and (host.kind == "python" or (host.kind == "r" and host.home)):
        return None
    if process is None or not process.settings.is_native:
        return "this machine has no loader that could start it"
    if process.program.path != simulation.target and simulation.failing_roles:
        # Opening each file by its path would hide the reason.
        return f"{process.program.path} cannot be made to load it without running"
    return None


def try_simulation(
    simulation: Simulation, acts: Sequence[Act], device: str, deadline: float
) -> Trial:
    """Performs the load that a simulation modelled."""
    host, process = simulation.host, simulation.process
    if host and host.kind == "r" and host.home:
        return _in_r(simulation, host, acts, device, deadline)
    if host and host.kind == "python":
        return _in_python(simulation, host, acts, device, deadline)
    assert process is not None
    return _without_running(simulation, process, device, deadline)


def _in_python(
    simulation: Simulation, host: Host, acts: Sequence[Act], device: str, deadline: float
) -> Trial:
    if (host.version or "").startswith("2"):
        return Trial(host.label, untried="a trial load needs Python 3")
    if simulation.install.kind.is_imported_by(host):
        words = (w for act in acts for w in (act.kind, act.need, act.name, ",".join(act.values)))
        sure = [act.name for act in acts if act.kind == "import" and act.need == "sure"]
        names = ["torch", *sure] if any(act.kind == "install" for act in acts) else sure
        what, line = ["acts", *words], f"import {', '.join(dict.fromkeys(names)) or 'torch'}"
        line += "" if device == NO_TENSOR else f'; print(torch.ones(2, device="{device}"))'
    else:
        what, line = ["libraries", simulation.target], _dlopen_code(simulation.target)
    argv = [host.path, "-B", "-c", script(_PACKAGE, "in_python.py"), device, *what]
    again = command(host.path, "-X", "faulthandler", "-c", line)
    trial = _run_watched(Trial(host.label, again), argv, host.env, {}, deadline)
    return replace(trial, untried=None, error=trial.untried) if trial.is_refused else trial


def _in_r(
    simulation: Simulation, host: Host, acts: Sequence[Act], device: str, deadline: float
) -> Trial:
    install, rscript = simulation.install, f"{host.home}/bin/Rscript"
    rehearsal = install.kind.rehearsal(simulation)
    if rehearsal is None:
        line = command(rscript, "-e", f"dyn.load({r_string(simulation.target)})")
        call = _opening_call(simulation, host, [act.name for act in acts])
        return _run_r(Trial(host.label, line), simulation, call, {}, deadline)
    tensor = f'torch::torch_ones(2, device = "{"cpu" if device == NO_TENSOR else device}")'
    start = Trial(host.label, command(rscript, "-e", tensor))
    # torch's check of itself in a second R would hide the loader's message, and who has crashed.
    unchecked = {"TORCH_VERIFY_LOAD": "FALSE"}
    trial = _run_r(start, simulation, _rehearsing_call(acts, device, False), unchecked, deadline)
    if trial.loaded and not trial.failed and rehearsal.has_own_check:
        again = _run_r(start, simulation, _rehearsing_call(acts, NO_TENSOR, True), {}, deadline)
        return trial if again.loaded else again
    return trial


def _opening_call(simulation: Simulation, host: Host, required: Sequence[str]) -> str:
    opened = [
        (lookup.name, call.role == "optional" or call.occasion.certainty != "certain")
        for call in simulation.calls
        for lookup in call.load.requests
        if call.role != "host" and not lookup.name.startswith(f"{host.home}/library/")
    ]
    flags = ", ".join(str(is_optional).upper() for _, is_optional in opened)
    paths = _r_vector([path for path, _ in opened])
    return f"open_libraries({paths}, c({flags}), {_r_vector(required)})"


def _rehearsing_call(acts: Sequence[Act], device: str, checks_itself: bool) -> str:
    spelled = (
        f'list(kind = "{act.kind}", need = "{act.need}", name = {r_string(act.name)},'
        f" values = {_r_vector(act.values)})"
        for act in acts
    )
    listed = ",\n".join(spelled)
    return f'rehearse(list({listed}), "{device}", {str(checks_itself).upper()})'


def _r_vector(texts: Sequence[str]) -> str:
    return f"c({', '.join(map(r_string, texts))})"


def _run_r(
    trial: Trial, simulation: Simulation, call: str, added: dict[str, str], deadline: float
) -> Trial:
    assert simulation.host is not None
    try:
        # R needs a temporary folder, and leaves it behind when it is killed.
        from tempfile import TemporaryDirectory  # A healthy job never waits for this import.

        with TemporaryDirectory(prefix="torchdoctor-") as folder:
            with open(f"{folder}/trial.R", "w", encoding="utf-8") as file:
                file.write(f"{script(_PACKAGE, 'in_r.R')}\n{call}\n")
            options = ["--no-echo", "--no-save", "--no-restore", f"--file={file.name}"]
            added = added | {"TORCH_INSTALL": "0", "TMPDIR": folder}  # Nothing is downloaded.
            argv = [f"{simulation.host.home}/bin/R", *options]
            return _run_watched(trial, argv, simulation.world.env, added, deadline)
    except OSError as error:
        return replace(trial, untried=f"R needs a temporary folder: {error.strerror}")


def _without_running(
    simulation: Simulation, process: Process, device: str, deadline: float
) -> Trial:
    """Has a program's loader link it and Python run its libraries, as it must not be started."""
    world, linked = simulation.world, None
    env = simulation.host.env if simulation.host else process.settings.env
    if process.program.path == simulation.target:
        linked = _link(world, process, env, deadline)
        if not linked.loaded or device == NO_TENSOR:
            return linked
    objects = [o for o in dependencies_first(list(simulation.objects)) if not o.elf.is_program]
    # Python finds the system's libraries by itself, in the builds that suit its own glibc.
    own = [o for o in objects if o.place.via not in _SYSTEM or is_torch_library(o.file_name)]
    paths = [world.view.absolute(o.path) for o in own if not o.file_name.startswith(_GLIBC)]
    if not paths:
        return linked or Trial("Python", untried="there is no library to load")
    argv = own_python(script(_PACKAGE, "in_python.py"), device, "libraries", *paths)
    main = simulation.target if simulation.target in paths else paths[-1]
    again = command(argv[0], "-X", "faulthandler", "-c", _dlopen_code(main))
    label = "a stand-in Python"
    trial = _run_watched(Trial(label, again, is_stand_in=True), argv, env, {}, deadline)
    if trial.error and not trial.loaded:  # It may lack the program's symbols, or its glibc.
        reason = f"its libraries do not load outside their program: {trial.error}"
        return replace(linked, unable=reason) if linked else Trial(label, untried=reason)
    return trial


def _link(world: World, process: Process, env: Mapping[str, str], deadline: float) -> Trial:
    """Has the loader map and bind everything, and exit before any of it runs."""
    program, loader = process.program, process.settings.build.path
    added = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_WARN": "1"}
    path = program.file.real_path if program.elf.is_program else world.view.absolute(program.path)
    if not program.elf.is_program:
        added["LD_BIND_NOW"] = "1"
    again = " ".join([*(f"{name}={value}" for name, value in added.items()), command(loader, path)])
    ending = run_child(_watcher_command([loader, path], added), env, deadline)
    trial = _read_ending(Trial("its loader", again, loading=path), ending, has_script=False)
    if trial.untried or trial.timed_out or (trial.status or 0) < 0:
        return trial
    complaint = _LOADER_COMPLAINT.search(ending.stdout + "\n" + trial.output)
    if complaint or trial.status:
        return replace(
            trial,
            status=None,
            error=complaint.group().strip() if complaint else trial.output,
            output="",
        )
    return replace(trial, status=None, loaded=True)


def _dlopen_code(path: str) -> str:
    return f"import ctypes; ctypes.CDLL({json.dumps(path, ensure_ascii=False)})"


def _watcher_command(argv: Sequence[str], added: Mapping[str, str]) -> list[str]:
    return own_python(script(_PACKAGE, "watcher.py"), json.dumps(added), *argv)


def _run_watched(
    trial: Trial,
    argv: Sequence[str],
    env: Mapping[str, str],
    added: dict[str, str],
    deadline: float,
) -> Trial:
    # Nothing is to be written: no bytecode by a child's child, and no cache of compiled PTX.
    added = added | {"PYTHONDONTWRITEBYTECODE": "1", "CUDA_CACHE_DISABLE": "1"}
    # A task can join its MPI job only once, and that is for the job itself to do.
    env = {name: value for name, value in env.items() if not name.startswith("PMI")}
    added["MPI4PY_RC_INITIALIZE"] = "false"
    return _read_ending(
        trial, run_child(_watcher_command(argv, added), env, deadline), has_script=True
    )


def _read_ending(trial: Trial, ending: ChildResult, has_script: bool) -> Trial:
    said = ending.said
    for key in [key for key in said if key.endswith("_hex")]:
        said[key.removesuffix("_hex")] = os.fsdecode(bytes.fromhex(said[key]))
    trial = replace(
        trial,
        loaded=said.get("loaded", False),
        loading=said.get("loading", trial.loading),
        value=said.get("value"),
        unable=said.get("unable"),
        error=said.get("error"),
        act=said.get("act"),
        missed=tuple(said.get("missed", ())),
        missed_error=said.get("missed_error"),
        output=_LOADER_LOG.sub("", ending.stderr).strip(),
    )
    if said.get("finished"):
        return trial
    if ending.status is None:
        return replace(trial, timed_out=True)
    status = said.get("status")
    if status is None or (has_script and status >= 0 and not said.get("started")):
        last_words = trial.output.splitlines()[-1:]
        reason = ": ".join([f"{trial.host} did not start", *last_words])
        return replace(trial, untried=reason, is_refused=bool(status))
    source = said.get(f"signal {-status}", {})
    return replace(
        trial,
        status=status,
        culprit=source.get("file") or (_last_library_begun(ending.stderr) if status < 0 else None),
        is_culprit_sure=source.get("is_exact", False),
    )


def _last_library_begun(log: str) -> str | None:
    """Finds the library that the loader was mapping or starting, if it was told to log that."""
    pattern = r"calling init: (.+)|file=(.+) \[\d+\];  generating link map"
    matches = filter(None, (re.fullmatch(pattern, line) for line in _LOADER_LOG.findall(log)))
    return next((match[1] or match[2] for match in reversed(list(matches))), None)
