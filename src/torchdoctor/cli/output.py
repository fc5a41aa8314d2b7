"""Prints a report in the format that was asked for."""

from typing import TYPE_CHECKING, Any

from torchdoctor.cli.options import Format
from torchdoctor.cli.status import ERRORS_FOUND
from torchdoctor.report.terminal import show

if TYPE_CHECKING:
    from torchdoctor.api import Report


def print_report(report: "Report", report_format: Format) -> int:
    """Gives the exit status."""
    if report_format == "text":
        from torchdoctor.report.text import report_lines

        show(report_lines(report))
    else:
        from torchdoctor.report.json import to_json

        print(as_json(to_json(report)))
    return 0 if report.ok else ERRORS_FOUND


def as_json(document: dict[str, Any]) -> str:
    import json

    return json.dumps(document, indent=2)
