"""Goes through a job's imports in the order that Python would, and notes what they reach."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torchdoctor.core import limits, memory
from torchdoctor.core.findings import IMPORTS_CHECK, Skipped
from torchdoctor.installs.python.imports.failures import Failures
from torchdoctor.installs.python.imports.finder import Finder, Module
from torchdoctor.installs.python.imports.guards import Catcher, Guard
from torchdoctor.installs.python.imports.sources import Sources
from torchdoctor.installs.python.imports.statements import (
    AddFolder,
    Attempt,
    Block,
    Branch,
    Effect,
    Import,
    Meddling,
    Obscure,
    OpenLibrary,
    SetVariable,
    Use,
)
from torchdoctor.installs.rehearsal import Act
from torchdoctor.installs.sequence import FailedImport, Occasion


class Opened(NamedTuple):
    """A compiled module is loaded, or with no name, a library that the user's own code opens."""

    name: str
    path: str
    occasion: Occasion
    is_global: bool = False


class Imported(NamedTuple):
    """The import of a top-level module or package starts, or has finished."""

    name: str
    module: Module
    occasion: Occasion
    has_finished: bool


Event = Opened | Imported | FailedImport | Skipped


class _Place(NamedTuple):
    """The module whose statements are being followed."""

    name: str
    package: str
    path: str
    is_own: bool


class _Caught(Exception):
    """Unwinds the walk to the handler that ends a failure."""

    def __init__(self, catcher: Catcher, number: int) -> None:
        self.catcher, self.number = catcher, number


class Walk:
    """One run of a job's imports. It goes on after a failure, to meet every fault."""

    def __init__(
        self,
        finder: Finder,
        sources: Sources,
        failures: Failures,
        is_trusted: Callable[[str, str], bool] = lambda *_: False,
    ) -> None:
        """`is_trusted` picks, by name and file, the modules whose source need not be read."""
        self.events: list[Event] = []
        self.acts: list[Act] = []
        self.gaps: list[str] = []
        self.is_trusted = is_trusted
        self.warns = False  # A module that is not found is reported even if code may supply it.
        self._uses: list[tuple[Use, _Place, Guard]] = []
        self._own: set[str] = set()
        self._finder = finder
        self._sources = sources
        self._failures = failures
        self._lost = cache(failures.of_listed)
        self._modules: dict[str, Module | None] = {}
        self._weights: dict[str, list[tuple[int, bool]]] = {}
        self._failed: dict[str, FailedImport] = {}
        self._running: dict[str, None] = {}  # The chain of imports, as an ordered set.
        self._bound: dict[str, set[str]] = {}
        self._reported: set[tuple[str, tuple[int, bool]]] = set()
        self._sought: set[str] = set()
        self._depth = 0
        self._doubt = ""  # Why the rest of the job may go otherwise than its source shows.
        self._last_failure: FailedImport | None = None

    def run(self, title: str, path: str, block: Block, package: str = "") -> None:
        """Follows the statements of the job's own program, which `title` names in messages."""
        self._running[title] = None
        place = _Place(title, package, path, is_own=True)
        _with_room_for_frames(lambda: self._follow(block, place, Guard()))
        self._running.pop(title, None)

    def module(self, name: str) -> Module | None:
        """Gives what the walk has found under a name."""
        return self._modules.get(name)

    def modules(self) -> dict[str, Module]:
        """Gives each module that the walk has imported, by its name."""
        return {name: module for name in self._weights if (module := self._modules[name])}

    def is_expected(self, name: str) -> bool:
        """Tells whether a module has been imported with no guard, and under no open condition."""
        return any(rank >= Guard("likely").weight[0] for rank, _ in self._weights.get(name, ()))

    def _follow(self, block: Block, place: _Place, guard: Guard) -> None:
        if self._depth >= limits.IMPORT_DEPTH:
            return self._give_up(f"the imports go deeper than {limits.IMPORT_DEPTH} levels")
        self._depth += 1
        try:
            for statement in block:
                if self._uses and isinstance(statement, Import):
                    self._weigh_uses(statement, guard)
                if self._doubt and guard.certainty == "certain":
                    guard = guard.lowered("unknown", self._doubt)
                if isinstance(statement, Import):
                    self._import(statement, place, guard)
                elif isinstance(statement, Attempt):
                    self._attempt(statement, place, guard)
                elif isinstance(statement, Branch):
                    self._branch(statement, place, guard)
                else:
                    self._take_effect(statement, place, guard)
        finally:
            self._depth -= 1
        return None

    def _attempt(self, attempt: Attempt, place: _Place, guard: Guard) -> None:
        catcher = Catcher(attempt, place.name)
        try:
            self._follow(attempt.body, place, guard.within(catcher))
        except _Caught as caught:
            if caught.catcher is not catcher:
                raise
            if body := attempt.handlers[caught.number].body:
                trigger = f"{place.name} falls back on it, as it does here"
                self._follow(body, place, guard.lowered("likely", trigger))
        else:
            if attempt.otherwise:
                trigger = f"the import that {place.name} tries before it succeeds"
                self._follow(attempt.otherwise, place, guard.lowered("possible", trigger))

    def _branch(self, branch: Branch, place: _Place, guard: Guard) -> None:
        # A library has far more of these than any job takes, so only the user's are followed.
        if not (branch.is_expected or place.is_own):
            return None
        where = _line_of(branch.line, place)
        event = f"the function at {where} is called"
        trigger = event if branch.is_function else f"the job goes into the block at {where}"
        trigger = branch.trigger or trigger
        if branch.is_expected:
            return self._follow(branch.body, place, guard.lowered("likely", trigger))
        try:
            self._follow(branch.body, place, guard.lowered("possible", trigger, is_undecided=True))
        except _Caught:  # The branch may not be taken, and then the statements after it run.
            return None

    def _take_effect(self, effect: Effect, place: _Place, guard: Guard) -> None:
        match effect:
            case AddFolder(folder, is_first):
                self._add_folder(folder, is_first)
                self._repeat(
                    Act("first-folder" if is_first else "last-folder", folder), place, guard
                )
            case OpenLibrary(path, is_global):
                self.events.append(Opened("", path, guard.load_occasion(*self._chain()), is_global))
                self._repeat(Act("open-global" if is_global else "open", path), place, guard)
            case SetVariable(name, value):
                self._repeat(Act("variable", name, (value,)), place, guard)
            case Use():
                self._uses.append((effect, place, guard))
            case Meddling(line, what):
                self.acts.append(Act("doubt", f"{_line_of(line, place)} {what}"))
            case Obscure():
                self._obscure(effect, place, guard)

    def _repeat(self, act: Act, place: _Place, guard: Guard) -> None:
        """Has a trial repeat an effect. One that the job may not have is also a doubt."""
        if guard.certainty != "certain" or guard.is_undecided:
            name = os.path.basename(place.path) or place.name
            self.acts.append(Act("doubt", f"{name} may set up {act.name} for itself"))
        self.acts.append(act._replace(need=guard.need))

    def _obscure(self, obscure: Obscure, place: _Place, guard: Guard) -> None:
        reason = f"{_line_of(obscure.line, place)} {obscure.what}" if obscure.line else obscure.what
        self.events.append(Skipped(IMPORTS_CHECK, reason))
        self._failures.suppliers.append(reason)
        if obscure.is_import and guard.is_undecided:
            return
        self.acts.append(Act("doubt", reason))
        if not obscure.only_supplies:
            self._doubt = self._doubt or reason
        if obscure.is_import or not obscure.line:
            self.gaps.append(reason)

    def _weigh_uses(self, following: Import, guard: Guard) -> None:
        """Reads what the calls so far do, which matters only where a new import comes after."""
        if guard.is_undecided or (following.module in self._weights and not following.names):
            return
        from torchdoctor.installs.python.imports.callees import reach_of

        uses, self._uses = self._uses, []
        for use, place, own_guard in {each[0].name: each for each in uses}.values():
            top = use.name.partition(".")[0] or place.package.partition(".")[0]
            names = [] if use.text else [n for n in self._weights if n.partition(".")[0] == top]
            # What torch opens is modelled, and a call of its `load_library` is read as such.
            modules = [self._modules[name] for name in names if top != "torch"]
            texts = [self._sources.text(m.path) for m in modules if m and m.kind == "source"]
            is_own = bool(use.text) or not self._own.isdisjoint(names)
            reach = reach_of(use.name.rpartition(".")[2], texts or [use.text], is_own)
            if reach == "loading":
                what = f"uses {use.name}, which changes paths or opens libraries"
                self._obscure(Obscure(use.line, what), place, own_guard)
            elif reach:
                what = f"uses {use.name}, which may change files or variables"
                self._take_effect(Meddling(use.line, what), place, own_guard)

    def _import(self, statement: Import, place: _Place, guard: Guard) -> None:
        name = statement.module
        if name.startswith(".") and not (name := _absolute(name, place.package)):
            return
        if place.is_own and self._doubt and name not in self._weights and not guard.is_undecided:
            self.gaps.append(self._doubt)
        handler = guard.handling_module if place.is_own else None
        try:
            module = self._load(name, place, guard)
            if module and statement.names and module.folders:
                self._load_listed(statement.names, name, module, place, guard)
            if module and statement.names and name not in self._running:
                self._fail(
                    self._failures.of_names(name, module, statement.names, place.path), guard
                )
        except _Caught:  # The walk goes on into the handler, whose acts a trial then repeats.
            handler = None
            raise
        finally:
            if place.is_own:
                handles = f"{handler} handles a failed import of {name} itself" if handler else ""
                self.acts += (
                    act._replace(need=guard.need, handler=handles)
                    for act in self._real_imports(name, statement.names)
                )
        if place.name == place.package:
            self._bound.setdefault(place.name, set()).update(statement.bound)

    def _real_imports(self, name: str, names: tuple[str, ...]) -> Iterator[Act]:
        """Leaves out the user's own source, which may do real work as soon as it is imported."""
        module = self._modules.get(name)
        if name not in self._own and not (module and module.kind == "namespace" and names):
            yield Act("import", name, names)
            return
        for inner in (f"{name}.{last}" for last in names):
            is_lost = any(inner == failed for failed, _ in self._reported)
            if (inner in self._weights or is_lost) and inner not in self._own:
                yield Act("import", inner)

    def _load_listed(
        self, names: tuple[str, ...], package: str, module: Module, place: _Place, guard: Guard
    ) -> None:
        """Imports those names of `from package import names` that are its submodules."""
        bound = self._bound.get(package, ())
        for last in names:
            name = f"{package}.{last}"
            if name not in self._weights and (last in bound or last == "*"):
                continue
            if self._found(name, module):
                if name in self._weights or not self._defines(package, module, last):
                    self._load(name, place, guard)
            elif lost := self._lost(name, module):
                self._fail(None if self._defines(package, module, last) else lost, guard)

    def _defines(self, package: str, module: Module, name: str) -> bool:
        """Tells whether a package's own code gives a value to the name of one of its modules."""
        if module.kind != "source" or package in self._running:
            return False
        return name in self._sources.definitions(module.path)

    def _found(self, name: str, parent: Module | None) -> Module | None:
        if name not in self._modules:
            self._modules[name] = self._finder.find(name, parent)
        return self._modules[name]

    def _load(self, name: str, place: _Place, guard: Guard) -> Module | None:
        """Imports a dotted name, parents first. It gives None where that fails or is unknown."""
        if self._is_settled(name, guard):
            return self._modules[name]
        module, parts = None, name.split(".", limits.IMPORT_DEPTH)
        for length in range(1, len(parts) + 1):
            name, parent = ".".join(parts[:length]), module
            if parent and not parent.folders:  # Such a module makes its own, as os makes os.path.
                return None
            module = self._found(name, parent)
            if module is None and parent is None and not guard.catcher_of(ModuleNotFoundError):
                module = self._bundled(name)
            if module is None:
                self._fail(self._failures.of_absent(name, parent, place.path), guard)
                return None
            if not self._is_settled(name, guard):
                self._execute(name, module, guard)
        return module

    def _bundled(self, name: str) -> Module | None:
        """Finds a module in the folder that an imported package puts on sys.path for it."""
        if name not in self._sought and (folder := self._failures.bundling_folder(name)):
            self._add_folder(folder, is_first=False)
        self._sought.add(name)
        return self._found(name, None)

    def _add_folder(self, folder: str, is_first: bool) -> None:
        self._finder.add(folder, is_first)
        self._modules = {name: self._modules[name] for name in self._weights}

    def _is_settled(self, name: str, guard: Guard) -> bool:
        """Tells whether following a module again here could show nothing new."""
        if name not in self._weights:
            return False
        if guard.weight in self._weights[name] and name not in self._failed:
            return True
        rank, is_fatal = guard.weight
        if name in self._failed and not is_fatal:
            self._unwind(self._failed[name], guard)
        return name in self._running or any(
            rank <= earlier and is_fatal <= was_fatal for earlier, was_fatal in self._weights[name]
        )

    def _execute(self, name: str, module: Module, guard: Guard) -> None:
        if len(self._weights) >= limits.MODULES:
            return self._give_up(f"the job imports more than {limits.MODULES:,} modules")
        memory.check()
        self._weights.setdefault(name, []).append(guard.weight)
        self._failed.pop(name, None)
        self._running[name] = None
        try:
            if "." in name:
                self._run_module(name, module, guard)
            else:
                occasion = guard.load_occasion(*self._chain())
                self.events.append(Imported(name, module, occasion, has_finished=False))
                self._run_module(name, module, guard)
                self._load_namesake(name, module, guard)
                self.events.append(Imported(name, module, occasion, has_finished=True))
        except _Caught:
            if self._last_failure and not guard.is_undecided:
                self._failed[name] = self._last_failure
            raise
        finally:
            del self._running[name]
        return None

    def _load_namesake(self, package: str, module: Module, guard: Guard) -> None:
        """A package such as cv2 wraps a compiled module of its name, which a function loads."""
        name = f"{package}.{package}"
        found = self._found(name, module) if module.folders and name not in self._weights else None
        if found and found.kind == "compiled":
            self._execute(
                name, found, guard.lowered("likely", f"{package} loads it, as it seems to")
            )

    def _run_module(self, name: str, module: Module, guard: Guard) -> None:
        if module.kind == "compiled":
            occasion = guard.load_occasion(*self._chain())
            self.events.append(Opened(name, module.path, occasion))
        elif module.kind == "bytecode":
            self.events.append(Skipped(IMPORTS_CHECK, f"{module.path} comes without its source"))
        elif module.kind == "namespace":
            # One that has lost its __init__.py is imported all the same, with nothing in it.
            use = guard if name == "torch" else guard.lowered("likely", f"the job uses {name}")
            self._fail(self._failures.of_namespace(name, module), use)
        elif module.kind == "source" and not self.is_trusted(name, module.path):
            source = self._sources.read(module.path, name.partition(".")[0] == "torch")
            if source is None:
                return self._fail(self._failures.of_unreadable(name, module), guard)
            self._own.update([name] if source.is_own else [])
            package = name if module.folders else name.rpartition(".")[0]
            self._follow(source.block, _Place(name, package, module.path, source.is_own), guard)
        return None

    def _fail(self, failure: FailedImport | None, guard: Guard) -> None:
        if failure is None:
            return
        self._unwind(failure, guard)
        if (key := (failure.module, guard.weight)) in self._reported:
            return
        self._reported.add(key)
        failure = self._failures.explained(failure)
        if not (doubt := self._failures.doubt(failure, self._running_modules())):
            self.events.append(replace(failure, occasion=guard.occasion(*self._chain())))
        elif self._failures.is_worth_saying(failure) and guard.certainty != "possible":
            self.gaps.append(doubt)
            occasion = guard.lowered("unknown", doubt).occasion(*self._chain())
            skipped = Skipped(IMPORTS_CHECK, f"{failure.module} was not found; {doubt}")
            self.events.append(replace(failure, occasion=occasion) if self.warns else skipped)

    def _chain(self) -> tuple[tuple[str, ...], str]:
        """Gives the modules that are running, and the first of them that is not the user's."""
        chain = tuple(filter(None, self._running))
        others = (name for name in chain if name in self._weights and name not in self._own)
        return chain, next(others, "")

    def _unwind(self, failure: FailedImport, guard: Guard) -> None:
        if found := guard.catcher_of(failure.error):
            self._last_failure = failure
            raise _Caught(*found)

    def _running_modules(self) -> list[Module]:
        return [module for name in self._running if (module := self._modules.get(name))]

    def _give_up(self, reason: str) -> None:
        if not self._doubt:
            self.events.append(Skipped(IMPORTS_CHECK, reason))
            self.acts.append(Act("doubt", reason))
            self.gaps.append(reason)
        self._doubt = self._doubt or reason


def _with_room_for_frames(work: Callable[[], None]) -> None:
    """Has the frames of a deep recursion lie in one piece of memory.

    CPython maps and unmaps 16 kB whenever a call crosses the end of a piece, which came to a tenth
    of a large job's time. A frame that claims 256 kB gets a piece with as much again to spare.
    """
    work()


_with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=1 << 15)


def _line_of(line: int, place: _Place) -> str:
    return f"line {line} of {os.path.basename(place.path) or place.name}"


def _absolute(relative: str, package: str) -> str:
    """Resolves a relative name. One that leads above its top package gives an empty text."""
    name = relative.lstrip(".")
    base, *dropped = package.rsplit(".", len(relative) - len(name) - 1)
    if not package or len(dropped) < len(relative) - len(name) - 1:
        return ""
    return f"{base}.{name}" if name else base
