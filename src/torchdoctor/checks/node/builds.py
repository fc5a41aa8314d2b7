"""Which build of torch to install for a node's driver and GPUs."""

from torchdoctor.checks.case import r_install
from torchdoctor.checks.node.job import JobOnNode
from torchdoctor.core.findings import Remedy
from torchdoctor.core.rule_formats import CudaRelease, TorchBuild
from torchdoctor.core.text import command, quote
from torchdoctor.core.versions import dotted, numbers
from torchdoctor.evidence.packages import Packages


def release(job: JobOnNode, cuda: tuple[int, ...]) -> CudaRelease | None:
    releases = job.diagnosis.world.rules.entries(CudaRelease)
    return next((entry for entry in releases if numbers(entry.version) == cuda), None)


def driver_cuda(job: JobOnNode) -> tuple[int, ...]:
    """The newest CUDA that the driver supports; empty if that is not known."""
    if job.gpus.cuda:
        return job.gpus.cuda
    branch = numbers(job.gpus.version or job.gpus.kernel_module or "")[:1]
    releases = job.diagnosis.world.rules.entries(CudaRelease)
    if not branch or all(numbers(entry.driver)[:1] < branch for entry in releases):
        return ()
    return max(
        (numbers(e.version) for e in releases if numbers(e.driver)[:1] <= branch), default=()
    )


def other_build(job: JobOnNode) -> list[Remedy]:
    """Nothing if no build in the table would do."""
    install, limit = job.install, driver_cuda(job)
    if install.kind in ("libtorch", "plain"):
        version = f" {dotted(limit)} or older" if limit else ""
        what = "against a LibTorch for" if install.kind == "libtorch" else "with"
        return [Remedy(f"build it {what} CUDA{version} that supports this node's GPUs")]
    build = _best_build(job, limit)
    if build is None:
        return []
    text = f"install torch {build.version} for CUDA {build.cuda}"
    if install.kind == "r-torch":
        package = command("Rscript", "-e", f'remotes::install_version("torch", "{build.version}")')
        steps = [package] * (numbers(install.version or "")[:2] != numbers(build.version)[:2])
        steps.append(f"CUDA={quote(build.cuda)} {r_install('', reinstall=True).command}")
        return [Remedy(text, " && ".join(steps))]
    packages = Packages(job.diagnosis.world, job.diagnosis.sessions[0])
    line = packages.install_command(f"torch=={build.version}")
    if line.startswith("conda "):  # its solver reads the driver's version by itself
        text = "on a GPU node, install the CUDA build that suits it"
        return [Remedy(text, packages.install_command("pytorch-gpu"))]
    text += ", and then the matching releases of any extensions"
    # To pip, another build of the same version already meets the requirement.
    return [Remedy(text, f"{packages.uninstall_command('torch')} && {line}")]


def _best_build(job: JobOnNode, limit: tuple[int, ...]) -> TorchBuild | None:
    capabilities = [gpu.capability for gpu in job.candidates if gpu.capability]
    present = (numbers(job.install.version or "")[:3], job.cuda)

    def fits(build: TorchBuild) -> bool:
        oldest, newest = numbers(build.oldest_gpu), numbers(build.newest_gpu)
        return (
            build.kind == job.install.kind
            and (numbers(build.version), numbers(build.cuda)) != present
            and (not limit or numbers(build.cuda)[:1] <= limit[:1])
            and all(oldest <= capability <= newest for capability in capabilities)
        )

    def merit(build: TorchBuild) -> tuple[object, ...]:
        cuda = numbers(build.cuda)
        return cuda[:1], not limit or cuda <= limit, numbers(build.version), cuda

    return max(filter(fits, job.diagnosis.world.rules.entries(TorchBuild)), key=merit, default=None)
