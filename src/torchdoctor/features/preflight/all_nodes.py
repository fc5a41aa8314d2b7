"""Checks every node of a Slurm job, and groups the nodes that have the same findings."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torchdoctor.core import codec
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.diagnose.summary import summarise
from torchdoctor.features.preflight.guard import GRACE_SECONDS, decode_report
from torchdoctor.features.preflight.placement import (
    EVERYTHING,
    Export,
    Placement,
    Placements,
    export_by_variables,
)
from torchdoctor.features.preflight.relevance import (
    for_either_export,
    where_it_runs,
    with_export_advice,
)
from torchdoctor.features.preflight.render import hardware, subject
from torchdoctor.features.preflight.task import task_command
from torchdoctor.machine.srun import (
    LAUNCH_SECONDS,
    SIGNAL_STATUS_BASE,
    NodeReplies,
    Request,
    TaskReply,
    gpu_shares,
    on_nodes,
    why_unfinished,
)
from torchdoctor.results import NodeGroup, PreflightReport, PreflightStatus

_ORDER: tuple[PreflightStatus, ...] = ("failed", "not checked", "passed")

_Reports = dict[str, PreflightReport]  # They are keyed by node.


def check_every_node(
    options: Sequence[str], placements: Placements, seconds: float, strict: bool
) -> list[NodeGroup]:
    """Runs preflight with these options on each node. Raises if Slurm starts it on none."""
    env, seconds = placements.env, seconds + GRACE_SECONDS + LAUNCH_SECONDS
    requests = _requests(options, placements)
    answers = on_nodes(requests, env, seconds)
    if all(len(answer.refusals) == len(answer.nodes) for answer in answers):
        raise TorchDoctorError(answers[0].refusals[answers[0].nodes[0]])
    firsts = node_reports(answers, strict)
    asked = list(zip(placements.each, requests, firsts, strict=True))
    again = [_with_other_export(*each, env) for each in asked]
    repeats = node_reports(on_nodes(again, env, seconds), strict)
    judged: list[tuple[str, PreflightReport]] = []
    for (placement, _, reports), others in zip(asked, repeats, strict=True):
        later = _later_export(placement, env)
        for node, report in reports.items():
            if later and node in others:
                reports[node] = for_either_export(report, others[node], later)
            elif placement.export.withholds:
                reports[node] = with_export_advice(report, others.get(node), placement.export)
        judged += where_it_runs(reports, placement).items()
    return grouped(judged)


def node_reports(answers: Sequence[NodeReplies], strict: bool) -> list[_Reports]:
    """Turns what the nodes of each component have answered into a report for each node."""
    empty = summarise(PreflightReport, (), strict)
    components = [_component_reports(answer, empty) for answer in answers]
    if not any(report.installs for reports in components for report in reports.values()):
        return components
    # A node that lacks a path which others have is at fault itself.
    return [
        {n: replace(empty, breakdown=r.unchecked[0]) if r.is_misuse else r for n, r in each.items()}
        for each in components
    ]


def grouped(reports: Iterable[tuple[str, PreflightReport]]) -> list[NodeGroup]:
    """Groups the nodes that have the same findings. Those that failed come first."""
    worst: _Reports = {}
    for node, report in sorted(reports, key=lambda each: (each[1].ok, _rank(each[1]))):
        worst.setdefault(node, report)  # Several components may share a node.
    groups: dict[object, tuple[PreflightReport, list[str]]] = {}
    for node, report in worst.items():
        key = (report.ok, *_grouping_key(node, report))
        groups.setdefault(key, (report, []))[1].append(node)
    merged = [NodeGroup(tuple(nodes), report) for report, nodes in groups.values()]
    return sorted(merged, key=lambda group: _rank(group.report))


def _rank(report: PreflightReport) -> int:
    return _ORDER.index(report.status)


def _requests(options: Sequence[str], placements: Placements) -> list[Request]:
    components = [placement.component for placement in placements.each]
    placed = list(zip(placements.each, gpu_shares(components, placements.env), strict=True))
    runs_on_gpus = any(p.fewest and any(shares.values()) for p, shares in placed)
    requests = []
    for placement, shares in placed:
        # What the job asks of GPUs is not asked of the component that it has for other work.
        has_no_gpus = bool(shares) and not any(shares.values())
        is_exempt = len(placed) > 1 and has_no_gpus and (runs_on_gpus or not placement.fewest)
        command = task_command(options, placement.command, needs_no_gpu=is_exempt)
        gpus = {node: shares.get(node, "") for node in placement.component.nodes}
        requests.append(Request(placement.component.group, gpus, placement.export.value, command))
    return requests


def _with_other_export(
    placement: Placement, request: Request, reports: _Reports, env: Mapping[str, str]
) -> Request:
    """Asks again on those nodes, often none, where the other set of variables could matter."""
    nodes = [n for n, r in reports.items() if not (r.breakdown or r.interruptions or r.is_misuse)]
    export = _later_export(placement, env)
    if export is None:
        nodes = [n for n in nodes if n in placement.possible and reports[n].status != "passed"]
        export, nodes = EVERYTHING, nodes if placement.export.withholds else []
    return replace(request, gpus={node: request.gpus[node] for node in nodes}, export=export.value)


def _later_export(placement: Placement, env: Mapping[str, str]) -> Export | None:
    """With no COMMAND, this is what an srun later in the script obeys unless it says otherwise."""
    export = None if placement.command else export_by_variables(env, placement.component)
    return export if export and export.withholds else None


def _component_reports(answers: NodeReplies, empty: PreflightReport) -> _Reports:
    reports = {node: _report(answers.replies.get(node), empty) for node in answers.nodes}
    statuses = [reply.status for reply in answers.replies.values()]
    reasons = {}
    # If no node can run it, torchdoctor may be on the login node only, or be for another CPU.
    if all(reports[node].breakdown for node in reports) and _are_plain_failures(statuses):
        for node in answers.replies.keys() & reports.keys():
            reasons[node] = f"torchdoctor does not start there: {reports[node].breakdown}"
    for node, reason in {**reasons, **answers.refusals}.items():
        reports[node] = replace(empty, unchecked=(reason,), interruptions=(reason,))
    return reports


def _are_plain_failures(statuses: Sequence[int | None]) -> bool:
    return all(status is not None and status < SIGNAL_STATUS_BASE for status in statuses)


def _report(reply: TaskReply | None, empty: PreflightReport) -> PreflightReport:
    message = next(reply.messages(), b"") if reply else b""
    if not codec.is_oversized(message) and (report := decode_report(message)):
        return report
    return replace(empty, breakdown=why_unfinished(reply))


def _grouping_key(node: str, report: PreflightReport) -> Iterator[str]:
    """Yields all that has to agree, without evidence or what differs between any two nodes."""
    yield from (subject(report), hardware(report), report.breakdown or "")
    texts = [f"{f.severity} {f.rule} {f.object} {f.message}" for f in report.findings]
    for text in (*texts, *report.unchecked):
        yield re.sub(r"(GPU|MIG)-[0-9a-f-]{8,}", "", text).replace(node, "")
