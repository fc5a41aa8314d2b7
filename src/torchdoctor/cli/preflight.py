"""`torchdoctor preflight`."""

import contextlib
import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from torchdoctor.cli.handover import become
from torchdoctor.cli.options import (
    Format,
    NodeFile,
    Paths,
    ReportFormat,
    Timeout,
    repeatable,
    with_modelling_options,
)
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.report.terminal import show

if TYPE_CHECKING:
    from torchdoctor.api import Options


class WithCommand(TyperCommand):
    """Keeps what follows `--` apart, where the parser would add it to the paths."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, command = _split(args)
        ctx.meta["arguments"], ctx.meta["command"] = tuple(args), command
        return super().parse_args(ctx, own)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


@with_modelling_options
def preflight(
    options: "Options",
    context: typer.Context,
    paths: Paths = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            "--gpus",
            metavar="N",
            min=0,
            help="The GPUs that the job needs on a node. By default, one if Slurm gave any.",
        ),
    ] = None,
    devices: Annotated[
        str | None, typer.Option("--devices", metavar="0,1", help="The GPU indices that it uses.")
    ] = None,
    min_capability: Annotated[
        str | None,
        typer.Option(
            "--min-capability", metavar="X.Y", help="The oldest GPU that will do: 8.0 for bf16."
        ),
    ] = None,
    require: Annotated[
        list[str] | None, repeatable("--require", "PACKAGE", "An extension that has to load.")
    ] = None,
    probe: Annotated[bool, _flag("--probe", "Really load torch, and compute a tensor.")] = False,
    all_nodes: Annotated[bool, _flag("--all-nodes", "Check every node of the job.")] = False,
    node: NodeFile = None,
    warn_only: Annotated[bool, _flag("--warn-only", "Report, and go on regardless.")] = False,
    timeout: Timeout = 30,
    save: Annotated[
        str | None, typer.Option("--save", metavar="FILE", help="Also write a JSON report there.")
    ] = None,
    report_format: ReportFormat = Format.text,
    as_task: Annotated[bool, typer.Option("--as-task", hidden=True)] = False,
) -> None:
    """Check torch, the GPUs, the driver and the CPU, and then become COMMAND.

    On an error, COMMAND does not run. Where it cannot check, it says so and runs COMMAND,
    unless --strict.

    Example: torchdoctor preflight --gpus 2 -- python train.py
    """
    from torchdoctor.api import check_usage
    from torchdoctor.cli.gate import Gate
    from torchdoctor.node.gpus import Demand
    from torchdoctor.node.job import Job

    arguments, command = context.meta["arguments"], context.meta["command"]
    if "--" in arguments and not any(command[:1]):
        raise TorchDoctorError("there is no command after --; is a variable not set?")
    if all_nodes and node is not None:
        raise TorchDoctorError("--all-nodes checks a job's own nodes, so it cannot go with --node")
    options = replace(options, node=node)
    demand = Demand(gpus, _indices(devices), _capability(min_capability))
    job = Job(command, demand, tuple(require or ()), probe, timeout, as_task)
    check_usage(options, job)
    as_json = report_format is Format.json
    gate = Gate(tuple(paths or ()), options, job, arguments, all_nodes, warn_only, as_json, save)
    if as_task:
        gate.answer_as_task()
    else:
        gate.run()


def stand_aside(arguments: list[str], reason: str) -> None:
    """For when the checks cannot even be imported. Comes back only if the job has to stop."""
    own, command = _split(arguments)
    if "--strict" in own and "--warn-only" not in own:
        return
    with contextlib.suppress(OSError):
        show([f"torchdoctor preflight not checked: {reason}"], sys.stderr)
    if command:
        become(command)
    sys.exit(0)


def _split(arguments: list[str]) -> tuple[list[str], tuple[str, ...]]:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:end], tuple(arguments[end + 1 :])


def _indices(text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    if not re.fullmatch(r" *[0-9]{1,6} *(, *[0-9]{1,6} *)*", text):
        raise TorchDoctorError(f"--devices takes indices such as 0,1, not {text!r}")
    return tuple(dict.fromkeys(map(int, text.split(","))))


def _capability(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9])|([0-9])", text)
    if not match:
        raise TorchDoctorError(
            f"--min-capability takes a version such as 8.0, not {text!r}",
            "sm_80 is 8.0, and sm_120 is 12.0.",
        )
    return int(match[1] or match[3]), int(match[2] or 0)
