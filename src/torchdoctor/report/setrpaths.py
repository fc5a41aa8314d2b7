"""What `setrpaths` did, as lines."""

from collections.abc import Sequence

from torchdoctor.core.changes import ElfEdit
from torchdoctor.core.text import command, count, size
from torchdoctor.repair.setrpaths.run import Outcome
from torchdoctor.report.terminal import Line

BRIEF = 5  # notes of one kind, without --verbose


def setrpaths_lines(outcome: Outcome, paths: Sequence[str], *, verbose: bool) -> list[Line]:
    lines: list[Line] = [*outcome.recovered]
    if outcome.edits:
        lines.append([(f"Patched {count(len(outcome.edits), 'file')}.", "bold")])
    else:
        lines.append("Nothing needed changing.")
    if verbose:
        for path, edit in outcome.edits.items():
            lines += [f"  {path}", *_edit_lines(edit)]
    skipped = [f"left {path} alone: {reason}" for path, reason in outcome.skipped.items()]
    for notes in (skipped, outcome.applied.caveats):
        shown = notes if verbose else notes[:BRIEF]
        lines += [f"note: {note}" for note in shown]
        if len(shown) < len(notes):
            lines.append(f"note: and {len(notes) - len(shown)} more, which --verbose shows")
    request = outcome.request
    if request.prefix is None and not (request.folders or request.add_origin):
        lines.append("note: EPREFIX is not set, and neither --add_path nor --add_origin was given")
    if outcome.edits:
        places = [f"./{path}" if path.startswith("-") else path for path in paths]
        forget = command("torchdoctor", "undo", "--forget", *places)
        lines += [
            f"To take it back: {command('torchdoctor', 'undo', *places)}",
            f"The backups take {size(outcome.applied.backup_bytes)}. To drop them: {forget}",
        ]
    return lines


def _edit_lines(edit: ElfEdit) -> list[str]:
    lines = [f"    interpreter  {edit.interpreter}"] if edit.interpreter else []
    return lines + ([f"    RPATH        {edit.search_path.text}"] if edit.search_path else [])
