"""The ways to bring a cure about, smallest first. None is trusted until it has been tried."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core import cures
from torchdoctor.core.changes import Change, EditElf, ElfEdit, Link, MoveAside, SearchPath
from torchdoctor.core.text import count
from torchdoctor.installs.model import Session
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.repair.scope import Scope, spot


@dataclass(frozen=True)
class Proposal:
    text: str
    changes: tuple[Change, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()  # each value goes in front of the variable's own


@dataclass(frozen=True)
class Tactic:
    """One way to make a folder count for a request."""

    in_front: bool = False
    as_rpath: bool = False  # outranks LD_LIBRARY_PATH, and is inherited
    adds_needed: bool = False  # the edited file loads the library itself, before the requester
    from_the_top: bool = False  # edits the first of the install's files to be loaded
    edits_vendor: bool = False


APPENDING = (Tactic(), Tactic(edits_vendor=True), Tactic(adds_needed=True))
_ALL_TACTICS = (
    Tactic(),
    Tactic(as_rpath=True),
    Tactic(adds_needed=True),
    Tactic(in_front=True),
    Tactic(in_front=True, as_rpath=True),
    Tactic(in_front=True, as_rpath=True, adds_needed=True),
    Tactic(in_front=True, as_rpath=True, adds_needed=True, from_the_top=True),
    # Some sites may not modify NVIDIA's files, so those come last.
    Tactic(edits_vendor=True),
    Tactic(in_front=True, as_rpath=True, edits_vendor=True),
)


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
            gone = {entry.rstrip("/") or entry for entry in entries}
            others = (entry for entry in old.entries if (entry.rstrip("/") or entry) not in gone)
            kept = SearchPath(old.tag, tuple(others))
            yield from _edit(scope, path, ElfEdit(kept), f"remove it from the {old.tag.upper()} of")
        case cures.SetInterpreter(path, interpreter):
            edit = ElfEdit(interpreter=interpreter)
            yield from _edit(scope, path, edit, f"make {interpreter} the loader of")
        case cures.ClearStack(path):
            edit = ElfEdit(clear_executable_stack=True)
            yield from _edit(scope, path, edit, "clear the executable-stack flag of")


def path_edits(
    diagnosis: Diagnosis, name: str, folder: str, tactic: Tactic, entry: str | None = None
) -> tuple[EditElf, ...]:
    """Edits for every file that asks for `name` and does not get the copy in `folder`."""
    view, scope = diagnosis.world.view, Scope(diagnosis.world, diagnosis.install)
    edits: dict[str, ElfEdit] = {}
    for session in diagnosis.sessions:
        for _, lookup in session.lookups():
            is_served = lookup.found and view.same(lookup.found.path, f"{folder}/{name}")
            if lookup.name != name or is_served or lookup.kind == "preload":
                continue
            target = _target(diagnosis, scope, session, lookup.requester, tactic)
            path = scope.editable(target.path) if target else None
            if target and path and not (lookup.reused and edits):
                spelled = entry or scope.entry_for(folder, target.origin)
                known = _entries_for(diagnosis, session, target, folder)
                inherits = target is not lookup.requester and not tactic.adds_needed
                search_path = _with_entry(target, spelled, known, tactic, inherits)
                edits[path] = ElfEdit(search_path, (name,) if tactic.adds_needed else ())
    return tuple(EditElf(path, edit) for path, edit in edits.items())


def proposals_of(diagnosis: Diagnosis, options: Iterable[tuple[Change, ...]]) -> Iterator[Proposal]:
    """One for each distinct option that would change something."""
    for changes in dict.fromkeys(options):
        if text := "; ".join(filter(None, (describe(diagnosis, change) for change in changes))):
            yield Proposal(text, changes)


def describe(diagnosis: Diagnosis, change: Change) -> str:
    name = os.path.basename(change.path)
    if isinstance(change, Link):
        return f"link {name} to {change.target}"
    if isinstance(change, MoveAside):
        return f"move {name} aside"
    old, edit, parts = diagnosis.world.store.open(change.path).linkage, change.edit, []
    if (new := edit.search_path) and new != old.search_path:
        before, tag = old.search_path, new.tag.upper()
        if before.entries and new.tag != before.tag:
            parts.append(f"turn the {before.tag.upper()} of {name} into an {tag}")
        added = [entry for entry in new.entries if entry not in before.entries]
        parts += [f"add {entry} to the {tag} of {name}" for entry in added]
        gone = [entry or "an empty entry" for entry in before.entries if entry not in new.entries]
        parts += [f"remove {entry} from the {tag} of {name}" for entry in dict.fromkeys(gone)]
        parts = parts or [f"put {new.entries[0]} first in the {tag} of {name}"]
    parts += [
        f"have {name} load {needed}" for needed in edit.add_needed if needed not in old.needed
    ]
    parts += [f"make {edit.interpreter} the loader of {name}"] * bool(edit.interpreter)
    parts += [f"clear the executable-stack flag of {name}"] * edit.clear_executable_stack
    return ", and ".join(parts)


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
        options += ((*links, *path_edits(diagnosis, cure.name, folder, t)) for t in _ALL_TACTICS)
    yield from proposals_of(diagnosis, options)


def _target(
    diagnosis: Diagnosis, scope: Scope, session: Session, requester: LoadedObject, tactic: Tactic
) -> LoadedObject | None:
    for loaded in session.objects if tactic.from_the_top else requester.lineage():
        is_barred = diagnosis.world.rules.library(loaded.path).vendor and not tactic.edits_vendor
        is_pointless = tactic.adds_needed and loaded is requester
        if scope.editable(loaded.path) and not (is_barred or is_pointless):
            return loaded
    return None


def _entries_for(
    diagnosis: Diagnosis, session: Session, target: LoadedObject, folder: str
) -> list[str]:
    """The entries of a file's own search path that already mean `folder`."""
    places = session.process.search.own_places(target) if session.process else []
    return [p.entry for p in places if p.entry and diagnosis.world.view.same(p.folder, folder)]


def _with_entry(
    target: LoadedObject, entry: str, known: list[str], tactic: Tactic, inherits: bool
) -> SearchPath:
    old, entry = target.elf.linkage.search_path, known[0] if known else entry
    if tactic.in_front:
        entries = (entry, *(other for other in old.entries if other != entry))
    else:
        entries = old.entries if entry in old.entries else (*old.entries, entry)
    return SearchPath("rpath" if tactic.as_rpath or inherits else old.tag, entries)
