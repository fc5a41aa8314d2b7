"""Writes reports for people: the verdict first, then each cause, and a command to paste."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from torchdoctor.core.findings import IMPORTS_CHECK, SEVERITIES, Finding, Remedy, Severity, Skipped
from torchdoctor.core.text import command, count, listing, size
from torchdoctor.report.lines import Line, Prose
from torchdoctor.results import (
    FixReport,
    InstallReport,
    LiveReport,
    Report,
    WheelsReport,
    WheelVerdict,
)

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_INDENT = 12

_GOOD, _BAD, _UNKNOWN = "bold green", "bold red", "bold"
_WHEEL_VERDICTS: dict[WheelVerdict, tuple[str, str]] = {
    "loads": ("would load", _GOOD),
    "may load": ("would load, as far as that could be checked", _UNKNOWN),
    "not checked": ("could be installed, but whether it would load was not checked", _UNKNOWN),
    "fails": ("would not load", _BAD),
    "refused": ("cannot be installed", _BAD),
}


def report_lines(report: Report) -> Iterator[Line]:
    """Yields the report of `scan` or `fix`."""
    if isinstance(report, WheelsReport):
        yield from _wheels_lines(report)
        return
    if isinstance(report, FixReport):
        yield from _change_lines(report)
        yield ""
    for install in report.installs:
        yield from headline(install, report.is_forecast)
        yield from paragraphs(install.findings)
        yield ""
    yield from map(_skipped_line, report.skipped)
    yield Prose(_summary(report))
    process = next((install.process for install in report.installs if install.process), None)
    if process and not report.ok and not report.changes:
        yield Prose(f"After a repair or a change of variables, restart {process.name}.")
    errors = (finding for finding in report.findings if finding.severity == "error")
    if incurable := next((error for error in errors if not _is_curable(error)), None):
        yield f"To read more: torchdoctor explain {incurable.rule}"
        yield "For a report to send to a help desk, add --format markdown."


def headline(install: InstallReport, is_forecast: bool) -> Iterator[Line]:
    """Yields the first lines for an install: its verdict, and which host that is for."""
    if install.wheels:
        yield _wheel_verdict(install)
        yield from map(Prose, _wheel_context(install))
        return
    verdict, style = _verdict(install, "would then" if is_forecast else "will")
    yield Prose(_title(install), (f" {verdict}", style), ".")
    if install.loads:
        yield Prose(_context(install))
    if install.process:
        yield from map(Prose, _live_sentences(install.process))


def paragraphs(findings: Iterable[Finding]) -> Iterator[Line]:
    """Yields the findings. Neighbours with the same evidence and remedies show them once."""
    for _, alike in groupby(findings, lambda f: (f.rule, f.severity, f.evidence, f.remedies)):
        *others, last = alike
        yield ""
        yield from map(_heading, others)
        yield from _finding_lines(last)


def remedy_label(severity: Severity, number: int) -> str:
    """Gives the word before a finding's remedy, unless that is an additional one."""
    return "or" if number else "if needed" if severity == "note" else "fix"


def tally(severities: Iterable[Severity]) -> str:
    """Counts findings, as in "no errors, 2 warnings"."""
    numbers = Counter(severities)
    parts = [count(numbers[level], level) for level in SEVERITIES if numbers[level]]
    return ", ".join(parts if numbers["error"] else ["no errors", *parts])


def _skipped_line(item: Skipped) -> Line:
    return Prose(("not checked", "bold"), f" ({item.check}): {item.reason}", indent=2)


def _wheels_lines(report: WheelsReport) -> Iterator[Line]:
    """Among several builds, one that is passed over gets only its verdict and its causes."""
    brief = [each for each in report.installs if report.is_a_choice and not each.wheels[0].chosen]
    for install in brief:
        yield _wheel_verdict(install)
        for finding in (each for each in install.findings if each.severity != "note"):
            yield Prose("  ", *_heading(finding), indent=4)
    if brief:
        if len(brief) == len(report.installs):
            yield Prose(_context(brief[0]))
        yield "For the evidence and the remedies, scan one of those by itself."
        yield ""
    for install in (each for each in report.installs if not any(each is own for own in brief)):
        yield from headline(install, is_forecast=False)
        yield from paragraphs(install.findings)
        yield ""
        yield from map(_skipped_line, install.skipped)
    if not report.is_a_choice:
        yield Prose(_summary(report))
    if (advice := report.advice) and (advice.command or report.is_a_choice or report.ok):
        sentence = advice.text[0].upper() + advice.text[1:]
        yield Prose((sentence + (":" if advice.command else "."), "bold"))
        if advice.command:
            yield ["  ", (advice.command, "bold")]


def _wheel_verdict(install: InstallReport) -> Line:
    verdict, style = _WHEEL_VERDICTS[install.wheels[0].verdict]
    rules = {finding.rule for finding in install.findings if finding.severity == "error"}
    if rules and rules <= {"gpu-unsupported", "driver-too-old"}:
        verdict = "would not run on that node's GPUs"
    names = listing([wheel.file_name for wheel in install.wheels])
    return Prose(names + (" together" if install.wheels[1:] else ""), (f" {verdict}", style), ".")


def _wheel_context(install: InstallReport) -> Iterator[str]:
    yield _context(install)
    if install.wheels[0].verdict == "refused":
        return
    torch = _title(replace(install, job=None)) if install.name else "no torch"
    yield f"The job is {install.job}, with {torch}."
    if old := [f"{wheel.name} {wheel.replaces}" for wheel in install.wheels if wheel.replaces]:
        yield f"That would replace {listing(old)}."


def _is_curable(finding: Finding) -> bool:
    return any(remedy.automatic for remedy in finding.remedies)


def _finding_lines(finding: Finding) -> Iterator[Line]:
    yield _heading(finding)
    for label, text in finding.evidence:
        yield Prose((f"  {label}".ljust(_INDENT), "dim"), text, indent=_INDENT)
    for number, remedy in enumerate(finding.remedies):
        yield from _remedy_lines(remedy_label(finding.severity, number), remedy)


def _heading(finding: Finding) -> Prose:
    kind = f"{finding.severity}[{finding.rule}]"
    return Prose((kind, _STYLES[finding.severity]), ": ", (finding.message, "bold"), indent=4)


def _remedy_lines(label: str, remedy: Remedy) -> Iterator[Line]:
    label = "also" if remedy.is_additional else label
    text = f"{remedy.text}:" if remedy.command else remedy.text
    yield Prose((f"  {label}".ljust(_INDENT), "green"), text, indent=_INDENT)
    if remedy.command:
        yield [" " * _INDENT, (remedy.command, "bold")]


def _verdict(install: InstallReport, will: str) -> tuple[str, str]:
    loads = install.loads
    is_started = install.is_program or (len(loads) == 1 and loads[0].is_program)
    verb = "start" if is_started else "load"
    failing = [load for load in loads if load.torch_fails or load.failing_extensions]
    torch_fails = any(load.torch_fails for load in loads)
    if all(finding.severity != "error" for finding in install.findings):
        if not any(load.loader for load in loads):
            return "was not checked", _UNKNOWN
        if torch_fails:
            return "has no error to report", _UNKNOWN
        if unbound := sum(load.unbound_calls for load in loads):
            symbols, which = count(unbound, "unbound symbol"), "it" if unbound == 1 else "one"
            return f"has {symbols}, and {will} stop if it calls {which}", _UNKNOWN
        if any(load.may_fail for load in loads):
            return f"may not {verb}", _UNKNOWN
        if any(item.check == IMPORTS_CHECK for item in install.skipped):
            return f"{will} {verb}, as far as its imports could be followed", _UNKNOWN
        return f"{will} {verb}", _GOOD
    if 0 < len(failing) < len(loads):
        return f"has {len(failing)} that {will} not load", _BAD
    if torch_fails or not failing or install.job:
        return f"{will} not {verb}", _BAD
    broken = listing(failing[0].failing_extensions)
    if install.needs_its_extensions:
        return f"needs {broken}, which {will} not load", _BAD
    return f"{will} load, but {broken} {will} not", _BAD


def _title(install: InstallReport) -> str:
    files, name = len(install.loads), install.name
    with_files = f", with {count(files, 'file')}," if files > 1 else ""
    if install.job and not name:
        return install.job
    if not name:
        return install.loads[0].target if files == 1 else install.root + with_files
    if details := ", ".join(_details(install)):
        name += f" ({details})"
    if install.is_program:
        return f"{install.main}, which uses {name},"
    if install.job:
        return f"{install.job}, with {name} in {install.root},"
    return f"{name} in {install.root}{with_files}"


def _details(install: InstallReport) -> Iterator[str]:
    libtorch = None if install.libtorch == install.version else install.libtorch
    versions = {"LibTorch": libtorch, "CUDA": install.cuda, "ROCm": install.rocm}
    yield from (f"{name} {version}" for name, version in versions.items() if version)
    if install.cxx11_abi is not None:
        yield "C++11 ABI" if install.cxx11_abi else "pre-C++11 ABI"


def _context(install: InstallReport) -> str:
    load = install.loads[0]
    if load.host is None:
        who = f"{'each file ' if install.loads[1:] else ''}as a program of its own"
    elif load.host == load.target:
        who = "without starting it"
    else:
        who = f"for {load.host_label} ({load.host})"
    site = f" on {install.site}" if install.site else ""
    glibc = f", glibc {load.glibc}" if load.loader else ""
    return f"Checked {who}{site}{glibc}."


def _live_sentences(process: LiveReport) -> Iterator[str]:
    libraries = count(process.libraries, "library", "libraries")
    yield f"That is {process.name}, with the variables it started with and its {libraries}."
    if process.changed_too_late:
        yield (
            f"{listing(process.changed_too_late)} changed after it started, which its loader "
            "does not see."
        )
    if process.replaced:
        names = listing([path.rpartition("/")[2] for path in process.replaced], 3)
        yield f"It still holds the old {names}. The verdict is for the files as they are now."


def _summary(report: Report) -> str:
    findings = report.findings
    found = tally(finding.severity for finding in findings)
    text = f"That would leave {found}" if report.is_forecast else found.capitalize()
    problems = [finding for finding in findings if finding.severity != "note"]
    if curable := sum(map(_is_curable, problems)):
        share = "which" if curable == len(findings) else f"{curable} of which"
        text += f", {share} `torchdoctor fix` can repair"
    libraries = count(report.libraries_checked, "library", "libraries")
    symbols = sum(load.symbols_checked for install in report.installs for load in install.loads)
    return f"{text}. {libraries} and {count(symbols, 'symbol')} checked."


def _change_lines(report: FixReport) -> Iterator[Line]:
    number = count(len(report.changes), "change")
    # With no changes, a caveat tells of an interrupted run that was settled.
    nothing = "Nothing else" if report.caveats else "Nothing"
    if report.changes:
        yield [(f"Dry run. Would make {number}:" if report.dry_run else f"Made {number}:", "bold")]
    elif any(finding.severity != "note" for finding in report.findings):
        yield f"{nothing} was changed: `fix` has no repair for what follows."
    else:
        yield f"{nothing} was changed: nothing needs it."
    for change in report.changes:
        yield Prose(f"  {change.text}", indent=2)
        yield [(f"    {change.path}", "dim")]
    for caveat in report.caveats:
        yield Prose(("note", _STYLES["note"]), f": {caveat}", indent=2)
    for remedy in report.follow_ups:
        yield from _remedy_lines("also", remedy)
    if report.is_forecast:
        yield "Nothing was changed. To go ahead, run it again without --dry-run."
    if report.undo_paths and report.changes:
        yield f"To take it back: {command('torchdoctor', 'undo', *report.undo_paths)}"
    if report.backup_bytes:
        forget = command("torchdoctor", "undo", "--forget", *report.undo_paths)
        yield f"The backups take {size(report.backup_bytes)}. To drop them: {forget}"
