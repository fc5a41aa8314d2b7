"""Runs every node check on an install."""

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.findings import Finding, Skipped
from torchdoctor.node.gpus import Demand, GpuFacts, needed_gpus


def check_node(
    diagnosis: Diagnosis, demand: Demand, gpus: GpuFacts, *, is_this_node: bool = True
) -> tuple[list[Finding], list[Skipped]]:
    needed = needed_gpus(demand, diagnosis.world.env if is_this_node else {})
    if gpus.timed_out:
        return [], [Skipped("gpu-unavailable", "the GPU driver did not answer in time")]
    if len(gpus.devices) >= needed:
        return [], []
    root, message = diagnosis.install.root, f"{needed} needed, {len(gpus.devices)} visible"
    return [Finding("gpu-unavailable", "error", root, "GPU", message, install=root)], []
