"""A wheel's RECORD: which one lists a file, and its text after the file has changed."""

import base64
import codecs
import csv
import io
import os
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import islice

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import ancestors
from torchdoctor.core.text import size
from torchdoctor.repair.store.layout import listdir
from torchdoctor.repair.store.state import ABSENT, State

MAX_BYTES = 16 << 20  # torch's is 1.3 MB
_LINE = re.compile(rb"(?P<row>[^\r\n]+)(?P<ending>\r\n|\r|\n|)")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_TARGET_DEPTH = 3  # as in nvidia/cudnn/lib


class Packages:
    """A folder that wheels are installed in."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @cached_property
    def _records(self) -> dict[str, bytes]:
        paths = [
            os.path.join(self.folder, name, "RECORD")
            for name in listdir(self.folder)
            if name.endswith(".dist-info")
        ]
        readable = (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))
        return {path: b"\n" + read(path).removeprefix(codecs.BOM_UTF8) for path in readable}

    def holds(self, name: str) -> bool:
        """Whether a wheel has put files in the subfolder."""
        return any(_count(text, f"{name}/") for text in self._records.values())

    def record_of(self, path: str) -> str | None:
        """The RECORD that lists `path`; for a new name, the one that fills its folder."""
        name = os.path.relpath(path, self.folder)
        folder = os.path.dirname(name)
        starts = [f"{name},", name.replace('"', '""') + '",']
        for start in starts + ([f"{folder}/"] if folder else []):
            counts = {record: _count(text, start) for record, text in self._records.items()}
            if any(counts.values()):
                return max(counts, key=counts.__getitem__)
        return None


def packages_around(folder: str) -> Packages | None:
    """The site-packages, or the target of `pip install --target`, that `folder` is in."""
    for above in ancestors(folder):
        if os.path.basename(above) in _PACKAGE_FOLDERS:
            return Packages(above)
    for above in islice(ancestors(folder), _TARGET_DEPTH):
        parent, name = os.path.split(above)
        if name and (packages := Packages(parent)).holds(name):
            return packages
    return Packages(folder) if any(n.endswith(".dist-info") for n in listdir(folder)) else None


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        check_size(path, length := os.fstat(file.fileno()).st_size)
        return file.read(length)


def check_size(name: str, length: int) -> None:
    if length > MAX_BYTES:
        raise TorchDoctorError(
            f"{name} is damaged: it is larger than {size(MAX_BYTES)}, which no wheel's RECORD is"
        )


def updated(record: bytes, changes: Mapping[str, State]) -> bytes:
    """Rewrites, drops or adds the rows for `changes`. Every other byte stays."""
    result, seen, copied = bytearray(), set(), 0
    for line in _LINE.finditer(record):
        if (name := _name(line["row"])) in changes:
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


def _count(record: bytes, start: str) -> int:
    return sum(record.count(lead + os.fsencode(start)) for lead in (b"\n", b'\n"'))


def _name(row: bytes) -> str:
    text = os.fsdecode(row.removeprefix(codecs.BOM_UTF8))
    try:
        name = next(csv.reader([text]))[0] if text.startswith('"') else text.partition(",")[0]
    except csv.Error:
        return ""
    return os.path.normpath(name) if "\0" not in name else ""


def _row(name: str, state: State, ending: bytes) -> bytes:
    if state == ABSENT:
        return b""
    digest = base64.urlsafe_b64encode(bytes.fromhex(state.digest)).rstrip(b"=").decode()
    text = io.StringIO()
    csv.writer(text).writerow([name, *([f"sha256={digest}", state.size] if digest else ["", ""])])
    return os.fsencode(text.getvalue().removesuffix("\r\n")) + ending
