"""Maps objects: reuses what is loaded, searches for the rest, and walks dependencies."""

from dataclasses import replace

from torchdoctor.loader.candidates import judge_mapping
from torchdoctor.loader.defects import Effect, Kind, fatal
from torchdoctor.loader.faults import BadFile, Fault, NotFound
from torchdoctor.loader.objects import Attempt, LoadedObject, Lookup, RequestKind, Reuse
from torchdoctor.loader.search import Search, origin_of
from torchdoctor.loader.settings import Settings


class LinkMap:
    """Goes on after a failure, so that one pass meets every independent fault."""

    def __init__(self, settings: Settings, program: LoadedObject, loader: LoadedObject) -> None:
        self._settings = settings
        self._store = settings.system.store
        self.search = Search(settings, program)
        self.objects = [program, loader]
        self.started = False
        self._lookups_made: list[Lookup] = []
        self._expanded: set[LoadedObject] = set()
        self._by_name: dict[str, LoadedObject] = {}
        self._by_identity: dict[object, LoadedObject] = {}
        self.restore(self.objects)

    def restore(self, objects: list[LoadedObject]) -> None:
        self.objects = list(objects)
        self._by_name.clear()
        self._by_identity.clear()
        for loaded in objects:
            self._index(loaded)

    def named(self, name: str) -> LoadedObject | None:
        """The object that was opened or asked for under a name. A SONAME alone is not enough."""
        loaded = self._by_name.get(name)
        return loaded if loaded and name in loaded.names else None

    def request(
        self, requester: LoadedObject, name: str, kind: RequestKind, faults: list[Fault]
    ) -> Lookup:
        lookup = self._answer(requester, name, kind)
        self._lookups_made.append(lookup)
        faults += filter(None, [None if lookup.reused else _fault_of(lookup)])
        return lookup

    def take_lookups(self) -> tuple[Lookup, ...]:
        """The requests since the last call."""
        made, self._lookups_made = self._lookups_made, []
        return tuple(made)

    def _answer(self, requester: LoadedObject, name: str, kind: RequestKind) -> Lookup:
        if loaded := self._by_name.get(name):
            reuse: Reuse = "name" if name in loaded.names else "soname"
            loaded.names.add(name)
            return Lookup(requester, name, kind, (), loaded, reuse)
        setuid_only = kind == "preload" and self._settings.secure and "/" not in name
        attempts = self.search.find(requester, name, setuid_only)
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

    def walk(self, roots: list[LoadedObject], faults: list[Fault]) -> list[LoadedObject]:
        """Maps all that `roots` depend on, and returns the order in which symbols are sought."""
        order, listed, done = list(roots), set(roots), set()
        position = 0
        while position < len(order):
            current = order[position]
            if current in done:
                position += 1
                continue
            done.add(current)
            for lookup in self._lookups(current, faults):
                found = lookup.found
                if found is None:
                    continue
                if lookup.kind == "needed":
                    if found not in listed:
                        order.append(found)
                elif found not in listed or order.index(found) > order.index(current):
                    # A filtee goes in front of its filter, and is expanded next.
                    _move_before(order, found, current)
                    _move_before(self.objects, found, current)
                listed.add(found)
        return order

    def _lookups(self, requester: LoadedObject, faults: list[Fault]) -> list[Lookup]:
        if requester not in self._expanded:
            self._expanded.add(requester)
            for name, kind in requester.elf.linkage.dependencies:
                if self._settings.secure and self._settings.has_token(name):
                    reason = f"needs {name}, and a setuid program may not use such tokens"
                    faults.append(BadFile(requester.path, fatal(Kind.EXCLUDED, reason)))
                    continue
                expanded = self._settings.expand(name, requester.origin)
                requester.lookups.append(self.request(requester, expanded, kind, faults))
        return requester.lookups

    def _add(
        self, requester: LoadedObject, name: str, kind: RequestKind, attempt: Attempt
    ) -> LoadedObject:
        loaded = LoadedObject(
            path=attempt.path,
            name=name,
            place=attempt.place,
            file=self._store.view.stat(attempt.path),
            elf=self._store.open(attempt.path),
            origin=origin_of(attempt.path, self._store.view.cwd),
            parent=None if kind == "dlopen" else requester,
            names={name, attempt.path},
        )
        self.objects.append(loaded)
        self._index(loaded)
        return loaded

    def _index(self, loaded: LoadedObject) -> None:
        for name in (*loaded.names, loaded.elf.linkage.soname):
            if name is not None:
                self._by_name.setdefault(name, loaded)
        # The kernel maps the program and the loader, so the loader never learns their inodes.
        if loaded.place.via not in ("program", "interpreter"):
            self._by_identity[loaded.file.identity] = loaded


def _fault_of(lookup: Lookup) -> Fault | None:
    last = lookup.attempts[-1]
    if last.defect is None:
        return None
    # The loader catches its own errors for these two kinds, but it cannot catch a crash.
    is_optional = lookup.kind in ("auxiliary", "preload") and last.defect.loader_says != "Bus error"
    if last.defect.effect is Effect.RISK:
        return BadFile(last.path, last.defect, lookup, fatal=False)
    if is_optional and lookup.kind == "auxiliary":
        return None
    if last.defect.effect is Effect.FATAL:
        return BadFile(last.path, last.defect, lookup, fatal=not is_optional)
    return NotFound(lookup, fatal=not is_optional)


def _move_before(items: list[LoadedObject], moved: LoadedObject, anchor: LoadedObject) -> None:
    if moved in items:
        items.remove(moved)
    items.insert(items.index(anchor), moved)
