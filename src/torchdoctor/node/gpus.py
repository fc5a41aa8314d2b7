"""A node's GPUs and their driver, and how many of them a job needs."""

import re
from collections.abc import Mapping
from typing import Literal

from torchdoctor.core.values import frozen
from torchdoctor.core.versions import Version

Source = Literal["driver", "nvidia-smi", "proc", "none"]


@frozen
class Gpu:
    index: int
    name: str
    uuid: str = ""
    capability: Version | None = None
    prohibited: bool = False  # its compute mode admits no process
    slices: tuple[str, ...] = ()  # the UUIDs of its MIG devices, where nvidia-smi listed them


@frozen
class DriverFile:
    name: str  # as libraries ask for it
    path: str


@frozen
class GpuFacts:
    source: Source = "none"  # of `devices`
    library: str | None = None  # the libcuda.so.1 that the host would load
    version: str | None = None  # that library's
    cuda: Version | None = None  # the newest CUDA that it supports
    kernel_module: str | None = None  # its version
    stub: bool = False
    error: int | None = None  # the driver API's result code
    crash: str | None = None  # how the child that asked came to its end
    timed_out: bool = False
    unasked: str | None = None  # why the library could not be asked
    visible: str | None = None  # CUDA_VISIBLE_DEVICES at the time
    devices: tuple[Gpu, ...] = ()  # as the job would number them
    installed: tuple[Gpu, ...] = ()  # all that /proc or nvidia-smi lists, hidden ones too
    files: tuple[DriverFile, ...] = ()


@frozen
class Demand:
    gpus: int | None = None
    devices: tuple[int, ...] = ()
    min_capability: Version | None = None


def needed_gpus(demand: Demand, env: Mapping[str, str]) -> int:
    if demand.gpus is not None or demand.devices:
        return max(demand.gpus or 0, len(set(demand.devices)))
    return min(allocated_gpus(env), 1)


def allocated_gpus(env: Mapping[str, str]) -> int:
    """Those that Slurm gave on this node. What was asked for is also set on the login node."""
    if re.fullmatch(r"[0-9]{1,6}", on_node := env.get("SLURM_GPUS_ON_NODE", "")):
        return int(on_node)
    # A step inherits the batch script's list, even if it was started with no GPU.
    is_step = re.fullmatch(r"[0-9]{1,9}", env.get("SLURM_STEP_ID", ""))
    listed = env.get("SLURM_STEP_GPUS") or ("" if is_step else env.get("SLURM_JOB_GPUS", ""))
    return len(re.findall(r"[^,\s]+", listed))
