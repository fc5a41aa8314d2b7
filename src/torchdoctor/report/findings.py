"""One finding as text: what is wrong, the evidence, and a command to paste."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from torchdoctor.core.findings import Finding, Remedy
from torchdoctor.report.terminal import Line
from torchdoctor.report.wrapping import Prose

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_INDENT = 12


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
        yield from remedy_lines("or" if number else first, remedy)


def _heading(finding: Finding) -> Line:
    kind = f"{finding.severity}[{finding.rule}]"
    return Prose((kind, STYLES[finding.severity]), ": ", (finding.message, "bold"), indent=4)


def remedy_lines(label: str, remedy: Remedy) -> Iterator[Line]:
    label = "also" if remedy.is_additional else label
    text = remedy.text + ":" * bool(remedy.command)
    yield Prose((f"  {label}".ljust(_INDENT), "green"), text, indent=_INDENT)
    if remedy.command:
        yield [" " * _INDENT, (remedy.command, "bold")]
