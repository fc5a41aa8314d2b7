"""Checks for a build that is not for the maker of the node's GPUs (gpu-unavailable)."""

from collections.abc import Callable, Iterator

from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity, Skipped
from torchdoctor.diagnose.node.job import CPU_BUILD, JobOnNode, then_other_nodes
from torchdoctor.diagnose.node.other_builds import other_build, rocm_build
from torchdoctor.machine.facts import AMD, NVIDIA

_WITHOUT_GPUS = Remedy("pass --gpus 0, if it is meant to use the CPU")


def on_amd_node(job: JobOnNode) -> Iterator[Finding | Skipped]:
    """Reports a build for CUDA, or for no GPU, on a node whose GPUs are all AMD's."""
    if job.uses_cuda:
        yield _finding(job, "CUDA build", AMD, rocm_build)
    elif job.needed and job.is_cpu_only:
        yield _finding(job, CPU_BUILD, AMD, rocm_build)
    elif job.needed:
        yield Skipped("gpu-unavailable", f"the GPUs of {job.here} are AMD's, which are not checked")


def of_other_build(job: JobOnNode) -> Iterator[Finding | Skipped]:
    """Reports a ROCm build on a node whose GPUs are all NVIDIA's. No more is known of ROCm."""
    is_for_rocm_alone = job.install.rocm or (job.uses_rocm and not job.uses_cuda)
    if job.vendors == {NVIDIA} and is_for_rocm_alone:
        yield _finding(job, "ROCm build", NVIDIA, _cuda_build)
    elif job.needed:
        yield Skipped("gpu-unavailable", "this build is not for NVIDIA's GPUs")


def _cuda_build(job: JobOnNode) -> list[Remedy]:
    return other_build(job) or [Remedy("use a build for CUDA")]


def _finding(
    job: JobOnNode, build: str, vendor: str, remedies: Callable[[JobOnNode], list[Remedy]]
) -> Finding:
    severity: Severity = "error" if job.needed else "warning" if job.is_in_slurm else "note"
    return Finding(
        "gpu-unavailable",
        severity,
        job.install.main,
        build,
        f"this is a {build}, and the GPUs of {job.here} are {vendor}'s",
        (Evidence("outcome", "it finds no GPU, and many scripts then carry on with the CPU"),),
        () if severity == "note" else (*then_other_nodes(remedies(job)), _WITHOUT_GPUS),
    )
