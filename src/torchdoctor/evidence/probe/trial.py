"""Loads an install for real, in a child, in the way that suits its host."""

import json
import re
import tempfile
from dataclasses import replace

from torchdoctor.core.text import command
from torchdoctor.evidence.children import own_python, run_child, script
from torchdoctor.evidence.probe.watching import PACKAGE, Trial, read_ending, watched, watching
from torchdoctor.installs.libtorch import is_torch_library
from torchdoctor.installs.model import Host, Session, World
from torchdoctor.loader.objects import dependencies_first
from torchdoctor.loader.process import Process

EXPECTED_VALUE = 6
_LOADER_COMPLAINT = re.compile(r"^(?!.*weak version).*(not found|undefined symbol).*$", re.M)
_SYSTEM = ("interpreter", "cache", "default")
_GLIBC = ("libc.so", "libm.so", "libdl.so", "librt.so", "libpthread.so", "libutil.so", "ld-")


def try_session(world: World, session: Session, device: str, deadline: float) -> Trial:
    host, process, install = session.host, session.process, session.install
    label = host.label if host else "the system's loader"
    if world.view.disk.sysroot:
        return Trial(label, untried="nothing in a sysroot is run")
    if any(step.role == "earlier" for step in session.steps):
        return Trial(label, untried="a trial load cannot repeat what --after describes")
    if host and host.kind == "r" and host.home:
        return _in_r(world, session, host, device, deadline)
    if host and host.kind == "python":
        is_package = install.kind == "python-torch"
        what = ["package", install.root] if is_package else ["libraries", session.target]
        argv = [host.path, "-B", "-c", script(PACKAGE, "in_python.py"), device, *what]
        line = f'import torch; print(torch.ones(2, device="{device}"))'
        line = line if is_package else _opening(session.target)
        again = command(host.path, "-X", "faulthandler", "-c", line)
        return watched(Trial(label, again), argv, host.env, {}, deadline)
    if process is None or not process.settings.is_native:
        return Trial(label, untried="this machine has no loader that could start it")
    return _without_running(world, session, process, device, deadline)


def _in_r(world: World, session: Session, host: Host, device: str, deadline: float) -> Trial:
    install, launcher = session.install, f"{host.home}/bin/R"
    steps = [step for step in session.steps if step.role != "host"]
    pairs = [
        word
        for step in steps
        for lookup in step.load.requests
        if not lookup.name.startswith(f"{host.home}/library/") or step.role != "optional"
        for word in (step.role, lookup.name)
    ]
    line = f'torch::torch_ones(2, device = "{device}")'
    line = line if install.package else f"dyn.load({json.dumps(session.target)})"
    trial = Trial(host.label, command(f"{host.home}/bin/Rscript", "-e", line))
    # No download, and no second R to try the load out of our sight.
    added = {"TORCH_INSTALL": "0", "TORCH_LOAD": "1", "TORCH_VERIFY_LOAD": "FALSE"}
    if install.package:
        added["TORCH_HOME"] = install.root
    try:
        # R needs a temporary folder, and leaves it behind when it is killed.
        with tempfile.TemporaryDirectory(prefix="torchdoctor-") as folder:
            with open(f"{folder}/trial.R", "w", encoding="utf-8") as file:
                file.write(script(PACKAGE, "in_r.R"))
            options = ["--no-echo", "--no-save", "--no-restore", "--no-init-file"]
            argv = [launcher, *options, f"--file={file.name}", "--args", device]
            argv += [install.package or "-", *pairs]
            return watched(trial, argv, world.env, added | {"TMPDIR": folder}, deadline)
    except OSError as error:
        return replace(trial, untried=f"R needs a temporary folder: {error.strerror}")


def _without_running(
    world: World, session: Session, process: Process, device: str, deadline: float
) -> Trial:
    """A program must not be started, so its loader links it and Python runs its libraries."""
    env, program = process.settings.env, process.program
    linked = None
    if program.path == session.target:
        linked = _link(world, process, deadline)
        if not linked.loaded:
            return linked
    elif session.failing_roles:  # opening each file by its path would hide the reason
        return Trial("Python", untried=f"{program.path} cannot be made to load it without running")
    objects = [o for o in dependencies_first(list(session.objects)) if not o.elf.is_program]
    # Python finds the system's libraries by itself, in the builds that suit its own glibc.
    own = [o for o in objects if o.place.via not in _SYSTEM or is_torch_library(o.file_name)]
    paths = [world.view.absolute(o.path) for o in own if not o.file_name.startswith(_GLIBC)]
    if not paths:
        return linked or Trial("Python", untried="there is no library to load")
    argv = own_python(script(PACKAGE, "in_python.py"), device, "libraries", *paths)
    main = session.target if session.target in paths else paths[-1]
    again = command(argv[0], "-X", "faulthandler", "-c", _opening(main))
    label = "a stand-in Python"
    trial = watched(Trial(label, again, is_stand_in=True), argv, env, {}, deadline)
    if trial.error and not trial.loaded:  # it may lack the program's symbols, or its glibc
        reason = f"its libraries do not load outside their program: {trial.error}"
        return replace(linked, unable=reason) if linked else Trial(label, untried=reason)
    return trial


def _link(world: World, process: Process, deadline: float) -> Trial:
    """These variables make the loader map and bind everything, and exit before any of it runs."""
    program, loader = process.program, process.settings.build.path
    added = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_WARN": "1"}
    path = program.file.real_path if program.elf.is_program else world.view.absolute(program.path)
    if not program.elf.is_program:
        added["LD_BIND_NOW"] = "1"
    again = " ".join([*(f"{name}={value}" for name, value in added.items()), command(loader, path)])
    ending = run_child(watching([loader, path], added), process.settings.env, deadline)
    trial = read_ending(Trial("its loader", again, loading=path), ending, has_script=False)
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


def _opening(path: str) -> str:
    return f"import ctypes; ctypes.CDLL({json.dumps(path, ensure_ascii=False)})"
