"""`torchdoctor diff`."""

import json
from typing import Annotated

import typer

from torchdoctor.cli.options import ERRORS_FOUND, Format, ReportFormat
from torchdoctor.report.terminal import show


def diff(
    first: Annotated[str, typer.Argument(metavar="A.json", help="A saved report or node file.")],
    second: Annotated[str, typer.Argument(metavar="B.json", help="Another one.")],
    report_format: ReportFormat = Format.text,
) -> None:
    """Show what differs between two saved reports or node files, likely causes first.

    Example: torchdoctor diff laptop.json cluster.json
    """
    from torchdoctor.checks.diff import differences
    from torchdoctor.node.documents import read_document
    from torchdoctor.report.diff import diff_json, diff_lines

    found = differences(read_document(first), read_document(second))
    if report_format is Format.json:
        print(json.dumps(diff_json(found, first, second), indent=2))
    else:
        show(diff_lines(found, first, second))
    raise typer.Exit(ERRORS_FOUND if found else 0)
