"""Says why an import fails before anything is loaded, and whether that can be known for sure."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from torchdoctor.fs.view import FileView
from torchdoctor.installs.model import ImportSystem
from torchdoctor.installs.python.builds import has_variants
from torchdoctor.installs.python.imports.finder import Finder, Module
from torchdoctor.installs.python.imports.sources import Sources
from torchdoctor.installs.sequence import FailedImport
from torchdoctor.packages.records import Records

# These are compiled only once an import has failed.
_CHANGES_THE_PATH = (
    rb"s(?:ys\.path(?:\.(?:insert|append|extend)\(|(?:\[[^\]\n]{0,80}\])? *\+?=[^=])|itedir\()"
)
_MAKES_MODULES = rb"sys\.m(?:eta_path|odules(?:\[[^\]\n]{0,200}\] *=[^=]|\.[su]))"
_MAKES_NAMES = rb"import +\*|\ndef __getattr__|sys\.modules\[__name__\]"


class Failures:
    """Looks into the imports that find nothing, by what installers have recorded."""

    def __init__(
        self,
        view: FileView,
        system: ImportSystem,
        finder: Finder,
        sources: Sources,
        records: Records,
    ) -> None:
        # Each entry says how modules may appear that no folder shows.
        self.suppliers = [f"{hook} runs code that may supply it" for hook in system.unknown_hooks]
        self._view = view
        self._finder = finder
        self._sources = sources
        self._records = records
        self._searched: set[str] = set()
        self._tricky: dict[str, tuple[bool, bool]] = {}

    def of_absent(self, name: str, parent: Module | None, importer: str) -> FailedImport:
        """Describes the import of a module that is not there. Its cause is looked up later."""
        folders = parent.folders if parent else tuple(self._finder.path)
        return FailedImport("absent", name, importer=importer, folders=folders)

    def of_listed(self, name: str, parent: Module) -> FailedImport | None:
        """Tells whether a name in `from package import name` is a module that has gone."""
        last = name.rpartition(".")[2]
        if self._has_builds(name, parent.folders):
            return self.of_absent(name, parent, "")
        if other := next(self._finder.other_builds(name, parent.folders), None):
            return FailedImport("other-python", name, other, error=ImportError)
        lost = self._records.module_in(parent.folders[0], last)
        return FailedImport("lost", name, lost, error=ImportError) if lost else None

    def of_namespace(self, name: str, module: Module) -> FailedImport | None:
        """Tells whether a folder passes for a namespace package because it lost its __init__.py."""
        lost = self._records.lost_init(module.path)
        return FailedImport("lost", name, lost, error=AttributeError) if lost else None

    def of_unreadable(self, name: str, module: Module) -> FailedImport:
        """Describes the import of a file that this user may not read."""
        return FailedImport("unreadable", name, module.path, error=PermissionError)

    def of_names(
        self, name: str, module: Module, names: Sequence[str], importer: str
    ) -> FailedImport | None:
        """Tells whether `from name import names` asks for what only another release has."""
        if module.kind == "namespace" and (lost := self.of_namespace(name, module)):
            missing = (each for each in names if not self._finder.find(f"{name}.{each}", module))
            return replace(lost, error=ImportError) if next(missing, "*") != "*" else None
        if module.kind != "source" or self._sources.is_standard(module.path):
            return None
        if f"/{name.partition('.')[0]}/" in importer:
            return None
        if not self._records.unmet_pin(importer, module.path):
            return None
        text = self._sources.text(module.path)
        for wanted in [] if re.search(_MAKES_NAMES, text) else names:
            is_there = re.search(rb"\b%s\b" % re.escape(os.fsencode(wanted)), text)
            if wanted != "*" and not (is_there or self._finder.find(f"{name}.{wanted}", module)):
                return FailedImport("too-old", name, module.path, importer, wanted, ImportError)
        return None

    def explained(self, failure: FailedImport) -> FailedImport:
        """Finds the cause of an absence, where an installer's record or a file's name shows it."""
        if failure.cause != "absent":
            return failure
        last = failure.module.rpartition(".")[2]
        if other := next(self._finder.other_builds(failure.module, failure.folders), None):
            return replace(failure, cause="other-python", path=other)
        places = (f"{folder}/{last}" for folder in failure.folders)
        lost = next(filter(None, map(self._records.module_at, places)), None)
        return replace(failure, cause="lost", path=lost) if lost else failure

    def is_worth_saying(self, failure: FailedImport) -> bool:
        """Tells whether a doubt is news. Libraries often import modules that they make."""
        return "." not in failure.module or not self._sources.is_installed(failure.importer)

    def _has_builds(self, name: str, folders: Sequence[str]) -> bool:
        """Tells whether a package has builds of a module, among which its own hook chooses."""
        package, _, last = name.rpartition(".")
        beside = (self._view.names_starting(folder, f"{last}.") for folder in folders)
        return bool(package) and any(map(has_variants, beside))

    def doubt(self, failure: FailedImport, running: Sequence[Module]) -> str | None:
        """Says how a module that no folder holds may be imported all the same, if it may."""
        if self._has_builds(failure.module, failure.folders):
            return None
        if failure.cause != "absent":
            return None
        parent, _, last = failure.module.rpartition(".")
        if parent:
            return self._made_by_package(failure, parent)
        if self.suppliers or self._finder.unread_archives:
            unread = (f"{path} could not be read" for path in self._finder.unread_archives)
            return next(iter([*self.suppliers, *unread]))
        homes = tuple(f"{folder}/" for module in running for folder in module.folders[:1])
        quoted = re.compile(
            rb"sys\.modules\W{1,2}\w*\W?['\"]%s['\"]" % re.escape(os.fsencode(last))
        )
        own = {module.path for module in running}
        for path, (changes_the_path, makes_modules) in self._tricks().items():
            is_near = path.startswith(homes) or path in own
            if changes_the_path and is_near:
                return f"{path} changes sys.path"
            text = self._sources.text(path) if makes_modules else b""
            if quoted.search(text) or (is_near and b"meta_path" in text):
                return f"{path} makes modules as it runs"
        return None

    def bundling_folder(self, name: str) -> str | None:
        """Finds a top-level module inside a package that has been seen to change sys.path."""
        # That is nearly always done by an __init__.py, and those are still in memory.
        for ending in ("/__init__.py", ""):
            changers = (path for path, (changes, _) in self._tricks(ending).items() if changes)
            folders = (f for f in map(os.path.dirname, changers) if not f.endswith("-packages"))
            patterns = (f"*/{name}/__init__.py", f"*/{name}.py", f"*/{name}/*/__init__.py")
            for folder, pattern in product(folders, patterns):
                for path in self._view.glob(folder, pattern):
                    return path.rsplit("/", pattern.count("/"))[0]
        return None

    def _tricks(self, ending: str = "") -> dict[str, tuple[bool, bool]]:
        """Finds the installed modules read so far that change sys.path, or that make modules."""
        for path in self._sources.paths():
            if path.endswith(ending) and path not in self._searched and self._may_supply(path):
                self._searched.add(path)
                text = self._sources.text(path, keep=False)
                found = (
                    bool(re.search(_CHANGES_THE_PATH, text)),
                    bool(re.search(_MAKES_MODULES, text)),
                )
                self._tricky |= {path: found} if any(found) else {}
        return self._tricky

    def _may_supply(self, path: str) -> bool:
        """The user's own modules have been read exactly, and Python's own supply nothing."""
        return self._sources.is_installed(path) and not self._sources.is_standard(path)

    def _made_by_package(self, failure: FailedImport, parent: str) -> str | None:
        if self._records.pin_for(failure.importer, failure.module):
            return None
        depth = parent.count(".")
        tops = tuple(f"{folder.rsplit('/', depth)[0]}/" for folder in failure.folders)
        for path in (path for path in self._sources.paths() if path.startswith(tops)):
            if re.search(_MAKES_MODULES, text := self._sources.text(path)) or b"__path__" in text:
                return f"{path} makes modules as it runs"
        compiled = (path for top in tops for path in self._view.glob(top, "*.so"))
        return next((f"{path} may make it as it loads" for path in compiled), None)
