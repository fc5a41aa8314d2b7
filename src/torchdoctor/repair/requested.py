"""The edits that the user named: which files get them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.core.changes import EditElf, ElfEdit, SearchPath, entry_key
from torchdoctor.core.cures import ClearStack
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.findings import Finding
from torchdoctor.core.text import command
from torchdoctor.elf.file import ElfFile
from torchdoctor.elf.image import ElfError
from torchdoctor.installs.model import World
from torchdoctor.installs.plain import elf_files
from torchdoctor.repair.folders import check_added_folder, is_origin_relative
from torchdoctor.repair.planner import Plan, Planner
from torchdoctor.repair.proposals import (
    APPENDING,
    Proposal,
    file_proposals,
    path_edits,
    proposals_of,
)
from torchdoctor.repair.scope import Scope, file_to_edit

_NAMED = ("named",)


@dataclass(frozen=True)
class Edits:
    add: tuple[str, ...] = ()  # absolute, or starting with $ORIGIN
    remove: tuple[str, ...] = ()
    interpreter: str | None = None
    clear_stack: bool = False
    force: bool = False

    def __bool__(self) -> bool:
        return bool(self.add or self.remove or self.interpreter or self.clear_stack)


def checked_edits(
    world: World,
    *,
    add: Sequence[str],
    remove: Sequence[str],
    interpreter: str | None,
    clear_stack: bool,
    force: bool,
) -> Edits:
    loader = None if interpreter is None else _checked_interpreter(world, interpreter, force)
    return Edits(_checked_folders(world, add, force), tuple(remove), loader, clear_stack, force)


def _checked_folders(world: World, folders: Sequence[str], force: bool) -> tuple[str, ...]:
    entries = []
    for folder in folders:
        if not force or not folder or ":" in folder:  # those two cannot be written as asked
            check_added_folder(world.view, folder, world.env)
        entries.append(folder if is_origin_relative(folder) else world.view.absolute(folder))
    return tuple(dict.fromkeys(entries))


def _checked_interpreter(world: World, path: str, force: bool) -> str:
    path = world.view.absolute(path)
    try:
        build = world.system.build(path)
        is_loader = build.is_musl or bool(build.is_glibc and build.cache_file)
    except (OSError, ElfError):
        is_loader = False
    if not (is_loader or force):
        problem = "is not a dynamic loader" if world.view.find(path) else "does not exist"
        raise TorchDoctorError(
            f"will not make {path} the interpreter: it {problem}", "To set it anyway, use --force."
        )
    return path


def plan_edits(
    diagnosis: Diagnosis, inquiry: Inquiry, edits: Edits, named: Sequence[str], is_whole: bool
) -> Plan:
    """`named` files get every edit. In a whole install or folder, only those that need it do."""
    world, plan = diagnosis.world, Plan(diagnosis, diagnosis)
    changes = [_named_edit(world, path, edits) for path in named]
    if is_whole:
        changes += _wherever_it_applies(diagnosis, edits, {change.path for change in changes})
    if changes:
        plan = plan.then(_NAMED, Proposal("", tuple(changes)), inquiry)
    if not is_whole:
        return plan

    def propose(state: Diagnosis, finding: Finding) -> Iterator[Proposal]:
        yield from _additions(state, finding, edits.add)
        for cure in finding.cures if edits.clear_stack else ():
            if isinstance(cure, ClearStack):
                yield from file_proposals(state, cure)

    plan = Planner(inquiry, propose, accepts_progress=True).extend(plan)
    return _forced(plan, inquiry, edits) if edits.force and edits.add and not plan.changes else plan


def has_folders_already(diagnosis: Diagnosis, folders: Sequence[str]) -> bool:
    objects = [loaded for session in diagnosis.sessions for loaded in session.all_objects]
    scope = Scope(diagnosis.world, diagnosis.install)
    paths = [o.elf.linkage.search_path.entries for o in objects if scope.editable(o.path)]
    return all(any(folder in entries for entries in paths) for folder in folders)


def _named_edit(world: World, path: str, edits: Edits) -> EditElf:
    elf = world.store.find(path)
    if elf is None or not elf.image.dynamic:
        raise TorchDoctorError(
            f"{path} is not a dynamically linked library or program, so it cannot be edited",
            f"To see what is wrong with it: {command('torchdoctor', 'scan', path)}",
        )
    if edits.interpreter and elf.linkage.interpreter is None:
        raise TorchDoctorError(f"{path} is a library, and only a program has an interpreter")
    return EditElf(file_to_edit(world, path), _edit_of(world, path, elf, edits, edits.add))


def _wherever_it_applies(diagnosis: Diagnosis, edits: Edits, done: set[str]) -> Iterator[EditElf]:
    world, install = diagnosis.world, diagnosis.install
    if not (edits.remove or edits.interpreter or edits.clear_stack):
        return
    scope = Scope(world, install)
    loaded = [member.path for session in diagnosis.sessions for member in session.all_objects]
    own = elf_files(world, [install.lib_folder, f"{install.root}/bin"])
    for path in dict.fromkeys([*install.files, *own, *loaded]):
        target, elf = scope.editable(path), world.store.find(path)
        if target and elf and target not in done:
            done.add(target)
            yield EditElf(target, _edit_of(world, path, elf, edits, ()))


def _edit_of(world: World, path: str, elf: ElfFile, edits: Edits, add: Sequence[str]) -> ElfEdit:
    old = elf.linkage.search_path
    kept = [e for e in old.entries if not any(_means(world, path, e, r) for r in edits.remove)]
    entries = (
        *kept,
        *(folder for folder in add if entry_key(folder) not in map(entry_key, kept)),
    )
    interpreter = edits.interpreter if elf.linkage.interpreter else None
    loader = world.store.find(interpreter) if interpreter else None
    if loader and loader.machine != elf.machine and not edits.force:
        raise TorchDoctorError(
            f"{interpreter} is for {loader.machine}, and {path} is for {elf.machine}"
        )
    return ElfEdit(
        SearchPath(old.tag, entries) if entries != old.entries else None,
        interpreter=interpreter,
        clear_executable_stack=edits.clear_stack and elf.linkage.wants_executable_stack,
    )


def _means(world: World, path: str, entry: str, folder: str) -> bool:
    if entry_key(entry) == entry_key(folder):
        return True
    expanded = _expanded(entry, os.path.dirname(path))
    is_comparable = bool(folder) and expanded.startswith("/") and not is_origin_relative(folder)
    return is_comparable and world.view.absolute(expanded) == world.view.absolute(folder)


def _expanded(entry: str, origin: str) -> str:
    return entry.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)


def _additions(
    diagnosis: Diagnosis, finding: Finding, entries: Sequence[str]
) -> Iterator[Proposal]:
    view = diagnosis.world.view
    lookups = [lookup for session in diagnosis.sessions for _, lookup in session.lookups()]
    for entry, name in product(entries, finding.wanted):
        origins = (lookup.requester.origin for lookup in lookups if lookup.name == name)
        for folder in dict.fromkeys(_expanded(entry, origin) for origin in origins):
            if view.find(f"{folder}/{name}") or view.find(f"{folder}/glibc-hwcaps"):
                options = (path_edits(diagnosis, name, folder, t, entry) for t in APPENDING)
                yield from proposals_of(diagnosis, options)


def _forced(plan: Plan, inquiry: Inquiry, edits: Edits) -> Plan:
    """With nothing to show that a folder helps, it goes to the files that have errors."""
    world, scope = plan.after.world, Scope(plan.after.world, plan.after.install)
    blamed = [error.object for error in plan.after.errors]
    paths = [p for p in blamed if scope.editable(p) and world.store.find(p)]
    paths = paths or [plan.after.install.main] * bool(blamed)
    changes = {
        target: EditElf(target, _edit_of(world, path, elf, Edits(), edits.add))
        for path in paths
        if (target := scope.editable(path)) and (elf := world.store.find(path))
    }
    return plan.then(_NAMED, Proposal("", tuple(changes.values())), inquiry)
