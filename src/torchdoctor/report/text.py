"""Reports for people: the verdict first, then each cause, ending in a command to paste."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from torchdoctor.api import FixReport, Report
from torchdoctor.api.reports import is_forecast
from torchdoctor.core.findings import SEVERITIES, Finding, Remedy
from torchdoctor.core.text import command, count, listing, size
from torchdoctor.repair.outcome import Outcome
from torchdoctor.report.headline import headline
from torchdoctor.report.terminal import Line
from torchdoctor.report.wrapping import Prose

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_INDENT = 12


def report_lines(report: Report) -> Iterator[Line]:
    if isinstance(report, FixReport):
        yield from _changes(report)
        yield ""
    for diagnosis in report.diagnoses:
        yield from headline(diagnosis, is_forecast(report))
        yield from paragraphs(diagnosis.findings)
        yield ""
    for item in report.skipped:
        yield Prose(("not checked", "bold"), f" ({item.check}): {item.reason}", indent=2)
    yield Prose(_summary(report, is_forecast(report)))
    errors = (finding for finding in report.findings if finding.severity == "error")
    if stubborn := next((error for error in errors if not _is_curable(error)), None):
        yield f"To read more: torchdoctor explain {stubborn.rule}"
        yield "For a report to send to a help desk, add --format markdown."


def paragraphs(findings: Iterable[Finding]) -> Iterator[Line]:
    """Neighbours with the same evidence and remedies, as of one absent folder, share them."""
    for _, alike in groupby(findings, lambda f: (f.rule, f.severity, f.evidence, f.remedies)):
        *others, last = alike
        yield ""
        yield from map(_heading, others)
        yield from finding_lines(last)


def finding_lines(finding: Finding) -> Iterator[Line]:
    yield _heading(finding)
    for label, text in finding.evidence:
        yield Prose((f"  {label}".ljust(_INDENT), "dim"), text, indent=_INDENT)
    first = "if needed" if finding.severity == "note" else "fix"
    for number, remedy in enumerate(finding.remedies):
        yield from _remedy("or" if number else first, remedy)


def _heading(finding: Finding) -> Line:
    kind = f"{finding.severity}[{finding.rule}]"
    return Prose((kind, _STYLES[finding.severity]), ": ", (finding.message, "bold"), indent=4)


def _remedy(label: str, remedy: Remedy) -> Iterator[Line]:
    label = "also" if remedy.is_additional else label
    text = remedy.text + ":" * bool(remedy.command)
    yield Prose((f"  {label}".ljust(_INDENT), "green"), text, indent=_INDENT)
    if remedy.command:
        yield [" " * _INDENT, (remedy.command, "bold")]


def _is_curable(finding: Finding) -> bool:
    return any(remedy.automatic for remedy in finding.remedies)


def _summary(report: Report, is_forecast: bool) -> str:
    findings = report.findings
    tally = Counter(finding.severity for finding in findings)
    parts = [count(tally[level], level) for level in SEVERITIES if tally[level]]
    parts = parts if tally["error"] else ["No errors", *parts]
    text = ", ".join(parts)
    text = f"That would leave {text.lower()}" if is_forecast else text
    problems = [finding for finding in findings if finding.severity != "note"]
    curable = sum(map(_is_curable, problems))
    if curable:
        share = "which" if curable == len(findings) else f"{curable} of which"
        text += f", {share} `torchdoctor fix` can repair"
    sessions = [session for diagnosis in report.diagnoses for session in diagnosis.sessions]
    libraries = len({loaded.file.identity for s in sessions for loaded in s.all_objects})
    symbols = sum(session.process.relocator.checked for session in sessions if session.process)
    checked = f"{count(libraries, 'library', 'libraries')} and {count(symbols, 'symbol')} checked"
    return f"{text}. {checked}."


def _changes(report: FixReport) -> Iterator[Line]:
    outcome, number = report.outcome, count(len(report.outcome.changes), "change")
    if outcome.changes:
        yield [(f"Dry run. Would make {number}:" if report.dry_run else f"Made {number}:", "bold")]
    elif any(finding.severity != "note" for finding in report.findings):
        yield "Nothing was changed: `fix` has no repair for what follows."
    else:
        yield "Nothing was changed: nothing needs it."
    for change, text in outcome.changes:
        yield Prose(f"  {text}", indent=2)
        yield [(f"    {change.path}", "dim")]
    for caveat in _grouped_caveats(outcome):
        yield Prose(("note", _STYLES["note"]), f": {caveat}", indent=2)
    for remedy in outcome.follow_ups:
        yield from _remedy("also", remedy)
    if report.dry_run and outcome.changes:
        yield "Nothing was changed. To go ahead, run it again without --dry-run."
    if outcome.undo_paths and outcome.changes:
        yield f"To take it back: {command('torchdoctor', 'undo', *outcome.undo_paths)}"
    if outcome.backup_bytes:
        forget = command("torchdoctor", "undo", "--forget", *outcome.undo_paths)
        yield f"The backups take {size(outcome.backup_bytes)}. To drop them: {forget}"


def _grouped_caveats(outcome: Outcome) -> Iterator[str]:
    """The editor says the same of many files, each time after the file's path."""
    names: dict[str, list[str]] = {}
    for caveat in outcome.caveats:
        path = next((c.path for c, _ in outcome.changes if caveat.startswith(f"{c.path}: ")), None)
        text = caveat.removeprefix(f"{path}: ") if path else caveat
        names.setdefault(text, []).extend([os.path.basename(path)] if path else [])
    return (f"{listing(files)}: {text}" if files else text for text, files in names.items())
