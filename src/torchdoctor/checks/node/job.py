"""One install on one node, and the GPUs that are asked of it."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.findings import Evidence, Remedy, Severity
from torchdoctor.core.names import major, stem
from torchdoctor.core.text import count, quote
from torchdoctor.core.values import frozen
from torchdoctor.core.versions import dotted, numbers
from torchdoctor.evidence.members import Member, members
from torchdoctor.installs.model import Install
from torchdoctor.node.gpus import Demand, Gpu, GpuFacts, needed_gpus

_CUDA = {"libcuda", "libcudart", "libc10_cuda", "libtorch_cuda"}
_AMD = {"libamdhip64", "libtorch_hip"}
_INTEL = {"libtorch_xpu", "libze_loader"}


@frozen
class JobOnNode:
    diagnosis: Diagnosis
    demand: Demand
    gpus: GpuFacts
    is_this_node: bool

    @property
    def install(self) -> Install:
        return self.diagnosis.install

    @property
    def env(self) -> Mapping[str, str]:
        """What a scheduler set here says nothing of another node."""
        return self.diagnosis.world.env if self.is_this_node else {}

    @property
    def needed(self) -> int:
        return needed_gpus(self.demand, self.env)

    @property
    def is_in_slurm(self) -> bool:
        return bool(self.env.get("SLURM_JOB_ID") or self.env.get("SLURM_JOBID"))

    @property
    def node_name(self) -> str:
        return self.env.get("SLURMD_NODENAME") or self.diagnosis.world.system.node.name

    @property
    def here(self) -> str:
        return "this node" if self.is_this_node else self.node_name

    @cached_property
    def members(self) -> list[Member]:
        return members(self.diagnosis.sessions)

    @cached_property
    def _stems(self) -> set[str]:
        """Of what is loaded, and of what is asked for but may be missing."""
        loaded = [member.loaded for member in self.members]
        return {stem(name) for o in loaded for name in (o.file_name, *o.elf.linkage.needed)}

    @property
    def uses_cuda(self) -> bool:
        return bool(self.install.cuda or self._stems & _CUDA)

    @property
    def uses_other_gpus(self) -> bool:
        return bool(self.install.rocm or self._stems & _AMD) or self.uses_intel_gpus

    @property
    def uses_intel_gpus(self) -> bool:
        return bool(self._stems & _INTEL)

    @property
    def cuda(self) -> tuple[int, ...]:
        """The version that it was built for. Only the major, or nothing, may be known."""
        names = (m.loaded.elf.linkage.soname or "" for m in self.members)
        runtime = next((major(name) for name in names if stem(name) == "libcudart"), "")
        return numbers(self.install.cuda or runtime)[:2]

    @property
    def severity(self) -> Severity:
        """Of something that stops all GPU work."""
        return "error" if self.needed else "warning"

    @property
    def candidates(self) -> list[Gpu]:
        """The GPUs that the job may use."""
        named = self.demand.devices
        return [gpu for gpu in self.gpus.devices if not named or gpu.index in named]

    def cannot_do_without(self, unfit: Sequence[Gpu], at_least: int = 0) -> bool:
        """A job that has enough other GPUs may well leave these alone."""
        left = len(self.candidates) - len(unfit)
        return bool(self.demand.devices) or left < max(self.needed, at_least)

    def ask_for_gpus(self) -> Remedy:
        wanted = max(self.needed, max(self.demand.devices, default=0) + 1)
        text = f"run it in a job that asks for {count(wanted, 'GPU')}"
        return Remedy(text, f"#SBATCH --gpus-per-node={wanted}")

    def avoid_node(self) -> Remedy:
        if self.is_this_node and not self.is_in_slurm:
            return Remedy("see what the driver's own tool says", "nvidia-smi")
        text = "report this node to support, and keep off it"
        return Remedy(text, f"#SBATCH --exclude={quote(self.node_name)}")


def gpu_evidence(gpus: Sequence[Gpu]) -> list[Evidence]:
    """One line for each kind of GPU."""
    kinds: dict[str, list[str]] = {}
    for gpu in gpus:
        capability = f", compute capability {dotted(gpu.capability)}" if gpu.capability else ""
        kinds.setdefault(gpu.name + capability, []).append(str(gpu.index))
    return [Evidence("GPU", f"{','.join(indices)}: {kind}") for kind, indices in kinds.items()]


def then_other_nodes(remedies: Sequence[Remedy]) -> tuple[Remedy, ...]:
    text = "ask for another kind of node with --partition or --constraint; to list them"
    return (*remedies, Remedy(text, "sinfo -o '%P %G %f'"))
