"""Writes an audit as a summary by cause, as JSON, and as a table with a row for each install."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from torchdoctor.core.codec import Json
from torchdoctor.core.findings import LOADING_CHECK, Finding, Remedy
from torchdoctor.core.paths import is_inside
from torchdoctor.core.text import count, listing, printable
from torchdoctor.features.audit.result import AuditedInstall, AuditReport, Build, Cause, Status
from torchdoctor.report.json import finding_json, heading, skipped_json
from torchdoctor.report.lines import Line, Prose

_STYLES = {"error": "bold red", "warning": "bold yellow"}
_TALLIED: dict[Status, str] = {
    "fails": "with errors",
    "needs module": "in need of a module",
    "in doubt": "in doubt",
    "not checked": "not checked",
    "loads": "without errors",
}
_MOST_REASONS = 2  # The summary gives so many for one check of one install.
_COLUMNS = (
    *("status", "owner", "path", "root", "build", "rule", "subject", "message", "remedy"),
    *("command", "other_rules", "modules", "breaks_there", "not_checked", "home", "node"),
    "also_in",
)
# A spreadsheet takes a cell that starts so for a formula, and may first drop white space.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|['\n]")


def audit_lines(report: AuditReport) -> Iterator[Line]:
    """Yields the summary: the verdict, each cause with its installs, the builds, and the gaps."""
    yield from _headline(report)
    for cause in report.causes:
        yield ""
        yield from _cause_lines(cause, report)
    if doubtful := [install for install in report.installs if install.status == "in doubt"]:
        yield ""
        yield Prose(("in doubt", "bold"), ": no error was found, but the real load may differ")
        for install in doubtful:
            yield _install_line(install, report)
            yield from (Prose(f"    {finding.message}", indent=4) for finding in _doubts(install))
    if report.installs:
        yield ""
        yield [("Builds in use", "bold")]
        yield from (f"{number:6,}  {build.name}" for build, number in report.builds)
    if gaps := list(_gap_lines(report)):
        yield ""
        yield from gaps
    yield ""
    yield from assumption_lines(report)


def assumption_lines(report: AuditReport) -> Iterator[Line]:
    """Yields what the verdicts rest on."""
    yield [("Assumed", "bold")]
    yield from (Prose(f"  {text}", indent=4) for text in report.assumed)


def _headline(report: AuditReport) -> Iterator[Line]:
    where = f"in {listing(report.folders)} ({count(report.folders_listed, 'folder')})"
    if not report.installs:
        yield Prose(f"No torch install was found {where}.")
        return
    tally = Counter(install.status for install in report.installs)
    parts = [f"{tally[status]:,} {words}" for status, words in _TALLIED.items() if tally[status]]
    judged = f", judged for {report.for_node}" if report.for_node else ""
    style = "bold red" if tally["fails"] else "bold"
    yield Prose(
        f"{count(len(report.installs), 'install')} {where}{judged}: ",
        (", ".join(parts), style),
        ".",
    )
    if breaking := sum(install.breaks_there for install in report.installs):
        which = "1 of them works" if breaking == 1 else f"{breaking:,} of them work"
        yield Prose(f"{which} here and would break on {report.for_node}.")


def _cause_lines(cause: Cause, report: AuditReport) -> Iterator[Line]:
    number = count(len(cause.members), "install")
    if cause.modules:
        title = f"needs module {listing(cause.modules)}", "bold cyan"
    else:
        title = f"{cause.severity}[{cause.rule}]", _STYLES[cause.severity]
    yield Prose(title, f": {cause.subject}, in {number}" if cause.subject else f": {number}")
    for install, finding in cause.members:
        yield _install_line(install, report)
        yield from (Prose(f"    {each.message}", indent=4) for each in [finding, *_doubts(install)])
        for remedy in _first_remedies(finding):
            label = "also" if remedy.is_additional else "fix"
            text = f"{remedy.text}:" if remedy.command else remedy.text
            yield Prose((f"    {label:5}", "green"), text, indent=9)
            if remedy.command:
                yield [" " * 9, (remedy.command, "bold")]


def _doubts(install: AuditedInstall) -> list[Finding]:
    return [f for f in install.findings if (f.rule, f.severity) == ("wrong-host", "note")]


def _first_remedies(finding: Finding) -> list[Remedy]:
    """Gives the best remedy, with what has to be done as well."""
    others = (n for n, remedy in enumerate(finding.remedies) if n and not remedy.is_additional)
    return list(finding.remedies[: next(others, None)])


def _install_line(install: AuditedInstall, report: AuditReport) -> Line:
    marks = [f"  [works here, breaks on {report.for_node}]"] if install.breaks_there else []
    marks += [] if is_inside(install.root, install.path) else [f"  [uses {install.root}]"]
    marks += [f"  [also through {listing(install.also_in)}]"] if install.also_in else []
    return ["  ", (install.owner, "bold"), f"  {install.path}  {install.build.name}", *marks]


def _gap_lines(report: AuditReport) -> Iterator[Line]:
    """An install that was not checked has a line. Lesser gaps are summed up by their check."""
    lesser: dict[str, list[tuple[AuditedInstall, str]]] = {}
    for install in report.installs:
        for check in dict.fromkeys(item.check for item in install.skipped):
            reasons = [item.reason for item in install.skipped if item.check == check]
            if left_out := len(reasons[_MOST_REASONS:]):
                reasons[_MOST_REASONS:] = [f"and {left_out:,} more"]
            reason = "; ".join(reasons)
            if check == LOADING_CHECK:
                yield _not_checked(
                    f"{install.path} ({install.owner}, {install.build.name}): {reason}"
                )
            else:
                lesser.setdefault(check, []).append((install, reason))
    yield from (_not_checked(f"{gap.path}: {gap.reason}") for gap in report.gaps)
    for check, ((install, reason), *others) in lesser.items():
        more = f" and {count(len(others), 'other install')}" if others else ""
        yield _not_checked(f"{check}, for {install.path}{more}: {reason}")


def _not_checked(text: str) -> Line:
    return Prose(("not checked", "bold"), f": {text}", indent=2)


def audit_json(report: AuditReport) -> Json:
    """Gives the object that `--format json` prints."""
    installs = report.installs
    return {
        **heading("audit"),
        "ok": report.ok,
        "strict": report.strict,
        "folders": list(report.folders),
        "folders_listed": report.folders_listed,
        "for_node": report.for_node,
        "installs": list(map(_install, installs)),
        "findings": [finding_json(f) | {"path": i.path} for i in installs for f in i.findings],
        "skipped": [
            *(
                skipped_json(s) | {"install": i.root, "path": i.path}
                for i in installs
                for s in i.skipped
            ),
            *({"check": "walk", "reason": gap.reason, "path": gap.path} for gap in report.gaps),
        ],
        "by_cause": list(map(_cause, report.causes)),
        "builds": [_build(build) | {"installs": number} for build, number in report.builds],
        "assumed": list(report.assumed),
    }


def _install(install: AuditedInstall) -> Json:
    return {
        "root": install.root,
        "ok": install.ok,
        "status": install.status,
        "path": install.path,
        "also_in": list(install.also_in),
        "owner": install.owner,
        "home": install.home,
        **_build(install.build),
        "host": install.host,
        "modules": list(install.modules),
        "works_here": install.works_here,
        "breaks_there": install.breaks_there,
        "node": install.node,
    }


def _build(build: Build) -> Json:
    versions = {"version": build.version, "libtorch": build.libtorch}
    return {
        "build": build.name,
        "kind": build.kind,
        **versions,
        "cuda": build.cuda,
        "rocm": build.rocm,
    }


def _cause(cause: Cause) -> Json:
    return {
        "severity": cause.severity,
        "rule": cause.rule,
        "subject": cause.subject,
        "modules": list(cause.modules),
        "installs": [install.root for install, _ in cause.members],
    }


def audit_csv(report: AuditReport) -> str:
    """Gives a row for each install, by its worst cause, and then one for each folder left out."""
    text = io.StringIO()
    table = csv.DictWriter(text, _COLUMNS, quoting=csv.QUOTE_ALL, lineterminator="\n")
    table.writeheader()
    order = list(_TALLIED)
    rows = [_row(install) for install in report.installs]
    rows.sort(
        key=lambda row: (order.index(row["status"]), row.get("rule", ""), row.get("subject", ""))
    )
    rows += ({"status": "not walked", "path": g.path, "not_checked": g.reason} for g in report.gaps)
    table.writerows({name: _cell(value or "") for name, value in row.items()} for row in rows)
    return text.getvalue()


def _row(install: AuditedInstall) -> Json:
    row = {
        "status": install.status,
        "owner": install.owner,
        "path": install.path,
        "root": install.root,
        "build": install.build.name,
        "modules": " ".join(install.modules),
        "breaks_there": "yes" if install.breaks_there else "",
        "not_checked": "; ".join(item.reason for item in install.skipped),
        "home": install.home,
        "node": install.node,
        "also_in": "\n".join(install.also_in),
    }
    problems = [finding for finding in install.findings if finding.severity != "note"]
    problems += _doubts(install)
    if not problems:
        return row
    worst, remedies = problems[0], _first_remedies(problems[0])
    return row | {
        "rule": worst.rule,
        "subject": worst.subject,
        "message": worst.message,
        "remedy": "; ".join(remedy.text for remedy in remedies),
        "command": "\n".join(remedy.command for remedy in remedies if remedy.command),
        "other_rules": " ".join(dict.fromkeys(finding.rule for finding in problems[1:])),
    }


def _cell(value: str) -> str:
    """CSV can hold a line break, but what could act on a terminal is escaped, as in all output."""
    text = "\n".join(map(printable, value.split("\n")))
    return f"'{text}" if _FORMULA.match(text) else text
