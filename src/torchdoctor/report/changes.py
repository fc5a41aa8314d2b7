"""What `fix` changed, or would change, as text."""

from collections.abc import Iterator

from torchdoctor.api import FixReport
from torchdoctor.core.text import command, count, size
from torchdoctor.report.findings import STYLES, remedy_lines
from torchdoctor.report.terminal import Line
from torchdoctor.report.wrapping import Prose


def change_lines(report: FixReport) -> Iterator[Line]:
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
    for caveat in outcome.caveats:
        yield Prose(("note", STYLES["note"]), f": {caveat}", indent=2)
    for remedy in outcome.follow_ups:
        yield from remedy_lines("also", remedy)
    if report.dry_run and outcome.changes:
        yield "Nothing was changed. To go ahead, run it again without --dry-run."
    if outcome.undo_paths and outcome.changes:
        yield f"To take it back: {command('torchdoctor', 'undo', *outcome.undo_paths)}"
    if outcome.backup_bytes:
        forget = command("torchdoctor", "undo", "--forget", *outcome.undo_paths)
        yield f"The backups take {size(outcome.backup_bytes)}. To drop them: {forget}"
