"""`torchdoctor diff`."""

from typing import Annotated

from torchdoctor.cli.declarations import Argument
from torchdoctor.cli.options import ReportFormat
from torchdoctor.cli.output import as_json
from torchdoctor.cli.status import ERRORS_FOUND
from torchdoctor.report.terminal import show


def diff(
    first: Annotated[str, Argument("A.json", "A saved report or node file.")],
    second: Annotated[str, Argument("B.json", "Another one.")],
    report_format: ReportFormat = "text",
) -> int:
    """Compare two saved reports or node files.

    The differences that are most likely to be a cause come first.

    Example: torchdoctor diff laptop.json cluster.json
    """
    from torchdoctor.checks.diff import differences
    from torchdoctor.node.documents import read_document
    from torchdoctor.report.diff import diff_json, diff_lines

    one, other = read_document(first), read_document(second)
    found = differences(one, other)
    if report_format == "json":
        print(as_json(diff_json(found, first, second)), end="")
    elif report_format == "markdown":
        from torchdoctor.report.markdown import diff_ticket

        print(diff_ticket(diff_json(found, first, second), one.values, other.values), end="")
    else:
        show(diff_lines(found, first, second))
    return ERRORS_FOUND if found else 0
