"""What preflight writes in a job's log."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torchdoctor.api import PreflightReport
from torchdoctor.checks.examine import Diagnosis
from torchdoctor.checks.verdict import Status, Verdict
from torchdoctor.checks.verdict_groups import Group
from torchdoctor.core.text import count, quote
from torchdoctor.node.documents import Json
from torchdoctor.node.slurm import compress_hosts
from torchdoctor.report.findings import paragraphs
from torchdoctor.report.headline import KIND_NAMES
from torchdoctor.report.json import finding_json, to_json
from torchdoctor.report.node import gpu_summary
from torchdoctor.report.terminal import Line

_STYLES: dict[Status, str] = {"failed": "bold red", "not checked": "bold", "passed": "bold green"}
_START = "torchdoctor preflight "


def verdict_of(report: PreflightReport, with_json: bool) -> Verdict:
    return Verdict(
        report.strict,
        subject=" and ".join(map(_subject, report.diagnoses)),
        hardware=gpu_summary(report.gpus) if report.gpus else "",
        findings=tuple(report.findings),
        skipped=tuple(report.skipped),
        unchecked=report.unchecked,
        report=to_json(report) if with_json else {},
    )


def verdict_lines(groups: Sequence[Group], is_brief: bool) -> Iterator[Line]:
    """`is_brief` leaves one line where all is well."""
    is_split = len(groups) > 1
    if is_split:
        status, total = groups[0].verdict.status, sum(len(group.nodes) for group in groups)
        share = len(_nodes_with(groups, status))
        where = f"{share} of {total} nodes" if share < total else f"all {total} nodes"
        ending = f" on {where}: {compress_hosts(_nodes_with(groups, status))}"
        yield [_START, (status, _STYLES[status]), ending]
    for group in groups:
        verdict = group.verdict
        is_quiet = is_brief and verdict.status != "failed"
        details = list(_details(verdict, is_quiet))
        if not (is_split and is_quiet and verdict.status == "passed" and not details) or (
            groups[0].verdict.status != "passed"
        ):
            yield from [""] * is_split
            yield _headline(group, "" if is_split else _START)
            yield from details


def closing_lines(groups: Sequence[Group], program: str | None, will_run: bool) -> Iterator[Line]:
    if program and not all(group.verdict.ok for group in groups):
        yield ""
        yield f"Starting {program} all the same." if will_run else f"{program} was not started."


def exclusion_lines(groups: Sequence[Group]) -> Iterator[Line]:
    if failed := _nodes_with(groups, "failed"):
        is_all = len(failed) == sum(len(group.nodes) for group in groups)
        yield ""
        yield (
            "No node passed, so the cause may lie with the install or the job. To try others:"
            if is_all
            else f"To keep the job off {count(len(failed), 'node')} that failed, give sbatch:"
        )
        yield [(f"--exclude={quote(compress_hosts(failed))}", "bold")]


def verdict_json(verdict: Verdict) -> Json:
    return verdict.report or to_json(PreflightReport((), verdict.strict, verdict.unchecked))


def groups_json(groups: Sequence[Group]) -> Json:
    """The fixed keys of a report, with the findings of all nodes, and then each group's own."""
    entries = [_group_json(group) for group in groups]
    failed = _nodes_with(groups, "failed")

    def gathered(key: str) -> list[Any]:
        return [{**item, "nodes": entry["hostlist"]} for entry in entries for item in entry[key]]

    example = next((group.verdict for group in groups if group.verdict.report), groups[0].verdict)
    return verdict_json(example) | {
        "ok": all(group.verdict.ok for group in groups),
        "findings": gathered("findings"),
        "skipped": gathered("skipped"),
        "not_checked": list(dict.fromkeys(r for g in groups for r in g.verdict.unchecked)),
        "groups": entries,
        "exclude": compress_hosts(failed) or None,
    }


def _group_json(group: Group) -> Json:
    verdict = group.verdict
    return {
        "hostlist": compress_hosts(group.nodes),
        "nodes": list(group.nodes),
        "status": verdict.status,
        "ok": verdict.ok,
        "subject": verdict.subject,
        "hardware": verdict.hardware,
        "reason": verdict.breakdown or "; ".join(verdict.unchecked) or None,
        "findings": [finding_json(finding) for finding in verdict.findings],
        "skipped": [asdict(item) for item in verdict.skipped],
    }


def _nodes_with(groups: Sequence[Group], status: Status) -> list[str]:
    return [node for group in groups if group.verdict.status == status for node in group.nodes]


def _headline(group: Group, start: str) -> Line:
    verdict = group.verdict
    status = verdict.status
    facts = "; ".join(filter(None, [verdict.subject, verdict.hardware]))
    if status == "not checked":
        facts = "; ".join(verdict.unchecked) + f". No error was found in {facts}" * bool(
            verdict.hardware
        )
    ending = f" on {compress_hosts(group.nodes)}: {verdict.breakdown or facts}"
    return [start, (status, _STYLES[status]), ending]


def _details(verdict: Verdict, is_quiet: bool) -> Iterator[Line]:
    yield from paragraphs(f for f in verdict.findings if not (is_quiet and f.severity == "note"))
    if is_quiet:
        return
    reasons = {item.reason: f" ({item.check})" for item in verdict.skipped}
    for reason in verdict.unchecked:
        if verdict.status == "failed":
            reasons.setdefault(reason, "")
        else:  # the headline has given it
            reasons.pop(reason, None)
    yield from [""] * bool(reasons)
    for reason, check in reasons.items():
        yield [("not checked", "bold"), f"{check}: {reason}"]


def _subject(diagnosis: Diagnosis) -> str:
    install = diagnosis.install
    if install.kind == "plain":
        return install.main if len(diagnosis.sessions) == 1 else install.root
    name = " ".join(filter(None, [KIND_NAMES[install.kind], install.version]))
    host = next((session.host for session in diagnosis.sessions if session.host), None)
    cuda = f" (CUDA {install.cuda})" if install.cuda else ""
    if install.is_program:
        return f"{install.main}, which uses {name}{cuda}"
    return f"{name}{cuda} in {install.root}" + (f", for {host.label}" if host else "")
