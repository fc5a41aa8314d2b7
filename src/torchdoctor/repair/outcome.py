"""What a run of `fix` did, or would do."""

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.changes import Change
from torchdoctor.core.findings import Remedy
from torchdoctor.core.values import frozen


@frozen
class Outcome:
    changes: tuple[tuple[Change, str], ...]  # each with its description
    follow_ups: tuple[Remedy, ...]
    left: tuple[Diagnosis, ...] = ()
    caveats: tuple[str, ...] = ()
    backup_bytes: int = 0
    undo_paths: tuple[str, ...] = ()
