"""Runs every node check on an install."""

from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.core.findings import Finding, Skipped, worst_first
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.diagnose.node import cpu, cudnn, devices, driver, kernels, vendors
from torchdoctor.diagnose.node.job import Demand, JobOnNode
from torchdoctor.installs.driver import FoundDriver, find_driver, is_stub
from torchdoctor.machine.facts import AMD, GpuFacts

_NO_DEVICE, _INVALID_DEVICE = 100, 101


def check_node(
    diagnosis: Diagnosis,
    demand: Demand,
    gpus: GpuFacts,
    *,
    is_this_node: bool = True,
    glibc: tuple[int, ...] = (),
) -> tuple[list[Finding], list[Skipped]]:
    """Checks whether a node's GPUs and CPU can run an install.

    A finding is an error only if it will certainly break the work that was asked for. `glibc` is
    that of a saved node, which limits the builds that are advised.
    """
    job = JobOnNode(diagnosis, demand, gpus, is_this_node, glibc)
    results = [*_gpu_checks(job), *cpu.cpu_checks(job)]
    findings = [replace(r, install=job.install.root) for r in results if isinstance(r, Finding)]
    return worst_first(findings), list(dict.fromkeys(r for r in results if isinstance(r, Skipped)))


def _gpu_checks(job: JobOnNode) -> Iterator[Finding | Skipped]:
    if job.demand.gpus == 0 and not job.needed:
        return
    if job.uses_rocm or job.uses_intel_gpus:
        yield from vendors.of_other_build(job)
    elif job.vendors == {AMD} and not _may_stand_in_for_cuda(job.gpus):
        yield from vendors.on_amd_node(job)
    else:
        yield from devices.cpu_only_build(job)
        yield from _driver_checks(job)
        if job.needed or job.gpus.devices:
            yield from cudnn.too_old(job)


def _may_stand_in_for_cuda(gpus: GpuFacts) -> bool:
    """Allows for a libcuda.so.1 that gave no answer, as some of them drive other makers' GPUs."""
    return bool(gpus.library and (gpus.unasked or gpus.timed_out))


def _driver_checks(job: JobOnNode) -> Iterator[Finding | Skipped]:
    gpus, found = job.gpus, _found_driver(job)
    # With no GPU asked for, the driver matters only to a build that would use one if it could.
    driver_matters = bool(job.needed or job.uses_cuda)
    if gpus.refused and driver_matters:
        how = "; if you trust it, add --probe" if job.is_this_node else ""
        yield Skipped("gpu-unavailable", gpus.refused + how)
    is_users_own = found and found.place.via not in ("cache", "default")
    if found and is_users_own and not job.is_this_node and found.path != gpus.library:
        # It is on a shared path, so it would win there too, and the saved answers are not its own.
        if is_stub(job.diagnosis.world, found.path):
            if driver_matters:
                yield driver.stub(job, found.path, found)
            return
        yield Skipped("driver-too-old", f"{found.path} can only be asked on {job.here} itself")
        yield from _with_a_driver(replace(job, gpus=_without_versions(gpus)), None)
    elif gpus.stub:
        yield driver.stub(job, gpus.library or "", found) if driver_matters else devices.no_gpu(job)
    elif gpus.timed_out:
        if driver_matters:
            yield Skipped("gpu-unavailable", "the GPU driver did not answer in the time allowed")
    elif gpus.unasked and gpus.source == "none":
        if driver_matters and gpus.obstacle:
            yield Skipped("gpu-unavailable", f"the GPU driver could not be asked: {gpus.unasked}")
    elif gpus.library is None and not gpus.unasked and gpus.source != "driver":
        if job.needed or (driver_matters and gpus.devices and not job.is_in_slurm):
            yield driver.missing(job)
        elif job.is_in_slurm or not gpus.devices:
            yield devices.no_gpu(job)
    elif gpus.crash or _refuses_to_start(gpus):
        # Login nodes often have the library and nothing behind it.
        is_expected = not job.needed and not (driver_matters and gpus.installed)
        yield devices.no_gpu(job) if is_expected and not gpus.crash else _failure(job, found)
    else:
        yield from _with_a_driver(job, found)


def _failure(job: JobOnNode, found: FoundDriver | None) -> Finding:
    finding = driver.failure(job, found)
    return finding if job.needed or job.uses_cuda else replace(finding, severity="note")


def _with_a_driver(job: JobOnNode, found: FoundDriver | None) -> Iterator[Finding | Skipped]:
    gpus = job.gpus
    if job.needed:
        yield from devices.shortage(job)
    elif not gpus.devices:
        yield devices.no_gpu(job)
    if not gpus.devices and not (job.needed and gpus.installed):
        if job.uses_cuda and job.needed:
            yield Skipped("driver-too-old", f"no GPU on {job.here}")
        return
    yield from kernels.below_minimum(job)
    if job.needed or job.uses_cuda:
        if gpus.obstacle:
            source = "/proc" if gpus.source == "proc" else gpus.source
            reason = f"the GPUs are known only from {source}"
            yield Skipped(
                "driver-mismatch", f"{reason}, as the driver could not be asked: {gpus.unasked}"
            )
        yield from driver.unproven_mismatch(job, found)
        yield from _age_and_kernels(job)


def _age_and_kernels(job: JobOnNode) -> list[Finding | Skipped]:
    too_old = list(driver.too_old(job))
    if not any(finding.severity == "error" for finding in too_old):
        too_old += driver.too_old_for_static_runtimes(job)
    results = list(kernels.missing_kernels(job))
    # PTX that the driver cannot compile is the sharper form of the same cause.
    if any(finding.severity == "error" for finding in too_old):
        results = [r for r in results if not _is_driver_too_old(r)]
    elif any(_is_driver_too_old(result) for result in results):
        too_old = []
    return [*too_old, *results]


def _is_driver_too_old(result: Finding | Skipped) -> bool:
    return isinstance(result, Finding) and result.rule == "driver-too-old"


def _refuses_to_start(gpus: GpuFacts) -> bool:
    is_bad_list = gpus.error == _INVALID_DEVICE and gpus.visible is not None
    return gpus.error not in (None, 0, _NO_DEVICE) and not is_bad_list


def _found_driver(job: JobOnNode) -> FoundDriver | None:
    simulation = job.diagnosis.first_started
    if simulation is None or simulation.process is None:
        return None
    return find_driver(job.diagnosis.world, simulation.process, simulation)


def _without_versions(gpus: GpuFacts) -> GpuFacts:
    return replace(gpus, version=None, cuda=None, kernel_module=None)
