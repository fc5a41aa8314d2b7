"""Finds the RECORD that lists an installed file, and keeps its rows true when files change."""

import base64
import codecs
import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice, takewhile

from torchdoctor.core import limits
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.paths import ancestors
from torchdoctor.core.text import size
from torchdoctor.store.layout import is_readable_file, listdir
from torchdoctor.store.state import ABSENT, PathState

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_TARGET_DEPTH = 3  # A library may lie this many folders below a target, as in nvidia/cudnn/lib.

_LINE = re.compile(rb"(?P<row>[^\r\n]+)(?P<ending>\r\n|\r|\n|)")


class WheelFolder:
    """Wheels are installed in this folder. Their RECORD files are read once, on first use."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @cached_property
    def _records(self) -> dict[str, bytes]:
        paths = [
            os.path.join(self.folder, name, "RECORD")
            for name in listdir(self.folder)
            if name.endswith(".dist-info")
        ]
        readable = filter(is_readable_file, paths)
        return {path: b"\n" + read_record(path).removeprefix(codecs.BOM_UTF8) for path in readable}

    def holds(self, name: str) -> bool:
        """Tells whether some wheel has put files in the subfolder `name`."""
        return any(_rows_starting_with(text, f"{name}/") for text in self._records.values())

    def record_of(self, path: str) -> str | None:
        """Finds the RECORD that lists `path`, or for a new name the one that fills its folder."""
        name = os.path.relpath(path, self.folder)
        folder = os.path.dirname(name)
        starts = [f"{name},", name.replace('"', '""') + '",']
        for start in starts + ([f"{folder}/"] if folder else []):
            counts = {
                record: _rows_starting_with(text, start) for record, text in self._records.items()
            }
            if any(counts.values()):
                return max(counts, key=counts.__getitem__)
        return None


def wheel_folder_of(folder: str) -> WheelFolder | None:
    """Finds the site-packages, or the target of `pip install --target`, that `folder` is in."""
    for above in ancestors(folder):
        if os.path.basename(above) in _PACKAGE_FOLDERS:
            return WheelFolder(above)
    for above in islice(ancestors(folder), _TARGET_DEPTH):
        parent, name = os.path.split(above)
        if name and (wheels := WheelFolder(parent)).holds(name):
            return wheels
    return WheelFolder(folder) if any(n.endswith(".dist-info") for n in listdir(folder)) else None


def _rows_starting_with(record: bytes, start: str) -> int:
    return sum(record.count(lead + os.fsencode(start)) for lead in (b"\n", b'\n"'))


def read_record(path: str) -> bytes:
    """Reads the bytes of a RECORD, unless it is too large to be a real one."""
    with open(path, "rb") as file:
        check_record_size(path, length := os.fstat(file.fileno()).st_size)
        return file.read(length)


def check_record_size(name: str, length: int) -> None:
    """Refuses a RECORD of a length that no wheel's has. `name` is for the message."""
    if length > limits.RECORD_BYTES:
        raise TorchDoctorError(f"{name} is damaged: no wheel's RECORD takes {size(length)}")


def updated_record(record: bytes, changes: Mapping[str, PathState]) -> bytes:
    """Rewrites, drops or adds a RECORD's rows for `changes`, and keeps every other byte."""
    result, seen, copied = bytearray(), set(), 0
    for line in _lines_around(record, changes):
        if (name := _name_in_row(line["row"])) in changes:
            seen.add(name)
            result += record[copied : line.start()] + _row(name, changes[name], line["ending"])
            copied = line.end()
    result += record[copied:]
    # A new link is listed so that uninstalling removes it, and with it the package's folder.
    ending = b"\r\n" if b"\r\n" in record else b"\n"
    added = [_row(n, s, ending) for n, s in changes.items() if n not in seen and s.kind == "link"]
    if added and result and not result.endswith(b"\n"):
        result += ending
    return b"".join([result, *added])


def _lines_around(record: bytes, names: Iterable[str]) -> Iterator[re.Match[bytes]]:
    """Yields the lines from the first that may be for one of `names` to the last.

    That spares parsing the rest, and torch's RECORD has 12,000 lines.
    """
    # However its folder is spelled, a row has the file's name, though with any quote doubled.
    parts = {os.fsencode(os.path.basename(name)).partition(b'"')[0] for name in names}
    found = [at for part in parts for at in (record.find(part), record.rfind(part)) if at >= 0]
    first, last = min(found, default=0), max(found, default=-1)
    start = 1 + max(record.rfind(ending, 0, first) for ending in (b"\r", b"\n"))
    return takewhile(lambda line: line.start() <= last, _LINE.finditer(record, start))


def _name_in_row(row: bytes) -> str:
    text = os.fsdecode(row.removeprefix(codecs.BOM_UTF8))
    try:
        name = next(csv.reader([text]))[0] if text.startswith('"') else text.partition(",")[0]
    except csv.Error:
        return ""
    return os.path.normpath(name) if "\0" not in name else ""


def _row(name: str, state: PathState, ending: bytes) -> bytes:
    if state == ABSENT:
        return b""
    digest = base64.urlsafe_b64encode(bytes.fromhex(state.digest)).rstrip(b"=").decode()
    text = io.StringIO()
    csv.writer(text).writerow([name, *([f"sha256={digest}", state.size] if digest else ["", ""])])
    return os.fsencode(text.getvalue().removesuffix("\r\n")) + ending
