"""Asks the GPU driver that a host would load, and falls back on nvidia-smi and /proc."""

import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchdoctor.evidence.children import describe_status, own_python, run_child, script
from torchdoctor.evidence.gpu import library
from torchdoctor.evidence.gpu.listings import ask_nvidia_smi, read_proc, select
from torchdoctor.installs.model import Session, World
from torchdoctor.installs.programs import on_path
from torchdoctor.loader.process import Process
from torchdoctor.node.gpus import Gpu, GpuFacts

_STUB_LIBRARY = 34


def ask_driver(world: World, session: Session | None, seconds: float) -> GpuFacts:
    deadline = time.monotonic() + seconds
    if world.view.disk.sysroot:
        return GpuFacts(unasked="nothing in a sysroot is run")
    env = session.host.env if session and session.host else world.env
    process = (session.process if session else None) or library.shell_process(world)
    facts = _on_disk(world, process, session, env)
    facts = replace(facts, unasked=None if process else "this system's loader is not modelled")
    path = facts.library
    if path and not facts.stub:
        facts = _ask_library(facts, path, env, deadline)
    facts = replace(facts, files=library.driver_files(world, None if facts.stub else path))
    # Whatever made the driver hang or crash would do the same to nvidia-smi.
    if facts.source == "driver" or facts.timed_out or facts.crash:
        return facts
    return _from_listings(world, facts, deadline)


def driver_on_disk(world: World, session: Session | None) -> GpuFacts:
    """What can be said of the driver without running it."""
    facts = _on_disk(world, session.process if session else None, session, world.env)
    return replace(facts, unasked="a scan runs no code")


def _on_disk(
    world: World, process: Process | None, session: Session | None, env: Mapping[str, str]
) -> GpuFacts:
    found = library.find_driver(world, process, session) if process else None
    path, proc = found.path if found else None, read_proc(world.view)
    return GpuFacts(
        library=path,
        version=library.version_of(world, path) if path else None,
        kernel_module=proc.version,
        stub=bool(path and library.is_stub(world, path)),
        visible=env.get("CUDA_VISIBLE_DEVICES"),
        installed=proc.gpus,
    )


def _ask_library(facts: GpuFacts, path: str, env: Mapping[str, str], deadline: float) -> GpuFacts:
    ending = run_child(
        own_python(script("torchdoctor.evidence.gpu", "asker.py"), path), env, deadline
    )
    said = ending.said
    if (version := said.get("cuda", 0)) > 0:
        facts = replace(facts, cuda=(version // 1000, version % 1000 // 10))
    if not said.get("finished"):
        if ending.status is None:
            return replace(facts, timed_out=True)
        how = describe_status(ending.status)
        if "call" in said and ending.status != -signal.SIGKILL:  # that comes from outside
            return replace(facts, crash=f"{how} in {said['call']}")
        last_words = ending.stderr.strip().splitlines()[-1:]
        return replace(facts, unasked=": ".join([f"Python ended with {how}", *last_words]))
    if "unasked" in said:
        return replace(facts, unasked=said["unasked"])
    if said.get("error") == _STUB_LIBRARY:
        return replace(facts, stub=True, error=_STUB_LIBRARY, cuda=None)
    devices = tuple(_gpu(index, device) for index, device in enumerate(said.get("devices", ())))
    return replace(facts, source="driver", error=said.get("error"), devices=devices)


def _gpu(index: int, said: dict[str, Any]) -> Gpu:
    prefix = "MIG-" if " MIG " in said["name"] else "GPU-"
    major, minor = said["capability"]
    return Gpu(
        index,
        said["name"] or "GPU",
        said["uuid"] and prefix + said["uuid"],
        (major, minor) if major > 0 and minor >= 0 else None,
        said["prohibited"],
    )


def _from_listings(world: World, facts: GpuFacts, deadline: float) -> GpuFacts:
    program = next(on_path(world, "nvidia-smi"), None)
    if program and (listing := ask_nvidia_smi(program, world.env, deadline)):
        return replace(
            facts,
            source="nvidia-smi",
            kernel_module=facts.kernel_module or listing.version,
            installed=listing.gpus,
            devices=_as_far_as_known(listing.gpus, facts.visible, world.env),
        )
    if program and facts.unasked and time.monotonic() >= deadline:
        return replace(facts, timed_out=True)
    if facts.installed:
        return replace(facts, source="proc", devices=select(facts.installed, facts.visible))
    return facts


def _as_far_as_known(
    gpus: Sequence[Gpu], visible: str | None, env: Mapping[str, str]
) -> tuple[Gpu, ...]:
    """nvidia-smi numbers GPUs by their slots, and CUDA by their speed unless told otherwise."""
    devices = select(gpus, visible)
    is_by_uuid = visible and all(e.strip().startswith(("GPU-", "MIG-")) for e in visible.split(","))
    is_alike = len({gpu.capability for gpu in gpus}) < 2
    if is_alike or is_by_uuid or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return devices
    return tuple(Gpu(gpu.index, "GPU") for gpu in devices)
