"""Judges jobs and nodes. Its imports wait, since a scan needs none of them."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torchdoctor.api.options import Options, Path, Paths, texts
from torchdoctor.api.reports import PreflightReport
from torchdoctor.api.surveys import make_inquiry, make_world, saved_node
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.installs.model import World
from torchdoctor.repair import automatic

if TYPE_CHECKING:
    from torchdoctor.node.job import Job
    from torchdoctor.node.saved import SavedNode


def preflight(
    paths: Paths = (),
    options: Options | None = None,
    *,
    command: Sequence[Path] = (),
    gpus: int | None = None,
    devices: Sequence[int] = (),
    min_capability: tuple[int, int] | None = None,
    require: Sequence[str] = (),
    probe: bool = False,
    timeout: float = 30,
) -> PreflightReport:
    """Judges a job on this node. `command` picks the host and the install, and is not run."""
    from torchdoctor.node.gpus import Demand
    from torchdoctor.node.job import Job

    demand = Demand(gpus, tuple(devices), min_capability)
    job = Job(tuple(texts(command)), demand, tuple(require), probe, timeout)
    *_, report = preflight_stages(paths, options or Options(), job)
    return report


def preflight_stages(paths: Paths, options: Options, job: "Job") -> Iterator[PreflightReport]:
    """Ever fuller reports, of which each can stand if there is no time for the next."""
    from torchdoctor.checks.job import judgements

    check_usage(options, job)
    if sys.platform != "linux":
        reason = f"torchdoctor checks jobs on Linux only, and this is {sys.platform}"
        yield PreflightReport((), options.strict, (reason,))
        return
    saved = saved_node(options)
    world = make_world(options, saved)
    inquiry = make_inquiry(world, options, "preflight")
    for each in judgements(world, inquiry, texts(paths), job, saved, automatic.with_advice):
        yield PreflightReport(
            each.diagnoses, options.strict, each.unchecked, gpus=each.gpus, saved=saved
        )


def check_usage(options: Options, job: "Job") -> None:
    if options.node is not None and job.probe:
        raise TorchDoctorError("--probe loads torch on this machine, so it cannot go with --node")
    if options.env_from is not None and options.node is None:
        raise TorchDoctorError(
            "preflight would run the libraries that the report's variables point to",
            "Add --node FILE, with which nothing is run, or use `torchdoctor scan --env-from`.",
        )


def describe_node(options: Options, timeout: float) -> tuple[World, "SavedNode"]:
    from torchdoctor.evidence import system

    world = make_world(options)
    return world, system.describe_node(world, timeout)
