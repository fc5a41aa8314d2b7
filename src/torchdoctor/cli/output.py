"""Prints a report in the format that was asked for."""

from typing import TYPE_CHECKING, Any

from torchdoctor.cli.options import Format
from torchdoctor.cli.status import ERRORS_FOUND
from torchdoctor.report.terminal import show

if TYPE_CHECKING:
    from torchdoctor.api import Report

Json = dict[str, Any]


def print_report(report: "Report", report_format: Format) -> int:
    """Gives the exit status."""
    if report_format == "text":
        from torchdoctor.report.text import report_lines

        show(report_lines(report))
    else:
        from torchdoctor.report.json import to_json

        print(rendered(to_json(report), report_format), end="")
    return 0 if report.ok else ERRORS_FOUND


def rendered(document: Json, report_format: Format) -> str:
    """A report or a node file, in one of the formats that are not text."""
    if report_format == "json":
        return as_json(document)
    from torchdoctor.report.markdown import ticket

    return ticket(document)


def as_json(document: Json) -> str:
    import json

    return json.dumps(document, indent=2) + "\n"
