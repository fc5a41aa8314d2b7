"""The link map reuses what is loaded, searches for the rest, and walks dependencies."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from torchdoctor.core import limits, memory
from torchdoctor.loader.candidates import DefectKind, Effect, fatal, judge_mapping
from torchdoctor.loader.faults import BadFile, Fault, NotFound
from torchdoctor.loader.objects import Attempt, LoadedObject, Lookup, RequestKind, Reuse
from torchdoctor.loader.search import LibrarySearch, origin_folder
from torchdoctor.loader.settings import ProcessSettings

_T = TypeVar("_T")


class LinkMap:
    """The link map is the loader's list of mapped objects.

    Unlike the loader, the model goes on after a failure, so that one pass meets every independent
    fault.
    """

    def __init__(
        self,
        settings: ProcessSettings,
        program: LoadedObject,
        loader: LoadedObject,
        refusal: Callable[[LoadedObject], Fault | None],
    ) -> None:
        """`refusal` is asked about each newly mapped object, and may return a fault."""
        self._settings = settings
        self._store = settings.system.store
        self._refusal = refusal
        self.search = LibrarySearch(settings, program)
        self.objects: list[LoadedObject] = []
        self.started = False
        # The lookups and faults are those of the present load only.
        self.lookups: list[Lookup] = []
        self.faults: list[Fault] = []
        self._at_first_failure: dict[LoadedObject, set[str]] | None = None
        self._attempts = 0
        self._is_reordered = False
        self._expanded: set[LoadedObject] = set()
        self._by_name: dict[str, LoadedObject] = {}
        self._by_name_or_soname: dict[str, LoadedObject] = {}
        self._by_identity: dict[object, LoadedObject] = {}
        self.set_order([program, loader])

    def begin(self) -> None:
        """A new load starts with no lookups and no faults."""
        self.lookups, self.faults, self._at_first_failure = [], [], None

    def roll_back(self, kept: set[LoadedObject]) -> None:
        """A failed load is undone, leaving only the objects in `kept`.

        The names and order that it gave to those objects before its first failure outlive it.
        """
        state = self._at_first_failure or {loaded: loaded.names for loaded in self.objects}
        for loaded, names in state.items():
            loaded.names = names
        self.set_order([loaded for loaded in state if loaded in kept])

    def set_order(self, objects: list[LoadedObject]) -> None:
        """The list is replaced and indexed afresh, as the first object of a name wins."""
        self.objects = list(objects)
        for index in (self._by_name, self._by_name_or_soname, self._by_identity):
            index.clear()
        for loaded in objects:
            self._index(loaded)

    def named(self, name: str) -> LoadedObject | None:
        """An object has the names it was opened or asked for under. A SONAME is not enough."""
        return self._by_name.get(name)

    def request(self, requester: LoadedObject, name: str, kind: RequestKind) -> Lookup:
        """A loaded object answers the name if it can, or else the library is searched for.

        The lookup and any fault are recorded for the present load.
        """
        memory.check()
        lookup = self._reuse(requester, name, kind) or self._find(requester, name, kind)
        self.lookups.append(lookup)
        if not lookup.reused:
            self._record(_fault_of(lookup))
            self._record(self._refusal(lookup.found) if lookup.found else None)
        return lookup

    def walk(self, roots: list[LoadedObject]) -> list[LoadedObject]:
        """The walk maps all that `roots` depend on, and returns the order of symbol lookup."""
        order, listed, done = list(roots), set(roots), set()
        position = 0
        while position < len(order):
            current = order[position]
            if current in done:
                position += 1
                continue
            done.add(current)
            for lookup in self._dependency_lookups(current):
                found = lookup.found
                if found is None:
                    continue
                if lookup.kind == "needed":
                    if found not in listed:
                        order.append(found)
                elif found in done and order.index(found) > order.index(current):
                    reason = "is in a cycle of filters, which the loader follows until it crashes"
                    self._record(BadFile(current.path, fatal(DefectKind.DAMAGED, reason)))
                elif found not in listed or order.index(found) > order.index(current):
                    # A filtee goes in front of its filter, and is expanded next.
                    order = _moved_before(order, found, current)
                    self.set_order(_moved_before(self.objects, found, current))
                    self._is_reordered = True
                listed.add(found)
        return order

    def _dependency_lookups(self, requester: LoadedObject) -> Iterator[Lookup]:
        if requester in self._expanded:
            # The loader asks again on every walk. Once a filter has reordered the list, another
            # object may answer.
            for old in requester.lookups:
                again = self._is_reordered if old.found else old.kind == "auxiliary"
                lookup = self._reuse(requester, old.name, old.kind) if again else old
                yield lookup or self.request(requester, old.name, old.kind)
            return
        self._expanded.add(requester)
        for name, kind in self.while_affordable(requester, requester.elf.linkage.dependencies):
            if self._settings.secure and self._settings.has_token(name):
                reason = f"needs {name}, and a setuid program may not use such tokens"
                self._record(BadFile(requester.path, fatal(DefectKind.EXCLUDED, reason)))
                continue
            lookup = self.request(requester, self._settings.expand(name, requester.origin), kind)
            requester.lookups.append(lookup)
            yield lookup

    def while_affordable(self, requester: LoadedObject, requests: Iterable[_T]) -> Iterator[_T]:
        """The requests stop, with a fault, once they have tried too many paths.

        Many names and many folders multiply, and every attempt is kept.
        """
        start = self._attempts
        for request in requests:
            if self._attempts - start > limits.ATTEMPTS:
                reason = f"makes the loader try more than {limits.ATTEMPTS:,} paths"
                self._record(BadFile(requester.path, fatal(DefectKind.DAMAGED, reason)))
                return
            yield request

    def _record(self, fault: Fault | None) -> None:
        if fault:
            self.faults.append(fault)
            if fault.fatal and self._at_first_failure is None:
                self._at_first_failure = {loaded: set(loaded.names) for loaded in self.objects}

    def _reuse(self, requester: LoadedObject, name: str, kind: RequestKind) -> Lookup | None:
        loaded = self._by_name_or_soname.get(name)
        if loaded is None:
            return None
        reuse: Reuse = "name" if name in loaded.names else "soname"
        loaded.names.add(name)
        self._by_name[name] = loaded
        return Lookup(requester, name, kind, (), loaded, reuse)

    def _find(self, requester: LoadedObject, name: str, kind: RequestKind) -> Lookup:
        setuid_only = kind == "preload" and self._settings.secure and "/" not in name
        attempts = self.search.find(requester, name, setuid_only)
        self._attempts += len(attempts) + sum(len(attempt.path) for attempt in attempts) // 512
        if self._attempts > limits.KEPT_ATTEMPTS:
            attempts = [*filter(_met_something, attempts[:-1]), attempts[-1]]
        last = attempts[-1]
        if last.defect is None:
            if loaded := self._by_identity.get(self._store.view.stat(last.path).identity):
                loaded.names.add(name)
                self._index(loaded)
                return Lookup(requester, name, kind, tuple(attempts), loaded, "inode")
            defect = judge_mapping(last.path, self._settings, by_dlopen=self.started)
            last = attempts[-1] = replace(last, defect=defect)
        is_usable = last.defect is None or last.defect.effect is Effect.RISK
        found = self._add(requester, name, kind, last) if is_usable else None
        return Lookup(requester, name, kind, tuple(attempts), found)

    def _add(
        self, requester: LoadedObject, name: str, kind: RequestKind, attempt: Attempt
    ) -> LoadedObject:
        loaded = LoadedObject(
            path=attempt.path,
            name=name,
            place=attempt.place,
            file=self._store.view.stat(attempt.path),
            elf=self._store.open(attempt.path),
            origin=origin_folder(attempt.path, self._store.view.cwd),
            parent=None if kind == "dlopen" else requester,
            names={name, attempt.path},
        )
        self.objects.append(loaded)
        self._index(loaded)
        return loaded

    def _index(self, loaded: LoadedObject) -> None:
        for name in loaded.names:
            self._by_name.setdefault(name, loaded)
            self._by_name_or_soname.setdefault(name, loaded)
        if loaded.elf.linkage.soname is not None:
            self._by_name_or_soname.setdefault(loaded.elf.linkage.soname, loaded)
        # The kernel maps the program and the loader, so the loader never learns their inodes.
        if loaded.place.via not in ("program", "interpreter"):
            self._by_identity[loaded.file.identity] = loaded


def _met_something(attempt: Attempt) -> bool:
    return attempt.defect is None or attempt.defect.kind is not DefectKind.ABSENT


def _fault_of(lookup: Lookup) -> Fault | None:
    last = lookup.attempts[-1]
    if last.defect is None:
        return None
    # The loader catches its own errors for auxiliaries and preloads, but cannot catch a crash.
    is_optional = lookup.kind in ("auxiliary", "preload") and not last.defect.crashes_loader
    if last.defect.effect is Effect.RISK:
        return BadFile(last.path, last.defect, lookup, fatal=False)
    if is_optional and lookup.kind == "auxiliary":
        return None
    if last.defect.effect is Effect.FATAL:
        return BadFile(last.path, last.defect, lookup, fatal=not is_optional)
    return NotFound(lookup, fatal=not is_optional)


def _moved_before(
    items: list[LoadedObject], moved: LoadedObject, anchor: LoadedObject
) -> list[LoadedObject]:
    others = [item for item in items if item is not moved]
    at = others.index(anchor)
    return [*others[:at], moved, *others[at:]]
