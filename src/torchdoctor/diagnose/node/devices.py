"""Checks for too few GPUs, or a torch that cannot use them (gpu-unavailable)."""

from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.core.actions import Unset
from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity, Skipped
from torchdoctor.core.text import count, listing, quote
from torchdoctor.diagnose.node.job import CPU_BUILD, JobOnNode, gpu_evidence
from torchdoctor.diagnose.node.other_builds import other_build
from torchdoctor.machine.slurm import allocated_gpus

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def cpu_only_build(job: JobOnNode) -> Iterator[Finding]:
    """Reports a torch without GPU support in a job that needs a GPU.

    Such a torch says that it has no GPU, and most scripts carry on without one.
    """
    install = job.install
    if not job.needed or not install.is_torch:
        return
    for finding in job.diagnosis.findings:
        if finding.rule == "unlinked-backend":
            yield replace(finding, severity="error")
            return
    if job.is_cpu_only:
        yield Finding(
            "gpu-unavailable",
            "error",
            install.main,
            CPU_BUILD,
            "a GPU is needed, and this torch is a CPU-only build",
            (Evidence("seen as", "no error at all, or Torch not compiled with CUDA enabled"),),
            (*other_build(job), Remedy("pass --gpus 0, if torch is meant to use the CPU")),
        )


def no_gpu(job: JobOnNode) -> Finding:
    """Reports that no GPU can be used, to a job that asked for none."""
    if job.is_in_slurm and job.uses_cuda:
        message = "this is a CUDA build of torch, and the job has no GPU, so it will run on the CPU"
        intended = Remedy("pass --gpus 0, if that is what you want")
        return _finding(job, "warning", message, [job.ask_for_gpus(), intended])
    if job.vendors:
        return _finding(job, "note", f"no GPU of {job.here} can be used; none was asked for", [])
    normal = "none was asked for" if job.is_in_slurm else "that is normal outside a GPU job"
    return _finding(job, "note", f"no GPU on {job.here}; {normal}", [])


def shortage(job: JobOnNode) -> Iterator[Finding | Skipped]:
    """Reports that the job has fewer usable GPUs than it needs, or lacks one that it named."""
    gpus = job.gpus
    usable = [gpu.index for gpu in gpus.devices if not gpu.prohibited]
    absent = [str(index) for index in sorted(set(job.demand.devices) - set(usable))]
    if not absent and len(usable) >= job.needed:
        return
    if gpus.source == "proc" and any(word in (gpus.visible or "") for word in ("GPU-", "MIG-")):
        yield Skipped(
            "gpu-unavailable", f"/proc does not list every UUID that {_VARIABLE} can hold"
        )
        return
    has = f"only {len(usable)}" if usable else "none"
    if absent and usable:
        message = (
            f"there is no usable GPU {listing(absent)}: the job has {count(len(usable), 'GPU')}"
        )
        message += f", numbered {listing([str(index) for index in usable], limit=8)}"
    else:
        verb = "is" if job.needed == 1 else "are"
        message = f"{count(job.needed, 'GPU')} {verb} needed, and {has} can be used on {job.here}"
    yield _finding(job, "error", message, [_remedy(job)])


def _remedy(job: JobOnNode) -> Remedy:
    gpus, env, allocated = job.gpus, job.env, allocated_gpus(job.env)
    if any(gpu.prohibited for gpu in gpus.devices):
        return job.avoid_node()
    if allocated >= job.to_ask_for:
        local = ",".join(map(str, range(min(allocated, 64))))
        from_slurm = (None, local, env.get("SLURM_JOB_GPUS"), env.get("SLURM_STEP_GPUS"))
        if gpus.visible in from_slurm or "MIG-" in (gpus.visible or ""):
            return job.avoid_node()
        text = f"Slurm sets {_VARIABLE} itself, so delete the line that changes it; to find that"
        return Remedy(text, f'scontrol write batch_script "$SLURM_JOB_ID" - | grep -n {_VARIABLE}')
    is_hiding = gpus.visible is not None and len(gpus.installed) not in range(1, job.to_ask_for)
    if is_hiding and job.is_this_node and not job.is_in_slurm:
        return Remedy("let it see every GPU", action=Unset(_VARIABLE))
    return job.ask_for_gpus()


def _finding(job: JobOnNode, severity: Severity, message: str, remedies: list[Remedy]) -> Finding:
    gpus = job.gpus
    evidence = gpu_evidence(gpus.devices)
    if barred := [str(gpu.index) for gpu in gpus.devices if gpu.prohibited]:
        evidence.append(
            Evidence("barred", f"the compute mode of GPU {listing(barred)} is Prohibited")
        )
    if len(gpus.installed) > len(gpus.devices):
        evidence.append(Evidence("node", f"has {count(len(gpus.installed), 'GPU')} in all"))
    if job.is_in_slurm:
        given = count(allocated_gpus(job.env), "GPU")
        evidence.append(Evidence("Slurm", f"gave the job {given} on this node"))
    if gpus.visible is not None:
        why = _why_hidden(gpus.visible, len(gpus.devices))
        setting = f"{_VARIABLE}={quote(gpus.visible)}{why}"
        evidence.append(Evidence("set", setting + ("" if job.is_this_node else " (when saved)")))
    if severity != "note":
        seen = "invalid device ordinal" if gpus.devices else "no CUDA-capable device is detected"
        evidence += [Evidence("seen as", seen)] if gpus.library else []
    return Finding(
        "gpu-unavailable",
        severity,
        job.install.main,
        "GPU",
        message,
        tuple(evidence),
        tuple(remedies),
    )


def _why_hidden(visible: str, seen: int) -> str:
    entries = [entry.strip() for entry in visible.split(",")]
    if visible.strip() in ("", "-1", "NoDevFiles"):
        return ", which hides every GPU"
    if not seen and len(set(entries)) < len(entries):
        return ", where a repeated entry hides every GPU"
    if seen >= len(entries):
        return ""
    if seen and entries[seen].startswith("MIG-"):
        return ", but a process is seldom given more than one MIG device"
    rest = ", and hides those after it" if seen + 1 < len(entries) else ""
    return f", where {quote(entries[seen])} names no GPU that can be used{rest}"
