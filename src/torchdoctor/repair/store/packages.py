"""Where wheels are installed, and which one's RECORD lists a file."""

import codecs
import os
from functools import cached_property
from itertools import islice

from torchdoctor.core.paths import ancestors
from torchdoctor.repair.store.layout import listdir
from torchdoctor.repair.store.record import read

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


def _count(record: bytes, start: str) -> int:
    return sum(record.count(lead + os.fsencode(start)) for lead in (b"\n", b'\n"'))
