"""The ticket for a report of scan, fix or preflight, or for a node file."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from torchdoctor.core.findings import SEVERITIES
from torchdoctor.core.text import count, quote, size
from torchdoctor.node.documents import Json
from torchdoctor.report.markdown.background import about, background
from torchdoctor.report.markdown.privacy import Privacy
from torchdoctor.report.markdown.syntax import code, facts, fenced, joined, prose, section


def ticket(document: Json, arguments: Sequence[str] | None = None) -> str:
    """`arguments` are torchdoctor's, by default this process's. It ends with a newline."""
    privacy = Privacy(document)
    masked = privacy.applied(document | {"loads": _without_objects(document)})
    if document.get("kind") == "node":
        start = [f"# torchdoctor node: {code(masked['node']['name'])}"]
    else:
        start = list(_outcome(masked))
    return joined(*start, *background(masked), about(document, privacy, arguments)) + "\n"


def _without_objects(document: Json) -> list[Json]:
    return [load | {"objects": [], "late_objects": []} for load in document.get("loads", ())]


def _outcome(report: Json) -> Iterator[str]:
    yield f"# torchdoctor {_title(report)}"
    yield fenced(line for verdict in report.get("verdicts", ()) for line in verdict["headline"])
    if "groups" in report:
        exclusion = report["exclude"] and f"--exclude={quote(report['exclude'])}"
        yield section("Nodes", facts({"For sbatch": exclusion}), *map(_group, report["groups"]))
        yield "The install, machine and variables below are those of one node."
    if "changes" in report:
        yield _changes(report)
    yield section("Findings", *map(_finding, report["findings"]))
    yield section("Not checked", fenced(_gaps(report)))


def _title(report: Json) -> str:
    tally = Counter(finding["severity"] for finding in report["findings"])
    parts = [count(tally[level], level) for level in SEVERITIES if tally[level]]
    found = ", ".join(parts if tally["error"] else ["no errors", *parts])
    if "changes" in report:
        made = "planned" if report["dry_run"] else "made"
        return f"fix: {count(len(report['changes']), 'change')} {made}, leaving {found}"
    if "not_checked" not in report:
        return f"scan: {found}"
    has_failed = tally["error"] or (report.get("strict") and tally["warning"])
    if has_failed or report.get("exclude"):
        return f"preflight failed: {found}" if has_failed else "preflight failed"
    return "preflight not checked" if report["not_checked"] else f"preflight passed: {found}"


def _group(group: Json) -> str:
    details = {"Install": group["subject"], "GPUs": group["hardware"], "Reason": group["reason"]}
    return joined(f"### {group['status']} on {code(group['hostlist'])}", facts(details))


def _changes(report: Json) -> str:
    lines = [line for c in report["changes"] for line in (c["text"], f"  {c['path']}")]
    lines += (f"note: {caveat}" for caveat in report["caveats"])
    lines += (line for remedy in report["follow_ups"] for line in _remedy("also", remedy))
    backups = size(report["backup_bytes"]) if report["backup_bytes"] else None
    return section(
        "Planned changes" if report["dry_run"] else "Changes",
        fenced(lines) or "None.",
        facts({"To take them back": report.get("undo"), "Backups": backups}),
    )


def _finding(finding: Json) -> str:
    """As the text report has it, which is what staff will see when they run it themselves."""
    lines = [f"{finding['severity']}[{finding['rule']}]: {finding['message']}"]
    for evidence in finding["evidence"]:
        label, *text = re.split(r" (?!as |for )", evidence, maxsplit=1)  # as in "seen as"
        lines.append(f"  {label:<9} {''.join(text)}")
    for number, remedy in enumerate(finding["remedies"]):
        lines += _remedy("also" if remedy.get("additional") else "or" if number else "fix", remedy)
    return joined(
        f"### {finding['severity']}: {prose(finding['rule'])}",
        facts({"File": finding["object"], "Nodes": finding.get("nodes")}),
        fenced(lines),
    )


def _remedy(label: str, remedy: Json) -> list[str]:
    line = f"  {label:<9} {remedy['text']}"
    return [f"{line}:", " " * 12 + remedy["command"]] if remedy["command"] else [line]


def _gaps(report: Json) -> Iterator[str]:
    for item in report["skipped"]:
        where = f" on {item['nodes']}" if "nodes" in item else ""
        yield f"{item['check']}{where}: {item['reason']}"
    told = {item["reason"] for item in report["skipped"]}
    yield from (reason for reason in report.get("not_checked", ()) if reason not in told)
