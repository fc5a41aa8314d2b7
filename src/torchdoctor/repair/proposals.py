"""The ways to bring a cure about, smallest first. None is trusted until it has been tried."""

import os
from collections.abc import Iterable, Iterator

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core import cures
from torchdoctor.core.changes import Change, EditElf, ElfEdit, Link, MoveAside, SearchPath
from torchdoctor.core.text import count
from torchdoctor.repair.descriptions import describe
from torchdoctor.repair.entries import without_entries
from torchdoctor.repair.plan import Proposal
from torchdoctor.repair.scope import Scope, spot
from torchdoctor.repair.tactics import ALL_TACTICS, path_edits


def file_proposals(diagnosis: Diagnosis, cure: cures.Cure) -> Iterator[Proposal]:
    world = diagnosis.world
    scope = Scope(world, diagnosis.install)
    match cure:
        case cures.Provide():
            yield from _provide(diagnosis, scope, cure)
        case cures.Relink(path, target) if scope.may_add_to(os.path.dirname(path)):
            text = f"make {os.path.basename(path)} a link to {target} again"
            yield Proposal(text, (Link(spot(world, path), target),))
        case cures.SetAside(paths) if scope.may_add_to(os.path.dirname(paths[0])):
            text = f"move the {count(len(paths), 'file')} of the bundled glibc aside"
            yield Proposal(text, tuple(MoveAside(spot(world, path)) for path in paths))
        case cures.DropEntries(path, entries):
            old = world.store.open(path).linkage.search_path
            kept = SearchPath(old.tag, without_entries(old.entries, os.path.dirname(path), entries))
            yield from _edit(scope, path, ElfEdit(kept), f"remove it from the {old.tag.upper()} of")
        case cures.SetInterpreter(path, interpreter):
            edit = ElfEdit(interpreter=interpreter)
            yield from _edit(scope, path, edit, f"make {interpreter} the loader of")
        case cures.ClearStack(path):
            edit = ElfEdit(clear_executable_stack=True)
            yield from _edit(scope, path, edit, "clear the executable-stack flag of")


def proposals_of(diagnosis: Diagnosis, options: Iterable[tuple[Change, ...]]) -> Iterator[Proposal]:
    """One for each distinct option that would change something."""
    for changes in dict.fromkeys(options):
        texts = (describe(diagnosis.world, change) for change in changes)
        if text := "; ".join(filter(None, texts)):
            yield Proposal(text, changes)


def _edit(scope: Scope, path: str, edit: ElfEdit, text: str) -> Iterator[Proposal]:
    if target := scope.editable(path):
        yield Proposal(f"{text} {os.path.basename(path)}", (EditElf(target, edit),))


def _provide(diagnosis: Diagnosis, scope: Scope, cure: cures.Provide) -> Iterator[Proposal]:
    world, (folder, file_name) = diagnosis.world, os.path.split(cure.copy)
    links: tuple[Change, ...] = ()
    if file_name != cure.name:
        if not scope.may_add_to(folder) or world.view.find(f"{folder}/{cure.name}"):
            return
        links = (Link(spot(world, f"{folder}/{cure.name}"), file_name),)
    options = [links]
    if ":" not in folder:
        options += ((*links, *path_edits(diagnosis, cure.name, folder, t)) for t in ALL_TACTICS)
    yield from proposals_of(diagnosis, options)
