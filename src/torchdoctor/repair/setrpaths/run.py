"""Plans the edits for a request, and writes them as one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from torchdoctor.core.changes import EditElf, ElfEdit
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.paths import is_inside
from torchdoctor.core.values import frozen
from torchdoctor.elf.constants import ELF_MAGIC
from torchdoctor.elf.file import ElfStore
from torchdoctor.repair.rewrite import Engine
from torchdoctor.repair.setrpaths import zips
from torchdoctor.repair.setrpaths.archives import SUFFIXES, ArchivePatch, elf_members
from torchdoctor.repair.setrpaths.edits import decide
from torchdoctor.repair.setrpaths.request import Request
from torchdoctor.repair.setrpaths.walk import Found, walk
from torchdoctor.repair.store.session import explained
from torchdoctor.repair.store.staging import FileProgress, Rewrite
from torchdoctor.repair.store.transaction import (
    Applied,
    has_interrupted_run,
    transaction,
)


@frozen
class Outcome:
    """A member of an archive is named `ARCHIVE:MEMBER`."""

    request: Request
    edits: dict[str, ElfEdit]
    skipped: dict[str, str]
    recovered: tuple[str, ...] = ()
    applied: Applied = field(default_factory=Applied)


@dataclass
class _Plan:
    edits: dict[str, ElfEdit] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    archives: list[str] = field(default_factory=list)


def set_rpaths(
    paths: Sequence[str],
    request: Request,
    engine: Engine = "builtin",
    progress: FileProgress = lambda path, done, total: None,
) -> Outcome:
    with explained("nothing was changed"):
        found = walk(paths)
        plan = _plan(found, request)
        # Locking writes, so a folder with nothing to do is not locked and may be read-only.
        wanted = [*plan.edits, *plan.archives]
        roots = [
            root
            for root in sorted(found.roots)
            if has_interrupted_run(root) or any(is_inside(path, root) for path in wanted)
        ]
        if not roots:
            return Outcome(request, {}, plan.skipped)
        with transaction(roots, "setrpaths", wanted) as work:
            plan = _plan(walk(paths), request)  # another run may have come first
            archives = [
                ArchivePatch(path, request, engine, partial(progress, path))
                for path in plan.archives
            ]
            applied = work.apply(
                [
                    *(EditElf(path, edit) for path, edit in plan.edits.items()),
                    *(Rewrite(archive.path, archive.write) for archive in archives),
                ],
                engine,
                progress,
            )
    for archive in archives:
        plan.edits |= archive.edits
        plan.skipped |= archive.skipped
    return Outcome(request, plan.edits, plan.skipped, work.recovered, applied)


def _plan(found: Found, request: Request) -> _Plan:
    plan, elves = _Plan(), ElfStore(FileView())
    for path in found.files:
        try:
            is_elf = elves.view.read(path, 0, len(ELF_MAGIC)) == ELF_MAGIC
        except FileNotFoundError:  # removed since the walk
            continue
        if is_elf:
            decision = decide(elves.open(path), request)
            if decision.edit:
                plan.edits[path] = decision.edit
            elif decision.is_damaged and path in found.named:
                raise TorchDoctorError(f"cannot patch {path}: {decision.skipped}")
            elif decision.skipped:
                plan.skipped[path] = decision.skipped
        elif path.endswith(SUFFIXES):
            with zips.opened(path) as archive:
                if elf_members(archive):
                    plan.archives.append(path)
        elif path in found.named:
            plan.skipped[path] = "it is not an ELF file, a .whl or a .jar"
    return plan
