"""These plain values say what is known of a machine: its processor, limits, GPUs and driver."""

from typing import Literal

from torchdoctor.core.values import frozen
from torchdoctor.core.versions import MajorMinor, numbers

# What each x86-64 level adds, in /proc/cpuinfo's spelling.
_X86_LEVELS = {
    2: {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    3: {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    4: {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}


GpuSource = Literal["driver", "nvidia-smi", "proc", "none"]
AMD, NVIDIA = "AMD", "NVIDIA"


@frozen
class Cpu:
    """A processor is known by its architecture and by the flags that /proc/cpuinfo lists."""

    machine: str
    vendor: str = ""
    model: str = ""
    flags: frozenset[str] = frozenset()

    @property
    def x86_level(self) -> int:
        """The N in x86-64-vN that the processor reaches, or 0 on other architectures."""
        if self.machine != "x86_64":
            return 0
        return next((level - 1 for level, adds in _X86_LEVELS.items() if adds - self.flags), 4)


def typical_cpu(machine: str) -> Cpu:
    """Stands in for a processor of another architecture than this machine's."""
    return Cpu(machine, flags=frozenset({"atomics"} if machine == "aarch64" else ()))


@frozen
class Node:
    """A node is one machine, with the user and the limits that a process has there."""

    name: str
    kernel: str
    cpu: Cpu
    page_size: int
    address_space_limit: int | None  # `ulimit -v`, in bytes.
    user: int
    group: int

    @property
    def kernel_version(self) -> tuple[int, ...]:
        """The first three numbers of the kernel's release."""
        return numbers(self.kernel)[:3]


@frozen
class Gpu:
    """One GPU is described as the driver, nvidia-smi or /proc lists it."""

    index: int
    name: str
    uuid: str = ""
    capability: MajorMinor | None = None
    prohibited: bool = False  # Its compute mode admits no process.
    slices: tuple[str, ...] = ()  # The UUIDs of its MIG devices, where nvidia-smi listed them.


@frozen
class DriverFile:
    """One of the driver's libraries lies at this path on the node."""

    name: str  # The name by which libraries ask for it.
    path: str


@frozen
class GpuFacts:
    """These facts describe a node's driver and GPUs, or say why they could not be learnt."""

    source: GpuSource = "none"  # Where `devices` came from.
    library: str | None = None  # The libcuda.so.1 that the host would load.
    version: str | None = None  # That library's version.
    cuda: MajorMinor | None = None  # The newest CUDA that it supports.
    kernel_module: str | None = None  # The kernel module's version.
    stub: bool = False
    error: int | None = None  # The driver API's result code.
    crash: str | None = None  # How the child that asked came to its end.
    timed_out: bool = False
    unasked: str | None = None  # Why the library could not be asked.
    visible: str | None = None  # CUDA_VISIBLE_DEVICES at the time.
    devices: tuple[Gpu, ...] = ()  # The visible GPUs, as the job would number them.
    installed: tuple[Gpu, ...] = ()  # All that /proc or nvidia-smi lists, hidden ones too.
    files: tuple[DriverFile, ...] = ()
    vendors: tuple[str, ...] = ()  # The makers of the GPUs among its PCI devices.
    refused: str | None = None  # What was not run because it may be someone else's code, and why.

    @property
    def obstacle(self) -> str | None:
        """Why the library could not be asked, where that is not because it was refused."""
        return None if self.unasked == self.refused else self.unasked


@frozen
class SavedNode:
    """A node file gives these facts, so that an install can be checked from another machine."""

    node: Node
    gpus: GpuFacts
    loader: str | None = None  # The loader that its shell's programs use.
    glibc: str | None = None
    libraries: frozenset[str] = frozenset()  # The names in that loader's cache and default folders.


@frozen
class LiveProcess:
    """What /proc says of a running process."""

    pid: int
    program: str
    arguments: tuple[str, ...]
    env: dict[str, str]  # The variables that it started with, which are those its loader saw.
    cwd: str
    libraries: tuple[str, ...]  # Their real paths, roughly in the order of loading.
    replaced: tuple[str, ...]  # These were deleted or replaced after it loaded them.
    address_space_limit: int | None
    is_surrounding: bool  # It is the session that started torchdoctor.
    changed_too_late: tuple[str, ...]  # The loader's variables that it has set since it started.
    has_lost_variables: bool  # It has written a title for `ps` over them.
    present_env: dict[str, str] | None = None  # Its variables now, if it has handed them on.


@frozen
class Invocation:
    """Says who ran which command. A ticket quotes the command, and masks the user."""

    arguments: tuple[str, ...]
    python_version: str
    user_names: tuple[str, ...]
    home: str
    account_home: str | None  # The home folder in the password database.
    recorded_homes: tuple[str, ...]  # The homes in the documents that the ticket is about.
    real_paths: dict[str, str]  # Where each of those homes really lies.
