"""Reads what conda, mamba and micromamba have recorded in an environment's conda-meta."""

import os
import re
from collections.abc import Iterator
from functools import cached_property

from torchdoctor.core import limits
from torchdoctor.core.paths import ancestors
from torchdoctor.core.values import frozen
from torchdoctor.fs.view import FileView

_HEAD_BYTES, _ENTRY_BYTES = 1 << 16, 1 << 12
# A token in the path, or a user and password before the host, must not reach a report.
_CREDENTIALS = re.compile(r"/t/[^/]+(?=/)|(?<=://)[^/]*@")

_Match = tuple[str, re.Match[str]]  # A listing's path, and what was found in it.


@frozen
class CondaPackage:
    """One package that conda has linked into an environment."""

    name: str
    version: str
    build: str
    channel: str | None

    @property
    def exact(self) -> str:
        """The requirement that only this very build meets."""
        return f"{self.name}={self.version}={self.build}"


class CondaEnvironment:
    """A prefix with a conda-meta folder."""

    def __init__(self, view: FileView, prefix: str) -> None:
        self._view = view
        self.prefix = prefix

    def named(self, name: str) -> CondaPackage | None:
        """Finds an installed package by conda's name for it."""
        found = (each for each in self._listings if _parts(each)[0] == name)
        return next(map(self._package, found), None)

    def owner(self, path: str) -> CondaPackage | None:
        """Finds the package that installed a file, whether or not the file is still there."""
        return next((self._package(listing) for listing, _ in self._entries(path, '"')), None)

    def recorded_size(self, path: str) -> int | None:
        """Gives the size that a file had when it was installed."""
        size = rf'",[^{{}}]{{0,{_ENTRY_BYTES}}}"size_in_bytes": ?(\d{{1,18}})'
        return next((int(found[1]) for _, found in self._entries(path, size, '"_path": ?')), None)

    def search(self, pattern: str) -> Iterator[tuple[CondaPackage, re.Match[str]]]:
        """Yields each package that lists a path which a regular expression matches."""
        for listing, found in self._matches(f'"{pattern}"', self._listings):
            yield self._package(listing), found

    @cached_property
    def makers(self) -> list[str]:
        """The programs that have changed it, as its history spells them, with the latest first."""
        history = self._view.text(f"{self.prefix}/conda-meta/history") or ""
        return list(dict.fromkeys(reversed(re.findall(r"(?m)^# cmd: (\S+)", history))))

    @cached_property
    def _listings(self) -> list[str]:
        listings = self._view.glob(self.prefix, "conda-meta/*.json")
        # A name that starts with a dash would be an option in a command.
        return [
            each for each in listings if len(parts := _parts(each)) == 3 and parts[0][:1] != "-"
        ]

    def _entries(self, path: str, after: str, before: str = "") -> Iterator[_Match]:
        """Finds a file's path between two patterns, in the listings that are likeliest first.

        The listings come to many megabytes, and a path mostly has its package's name or version.
        """
        folder, name = os.path.split(self._view.absolute(path))
        below = os.path.relpath(f"{self._view.real(folder)}/{name}", self._view.real(self.prefix))
        listings = sorted(self._listings, key=lambda e: all(p not in below for p in _parts(e)[:2]))
        return self._matches(f'{before}"{re.escape(below)}{after}', listings)

    def _matches(self, pattern: str, listings: list[str]) -> Iterator[_Match]:
        for listing in listings:
            if found := re.search(pattern, self._view.raw_text(listing, limits.RECORD_BYTES)):
                yield listing, found

    def _package(self, listing: str) -> CondaPackage:
        name, version, build = _parts(listing)
        return CondaPackage(name, version, build, self._channel(listing))

    def _channel(self, listing: str) -> str | None:
        import json  # A healthy scan in text would never use it.

        # The keys are sorted, so this one comes before the long lists of files.
        found = re.search(
            r'"channel": ?("[^"\n]{1,999}")', self._view.raw_text(listing, _HEAD_BYTES)
        )
        try:
            channel = _CREDENTIALS.sub("", json.loads(found[1])) if found else ""
        except ValueError:
            return None
        channel = re.sub(r"/(noarch|linux-\w+)/?$", "", channel)
        return channel if re.match(r"[\w/]", channel) else None


def environment_of(view: FileView, path: str) -> CondaEnvironment | None:
    """Finds the conda environment that a path lies in."""
    for folder in ancestors(view.absolute(path)):
        if view.is_folder(f"{folder}/conda-meta"):
            return CondaEnvironment(view, folder)
        if view.is_file(f"{folder}/pyvenv.cfg"):
            break
    return None


def _parts(listing: str) -> list[str]:
    return os.path.basename(listing).removesuffix(".json").rsplit("-", 2)
