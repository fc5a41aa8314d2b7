"""Reports for people: the verdict first, then each cause, ending in a command to paste."""

from collections import Counter
from collections.abc import Iterator

from torchdoctor.api import FixReport, Report
from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.findings import SEVERITIES, Finding, Remedy
from torchdoctor.core.text import command, count, listing, size
from torchdoctor.report.terminal import Line

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_INDENT = 12


def report_lines(report: Report) -> Iterator[Line]:
    is_forecast = isinstance(report, FixReport) and report.dry_run and bool(report.outcome.changes)
    if isinstance(report, FixReport):
        yield from _changes(report)
        yield ""
    for diagnosis in report.diagnoses:
        yield _verdict(diagnosis, is_forecast)
        yield from _context(diagnosis)
        for finding in diagnosis.findings:
            yield ""
            yield from _finding(finding)
        yield ""
    for item in report.skipped:
        yield [("not checked", "bold"), f" ({item.check}): {item.reason}"]
    yield _summary(report)


def _verdict(diagnosis: Diagnosis, is_forecast: bool) -> Line:
    will, sessions = "would then" if is_forecast else "will", diagnosis.sessions
    verb = "start" if diagnosis.install.is_program else "load"
    failing = [session for session in sessions if session.failing_roles]
    if not diagnosis.errors:
        is_modelled = any(session.process for session in sessions)
        outcome = (f"{will} {verb}", "bold green") if is_modelled else ("was not checked", "bold")
        if any(session.failing_roles for session in sessions):
            outcome = ("has no error that is reported here", "bold")
    elif len(sessions) > 1 and 0 < len(failing) < len(sessions):
        outcome = (f"has {len(failing)} that {will} not load", "bold red")
    elif failing and all(session.failing_roles == {"extension"} for session in failing):
        broken = {
            s.label: None
            for f in failing
            for s in f.steps
            if s.role == "extension" and not s.load.ok
        }
        is_fatal = diagnosis.install.kind == "r-torch"
        start = "needs" if is_fatal else f"{will} load, but"
        ending = f", which {will} not load" if is_fatal else f" {will} not"
        outcome = (f"{start} {listing(list(broken))}{ending}", "bold red")
    else:
        outcome = (f"{will} not {verb}", "bold red")
    return [f"{_title(diagnosis)} ", outcome, "."]


def _title(diagnosis: Diagnosis) -> str:
    install, files = diagnosis.install, len(diagnosis.sessions)
    if install.kind == "plain":
        return (
            diagnosis.sessions[0].target
            if files == 1
            else f"{install.root}, with {count(files, 'file')},"
        )
    name = {"r-torch": "R torch", "python-torch": "PyTorch", "libtorch": "LibTorch"}[install.kind]
    details = [f"LibTorch {install.libtorch}"] * bool(
        install.libtorch and install.kind == "r-torch"
    )
    details += [f"CUDA {install.cuda}"] * bool(install.cuda) + [f"ROCm {install.rocm}"] * bool(
        install.rocm
    )
    if diagnosis.cxx11_abi is not None:
        details.append("C++11 ABI" if diagnosis.cxx11_abi else "pre-C++11 ABI")
    title = " ".join(
        filter(None, [name, install.version, f"({', '.join(details)})" * bool(details)])
    )
    return (
        f"{install.main}, which uses {title},"
        if install.is_program
        else f"{title} in {install.root}"
    )


def _context(diagnosis: Diagnosis) -> Iterator[Line]:
    for session in diagnosis.sessions[:1]:
        host, process = session.host, session.process
        if host is None:
            who = (
                "each file as a program of its own"
                if len(diagnosis.sessions) > 1
                else "as a program of its own"
            )
        else:
            who = (
                "as it starts" if host.path == session.target else f"for {host.label} ({host.path})"
            )
        site = f" on {diagnosis.site}" if diagnosis.site else ""
        glibc = f", glibc {process.settings.build.release_text}" if process else ""
        yield f"Checked {who}{site}{glibc}."


def _finding(finding: Finding) -> Iterator[Line]:
    heading = f"{finding.severity}[{finding.rule}]"
    yield [(heading, _STYLES[finding.severity]), ": ", (finding.message, "bold")]
    for label, text in finding.evidence:
        yield [(f"  {label}".ljust(_INDENT), "dim"), text]
    for number, remedy in enumerate(finding.remedies):
        yield from _remedy("or" if number else "fix", remedy)


def _remedy(label: str, remedy: Remedy) -> Iterator[Line]:
    label = "also" if remedy.is_additional else label
    yield [(f"  {label}".ljust(_INDENT), "green"), remedy.text + ":" * bool(remedy.command)]
    if remedy.command:
        yield [" " * _INDENT, (remedy.command, "bold")]


def _summary(report: Report) -> Line:
    findings = report.findings
    tally = Counter(finding.severity for finding in findings)
    parts = [count(tally[level], level) for level in SEVERITIES if tally[level]]
    parts = parts if tally["error"] else ["No errors", *parts]
    text = ", ".join(parts)
    problems = [finding for finding in findings if finding.severity != "note"]
    curable = sum(any(remedy.automatic for remedy in finding.remedies) for finding in problems)
    if curable:
        share = "which" if curable == len(findings) else f"{curable} of which"
        text += f", {share} `torchdoctor fix` can repair"
    sessions = [session for diagnosis in report.diagnoses for session in diagnosis.sessions]
    libraries = len({loaded.file.identity for s in sessions for loaded in s.all_objects})
    symbols = sum(session.process.relocator.checked for session in sessions if session.process)
    checked = f"{count(libraries, 'library', 'libraries')} and {count(symbols, 'symbol')} checked"
    return f"{text}. {checked}."


def _changes(report: FixReport) -> Iterator[Line]:
    if not report.outcome.changes:
        left = any(finding.severity != "note" for finding in report.findings)
        yield "Nothing was changed: " + (
            "fix cannot do more here." if left else "nothing needs it."
        )
    else:
        number = count(len(report.outcome.changes), "change")
        yield [(f"Dry run. Would make {number}:" if report.dry_run else f"Made {number}:", "bold")]
    for change, text in report.outcome.changes:
        yield f"  {text}"
        yield [(f"    {change.path}", "dim")]
    for caveat in report.outcome.caveats:
        yield [("note", _STYLES["note"]), f": {caveat}"]
    for remedy in report.outcome.follow_ups:
        yield from _remedy("also", remedy)
    if report.outcome.changes and not report.dry_run:
        yield f"To take it back: {command('torchdoctor', 'undo', *report.outcome.undo_paths)}"
        if report.outcome.backup_bytes:
            forget = command("torchdoctor", "undo", "--forget", *report.outcome.undo_paths)
            yield f"The backups take {size(report.outcome.backup_bytes)}. To drop them: {forget}"
