"""The private folder that the loader writes to, and what is noted while the job runs.

A loader that cannot create its file writes to the job's standard output instead. So the folder has
to stay for as long as any process knows of it.
"""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from torchdoctor.core import limits
from torchdoctor.features.trace.live import Sample, is_alive, sample

# The dot hides it from a job's `rm -r "$TMPDIR"/*`.
_PREFIX, _STEM = ".torchdoctor-trace-", "ld"
_LOCAL_TYPES = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
_GAP = b"\n 0:\tgap\n"  # The reader takes this line to stand for what was dropped.
_LEAST_FREE_BYTES = 4 << 20
_TAIL_BYTES = 1 << 18
_TRIVIAL_BYTES = 1 << 14  # A program such as cp writes less than this.
_ABANDONED_SECONDS = 3600
_FULL_ROUND_SECONDS = 1


@dataclass(eq=False)
class TraceFile:
    """What is known of one process ID's file, apart from its content."""

    pid: int
    first_seen: float
    size: int = 0
    written: float = 0
    # A pair says that the file had no more than so many bytes at that time.
    growth: list[tuple[int, float]] = field(default_factory=list)
    samples: dict[str, Sample] = field(default_factory=dict)  # By the programs' names.
    is_shortened: bool = False
    is_live: bool = True

    def not_before(self, offset: int) -> float:
        """Gives a time at which the line at an offset had not yet been written, or else 0."""
        return max((when for size, when in self.growth if size <= offset), default=0)

    def not_after(self, offset: int) -> float:
        """Gives a time by which the line at an offset had been written."""
        times = (when for size, when in self.growth if size > offset and not self.is_shortened)
        return min(times, default=self.written)


class TraceFolder:
    """Making one creates the folder, or raises OSError."""

    def __init__(self, place: str) -> None:
        self.path = f"{place}/{_PREFIX}{os.urandom(6).hex()}"
        self.output = f"{self.path}/{_STEM}"  # The loader adds a dot and the process ID.
        self.files: dict[int, TraceFile] = {}
        self.was_full = False
        self.dropped = 0
        self._last_round = 0.0
        os.mkdir(self.path, 0o700)
        self.descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        with suppress(OSError):  # The lock tells a later trace that the folder is in use.
            fcntl.flock(self.descriptor, fcntl.LOCK_SH)

    def announce_new_files(self) -> None:
        """Asks for SIGIO at each new file, so that even a short process can be sampled."""
        with suppress(OSError):
            fcntl.fcntl(self.descriptor, fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT)

    def stop_announcing(self) -> None:
        """Ends those signals."""
        with suppress(OSError):
            fcntl.fcntl(self.descriptor, fcntl.F_NOTIFY, 0)

    def look(self, is_last: bool = False) -> None:
        """Samples the processes whose files have grown, and keeps the folder within its bounds."""
        now = time.time()
        # A fork can go on writing to the file of a process that has ended.
        is_full_round = is_last or abs(now - self._last_round) > _FULL_ROUND_SECONDS
        for pid in self._pids():
            if pid not in self.files:
                self.files[pid] = TraceFile(pid, now)
                self._note(self.files[pid], now)
        for file in list(self.files.values()):
            if file.is_live or is_full_round:
                self._note(file, now)
        self._prune()
        if is_full_round:
            self._last_round = now
            self._make_way(is_last)

    def read(self, file: TraceFile) -> bytes:
        """Gives a file's content, with a mark where any was dropped."""
        name = self._name(file)
        kept = self._read(f"{name}-kept", 0, limits.TRACE_FILE_BYTES) if file.is_shortened else b""
        return kept + self._read(name, 0, 2 * limits.TRACE_FILE_BYTES)

    def empty(self) -> None:
        """Removes the loader's files. Those that are still open stop taking room."""
        for name in _names(self.descriptor):
            if name.startswith(f"{_STEM}."):
                self._drop(name)
        self.files.clear()

    def remove(self) -> None:
        """Removes the folder with all that is in it."""
        _remove(self.path, self.descriptor)

    def _pids(self) -> Iterator[int]:
        for name in _names(self.descriptor):
            stem, _, number = name.partition(".")
            if stem == _STEM and number.isascii() and number.isdigit() and len(number) < 10:
                yield int(number)

    def _name(self, file: TraceFile) -> str:
        return f"{_STEM}.{file.pid}"

    def _note(self, file: TraceFile, now: float) -> None:
        try:
            status = os.stat(self._name(file), dir_fd=self.descriptor, follow_symlinks=False)
        except OSError:
            del self.files[file.pid]
            return
        if status.st_size != file.size or not file.samples:
            sample(file.pid, self.output, file.samples)
        file.size, file.written = status.st_size, status.st_mtime
        file.is_live = is_alive(file.pid)
        if [size for size, _ in file.growth[-2:]] == [file.size] * 2:
            file.growth.pop()  # The first and the last time of each size are enough.
        if len(file.growth) < limits.LIST_ENTRIES:
            file.growth.append((file.size, now))
        if file.size > limits.TRACE_FILE_BYTES:
            self._shorten(file)

    def _shorten(self, file: TraceFile) -> None:
        """Keeps a file's start and end in another. The loader appends, so it can be emptied."""
        name, half = self._name(file), limits.TRACE_FILE_BYTES // 2
        head = self._read(f"{name}-kept" if file.is_shortened else name, 0, half)
        tail = self._read(name, file.size - _TAIL_BYTES, limits.TRACE_FILE_BYTES // 4)
        with suppress(OSError):
            os.close(self._open(name, os.O_WRONLY | os.O_TRUNC))
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with suppress(OSError), open(self._open(f"{name}-kept", flags), "wb") as kept:
            kept.write(head.partition(_GAP)[0] + _GAP + tail + _GAP)
        file.size, file.is_shortened = 0, True

    def _prune(self) -> None:
        """Drops the files of processes that have ended first, and of those the trivial and old."""

        def room(file: TraceFile) -> int:
            return file.size + (limits.TRACE_FILE_BYTES if file.is_shortened else 0)

        total = sum(map(room, self.files.values()))
        if total <= limits.TRACE_BYTES and len(self.files) <= limits.TRACE_FILES:
            return
        ranked = sorted(
            self.files.values(), key=lambda f: (f.is_live, room(f) > _TRIVIAL_BYTES, f.written)
        )
        for file in ranked:
            if total <= limits.TRACE_BYTES * 3 // 4 and len(self.files) <= limits.TRACE_FILES // 2:
                break
            # Unlinked, the file of a live process would grow where it cannot be seen.
            if file.is_live and total > limits.TRACE_BYTES and file.size > 2 * _TAIL_BYTES:
                with suppress(OSError):
                    os.close(self._open(self._name(file), os.O_WRONLY | os.O_TRUNC))
                total, file.size, self.dropped = total - file.size, 0, self.dropped + 1
            elif not file.is_live:
                self._drop(self._name(file))
                self._drop(f"{self._name(file)}-kept")
                total, self.dropped = total - room(file), self.dropped + 1
                del self.files[file.pid]

    def _make_way(self, is_last: bool) -> None:
        """Leaves the last of a disk to the job, and puts back a folder that the job has removed."""
        with suppress(OSError):
            if not os.fstat(self.descriptor).st_nlink:
                os.makedirs(self.path, 0o700)
                again = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                os.dup2(again, self.descriptor, inheritable=False)
                os.close(again)
            if not _has_room(self.path, _LEAST_FREE_BYTES, 16):
                self.was_full = True
                for file in [] if is_last else self.files.values():
                    os.close(self._open(self._name(file), os.O_WRONLY | os.O_TRUNC))

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.descriptor)

    def _read(self, name: str, offset: int, length: int) -> bytes:
        with suppress(OSError), open(self._open(name, os.O_RDONLY), "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            return os.pread(file.fileno(), max(0, min(length, size - offset)), offset)
        return b""

    def _drop(self, name: str) -> None:
        with suppress(OSError):
            if os.stat(name, dir_fd=self.descriptor, follow_symlinks=False).st_nlink == 1:
                os.close(self._open(name, os.O_WRONLY | os.O_TRUNC))
        with suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)


def make_folder(env: Mapping[str, str]) -> TraceFolder | None:
    """Makes the folder in the first temporary place that is on this node and has room."""
    named = filter(None, map(env.get, ("SLURM_TMPDIR", "TMPDIR")))
    for place in (*map(os.path.realpath, named), "/tmp", "/var/tmp", "/dev/shm"):
        with suppress(OSError):
            is_local = place == "/tmp" or _file_system(place) in _LOCAL_TYPES
            if is_local and _has_room(place, limits.TRACE_FILE_BYTES, limits.TRACE_FILES):
                _remove_abandoned(place)
                return TraceFolder(place)
    return None


def _file_system(place: str) -> str:
    device = os.stat(place).st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        rows = (line.split() for line in mounts)
        return next((row[row.index("-") + 1] for row in rows if row[2] == wanted), "")


def _has_room(place: str, size: int, files: int) -> bool:
    room = os.statvfs(place)
    has_names = not room.f_files or room.f_favail >= files  # Some file systems do not count them.
    return room.f_bavail * room.f_frsize >= size and has_names


def _remove_abandoned(place: str) -> None:
    """Removes what is left of this user's earlier traces, whose every process was killed."""
    for name in _names(place):
        if name.startswith(_PREFIX):
            with suppress(OSError):
                path = f"{place}/{name}"
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    status = os.fstat(descriptor)
                    is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
                    if status.st_uid == os.getuid() and is_old:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        _remove(path, descriptor)
                finally:
                    os.close(descriptor)


def _remove(path: str, descriptor: int) -> None:
    for name in _names(descriptor):
        with suppress(OSError):
            os.unlink(name, dir_fd=descriptor)
    with suppress(OSError):
        os.rmdir(path)


def _names(folder: str | int) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
