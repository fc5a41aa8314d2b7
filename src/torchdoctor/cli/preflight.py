"""`torchdoctor preflight`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from torchdoctor.cli.declarations import Option, Unparsed
from torchdoctor.cli.handover import split_command
from torchdoctor.cli.options import (
    DEFAULT_SECONDS,
    Modelling,
    NodeFile,
    Paths,
    ReportFormat,
    Timeout,
)
from torchdoctor.core.errors import TorchDoctorError


def _gpu_count(text: str) -> int:
    if not re.fullmatch(r" *[0-9]{1,6} *", text):
        raise TorchDoctorError(f"--gpus takes a number such as 2, not {text!r}")
    return int(text)


def _indices(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *[0-9]{1,6} *(, *[0-9]{1,6} *)*", text):
        raise TorchDoctorError(f"--devices takes indices such as 0,1, not {text!r}")
    return tuple(dict.fromkeys(map(int, text.split(","))))


def _capability(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9])|([0-9])", text)
    if not match:
        raise TorchDoctorError(
            f"--min-capability takes a version such as 8.0, not {text!r}",
            "sm_80 is 8.0, and sm_120 is 12.0.",
        )
    return int(match[1] or match[3]), int(match[2] or 0)


def preflight(
    options: Modelling,
    words: Annotated[Sequence[str], Unparsed("--", "[-- COMMAND...]")],
    paths: Paths = (),
    gpus: Annotated[
        int | None,
        Option(
            "--gpus",
            "The GPUs that the job needs on a node. By default, one if Slurm gave any.",
            "N",
            _gpu_count,
        ),
    ] = None,
    devices: Annotated[
        tuple[int, ...], Option("--devices", "The GPU indices that it uses.", "0,1", _indices)
    ] = (),
    min_capability: Annotated[
        tuple[int, int] | None,
        Option(
            "--min-capability", "The oldest GPU that will do: 8.0 for bf16.", "X.Y", _capability
        ),
    ] = None,
    require: Annotated[
        Sequence[str], Option("--require", "An extension that has to load.", "PACKAGE")
    ] = (),
    probe: Annotated[bool, Option("--probe", "Really load torch, and compute a tensor.")] = False,
    all_nodes: Annotated[bool, Option("--all-nodes", "Check every node of the job.")] = False,
    node: NodeFile = None,
    warn_only: Annotated[bool, Option("--warn-only", "Report, and go on regardless.")] = False,
    timeout: Timeout = DEFAULT_SECONDS,
    save: Annotated[str | None, Option("--save", "Also write a JSON report there.", "FILE")] = None,
    report_format: ReportFormat = "text",
    as_task: Annotated[bool, Option("--as-task", "Answer for one node.", is_hidden=True)] = False,
) -> int:
    """Check torch, GPUs, driver and CPU, then become COMMAND.

    On an error, COMMAND does not run. Where it cannot check, it says so and runs COMMAND,
    unless --strict.

    Example: torchdoctor preflight --gpus 2 -- python train.py
    """
    from torchdoctor.api import check_usage
    from torchdoctor.cli.gate import Gate
    from torchdoctor.node.gpus import Demand
    from torchdoctor.node.job import Job

    _, command = split_command(words)
    if "--" in words and not any(command[:1]):
        raise TorchDoctorError("there is no command after --; is a variable not set?")
    if all_nodes and node is not None:
        raise TorchDoctorError("--all-nodes checks a job's own nodes, so it cannot go with --node")
    options = replace(options, node=node)
    job = Job(
        command, Demand(gpus, devices, min_capability), tuple(require), probe, timeout, as_task
    )
    check_usage(options, job)
    gate = Gate(tuple(paths), options, job, tuple(words), all_nodes, warn_only, report_format, save)
    return gate.answer_as_task() if as_task else gate.run()
