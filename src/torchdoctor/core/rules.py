"""Reads the rule files: those that ship with torchdoctor, then a site's own."""

import dataclasses
import os
import sys
import typing
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import decode_text
from torchdoctor.core.names import matches_any, without_hash
from torchdoctor.core.rule_formats import Library, Rule, Site, Table

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, and at the top of a checkout.
_SHIPPED = _PACKAGE / "rules" if (_PACKAGE / "rules").is_dir() else _PACKAGE.parents[1] / "rules"
_UNKNOWN_LIBRARY = Library(())
_T = TypeVar("_T")


class Rules:
    """A later folder wins: key by key in a rule or a site, and entry by entry in the tables."""

    def __init__(self, folders: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        from_env = filter(None, (env or {}).get("TORCHDOCTOR_RULES", "").split(":"))
        self._own = [Path(folder) for folder in (*from_env, *folders)]
        self._libraries: dict[str, Library] = {}
        for folder in self._own:
            if not folder.is_dir():
                raise TorchDoctorError(f"the rules folder {folder} does not exist")
        if self._own:  # a mistake should show now, not on the day that the rule is needed
            _ = [self.rule(name) for name in self.names], self.table, self.sites

    @cached_property
    def names(self) -> list[str]:
        return self._stems("")

    def rule(self, name: str) -> Rule:
        return self._merged(Rule, f"{name}.toml")

    def is_reworded(self, name: str) -> bool:
        """Whether a site has given the rule a remedy of its own."""
        paths = [folder / f"{name}.toml" for folder in self._own]
        return any("remedy" in _read(path) for path in paths if path.is_file())

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {name: self._merged(Site, f"sites/{name}.toml") for name in self._stems("sites")}

    @cached_property
    def table(self) -> Table:
        folders = [*reversed(self._own), _SHIPPED]
        paths = [path for folder in folders for path in sorted(folder.glob("tables/*.toml"))]
        parts = [_shipped_table(p) if _SHIPPED in p.parents else _table(p) for p in paths]
        keys = [field.name for field in dataclasses.fields(Table)]
        return Table(**{k: tuple(e for part in parts for e in getattr(part, k)) for k in keys})

    def library(self, path: str) -> Library:
        """What is known of a library, by its name or path."""
        name = without_hash(os.path.basename(path))
        if name not in self._libraries:
            matches = (entry for entry in self.table.library if matches_any(name, entry.names))
            self._libraries[name] = next(matches, _UNKNOWN_LIBRARY)
        return self._libraries[name]

    def _stems(self, subfolder: str) -> list[str]:
        folders = [folder / subfolder for folder in (_SHIPPED, *self._own)]
        return sorted({path.stem for folder in folders for path in folder.glob("[!.]*.toml")})

    def _merged(self, kind: type[_T], relative: str) -> _T:
        values: dict[str, Any] = {}
        for path in (folder / relative for folder in (_SHIPPED, *self._own)):
            if path.exists():
                values |= _read(path)
                result = _build(kind, values, path)
        return result


def _table(path: Path) -> Table:
    return _build(Table, _read(path), path)


_shipped_table = cache(_table)  # a run of `fix` looks at the world several times


def _read(path: Path) -> dict[str, Any]:
    try:
        values: dict[str, Any] = tomllib.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise _bad(path, f"it cannot be read: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise _bad(path, f"it is not valid TOML: {error}") from error
    stated = values.pop("format", FORMAT)
    if stated != FORMAT or isinstance(stated, bool):
        raise _bad(path, f"the key `format` is {stated!r}, and this release reads format {FORMAT}")
    return values


def _build(kind: type[_T], values: Mapping[str, Any], path: Path, prefix: str = "") -> _T:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in values.keys() - fields.keys():
        raise _bad(path, f"the key `{prefix}{key}` is unknown", f"Known keys: {', '.join(fields)}")
    for key, field in fields.items():
        if key not in values and field.default is dataclasses.MISSING:
            raise _bad(path, f"the key `{prefix}{key}` is missing")
    return kind(**{k: _value(fields[k].type, v, path, prefix + k) for k, v in values.items()})


def _value(wanted: Any, value: Any, path: Path, key: str) -> Any:
    if typing.get_origin(wanted) is tuple and isinstance(value, list):
        item = typing.get_args(wanted)[0]
        return tuple(_value(item, v, path, f"{key}[{n}]") for n, v in enumerate(value, 1))
    if isinstance(wanted, type) and dataclasses.is_dataclass(wanted) and isinstance(value, dict):
        return _build(wanted, value, path, f"{key}.")
    if wanted in (str, bool) and isinstance(value, wanted):
        return value
    expected = {str: "a string", bool: "true or false"}.get(wanted)
    expected = expected or ("a list" if typing.get_origin(wanted) else "a table")
    raise _bad(path, f"the key `{key}` must be {expected}")


def _bad(path: Path, problem: str, *hints: str) -> TorchDoctorError:
    return TorchDoctorError(f"bad rule file {path}: {problem}", *hints)
