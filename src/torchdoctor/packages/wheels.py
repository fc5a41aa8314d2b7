"""Reads installed Python packages from their metadata, without importing them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

from torchdoctor.core import limits
from torchdoctor.core.names import looks_like_library
from torchdoctor.fs.view import FileView

_METADATA_FOLDERS = (".dist-info", ".egg-info")
_HEADER_BYTES = 1 << 17
_FIRST_CELL = re.compile(r'"((?:[^"]|"")*)",|([^,]*),')
_SEPARATORS = re.compile(r"[-_.]+")
_PAST_A_NAME = re.compile(r"[^\w.-]")

_LIBRARY_FOLDERS = ("nvidia/*/lib", "cusparselt/lib", "torch/lib", "../..")


class Distribution:
    """A distribution is one installed package, known by its .dist-info or .egg-info folder."""

    def __init__(self, view: FileView, folder: str) -> None:
        self._view = view
        self.folder = folder
        self.site, base = os.path.split(folder)
        name, _, version = base.rpartition(".")[0].partition("-")
        self.name = canonical(name)
        self.version = version.partition("-py")[0]

    @cached_property
    def requirements(self) -> list[str]:
        """The requirements that its metadata lists, as unparsed text."""
        head = self._view.text(f"{self.folder}/METADATA", _HEADER_BYTES)
        if head is None:  # An egg lists its optional requirements in sections, after the others.
            text = self._view.text(f"{self.folder}/requires.txt") or ""
            texts = re.split(r"(?m)^\[", text)[0].split()[: limits.LIST_ENTRIES]
        else:
            texts = re.findall(r"(?m)^Requires-Dist:(.*)", head.partition("\n\n")[0])
        return [text.strip() for text in texts if len(text) <= limits.REQUIREMENT_BYTES]

    def requires(self, name: str) -> list[str]:
        """Lists its requirements on the package of this canonical name."""
        return self._requirements_by_name.get(name, [])

    @cached_property
    def _requirements_by_name(self) -> dict[str, list[str]]:
        by_name: dict[str, list[str]] = {}
        for text in self.requirements:
            by_name.setdefault(requirement_name(text), []).append(text)
        return by_name

    @property
    def record(self) -> str:
        """The text of its RECORD, which is empty if it has none."""
        text = self._view.kept_raw_text(f"{self.folder}/RECORD", limits.RECORD_BYTES)
        return text.removeprefix("\ufeff")

    @property
    def has_lost_record(self) -> bool:
        """Whether it is a .dist-info with no RECORD, as after a purge or from a system package."""
        return self.folder.endswith(".dist-info") and not self.record

    @cached_property
    def libraries(self) -> list[str]:
        """The shared libraries that it installed, whether or not they are still there."""
        view = self._view
        record = self.record
        if not record:
            tops = (view.text(f"{self.folder}/top_level.txt") or "").split()[: limits.LIST_ENTRIES]
            below = (".*so", "/*.so", "/lib/*.so")
            patterns = [top + rest for top in dict.fromkeys(tops) for rest in below]
            return [path for pattern in patterns for path in view.glob(self.site, pattern)]
        paths = self._recorded(".so", record)
        return [path for path in paths if looks_like_library(os.path.basename(path))]

    @cached_property
    def sources(self) -> list[str]:
        """The Python files that its RECORD lists."""
        return list(self._recorded(".py,", self.record))

    def recorded_size(self, path: str) -> int | None:
        """Gives the size that its RECORD lists for a file."""
        name = os.path.relpath(path, self.site)
        rows = (row for row in _lines_with(name, self.record) if row.lstrip('"').startswith(name))
        size = next(rows, "").strip().rpartition(",")[2]
        return int(size) if re.fullmatch("[0-9]{1,18}", size) else None

    def _recorded(self, word: str, record: str) -> Iterator[str]:
        rows = islice(_lines_with(word, record), limits.LIST_ENTRIES)
        names = (cell[2] or (cell[1] or "").replace('""', '"') for cell in _first_cells(rows))
        return (os.path.normpath(os.path.join(self.site, name)) for name in names)

    @cached_property
    def source_tree(self) -> str | None:
        """The project that it is an editable install of."""
        if self.folder.endswith(".egg-info"):
            return self.site if self._view.is_file(f"{self.site}/setup.py") else None
        origin = self._view.text(f"{self.folder}/direct_url.json", _HEADER_BYTES) or ""
        url = re.search(r'"url": ?"file://(/[^"]*)"', origin)
        if url is None or not re.search(r'"editable": ?true', origin):
            return None
        from urllib.parse import unquote

        return unquote(url[1], errors="surrogateescape")

    @cached_property
    def origin(self) -> str | None:
        """The file, folder or address that it was installed from, where that was no index."""
        import json
        from urllib.parse import unquote, urlsplit

        try:
            record = json.loads(
                self._view.text(f"{self.folder}/direct_url.json", _HEADER_BYTES) or ""
            )
            url, repository = urlsplit(record["url"]), record.get("vcs_info")
            if url.username and url.username != "git":  # A password must not reach a report.
                url = url._replace(netloc=url.netloc.rpartition("@")[2])
            below = f"#subdirectory={record['subdirectory']}" if "subdirectory" in record else ""
            if repository:
                return f"{repository['vcs']}+{url.geturl()}@{repository['commit_id']}{below}"
            if url.scheme == "file":
                path = unquote(url.path, errors="surrogateescape")
                return os.path.join(path, record["subdirectory"]) if below else path
            return f"{url.geturl()}{below}" if url.scheme else None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None

    @property
    def installer(self) -> str:
        """The program that installed it, which is taken to be pip if none is recorded."""
        return (self._view.text(f"{self.folder}/INSTALLER") or "pip").strip()


def canonical(name: str) -> str:
    """Normalises a package's name, so that case and separators make no difference."""
    return _SEPARATORS.sub("-", name).lower()


def distributions(view: FileView, folders: Iterable[str]) -> list[Distribution]:
    """Lists the distributions in search order, without those that an earlier folder hides."""
    found: list[Distribution] = []
    for folder in folders:
        hidden = {distribution.name for distribution in found}
        names = (n for n in view.names(folder) if n.endswith(_METADATA_FOLDERS))
        here = (view.shared(Distribution, os.path.join(folder, name)) for name in names)
        found += (distribution for distribution in here if distribution.name not in hidden)
    return found


def above_torch(installed: Sequence[Distribution]) -> list[Distribution]:
    """Leaves out torch and what it is built upon, since none of that can link to torch."""
    torch = next((each for each in installed if each.name == "torch"), None)
    requirements = torch.requirements if torch else []
    below = {"torch", "numpy", *(requirement_name(t) for t in requirements if "extra" not in t)}
    return [
        each
        for each in installed
        if each.name not in below
        and (not each.name.startswith("nvidia-") or each.requires("torch"))
    ]


def owner_of(view: FileView, package: str) -> Distribution | None:
    """Finds the distribution that installed a top-level package, among those of a like name."""
    site, top = os.path.split(package)
    word = top.lower().strip("_")
    alike = [n for n in view.names(site) if word in n.lower() and n.endswith(_METADATA_FOLDERS)]
    for name in sorted(alike, key=lambda name: not name.lower().startswith(f"{word}-")):
        found = view.shared(Distribution, f"{site}/{name}")
        if found.name == canonical(top) or any(
            p.startswith(f"{package}/") for p in found.libraries
        ):
            return found
    return None


def is_vendored(path: str) -> bool:
    """Tells whether a wheel's builder copied a library in, to be loaded only as a dependency."""
    return os.path.dirname(path).endswith(".libs")


def wheel_folders(view: FileView, site: str) -> list[str]:
    """Lists the folders of a site-packages in which wheels keep torch's and CUDA's libraries."""
    return [folder for pattern in _LIBRARY_FOLDERS for folder in view.glob(site, pattern)]


def _lines_with(word: str, text: str) -> Iterator[str]:
    """Yields the lines that hold a word, without splitting torch's ten thousand lines of RECORD."""
    for found in re.finditer(f"{re.escape(word)}.*", text):
        yield text[text.rfind("\n", 0, found.start()) + 1 : found.end()]


def _first_cells(rows: Iterable[str]) -> Iterator[re.Match[str]]:
    starts = (row[: limits.PATH_BYTES] for row in rows)
    return filter(None, map(_FIRST_CELL.match, starts))


def requirement_name(text: str) -> str:
    """Gives the canonical name that a requirement starts with."""
    return canonical(_PAST_A_NAME.split(text.strip(), maxsplit=1)[0])
