"""From the paths given to `undo` to the stores and the changes that they mean."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from torchdoctor.core.filesystem import FileView
from torchdoctor.core.paths import is_inside
from torchdoctor.core.values import frozen
from torchdoctor.elf.file import ElfStore
from torchdoctor.repair.store import STORE_NAME
from torchdoctor.repair.store.journal import Entry
from torchdoctor.repair.store.layout import Store, listdir, real_path, stores_above
from torchdoctor.repair.store.state import ABSENT

_TORCH_LIBRARIES = ("liblantern.so", "libtorch.so", "libtorch_cpu.so", "libtorch_global_deps.so")
# renv links a package into a library, and people move a large lib folder to scratch space.
_FOLLOWED = ("torch", "libtorch", "lib", "torch/lib", "lib*/python*/site-packages/torch")


@frozen
class Scope:
    """Real paths that were asked for, and the stores that may know of them."""

    paths: frozenset[str]
    stores: frozenset[Store]


def scope_of(path: str, *, deep: bool) -> Scope:
    """Without `deep`, only the installs that a folder directly holds are looked for."""
    real, (folder, name) = real_path(path), os.path.split(path)
    paths = {real, os.path.normpath(os.path.join(real_path(folder), name))}
    for pattern in _FOLLOWED:
        paths.update(map(real_path, glob.glob(f"{glob.escape(real)}/{pattern}/")))
    stores = set[Store]()
    for place in paths:
        above = stores_above(place if _is_folder(place) else os.path.dirname(place))
        stores.update(s for s in above if s.home == place or os.access(s.folder, os.R_OK))
        covered = deep and place != real and is_inside(place, real)
        if _is_folder(place) and not covered:
            stores.update(_stores_below(place, deep))
    return Scope(frozenset(paths), frozenset(stores))


def select(scope: Scope, entries: Sequence[Entry]) -> list[Entry]:
    is_install = cache(_is_install)

    def is_meant(entry: Entry, path: str) -> bool:
        if is_inside(entry.step.path, path) or is_inside(entry.root, path):
            return True
        return is_inside(path, entry.root) and is_install(entry.root)

    chosen = [entry for entry in entries if any(is_meant(entry, path) for path in scope.paths)]
    for path in scope.paths:
        chosen += _made_for(path, entries)
    # A RECORD comes back whole, so the files that it lists must come back with it.
    paths = {entry.step.path for entry in chosen}
    records = {entry.record for entry in entries if entry.record and entry.step.path in paths}
    paths.update(entry.step.path for entry in entries if entry.record in records)
    return [entry for entry in entries if entry.step.path in paths]


def _made_for(file: str, entries: Sequence[Entry]) -> list[Entry]:
    """`fix FILE` may leave FILE as it is, and change the libraries that it loads instead."""
    if not os.path.isfile(file):
        return []
    repairs = [e for e in entries if e.command == "fix" and is_inside(file, e.root)]
    folders = {os.path.dirname(path) for path in (file, *(e.step.path for e in repairs))}
    elves, names, queue = ElfStore(FileView()), {os.path.basename(file)}, [file]
    while queue and repairs:
        if elf := elves.find(queue.pop()):
            new = {os.path.basename(name) for name in elf.linkage.needed} - names
            names |= new
            queue += [os.path.join(folder, name) for folder in folders for name in new]
    needed = [entry for entry in repairs if os.path.basename(entry.step.path) in names]
    runs = {entry.run for entry in needed}
    # What was moved aside together, as a bundled glibc is, works only together.
    return needed + [e for e in repairs if e.run in runs and e.step.after == ABSENT]


def _stores_below(top: str, deep: bool) -> Iterator[Store]:
    if deep:
        homes = list(_homes_below(top))
    else:
        children = (os.path.join(top, name) for name in listdir(top))
        homes = [child for child in children if _is_folder(child) and _is_install(child)]
        homes += [lib for home in homes if _is_folder(lib := f"{home}/lib")]
    return (store for store in map(Store, homes) if store.exists())


def _homes_below(top: str) -> Iterator[str]:
    pending = [top]  # os.walk would recurse
    while pending:
        folder = pending.pop()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == STORE_NAME:
                    yield folder
                elif entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_install(root: str) -> bool:
    folders = ("lib", "deps")
    return any(os.path.lexists(f"{root}/{f}/{name}") for f in folders for name in _TORCH_LIBRARIES)
