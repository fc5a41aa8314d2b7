"""Turns diagnoses, which hold the live model, into the plain results that outlast it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from torchdoctor.core import memory
from torchdoctor.core.findings import Finding
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.diagnose.merging import merged
from torchdoctor.fs.view import FileView
from torchdoctor.installs.build_info import uses_cxx11_abi
from torchdoctor.installs.driver import driver_on_disk
from torchdoctor.installs.model import LiveStart, Simulation
from torchdoctor.installs.replay import lacks_only
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.machine.facts import GpuFacts, SavedNode
from torchdoctor.machine.local import operating_system, read_node
from torchdoctor.machine.session import is_kernel
from torchdoctor.machine.slurm import slurm_job
from torchdoctor.machine.variables import loading_variables
from torchdoctor.results import (
    InstallReport,
    LiveReport,
    MachineReport,
    MappedFile,
    ProcessReport,
    Report,
)
from torchdoctor.rulebook.rules import Rules

_Report = TypeVar("_Report", bound=Report)


def summarise(
    kind: type[_Report],
    diagnoses: Sequence[Diagnosis],
    strict: bool,
    saved: SavedNode | None = None,
    gpus: GpuFacts | None = None,
) -> _Report:
    """Makes a report of some kind. `gpus` are the driver's answers, where it has been asked."""
    installs = tuple(map(_install, diagnoses))
    if diagnoses:
        machine = _machine(diagnoses[0], installs[0].site, saved, gpus)
    else:
        machine = _machine_without_install(saved)
    files = {loaded.file.identity for each in diagnoses for loaded in each.all_objects()}
    return kind(installs, strict, machine, len(files))


def _install(diagnosis: Diagnosis) -> InstallReport:
    install, simulations = diagnosis.install, diagnosis.simulations
    sites = simulations[0].sites if simulations else []
    return InstallReport(
        kind=install.kind.name,
        label=install.kind.label,
        root=install.root,
        main=install.main,
        version=install.version,
        libtorch=install.libtorch,
        cuda=install.cuda,
        rocm=install.rocm,
        cxx11_abi=uses_cxx11_abi(simulations[0].objects) if install.is_torch else None,
        is_program=install.is_program,
        needs_its_extensions=install.kind.needs_its_extensions,
        site=sites[0].label if sites else None,
        loads=tuple(map(_process, simulations)),
        findings=tuple(map(plain_finding, merged(diagnosis.findings))),
        skipped=diagnosis.skipped,
        job=(install.job and install.job.title) or None,
        process=_live(install.live) if install.live else None,
    )


def plain_finding(finding: Finding) -> Finding:
    """Drops a finding's cures and actions, which have become remedies and commands by now."""
    remedies = tuple(replace(remedy, action=None) for remedy in finding.remedies)
    return replace(finding, remedies=remedies, cures=(), wanted=())


def _live(live: LiveStart) -> LiveReport:
    process = live.process
    return LiveReport(
        process.pid,
        "r" if live.host.kind == "r" else "jupyter" if is_kernel(process.arguments) else None,
        process.is_surrounding,
        len(process.libraries),
        process.replaced,
        process.changed_too_late,
    )


def _process(simulation: Simulation) -> ProcessReport:
    memory.check()
    host, process = simulation.host, simulation.process
    build = process.settings.build if process else None
    target = simulation.world.store.find(simulation.target)
    library = simulation.world.rules.library
    # An extension that lacks only the GPU driver loads on the nodes that it is meant for.
    extensions = (
        call
        for call in simulation.calls
        if call.role == "extension" and not lacks_only(call.load, lambda n: library(n).driver)
    )
    return ProcessReport(
        host=host.path if host else None,
        host_label=host.label if host else None,
        target=simulation.target,
        loader=build.path if build else None,
        glibc=build.release_text if build else None,
        objects=tuple(map(_file, simulation.objects)),
        late_objects=tuple(map(_file, simulation.late_objects)),
        symbols_checked=process.relocator.checked if process else 0,
        is_program=bool(target and target.is_program),
        torch_fails=bool(simulation.failing_roles - {"extension"}),
        may_fail=simulation.may_fail,
        unbound_calls=len({fault.symbol.name for fault in simulation.unbound_calls}),
        failing_extensions=tuple(dict.fromkeys(c.label for c in extensions if c.stops_the_host)),
    )


def _file(loaded: LoadedObject) -> MappedFile:
    real_path, size = loaded.file.real_path, loaded.elf.image.size
    return MappedFile(loaded.path, loaded.name, loaded.place.via, real_path, size)


def _machine(
    diagnosis: Diagnosis, site: str | None, saved: SavedNode | None, gpus: GpuFacts | None
) -> MachineReport:
    world, simulation = diagnosis.world, diagnosis.first_started
    process = simulation.process if simulation else None
    glibc = process.settings.build.release_text if process else None
    if gpus is None:
        on_disk = driver_on_disk(world, process, simulation, world.env)
        gpus = replace(on_disk, unasked="a scan runs no code")
    return MachineReport(
        world.system.node,
        gpus,
        site,
        saved.glibc if saved else glibc,
        None if saved else operating_system(world.view),
        loading_variables(world.env, world.rules),
        slurm_job(world.env),
    )


def _machine_without_install(saved: SavedNode | None) -> MachineReport:
    return MachineReport(
        saved.node if saved else read_node(),
        GpuFacts(),
        None,
        None,
        None if saved else operating_system(FileView()),
        loading_variables(os.environ, Rules()),
        slurm_job(os.environ),
    )
