"""Decides which files get the edits that the user named."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from torchdoctor.core.changes import EditElf, ElfEdit, SearchPath, entry_key
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.findings import ClearStack, Finding
from torchdoctor.core.text import command
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.elf.file import ElfFile
from torchdoctor.installs.plain import elf_files
from torchdoctor.installs.world import World
from torchdoctor.repair.plan import Plan, Proposal
from torchdoctor.repair.planner import Planner
from torchdoctor.repair.proposals import file_proposals, proposals_of
from torchdoctor.repair.requested import Edits
from torchdoctor.repair.scope import Scope, entries_meaning, expanded, file_to_edit
from torchdoctor.repair.tactics import APPENDING, path_edits


def plan_files(plan: Plan, edits: Edits, named: Sequence[str]) -> Plan:
    """Gives every edit to each of the `named` files, so the install need not be examined."""
    return _with_edits(plan, [_named_edit(plan, path, edits) for path in named])


def plan_install(plan: Plan, edits: Edits) -> Plan:
    """Gives each edit only to those files of a whole install or folder that need it."""
    if edits.remove or edits.interpreter or edits.clear_stack:
        edited = {change.path for _, proposal in plan.repairs for change in proposal.changes}
        changes = _edits_to(plan.before, _own_files(plan.before), replace(edits, add=()))
        plan = _with_edits(plan, [change for change in changes if change.path not in edited])
    plan = Planner(partial(_proposals, edits), accepts_progress=True).extend(plan)
    if edits.force and edits.add and not plan.changes:
        plan = _with_edits(
            plan, _edits_to(plan.after, _files_with_errors(plan.after), Edits(add=edits.add))
        )
    return plan


def _with_edits(plan: Plan, changes: Sequence[EditElf]) -> Plan:
    return plan.then((("named",), Proposal("", tuple(changes)))) if changes else plan


def _named_edit(plan: Plan, path: str, edits: Edits) -> EditElf:
    world, scope = plan.world, Scope(plan.world, plan.install)
    elf = world.store.find(path)
    if elf is None or not elf.image.dynamic:
        raise TorchDoctorError(
            f"{path} is not a dynamically linked library or program, so it cannot be edited",
            f"To see what is wrong with it: {command('torchdoctor', 'scan', path)}",
        )
    if edits.interpreter and elf.linkage.interpreter is None:
        raise TorchDoctorError(f"{path} is a library, and only a program has an interpreter")
    target = scope.editable(path) or file_to_edit(world, path)
    return EditElf(target, _edit_of(world, scope, _as_loaded(plan, path, target), elf, edits))


def _as_loaded(plan: Plan, path: str, target: str) -> str:
    """Finds the name by which the loader opens a file, since that decides its $ORIGIN.

    The install is examined only if links give the file names in several folders.
    """
    view = plan.world.view
    twin = f"{plan.install.lib_folder}/{os.path.basename(target)}"
    names = [name for name in (path, target, twin) if view.same(name, target)]
    if len({view.real(os.path.dirname(name)) for name in names}) < 2:
        return path
    origins = (each.origin for each in plan.before.all_objects() if view.same(each.path, target))
    origin = next(origins, os.path.dirname(target))
    return f"{origin}/{os.path.basename(path)}"


def _own_files(diagnosis: Diagnosis) -> list[str]:
    install = diagnosis.install
    on_disk = elf_files(diagnosis.world, [install.lib_folder, f"{install.root}/bin"])
    return [*install.files, *on_disk, *(loaded.path for loaded in diagnosis.all_objects())]


def _files_with_errors(diagnosis: Diagnosis) -> list[str]:
    """Lists the files with errors, which get a forced folder when nothing shows that it helps."""
    if not diagnosis.errors:
        return []
    world = diagnosis.world
    scope = Scope(world, diagnosis.install)
    objects = (error.object for error in diagnosis.errors)
    editable = [path for path in objects if scope.editable(path) and world.store.find(path)]
    return editable or [diagnosis.install.main]


def _edits_to(diagnosis: Diagnosis, paths: Sequence[str], edits: Edits) -> list[EditElf]:
    """Makes one edit for each file that may be edited, however many of `paths` lead to it."""
    world = diagnosis.world
    scope = Scope(world, diagnosis.install)
    changes: dict[str, EditElf] = {}
    for path in dict.fromkeys(paths):
        target, elf = scope.editable(path), world.store.find(path)
        if target and elf and target not in changes:
            changes[target] = EditElf(target, _edit_of(world, scope, path, elf, edits))
    return list(changes.values())


def _edit_of(world: World, scope: Scope, path: str, elf: ElfFile, edits: Edits) -> ElfEdit:
    interpreter = edits.interpreter if elf.linkage.interpreter else None
    loader = world.store.find(interpreter) if interpreter else None
    if loader and loader.machine != elf.machine and not edits.force:
        raise TorchDoctorError(
            f"{interpreter} is for {loader.machine}, and {path} is for {elf.machine}"
        )
    return ElfEdit(
        _search_path(world, scope, os.path.dirname(path), elf.linkage.search_path, edits),
        interpreter=interpreter,
        clear_executable_stack=edits.clear_stack and elf.linkage.wants_executable_stack,
    )


def _search_path(
    world: World, scope: Scope, origin: str, old: SearchPath, edits: Edits
) -> SearchPath | None:
    gone = set[str]()
    for folder in edits.remove:
        gone.update(entries_meaning(world.view, old.entries, origin, folder))
    kept = [entry for entry in old.entries if entry not in gone]
    present = set(map(entry_key, kept))
    absent = (folder for folder in edits.add if entry_key(folder) not in present)
    spelled = dict.fromkeys(scope.entry_for_named(folder, origin) for folder in absent)
    entries = (*kept, *(entry for entry in spelled if entry_key(entry) not in present))
    return None if entries == old.entries else SearchPath(old.tag, entries)


def _proposals(edits: Edits, diagnosis: Diagnosis, finding: Finding) -> Iterator[Proposal]:
    for entry, name in product(edits.add, finding.wanted):
        yield from _additions(diagnosis, entry, name)
    for cure in finding.cures:
        if edits.clear_stack and isinstance(cure, ClearStack):
            yield from file_proposals(diagnosis, cure)


def _additions(diagnosis: Diagnosis, entry: str, name: str) -> Iterator[Proposal]:
    """Yields the ways to add `entry`, wherever it could hold the library `name`."""
    view, scope = diagnosis.world.view, Scope(diagnosis.world, diagnosis.install)
    origins = [lookup.requester.origin for _, lookup in diagnosis.lookups_of(name)]
    # With no entry given, each file gets the spelling that survives a move.
    is_literal = all(scope.entry_for_named(entry, origin) == entry for origin in origins)
    given = entry if is_literal else None
    for folder in dict.fromkeys(expanded(entry, origin) for origin in origins):
        if view.find(f"{folder}/{name}") or view.find(f"{folder}/glibc-hwcaps"):
            options = (path_edits(diagnosis, name, folder, t, given) for t in APPENDING)
            yield from proposals_of(diagnosis, options)
