"""Walks through folders, one listing to a task, and recognises the installs that it comes to."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import command, count
from torchdoctor.core.values import frozen
from torchdoctor.features.audit.checking import Found, found_in
from torchdoctor.features.audit.disk import VisitedDisk, Whereabouts
from torchdoctor.features.audit.owners import Owner
from torchdoctor.features.audit.result import Gap
from torchdoctor.features.audit.site import Terms, Visitor
from torchdoctor.features.audit.workers import Failure, Pool
from torchdoctor.fs.view import FileView
from torchdoctor.installs.places import TELLING_NAMES, Listing, is_skipped, sighted
from torchdoctor.installs.python.interpreter import site_folders

# A listing stops after this many names. A folder such as /home, which the user named, gets more.
MOST_NAMES, MOST_NAMES_IF_NAMED = 5_000, 100_000
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")


@frozen
class _Folder:
    path: str
    top: str  # The named folder that it lies in.
    depth: int = 0
    real_path: str | None = None  # Knowing it spares a request for each folder on the way.
    borrowed: Owner | None = None  # The folder above could be listed only as this user.


@frozen
class _Seen:
    """What one folder turned out to be."""

    below: tuple[_Folder, ...] = ()
    found: tuple[Found, ...] = ()
    gap: str | None = None
    links: int = 0
    is_absent: bool = False


@dataclass
class Walked:
    """All that a walk came upon."""

    found: list[Found] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    folders: int = 0
    links: int = 0


def walk(
    folders: Sequence[str],
    depth: int,
    terms: Terms,
    hung_mounts: list[str],
    progress: Callable[[int], None],
) -> Walked:
    """Finds the installs in some folders and down to `depth` levels below them."""
    walked, named = Walked(), set(folders)
    too_deep, examples = Counter[str](), dict[str, str]()
    pending = [_Folder(path, path) for path in reversed(folders)]
    pool = Pool(partial(_start, terms), terms.jobs, terms.seconds, hung_mounts)
    for folder, seen in pool.answers(pending):
        if isinstance(seen, Failure):
            walked.gaps.append(_gap(folder, seen, terms))
            continue
        if seen.is_absent and not folder.depth:
            raise TorchDoctorError(f"{folder.path} {seen.gap}")
        walked.found += seen.found
        walked.gaps += [Gap(folder.path, seen.gap)] if seen.gap and not seen.is_absent else []
        walked.folders += 1
        walked.links += seen.links
        below = [each for each in seen.below if each.path not in named]
        if folder.depth < depth:
            pending += reversed(below)
        elif below:
            too_deep[folder.top] += len(below)
            examples[folder.top] = min(below[0].path, examples.get(folder.top, below[0].path))
        progress(walked.folders)
    for top, number in too_deep.items():
        reason = f"{count(number, 'folder')} more than {count(depth, 'level')} down, such as"
        walked.gaps.append(Gap(top, f"{reason} {examples[top]}; see --depth"))
    walked.found = _each_once(walked.found)
    walked.gaps = sorted(set(walked.gaps), key=lambda gap: (gap.path, gap.reason))
    return walked


def _gap(folder: _Folder, failure: Failure, terms: Terms) -> Gap:
    """All the folders on a hung file system make one gap."""
    mount = failure.hung_mount and failure.hung_mount.removeprefix(terms.sysroot or "")
    is_on_it = mount and (folder.path + "/").startswith(mount + "/")
    return Gap(mount if mount and is_on_it else folder.path, failure.reason)


def _each_once(found: Iterable[Found]) -> list[Found]:
    """A bind mount, or a link among the named folders, leads to a place a second time."""
    firsts: dict[object, Found] = {}
    for each in sorted(found, key=lambda each: (len(each.install.path), each.install.path)):
        firsts.setdefault(each.identity, each)
    return list(firsts.values())


def _start(terms: Terms, whereabouts: Whereabouts) -> Callable[[_Folder], _Seen]:
    return partial(_look, Visitor(terms, whereabouts))


def _look(visitor: Visitor, folder: _Folder) -> _Seen:
    try:
        try:
            return _look_as(visitor, folder, folder.borrowed)
        except PermissionError:  # A file server that distrusts root may still answer the owner.
            return _look_as(visitor, folder, visitor.owner(folder.path, folder.borrowed))
    except FileNotFoundError:
        return _Seen(gap="does not exist", is_absent=True)
    except NotADirectoryError:
        return _Seen(gap="is not a folder", is_absent=True)
    except OSError as error:
        return _Seen(gap=f"it cannot be listed: {error.strerror}")


def _look_as(visitor: Visitor, folder: _Folder, borrowed: Owner | None) -> _Seen:
    view = visitor.view(borrowed.user, borrowed.groups) if borrowed else visitor.view()
    most = MOST_NAMES if folder.depth else MOST_NAMES_IF_NAMED
    real = folder.real_path or view.stat(folder.path).real_path
    listing, is_whole = _listing(visitor.disk, folder.path, real, most)
    place, below, is_image = sighted(view, listing)
    if is_image:
        line = command("torchdoctor", "audit", "--sysroot", visitor.disk.sysroot + folder.path)
        return _Seen(gap=f"it is an unpacked image, which needs an audit of its own: {line}")
    paths = ((os.path.join(folder.path, name), os.path.join(real, name)) for name in sorted(below))
    subfolders = tuple(
        _Folder(path, folder.top, folder.depth + 1, real_path, borrowed)
        for path, real_path in paths
        if not (is_skipped(path) or path in _KERNEL_FOLDERS)
    )
    # The rest of an environment's own folder would not have been entered anyway.
    has_missed_nothing = is_whole or (place and not below)
    gap = None if has_missed_nothing else f"only its first {most:,} names were read"
    seen = _Seen(subfolders, gap=gap, links=0 if place else len(listing.links))
    if place is None:
        return seen
    found = tuple(found_in(visitor, place, visitor.owner(place, borrowed)))
    if found:
        return replace(seen, found=found)
    return replace(seen, gap=_why_in_doubt(view, place, visitor.disk.denied) or gap)


def _why_in_doubt(view: FileView, place: str, denied: Sequence[str]) -> str | None:
    """Says why a place in which no install was recognised cannot be said to have none."""
    for closed in denied:
        if view.contains(place, closed) or view.contains(closed, place):
            return f"it may hold torch, but {closed} may not be read"
    for site in (place, *site_folders(view, place)):
        if site.endswith("-packages") and view.has_name(f"{site}/torch"):
            return f"too little is left of {site}/torch to tell what it is"
    return None


def _listing(disk: VisitedDisk, path: str, real_path: str, most: int) -> tuple[Listing, bool]:
    """Reads up to `most` names, and tells whether those were all. It asks nothing about each."""
    with disk.opened_folder(real_path) as descriptor, os.scandir(descriptor) as entries:
        kinds = {entry.name: _kind(entry) for entry in islice(entries, most)}
        is_whole = next(entries, None) is None
    for name in () if is_whole else TELLING_NAMES:
        if not isinstance(known := disk.entry(os.path.join(real_path, name)), int):
            kinds[name] = stat.S_IFMT(known.mode)
    folders = frozenset(name for name in kinds if kinds[name] == stat.S_IFDIR)
    links = frozenset(name for name in kinds if kinds[name] == stat.S_IFLNK)
    return Listing(path, frozenset(kinds), folders, links), is_whole


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir(follow_symlinks=False) else stat.S_IFREG
