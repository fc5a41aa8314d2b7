"""What comes back from srun and scontrol, through to the merged report."""

import json
from collections.abc import Iterator

from fixtures import founding
from fixtures.builder import Builder
from fuzz.commands import Root, shown
from fuzz.harness import Parser
from torchdoctor.checks.verdict import Verdict, encode
from torchdoctor.checks.verdict_groups import merge
from torchdoctor.evidence.srun import Round
from torchdoctor.evidence.task_output import as_lines, replies_in
from torchdoctor.node.slurm import compress_hosts, expand_hosts, gpus_by_node
from torchdoctor.report import preflight as wording

_JOB = """\
JobId=7 JobName=train
   JOB_GRES=gpu:a100:3
     Nodes=gpu[01-02] CPU_IDs=0-3 Mem=4000 GRES=gpu:a100:1(IDX:0),shard:2
     Nodes=big CPU_IDs=0 Mem=1 GRES=
"""


def parsers(build: Builder) -> Iterator[Parser]:
    founding.borrow_glibc(build)
    founding.r_home(build)
    founding.r_torch(build)
    report = Root(build, PATH="/R/bin").preflight("/library/torch")
    verdicts = [wording.verdict_of(report, with_json) for with_json in (False, True)]
    verdicts += [Verdict(unchecked=("no such path",), is_misuse=True), Verdict(subject="torch")]
    messages = list(map(encode, verdicts))

    def beside_a_healthy_node(message: bytes) -> None:
        merged(_task(0, message) + _task(1, messages[-1]))

    yield Parser("verdict", messages, beside_a_healthy_node, examples=150)
    output = _task(0, messages[0]) + "1: @torchdoctor node gpu1\n1: Bus\n1: @torchdoctor exit 135\n"
    yield Parser("srun", [output.encode()], lambda data: merged(_text(data)))
    yield Parser("host list", [b"gpu[01-02,7],big,r[1-2]n[008-011]"], host_list)
    yield Parser("scontrol", [_JOB.encode()], lambda data: gpus_by_node(_text(data)))


def merged(output: str) -> None:
    groups = merge(Round(("gpu0", "gpu1", "gpu2"), replies_in(output)), strict=False)
    shown([*wording.verdict_lines(groups, False), *wording.exclusion_lines(groups)])
    json.dumps(wording.groups_json(groups))


def host_list(data: bytes) -> None:
    hosts = expand_hosts(_text(data))
    assert set(expand_hosts(compress_hosts(hosts))) == set(hosts)


def _task(number: int, message: bytes) -> str:
    lines = [
        f"@torchdoctor node gpu{number}",
        *as_lines(message).split("\n"),
        "@torchdoctor exit 0",
    ]
    return "".join(f"{number}: {line}\n" for line in lines)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
