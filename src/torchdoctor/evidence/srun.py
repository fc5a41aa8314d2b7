"""Runs one command on each node of a Slurm job, and collects what each has to say."""

import contextlib
import os
import re
import selectors
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import field

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen
from torchdoctor.evidence.task_output import TASK_LINE, TASK_SCRIPT, Reply, replies_in
from torchdoctor.node.slurm import compress_hosts, expand_hosts, gpus_by_node

_OPTIONS = [
    *("--label", "--input=none", "--output=all", "--error=all", "--export=ALL"),
    *("--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--job-name=preflight"),
]
# srun takes these as options. They describe the job's own tasks, and would clash with ours.
_TASK_SHAPE = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|GPUS|GPUS_PER_.*|TRES_PER_TASK|CPUS_PER_GPU|.*_BIND.*|DISTRIBUTION"
    r"|UNBUFFEREDIO)"
)
_MAX_STEPS = 64
_SCONTROL_SECONDS = 10
_LAST_WORDS_SECONDS = 2


@frozen
class Round:
    nodes: tuple[str, ...]
    replies: Mapping[str, Reply]  # from the nodes on which a task started
    refusals: Mapping[str, str] = field(default_factory=dict)  # why Slurm made no step there


def on_every_node(command: Sequence[str], env: Mapping[str, str], seconds: float) -> Round:
    listed, job = env.get("SLURM_JOB_NODELIST"), env.get("SLURM_JOB_ID")
    if not (listed and job):
        raise TorchDoctorError("this is not a Slurm job")
    nodes, shares = expand_hosts(listed), _gpu_shares(job, env)
    # Left to itself, Slurm gives a lone task one GPU of a job with --gpus or --gpus-per-task.
    alike: dict[str, list[str]] = {}
    for node in nodes:
        alike.setdefault(shares.get(node, ""), []).append(node)
    steps = [(hosts, [f"--gres={gpus}"] * bool(gpus)) for gpus, hosts in alike.items()]
    replies, refusals = _run(steps, command, env, seconds)
    # Where a job's GPUs are spread unevenly, Slurm 22.05 takes only this spelling, node by node.
    again = [node for node in refusals if shares.get(node) and "gres" in refusals[node]]
    if 0 < len(again) <= _MAX_STEPS:
        steps = [([n], ["--gpus=" + re.sub(r"(^|,)gpu:", r"\1", shares[n])]) for n in again]
        more, refused_again = _run(steps, command, env, seconds)
        replies |= more
        refusals = {n: why for n, why in refusals.items() if n not in again} | refused_again
    return Round(tuple(nodes), replies, refusals)


def _run(
    steps: list[tuple[list[str], list[str]]],
    command: Sequence[str],
    env: Mapping[str, str],
    seconds: float,
) -> tuple[dict[str, Reply], dict[str, str]]:
    """Runs steps side by side. Each is its nodes, and its options for GPUs."""
    own = {name: value for name, value in env.items() if not _TASK_SHAPE.fullmatch(name)}
    own["SLURM_OVERLAP"] = "1"  # as an option, releases before 20.11 would refuse it
    with contextlib.ExitStack() as stack:
        processes = []
        for hosts, gpus in steps:
            processes.append(_start(hosts, gpus, command, own))
            stack.callback(_stop, processes[-1])
        outputs = _outputs(processes, seconds)
    replies: dict[str, Reply] = {}
    refusals: dict[str, str] = {}
    for (hosts, _), process, output in zip(steps, processes, outputs, strict=True):
        started = replies_in(output)
        replies |= started
        if (process.returncode or output.strip()) and not started and "Task launch" not in output:
            refusals |= dict.fromkeys(hosts, _complaint(output))
    return replies, refusals


def _gpu_shares(job: str, env: Mapping[str, str]) -> dict[str, str]:
    try:
        record = subprocess.run(
            ["scontrol", "--details", "show", "job", job],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SCONTROL_SECONDS,
            check=False,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return {}
    # The number of an array's last job also stands for the whole array.
    own = [
        part for part in re.split(r"(?m)^(?=JobId=)", record) if part.startswith(f"JobId={job} ")
    ]
    return gpus_by_node("".join(own))


def _start(
    hosts: list[str], gpus: list[str], command: Sequence[str], env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    shape = [f"--nodelist={compress_hosts(hosts)}", f"--nodes={len(hosts)}"]
    shape += [f"--ntasks={len(hosts)}", "--ntasks-per-node=1", *gpus]
    try:
        return subprocess.Popen(
            ["srun", *_OPTIONS, *shape, "/bin/sh", "-c", TASK_SCRIPT, "sh", *command],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise TorchDoctorError(f"srun cannot be started: {error.strerror}") from error


def _outputs(processes: list[subprocess.Popen[bytes]], seconds: float) -> list[str]:
    deadline, outputs = time.monotonic() + seconds, [bytearray() for _ in processes]
    with selectors.DefaultSelector() as selector:
        for process, output in zip(processes, outputs, strict=True):
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ, output)
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if chunk := os.read(key.fd, 1 << 16):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
    return [output.decode(errors="replace") for output in outputs]


def _stop(process: subprocess.Popen[bytes]) -> None:
    for nudge in (process.poll, process.terminate, process.kill):  # SIGTERM cancels the step
        nudge()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_LAST_WORDS_SECONDS)
            return


def _complaint(output: str) -> str:
    own = [line for line in output.splitlines() if line.strip() and not TASK_LINE.fullmatch(line)]
    return own[-1] if own else "srun did not finish"
