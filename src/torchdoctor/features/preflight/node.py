"""Asks this node about its GPUs, for a job or for the file that `torchdoctor node` saves."""

import re
import time
from dataclasses import replace

from torchdoctor.core import limits
from torchdoctor.core.names import looks_like_library
from torchdoctor.core.options import Options
from torchdoctor.fs.view import FileView
from torchdoctor.installs.driver import driver_files, driver_on_disk, find_driver, shell_process
from torchdoctor.installs.model import Simulation
from torchdoctor.installs.trust import Trust
from torchdoctor.installs.world import World, make_world, on_path
from torchdoctor.loader.build import LoaderBuild
from torchdoctor.machine.facts import GpuFacts
from torchdoctor.machine.gpu.driver import ask_library, ask_listings
from torchdoctor.machine.gpu.vendors import gpu_vendors
from torchdoctor.machine.local import operating_system
from torchdoctor.machine.sites import active_sites
from torchdoctor.machine.slurm import slurm_job
from torchdoctor.machine.variables import loading_variables
from torchdoctor.output.reports import ReportFormat, rendered
from torchdoctor.output.terminal import show, write
from torchdoctor.report.json import node_json
from torchdoctor.report.node import node_lines
from torchdoctor.results import MachineReport, NodeReport


def ask_gpus(
    world: World, simulation: Simulation | None, deadline: float, trust: Trust | None
) -> GpuFacts:
    """Asks the driver that a modelled host would load, or with none, that of this shell.

    `trust` decides what may be run. There is none where the user's code is about to run anyway.
    """
    if world.view.disk.sysroot:
        return GpuFacts(unasked="nothing in a sysroot is run")
    facts = _from_driver(world, simulation, trust, deadline)
    # Whatever made the driver hang or crash would do the same to nvidia-smi.
    if facts.source != "driver" and not (facts.timed_out or facts.crash):
        facts = _from_listings(world, facts, trust, deadline)
    files = driver_files(world, None if facts.stub else facts.library)
    return replace(facts, files=files, vendors=gpu_vendors(world.view))


def describe_node(options: Options, seconds: float) -> NodeReport:
    """Gathers all that checks made far from this node need to know of it."""
    world = make_world(options)
    gpus = ask_gpus(world, None, time.monotonic() + seconds, Trust(world, world.env))
    process = shell_process(world)
    build = process.settings.build if process else None
    sites = active_sites(world.rules.sites.values(), world.env, [build.path] if build else [])
    machine = MachineReport(
        world.system.node,
        gpus,
        sites[0].label if sites else None,
        build.release_text if build else None,
        operating_system(world.view),
        loading_variables(world.env, world.rules),
        slurm_job(world.env),
    )
    if build is None:
        return NodeReport(machine, None, frozenset())
    return NodeReport(machine, build.path, _system_libraries(world.view, build))


def print_node(seconds: float, report_format: ReportFormat) -> None:
    """Prints this node's description."""
    report = describe_node(Options(), seconds)
    if report_format == "text":
        show(node_lines(report))
    else:
        write(rendered(report, node_json(report), report_format))


def _from_driver(
    world: World, simulation: Simulation | None, trust: Trust | None, deadline: float
) -> GpuFacts:
    env = simulation.host.env if simulation and simulation.host else world.env
    process = (simulation.process if simulation else None) or shell_process(world)
    facts = driver_on_disk(world, process, simulation, env)
    if process is None:
        return replace(facts, unasked="this system's loader is not modelled")
    found = find_driver(world, process, simulation)
    if found is None or facts.stub:
        return facts
    if trust and (objection := trust.of_driver(found, env)):
        reason = f"{found.path} was not loaded: {objection}"
        return replace(facts, unasked=reason, refused=reason)
    return ask_library(facts, found.path, trust.child_env(env) if trust else env, deadline)


def _from_listings(world: World, facts: GpuFacts, trust: Trust | None, deadline: float) -> GpuFacts:
    refusal = None
    for program in on_path(world, "nvidia-smi"):
        if not (objection := trust.of_nvidia_smi(program) if trust else None):
            env = trust.child_env(world.env) if trust else world.env
            return ask_listings(facts, program, env, deadline)
        refusal = refusal or f"{program} was not run: {objection}"
    return ask_listings(replace(facts, refused=facts.refused or refusal), None, world.env, deadline)


def _system_libraries(view: FileView, build: LoaderBuild) -> frozenset[str]:
    cache = view.raw_text(build.cache_file or "", limits.CACHE_BYTES)
    names = re.findall("/([^/\0]{1,255})\0", cache)
    names += (name for folder in build.default_folders for name in view.names(folder))
    return frozenset(name for name in names if name.isprintable() and looks_like_library(name))
