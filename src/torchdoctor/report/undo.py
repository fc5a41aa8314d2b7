"""What `undo` did, as lines."""

from torchdoctor.core.text import command, count, size
from torchdoctor.repair.store.history import backup_bytes
from torchdoctor.repair.store.journal import Step
from torchdoctor.repair.store.undo import Undone
from torchdoctor.report.terminal import Line


def undo_lines(result: Undone, places: list[str]) -> list[Line]:
    lines: list[Line] = [*result.recovered]
    if result.restored:
        lines.append([(f"Undid the changes to {count(len(result.restored), 'file')}.", "bold")])
        lines += [f"  {_verb(step):<9} {step.path}" for step in result.restored]
    if result.already_original:
        lines.append(
            f"The original of {count(len(result.already_original), 'file')} was back already, "
            "as after a reinstall. Those backups were dropped."
        )
    if result.forgotten:
        files = count(len({entry.step.path for entry in result.forgotten}), "file")
        freed = size(backup_bytes(result.forgotten))
        lines.append(f"Dropped {freed} of backups. The changes to {files} stay for good.")
    if result.stale:
        paths = sorted({entry.step.path for entry in result.stale})
        homes = sorted({entry.store.home for entry in result.stale})
        lines.append("Older backups are stale, since these were reinstalled or replaced:")
        lines += [f"  {path}" for path in paths]
        lines.append(
            f"They take {size(backup_bytes(result.stale))}. To drop them: "
            + command("torchdoctor", "undo", "--forget", *homes)
        )
    lines += [f"note: {caveat}" for caveat in result.caveats]
    return lines or [f"Nothing to undo in {' or '.join(places)}."]


def _verb(step: Step) -> str:
    if step.after.kind == "absent":
        return "removed"
    return "put back" if step.before.kind == "absent" else "restored"
