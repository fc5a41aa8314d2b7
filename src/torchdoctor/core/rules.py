"""The rules and tables in force: those that ship with torchdoctor, then a site's own."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

from torchdoctor.core import limits, shipped
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.names import matches, without_hash
from torchdoctor.core.rule_files import RuleFile, bad_file, build, check_patterns, parse
from torchdoctor.core.rule_formats import TABLE_PLACES, Library, Rule, Site, Table

_UNKNOWN_LIBRARY = Library(())
_T = TypeVar("_T")


class Rules:
    """A later folder wins: key by key in a rule or a site, and entry by entry in the tables.

    A shipped file is read only when something in it is needed.
    """

    def __init__(self, folders: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        from_env = filter(None, (env or {}).get("TORCHDOCTOR_RULES", "").split(":"))
        self._own = [_own_files(folder) for folder in (*from_env, *folders)]
        self._libraries: dict[str, Library] = {}
        # A mistake should show now, not on the day that the rule is needed.
        self._own_tables = [
            build(Table, file.values, file.path)
            for files in reversed(self._own)
            for relative, file in files.items()
            if relative.startswith("tables/")
        ]
        for relative in (relative for files in self._own for relative in files):
            if not relative.startswith("tables/"):
                self._merged(Site if relative.startswith("sites/") else Rule, relative)

    @cached_property
    def names(self) -> list[str]:
        return self._stems("")

    def rule(self, name: str) -> Rule:
        return self._merged(Rule, f"{name}.toml")

    def is_reworded(self, name: str) -> bool:
        """Whether a site has given the rule a remedy of its own."""
        return any("remedy" in file.values for file in self._overrides(f"{name}.toml"))

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {name: self._merged(Site, f"sites/{name}.toml") for name in self._stems("sites")}

    def entries(self, kind: type[_T]) -> tuple[_T, ...]:
        """One kind of entry from the tables."""
        key, shipped_in = TABLE_PLACES[kind]
        tables = (*self._own_tables, _shipped_table(shipped_in))
        return tuple(entry for table in tables for entry in getattr(table, key))

    def library(self, path: str) -> Library:
        """What is known of a library, by its name or path."""
        name = without_hash(os.path.basename(path))
        if name not in self._libraries:
            fitting = (entry for text, entry in self._library_patterns if matches(name, text))
            self._libraries[name] = next(fitting, _UNKNOWN_LIBRARY)
        return self._libraries[name]

    @cached_property
    def _library_patterns(self) -> list[tuple[str, Library]]:
        return [(pattern, entry) for entry in self.entries(Library) for pattern in entry.names]

    def _stems(self, subfolder: str) -> list[str]:
        own = (os.path.split(relative) for files in self._own for relative in files)
        names = [*shipped.names(subfolder), *(name for below, name in own if below == subfolder)]
        return sorted({name.removesuffix(".toml") for name in _toml_names(names)})

    def _overrides(self, relative: str) -> list[RuleFile]:
        return [files[relative] for files in self._own if relative in files]

    def _merged(self, kind: type[_T], relative: str) -> _T:
        subfolder, name = os.path.split(relative)
        first = [_shipped_file(relative)] if name in shipped.names(subfolder) else []
        values: dict[str, Any] = {}
        for file in first + self._overrides(relative):
            values |= file.values
            result = build(kind, values, file.path)
            if isinstance(result, Site) and file not in first:
                check_patterns(result, file.path)
        return result


@cache  # a run of `fix` looks at the world several times
def _shipped_file(relative: str) -> RuleFile:
    return parse(f"{shipped.FOLDER}/{relative}", shipped.read(relative))


@cache
def _shipped_table(name: str) -> Table:
    file = _shipped_file(f"tables/{name}.toml")
    return build(Table, file.values, file.path)


def _own_files(folder: str) -> dict[str, RuleFile]:
    """By their paths below the folder."""
    view, files = FileView(), {}
    if not view.is_folder(folder):
        raise TorchDoctorError(f"the rules folder {folder} does not exist")
    for subfolder in ("", "tables", "sites"):
        for name in _toml_names(view.names(os.path.join(folder, subfolder))):
            path = os.path.join(folder, subfolder, name)
            try:
                data = view.read(path, 0, limits.RULE_FILE_BYTES + 1)
            except OSError as error:
                raise bad_file(path, f"it cannot be read: {error.strerror}") from error
            files[os.path.join(subfolder, name)] = parse(path, data)
    return files


def _toml_names(names: Iterable[str]) -> Iterator[str]:
    return (name for name in names if name.endswith(".toml") and not name.startswith("."))
