"""Reports for people: the verdict first, then each cause, ending in a command to paste."""

from collections import Counter
from collections.abc import Iterator

from torchdoctor.api import FixReport, Report
from torchdoctor.api.reports import is_forecast
from torchdoctor.core.findings import SEVERITIES, Finding
from torchdoctor.core.text import count
from torchdoctor.report.changes import change_lines
from torchdoctor.report.findings import paragraphs
from torchdoctor.report.headline import headline
from torchdoctor.report.terminal import Line
from torchdoctor.report.wrapping import Prose


def report_lines(report: Report) -> Iterator[Line]:
    if isinstance(report, FixReport):
        yield from change_lines(report)
        yield ""
    for diagnosis in report.diagnoses:
        yield from headline(diagnosis, is_forecast(report))
        yield from paragraphs(diagnosis.findings)
        yield ""
    for item in report.skipped:
        yield Prose(("not checked", "bold"), f" ({item.check}): {item.reason}", indent=2)
    yield Prose(_summary(report))
    errors = (finding for finding in report.findings if finding.severity == "error")
    if stubborn := next((error for error in errors if not _is_curable(error)), None):
        yield f"To read more: torchdoctor explain {stubborn.rule}"
        yield "For a report to send to a help desk, add --format markdown."


def _is_curable(finding: Finding) -> bool:
    return any(remedy.automatic for remedy in finding.remedies)


def _summary(report: Report) -> str:
    findings = report.findings
    tally = Counter(finding.severity for finding in findings)
    parts = [count(tally[level], level) for level in SEVERITIES if tally[level]]
    parts = parts if tally["error"] else ["No errors", *parts]
    text = ", ".join(parts)
    text = f"That would leave {text.lower()}" if is_forecast(report) else text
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
