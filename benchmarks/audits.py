"""`audit` of a site on two cores, beside one `scan` for each environment on the same two.

The environments are clones of real ones, with only what a scan looks at, which keeps them small.
"""

import os
import shutil
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torchdoctor
from benchmarks import traffic
from benchmarks.subjects import TORCHDOCTOR
from benchmarks.tables import MEMORY_LIMIT, Row, megabytes, print_table, seconds
from benchmarks.timing import Command, alternate
from fixtures import founding
from fixtures.builder import Builder
from torchdoctor.core.options import Options
from torchdoctor.diagnose.selection import select_installs
from torchdoctor.elf.file import ElfStore
from torchdoctor.fs.disk import Disk, Entry
from torchdoctor.fs.view import FileView
from torchdoctor.installs.world import World
from torchdoctor.loader.settings import System
from torchdoctor.machine.local import read_node
from torchdoctor.repair.advice import with_advice
from torchdoctor.rulebook.rules import Rules

_HEADINGS = ("Work", "Time", "Memory", "Peer", "Time", "Memory", "Ratio", "Target")
_CALL_HEADINGS = ("For each of 20 environments", "Metadata calls", "On the site", "Read")
_MOST_RUNS = 3  # 200 scans take a minute
_FLAT = 1.25  # the most that memory may grow with ten times the environments


class Original(Disk):
    """A real environment, with what a scan of it has looked at."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self._paths: set[Path] = set()
        self._ranges: dict[Path, list[tuple[int, int]]] = defaultdict(list)
        world = World(System(ElfStore(FileView(self, "/")), read_node()), {}, Rules())
        selection = select_installs(world, root, Options(), "scan")
        for diagnosis in selection.diagnoses():
            with_advice(diagnosis, selection.settings)
        self.close()

    def entry(self, path: str) -> Entry | int:
        self._paths.add(Path(path))
        return super().entry(path)

    def names(self, folder: str) -> list[str]:
        self._paths.update(Path(folder, name) for name in super().names(folder))
        return super().names(folder)

    def read(self, path: str, entry: Entry, offset: int, length: int) -> bytes:
        data = super().read(path, entry, offset, length)
        self._ranges[Path(path)].append((offset, len(data)))
        return data

    def clone(self, root: Path, *, is_shared: bool) -> None:
        """uv and conda share files by hard link. pip gives each environment files of its own."""
        root.mkdir(parents=True)
        for path, below, mode in self._own:
            new = f"{root}/{below}"
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(path), new)
            elif stat.S_ISDIR(mode):
                os.mkdir(new)
            elif path in self._ranges and not is_shared:
                self._copy_what_is_read(path, Path(new))
            else:
                os.link(path, new)

    @cached_property
    def _own(self) -> list[tuple[Path, str, int]]:
        there = {each for p in self._paths if os.path.lexists(p) for each in (p, *p.parents)}
        paths = sorted(path for path in there if self.root in path.parents)
        return [(path, str(path.relative_to(self.root)), path.lstat().st_mode) for path in paths]

    def _copy_what_is_read(self, path: Path, new: Path) -> None:
        with path.open("rb") as source, new.open("wb") as copy:
            for offset, length in self._ranges[path]:
                os.pwrite(copy.fileno(), os.pread(source.fileno(), length, offset), offset)
            copy.truncate(path.stat().st_size)
        shutil.copymode(path, new)


def make_site(top: Path, originals: Sequence[Original], miniature: Path, size: int) -> list[Path]:
    """Of each ten environments, seven share their files, one has its own, and two are small."""
    roots = [top / f"user{number // 2}/envs/{number}" for number in range(size)]
    for number, root in enumerate(roots):
        if number % 10 < 2:
            shutil.copytree(miniature, root, symlinks=True)
        else:
            original = originals[number % len(originals)]
            original.clone(root, is_shared=number % 10 > 2)
    return roots


def measure(environments: Sequence[Path], scratch: Path, runs: int) -> bool:
    top, originals = scratch / "sites", [Original(each) for each in environments]
    miniature = founding.python_torch(Builder(scratch, scratch), "miniature").root
    sites = {size: make_site(top / str(size), originals, miniature, size) for size in (20, 200)}
    unshared = [top / f"unshared/{number}" for number in range(20)]
    for number, root in enumerate(unshared):
        originals[number % len(originals)].clone(root, is_shared=False)
    statuses = [each.status for each in torchdoctor.audit(top).installs]
    if statuses != ["loads"] * 240:  # giving up on an install would look like speed
        raise SystemExit(f"bench: the audit came to {Counter(statuses)}")
    is_met = print_table(_HEADINGS, _rows(top, sites[200], unshared, min(runs, _MOST_RUNS)))
    print_table(_CALL_HEADINGS, _call_rows(top / "20", sites[20], scratch))
    shutil.rmtree(top)
    return is_met


def _rows(top: Path, roots: list[Path], unshared: list[Path], runs: int) -> Iterator[Row]:
    commands = [audit(top / name) for name in ("20", "200", "unshared")]
    small, large, own, *peers = alternate([*commands, scans(roots), scans(unshared)], runs)
    for work, cost, peer, other, target in (
        ("`audit` of 200 environments", large, "one `scan` for each", peers[0], 0.5),
        ("`audit` of 20 that share no file", own, "one `scan` for each", peers[1], None),
        ("`audit` of 200 environments", large, "`audit` of 20", small, 12),
    ):
        ratio = cost.seconds / other.seconds
        cells = [work, seconds(cost.seconds), megabytes(cost.peak_bytes)]
        cells += [peer, seconds(other.seconds), megabytes(other.peak_bytes)]
        cells += [f"{ratio:.2f}", "none" if target is None else f"{target:.2f}"]
        is_flat = cost.peak_bytes <= min(MEMORY_LIMIT, _FLAT * small.peak_bytes)
        yield Row(cells, (target is None or ratio <= target) and is_flat)


def _call_rows(top: Path, roots: list[Path], scratch: Path) -> Iterator[Row]:
    for name, command in (("`audit`", audit(top)), ("one `scan` for each", scans(roots))):
        counted, size = traffic.trace(command, top, scratch), len(roots)
        calls = [f"{number // size:,}" for number in (counted.calls, counted.calls_on_install)]
        yield Row([name, *calls, megabytes(counted.read_bytes / size)])


def audit(top: Path) -> Command:
    return Command([*_on_two_cores(), TORCHDOCTOR, "audit", top])


def scans(roots: list[Path]) -> Command:
    script = 'printf "%s\\0" "$@" | xargs -0 -n 1 -P 2 "$0" scan'
    return Command([*_on_two_cores(), "sh", "-c", script, TORCHDOCTOR, *roots])


def _on_two_cores() -> list[str]:
    return ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]
