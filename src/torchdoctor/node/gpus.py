"""A node's GPUs and their driver, and how many of them a job needs."""

import dataclasses
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal

from torchdoctor.core.errors import TorchDoctorError

Version = tuple[int, int]
Source = Literal["driver", "nvidia-smi", "proc", "none"]


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str = ""
    capability: Version | None = None
    prohibited: bool = False  # its compute mode admits no process
    slices: tuple[str, ...] = ()  # the UUIDs of its MIG devices, where nvidia-smi listed them


@dataclass(frozen=True)
class DriverFile:
    name: str  # as libraries ask for it
    path: str


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"[0-9]{1,9}", version))


def parse_version(text: str) -> Version | None:
    match = re.fullmatch(r"([0-9]{1,4})\.([0-9]{1,4})", text)
    return (int(match[1]), int(match[2])) if match else None


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def gpu_facts_to_json(facts: GpuFacts) -> dict[str, Any]:
    return {key: _to_json(value) for key, value in vars(facts).items()}


def gpu_facts_from_json(value: object, key: str = "gpu") -> GpuFacts:
    """Keys that this release does not know are passed over, so that later ones can add some."""
    facts: GpuFacts = _from_json(GpuFacts, value, key)
    return facts


def _to_json(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {key: _to_json(member) for key, member in vars(value).items()}
    if isinstance(value, tuple):
        is_version = value and isinstance(value[0], int)
        return dotted(value) if is_version else [_to_json(member) for member in value]
    return value


def _from_json(wanted: Any, value: object, key: str) -> Any:
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if origin is UnionType and NoneType in arguments:
        return None if value is None else _from_json(arguments[0], value, key)
    if wanted == Version:
        if isinstance(value, str) and (version := parse_version(value)):
            return version
        raise _bad(key, 'must be a version such as "8.0"')
    if origin is Literal:
        if value not in arguments:
            raise _bad(key, f"must be one of {', '.join(arguments)}")
        return value
    if origin is tuple:
        if not isinstance(value, list):
            raise _bad(key, "must be a list")
        return tuple(_from_json(arguments[0], v, f"{key}[{n}]") for n, v in enumerate(value))
    if wanted in (str, int, bool):
        if type(value) is not wanted:
            names = {str: "a string", int: "a whole number", bool: "true or false"}
            raise _bad(key, f"must be {names[wanted]}")
        return value
    return _record_from_json(wanted, value, key)


def _record_from_json(kind: Any, value: object, key: str) -> Any:
    if not isinstance(value, dict):
        raise _bad(key, "must be an object")
    members = {}
    for field in dataclasses.fields(kind):
        if field.name in value:
            members[field.name] = _from_json(field.type, value[field.name], f"{key}.{field.name}")
        elif field.default is dataclasses.MISSING:
            raise _bad(f"{key}.{field.name}", "is missing")
    return kind(**members)


def _bad(key: str, problem: str) -> TorchDoctorError:
    return TorchDoctorError(f"the key `{key}` {problem}")
