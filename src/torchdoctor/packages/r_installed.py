"""Reads what R's loadNamespace reads of an installed package, and finds what would stop it.

R goes by the files in Meta, which it wrote at the installation, and not by the text files.
"""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torchdoctor.core import limits, memory
from torchdoctor.core.values import frozen
from torchdoctor.core.versions import dotted, numbers
from torchdoctor.fs.disk import Disk
from torchdoctor.fs.view import FileView
from torchdoctor.packages import r_code
from torchdoctor.packages.r import (
    built_with,
    compiled_code,
    directives,
    imports,
    version_of,
)
from torchdoctor.packages.r_objects import (
    FORBIDDEN,
    Damaged,
    Database,
    NotUnderstood,
    Vector,
    read_rds,
    texts,
    vector,
)

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
    "==": operator.eq,
    "!=": operator.ne,
}


@frozen
class Requirement:
    """One package, or R itself, as another package asks for it."""

    name: str
    comparison: str = ""
    version: str = ""
    objects: tuple[str, ...] = ()  # What importFrom takes from it.

    def __str__(self) -> str:
        return f"{self.name} {self.comparison} {self.version}".strip()

    def allows(self, version: str | None) -> bool:
        """Tells whether a version will do. One that is not known does."""
        if not (version and self.version and self.comparison in _COMPARISONS):
            return True
        return bool(_COMPARISONS[self.comparison](_ordered(version), _ordered(self.version)))


@frozen
class Damage:
    """A file that R needs of a package and cannot use."""

    path: str
    what: str  # As a predicate, such as "is cut short".

    @property
    def is_forbidden(self) -> bool:
        """Whether all that is wrong may be its permissions."""
        return self.what == FORBIDDEN


@frozen
class RPackage:
    """One folder of an R library."""

    name: str
    folder: str  # As its library spells it.
    version: str | None = None
    built: str | None = None  # The version of R that installed it.
    # R has not installed it, or only its libraries were copied. All that is known is in its text.
    is_bare: bool = False
    has_meta: bool = True  # With no Meta folder it still loads, unless its version is asked for.
    is_passed_over: bool = False  # R cannot tell what it is, and looks in the next library.
    damage: Damage | None = None
    internals: str | None = None  # Compiled code fits only an R with the same mark.
    imports: tuple[Requirement, ...] = ()  # NAMESPACE's, in the order in which R loads them.
    depends: tuple[Requirement, ...] = ()  # Only `library` looks at these, which include R.
    versions: tuple[Requirement, ...] = ()  # What DESCRIPTION asks of its imports.
    declared: tuple[str, ...] = ()  # All that DESCRIPTION says it needs, whether or not to load.
    exports: frozenset[str] | None = None  # They are unknown where a pattern gives them.
    libraries: tuple[str, ...] = ()  # Its compiled code.
    used_at_start: tuple[str, ...] = ()  # The packages that its .onLoad is sure to load.
    code: r_code.Mentions | None = None  # This is read for torch, and for what builds on torch.


# A planned repair changes none of these files, so each view of one disk can share them.
_READ: WeakKeyDictionary[Disk, dict[str, RPackage]] = WeakKeyDictionary()


def read_package(view: FileView, folder: str) -> RPackage:
    """Describes the package in a folder."""
    known, folder = _READ.setdefault(view.disk, {}), view.absolute(folder)
    if folder not in known:
        memory.check()
        known[folder] = _package(view, folder)
    return known[folder]


def find_package(view: FileView, name: str, libraries: Sequence[str]) -> RPackage | None:
    """Finds the copy that R would load, or else the first damaged one that it passes over."""
    passed_over = None
    for folder in (f"{library}/{name}" for library in libraries if "/" not in name):
        if view.exists(f"{folder}/DESCRIPTION"):
            package = read_package(view, folder)
            if not package.is_passed_over:
                return package
            passed_over = passed_over or package
        elif not passed_over and view.has_name(folder):
            what = "is missing" if view.find(folder) else "is behind a link that leads nowhere"
            damage = Damage(f"{folder}/DESCRIPTION", what)
            passed_over = RPackage(name, folder, is_passed_over=True, damage=damage)
    return passed_over


def internals_of(view: FileView, folder: str) -> str | None:
    """Reads the mark of the R that compiled a package."""
    try:
        return _internals(read_rds(view, f"{folder}/Meta/features.rds"))
    except (Damaged, NotUnderstood):
        return None


class _Stops(Exception):
    def __init__(self, path: str, what: str) -> None:
        self.damage = Damage(path, what)


def _package(view: FileView, folder: str) -> RPackage:
    name = os.path.basename(folder)
    own = "torchpkg" if name == "torch" else name
    listed = directives(view, folder, r"import\w*")
    has_namespace, has_meta = view.exists(f"{folder}/NAMESPACE"), view.exists(f"{folder}/Meta")
    declared = imports(view, folder)
    package = RPackage(
        name,
        folder,
        version_of(view, folder),
        built_with(view, folder),
        is_bare=not has_meta and not view.exists(f"{folder}/R"),
        has_meta=has_meta,
        imports=tuple(Requirement(n) for n in (listed if has_namespace else declared)),
        declared=tuple(declared),
        libraries=tuple(compiled_code(view, view.real(folder), own)),
    )
    if package.is_bare:
        return package
    try:
        for stage in (_with_description, _with_namespace, _with_code):
            package = stage(view, package)
    except _Stops as stop:
        record = f"{folder}/Meta/package.rds"
        is_passed_over = stop.damage.path == record and view.exists(record)
        return replace(package, damage=stop.damage, is_passed_over=is_passed_over)
    return package


def _record(view: FileView, path: str) -> Vector | None:
    try:
        return vector(read_rds(view, path))
    except Damaged as error:
        raise _Stops(path, str(error)) from None
    except NotUnderstood:
        return None


def _with_description(view: FileView, package: RPackage) -> RPackage:
    path = f"{package.folder}/Meta/package.rds"
    record = _record(view, path) if package.has_meta else None
    if record is None:
        return package
    fields = vector(record.get("DESCRIPTION"))
    if fields.get("Package") != package.name:
        raise _Stops(path, "is that of another package")
    version, versions = fields.get("Version"), _requirements(record.get("Imports"))
    return replace(
        package,
        version=version[:40] if isinstance(version, str) else None,
        built=_version(vector(record.get("Built")).get("R")) or None,
        depends=(*_requirements(record.get("Rdepends2")), *_requirements(record.get("Depends"))),
        imports=_with_versions(package.imports, versions),
        versions=tuple(versions),
    )


def _with_namespace(view: FileView, package: RPackage) -> RPackage:
    folder, path = package.folder, f"{package.folder}/Meta/nsInfo.rds"
    if not view.exists(f"{folder}/NAMESPACE"):
        raise _Stops(f"{folder}/NAMESPACE", "is missing")
    if package.has_meta and view.exists(f"{folder}/libs"):
        features = _record(view, f"{folder}/Meta/features.rds")
        package = replace(package, internals=_internals(features))
    record = _record(view, path) if view.exists(path) else None
    if record is None:
        return package
    real = view.real(folder)
    libraries = [f"{real}/libs/{name}.so" for name in texts(record.get("dynlibs"))]
    exports = [*texts(record.get("exports")), *texts(record.get("exportMethods"))]
    return replace(
        package,
        imports=_with_versions(list(_imports(record)), package.versions),
        exports=None if record.get("exportPatterns") else frozenset(exports),
        libraries=tuple(libraries[: limits.LIST_ENTRIES]),
    )


def _with_code(view: FileView, package: RPackage) -> RPackage:
    folder = package.folder
    stem = f"{folder}/R/{package.name}"
    loader = view.text(stem)
    if not loader and (package.exports or view.exists(f"{stem}.rdb")):
        unread = FORBIDDEN if view.exists(stem) else "is missing"
        raise _Stops(stem, "is empty" if loader == "" else unread)
    for other in (f"{folder}/R/sysdata", f"{folder}/data/Rdata"):
        if view.exists(f"{other}.rdb"):
            _database(view, other)
    database = _database(view, stem) if "lazyLoad(" in (loader or "") else None
    for path in package.libraries:
        if not view.has_name(path):
            raise _Stops(path, "is missing")
    if database is None:
        return package
    try:
        start = r_code.start_up(database)
        is_torch = "torch" in (package.name, *package.declared)
        code = r_code.mentions(database) if is_torch else None
    except Damaged as error:
        raise _Stops(database.path, str(error)) from None
    own = view.glob(f"{view.real(folder)}/libs", f"{package.name}.so")
    libraries = package.libraries or (tuple(own) if start.opens_own_code else ())
    return replace(package, used_at_start=start.packages, code=code, libraries=libraries)


def _database(view: FileView, stem: str) -> Database | None:
    try:
        database = Database(view, stem)
    except Damaged as error:
        raise _Stops(f"{stem}.rdx", str(error)) from None
    except NotUnderstood:
        return None
    found = view.find(database.path)
    size = found.entry.size if found else 0
    if size < database.size:
        cut = f"is cut short, at {size:,} of {database.size:,} bytes"
        raise _Stops(database.path, cut if size else "is empty" if found else "is missing")
    return database


def _imports(record: Vector) -> Iterator[Requirement]:
    for entry in vector(record.get("imports"))[: limits.LIST_ENTRIES]:
        match entry:
            case [str(name), *_]:
                yield Requirement(name)
            case [[str(name)], objects] if "except" not in entry.names:
                yield Requirement(name, objects=tuple(texts(objects)))
            case [[str(name)], *_]:
                yield Requirement(name)
    for key in ("importClasses", "importMethods"):
        for entry in vector(record.get(key))[: limits.LIST_ENTRIES]:
            yield from (Requirement(name) for part in vector(entry)[:1] for name in texts(part))


def _requirements(entries: Any) -> list[Requirement]:
    found = list[Requirement]()
    for entry in map(vector, vector(entries)[: limits.LIST_ENTRIES]):
        comparison, version = "".join(texts(entry.get("op"))), _version(entry.get("version"))
        found += (Requirement(name, comparison, version) for name in texts(entry.get("name"))[:1])
    return found


def _with_versions(
    wanted: Sequence[Requirement], declared: Sequence[Requirement]
) -> tuple[Requirement, ...]:
    """R checks an import against the first entry of its name under Imports."""
    first = {each.name: each for each in reversed(declared)}
    return tuple(replace(first.get(each.name, each), objects=each.objects) for each in wanted)


def _version(value: Any) -> str:
    """R keeps a version as a list that holds its numbers."""
    match value:
        case [[*parts]] if all(isinstance(part, int) for part in parts):
            return dotted(tuple(parts[:8]))
    return ""


def _internals(features: Any) -> str | None:
    return next(iter(texts(vector(features).get("internalsID"))), None)


def _ordered(version: str) -> tuple[int, ...]:
    """R takes 1.0 for the same version as 1.0.0."""
    return (*numbers(version), *[0] * 8)[:8]
