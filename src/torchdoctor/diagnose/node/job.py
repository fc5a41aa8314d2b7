"""Describes one install on one node, and the GPUs that are asked of it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from torchdoctor.core.findings import Evidence, Remedy, Severity
from torchdoctor.core.names import is_torch_library, major, stem
from torchdoctor.core.text import count, quote
from torchdoctor.core.values import frozen
from torchdoctor.core.versions import MajorMinor, dotted, numbers
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.elf.cudart import runtime_texts
from torchdoctor.installs.model import Install, Simulation
from torchdoctor.installs.sequence import Role
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.machine.facts import NVIDIA, Gpu, GpuFacts
from torchdoctor.machine.slurm import allocated_gpus
from torchdoctor.rulebook.formats import CudaRelease

CPU_BUILD = "CPU-only build"  # It is the subject of the findings about such a torch.
_CUDA = {"libcuda", "libcudart", "libc10_cuda", "libtorch_cuda"}
_AMD = {"libamdhip64", "libtorch_hip"}
_INTEL = {"libtorch_xpu", "libze_loader"}


@frozen
class JobLibrary:
    """A job maps this file, through a call of this role."""

    loaded: LoadedObject
    role: Role
    package: str = ""  # The extension that brought it in.


@frozen
class Demand:
    """A demand is what the user asks of the GPUs: how many, which, and how capable."""

    gpus: int | None = None
    devices: tuple[int, ...] = ()
    min_capability: MajorMinor | None = None


@frozen
class JobOnNode:
    """Every node check receives this: an install's diagnosis, the demand, and the node's GPUs."""

    diagnosis: Diagnosis
    demand: Demand
    gpus: GpuFacts
    is_this_node: bool
    glibc: tuple[int, ...] = ()  # That of a saved node, if the install would run with it.

    @property
    def install(self) -> Install:
        """The install that the job will load."""
        return self.diagnosis.install

    @property
    def env(self) -> Mapping[str, str]:
        """The job's variables. A saved node gets none, since those set here say nothing of it."""
        return self.diagnosis.world.env if self.is_this_node else {}

    @property
    def needed(self) -> int:
        """The number of GPUs that the job cannot do without."""
        return needed_gpus(self.demand, self.env)

    @property
    def to_ask_for(self) -> int:
        """The number of GPUs to ask for: at least one, and enough to reach each named index."""
        return max(self.needed, max(self.demand.devices, default=0) + 1)

    @property
    def is_in_slurm(self) -> bool:
        """Whether the variables show a Slurm job on this node."""
        return bool(self.env.get("SLURM_JOB_ID") or self.env.get("SLURM_JOBID"))

    @property
    def node_name(self) -> str:
        """The node's name, as Slurm spells it where that is known."""
        return self.env.get("SLURMD_NODENAME") or self.diagnosis.world.system.node.name

    @property
    def here(self) -> str:
        """The words that messages use for the node."""
        return "this node" if self.is_this_node else self.node_name

    @cached_property
    def members(self) -> list[JobLibrary]:
        """The files that the install's processes map, each listed once."""
        return members(self.diagnosis.simulations)

    @cached_property
    def _stems(self) -> set[str]:
        """The stems of the libraries that are loaded, or are asked for but may be missing."""
        loaded = [member.loaded for member in self.members]
        return {stem(name) for o in loaded for name in (o.file_name, *o.elf.linkage.needed)}

    @cached_property
    def static_runtimes(self) -> list[tuple[JobLibrary, int]]:
        """The files with a CUDA runtime inside, each with its major version, or 0 for an old one.

        torch states its own CUDA, and NVIDIA's libraries have that of whatever uses them.
        """
        rules, found = self.diagnosis.world.rules, []
        releases = (entry for entry in rules.entries(CudaRelease) if entry.runtime_text)
        majors = {entry.runtime_text: (*numbers(entry.version), 0)[0] for entry in releases}
        for member in self.members:
            loaded, known = member.loaded, rules.library(member.loaded.path)
            if known.vendor or known.driver or is_torch_library(loaded.file_name):
                continue
            if (texts := runtime_texts(loaded.elf, majors)) is not None:
                found.append((member, max((majors[text] for text in texts), default=0)))
        return found

    @property
    def is_users_own(self) -> bool:
        """Whether the subject is a program or a plain library, and not torch by itself."""
        return self.install.is_program or not self.install.is_torch

    def is_essential(self, member: JobLibrary) -> bool:
        """Tells whether every job needs a library's kernels. Most never launch liblantern's."""
        is_target = any(member.loaded.path == each.target for each in self.diagnosis.simulations)
        is_torchs = member.loaded.file_name.startswith("libtorch_cuda")
        return member.role == "torch" and (is_torchs or (self.is_users_own and is_target))

    @property
    def links_to_cuda(self) -> bool:
        """Whether the install states a CUDA version, or asks for CUDA's libraries."""
        return bool(self.install.cuda or self._stems & _CUDA)

    @property
    def uses_cuda(self) -> bool:
        """Whether it links to CUDA, or is the user's own and has the runtime inside."""
        return self.links_to_cuda or bool(self.is_users_own and self.static_runtimes)

    @property
    def uses_rocm(self) -> bool:
        """Whether the install states a ROCm version, or asks for HIP's libraries."""
        return bool(self.install.rocm or self._stems & _AMD)

    @property
    def is_cpu_only(self) -> bool:
        """Whether it is a torch that is known to have no CUDA in it."""
        install, simulations = self.install, self.diagnosis.simulations
        # Of a LibTorch that does not load, too little has been seen to tell.
        is_seen = all(s.objects and "torch" not in s.failing_roles for s in simulations)
        is_known = is_seen or bool(install.kind.states_its_cuda and install.version)
        return install.is_torch and is_known and not self.uses_cuda

    @property
    def vendors(self) -> set[str]:
        """The makers of the node's GPUs. Those of a Jetson or under WSL are not on the PCI bus."""
        is_listed = self.gpus.devices or self.gpus.installed
        return {*self.gpus.vendors, *([NVIDIA] if is_listed else [])}

    @property
    def uses_intel_gpus(self) -> bool:
        """Whether the build asks for torch's XPU backend or the Level Zero loader."""
        return bool(self._stems & _INTEL)

    @property
    def cuda(self) -> tuple[int, ...]:
        """The CUDA version of the build. Only the major, or nothing, may be known."""
        names = (m.loaded.elf.linkage.soname or "" for m in self.members)
        runtime = next((major(name) for name in names if stem(name) == "libcudart"), "")
        return numbers(self.install.cuda or runtime)[:2]

    @property
    def severity(self) -> Severity:
        """The severity, for this job, of a finding that stops all GPU work."""
        return "error" if self.needed else "warning"

    @property
    def candidates(self) -> list[Gpu]:
        """The GPUs that the job may use."""
        named = self.demand.devices
        return [gpu for gpu in self.gpus.devices if not named or gpu.index in named]

    def cannot_do_without(self, unfit: Sequence[Gpu], at_least: int = 0) -> bool:
        """Tells whether the job needs the `unfit` GPUs, as it named its own or has too few."""
        left = len(self.candidates) - len(unfit)
        return bool(self.demand.devices) or left < max(self.needed, at_least)

    def ask_for_gpus(self) -> Remedy:
        """Suggests the #SBATCH line that asks for as many GPUs as the job needs."""
        text = f"run it in a job that asks for {count(self.to_ask_for, 'GPU')}"
        return Remedy(text, f"#SBATCH --gpus-per-node={self.to_ask_for}")

    def avoid_node(self) -> Remedy:
        """Suggests excluding a faulty node, or running nvidia-smi on this one outside a job."""
        if self.is_this_node and not self.is_in_slurm:
            return Remedy("see what the driver's own tool says", "nvidia-smi")
        text = "report this node to support, and keep off it"
        return Remedy(text, f"#SBATCH --exclude={quote(self.node_name)}")


def members(simulations: Iterable[Simulation]) -> list[JobLibrary]:
    """Lists each mapped file once, without those opened at first use, which may never come."""
    found: dict[object, JobLibrary] = {}
    for simulation in simulations:
        for call in simulation.calls:
            if call.role == "late" or (call.role == "optional" and not call.load.ok):
                continue
            in_r = call.role == "module" and simulation.host and simulation.host.kind == "r"
            package = call.label if call.role == "extension" or in_r else ""
            for loaded in call.load.objects:
                found.setdefault(loaded.file.identity, JobLibrary(loaded, call.role, package))
    return list(found.values())


def gpu_evidence(gpus: Sequence[Gpu]) -> list[Evidence]:
    """Describes GPUs in one line for each model, with the indices of that model."""
    kinds: dict[str, list[str]] = {}
    for gpu in gpus:
        capability = f", compute capability {dotted(gpu.capability)}" if gpu.capability else ""
        kinds.setdefault(gpu.name + capability, []).append(str(gpu.index))
    return [Evidence("GPU", f"{','.join(indices)}: {kind}") for kind, indices in kinds.items()]


def then_other_nodes(remedies: Sequence[Remedy]) -> tuple[Remedy, ...]:
    """Ends a list of remedies with the advice to ask for another kind of node."""
    text = "ask for another kind of node with --partition or --constraint; to list them"
    return (*remedies, Remedy(text, "sinfo -o '%P %G %f'"))


def needed_gpus(demand: Demand, env: Mapping[str, str]) -> int:
    """Counts the GPUs that are needed: those asked for, or else one if Slurm gave the job any."""
    if demand.gpus is not None or demand.devices:
        return max(demand.gpus or 0, len(set(demand.devices)))
    return min(allocated_gpus(env), 1)


def cuda_release(job: JobOnNode, cuda: tuple[int, ...]) -> CudaRelease | None:
    """Finds the table's entry for a CUDA version."""
    releases = job.diagnosis.world.rules.entries(CudaRelease)
    return next((entry for entry in releases if numbers(entry.version) == cuda), None)


def driver_cuda(job: JobOnNode) -> tuple[int, ...]:
    """Gives the newest CUDA that the driver supports, or an empty tuple if that is not known."""
    if job.gpus.cuda:
        return job.gpus.cuda
    # A library that was not trusted to be asked may be a newer one than the kernel module.
    module = None if job.gpus.library and job.gpus.refused else job.gpus.kernel_module
    branch = numbers(job.gpus.version or module or "")[:1]
    releases = job.diagnosis.world.rules.entries(CudaRelease)
    if not branch or all(numbers(entry.driver)[:1] < branch for entry in releases):
        return ()
    return max(
        (numbers(e.version) for e in releases if numbers(e.driver)[:1] <= branch), default=()
    )
