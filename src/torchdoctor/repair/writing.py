"""Hands plans to the store, which writes them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torchdoctor.core.changes import Change, EditElf
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.paths import ancestors, is_inside
from torchdoctor.installs.model import Install, World
from torchdoctor.repair.plan import Plan
from torchdoctor.repair.rewrite import Engine, check_edit
from torchdoctor.repair.store.caveats import merged
from torchdoctor.repair.store.transaction import has_interrupted_run, transaction


def roots_of(world: World, install: Install) -> list[str]:
    """The folders on disk where an install's journal may be."""
    view = world.view
    folders = [install.root, install.lib_folder, *map(os.path.dirname, install.files)]
    if install.is_program:
        folders.insert(0, os.path.dirname(install.main))
    real = dict.fromkeys(view.real(folder) for folder in folders if view.is_folder(folder))
    outermost = (folder for folder in real if sum(up in real for up in ancestors(folder)) == 1)
    return [view.disk.sysroot + folder for folder in outermost]


def settle_interrupted(world: World, installs: Iterable[Install]) -> tuple[str, ...]:
    """Finishes, rolls back or waits for a run that is under way, and says what it did."""
    roots = [r for install in installs for r in roots_of(world, install) if has_interrupted_run(r)]
    if not roots:
        return ()
    with transaction(roots) as held:
        return held.recovered


def disk_changes(plans: Sequence[Plan]) -> list[Change]:
    changes: dict[str, Change] = {}
    for plan in plans:
        view = plan.world.view
        for change in plan.changes:
            if view.disk.sysroot and isinstance(change, EditElf) and view.is_link(change.path):
                raise TorchDoctorError(
                    f"{change.path} is a symlink inside the sysroot, so it will not be edited",
                    f"Name the file that it leads to: {view.real(change.path)}",
                )
            changes.setdefault(change.path, replace(change, path=view.disk.sysroot + change.path))
    return list(changes.values())


def locked_roots(plans: Sequence[Plan]) -> list[str]:
    """The least that must be locked, and written to, for the plans' changes."""
    needed = []
    for plan in plans:
        world, install = plan.world, plan.install
        own = roots_of(world, install)
        site = world.view.disk.sysroot + world.view.real(os.path.dirname(install.root))
        for change in disk_changes([plan]):
            holders = [root for root in own if is_inside(change.path, root)]
            if not holders and install.kind == "python-torch" and is_inside(change.path, site):
                holders = own
            needed.append(holders[0] if holders else os.path.dirname(change.path))
    return list(dict.fromkeys(needed))


def foreseen_caveats(plans: Sequence[Plan], engine: Engine) -> tuple[str, ...]:
    """What writing would say, or the refusal that it would raise."""
    by_file = {
        change.path: check_edit(os.path.realpath(change.path), change.edit, engine)
        for change in disk_changes(plans)
        if isinstance(change, EditElf)
    }
    return tuple(merged(by_file))
