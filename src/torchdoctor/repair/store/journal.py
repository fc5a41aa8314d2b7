"""The two JSON files of a store: the journal of finished runs, and the plan of one under way."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchdoctor.core.values import frozen
from torchdoctor.repair.store import STORE_NAME
from torchdoctor.repair.store.digests import Method
from torchdoctor.repair.store.documents import as_path, encode, field, integer, read, word
from torchdoctor.repair.store.layout import Store, real_path, require_plain_folder
from torchdoctor.repair.store.state import ABSENT, State

_RUN = r"[0-9A-Za-z][0-9A-Za-z.-]{0,63}"
_COMMAND = r"[a-z -]{1,32}"
_DIGEST = r"[0-9a-f]{64}"
_COUNTS, _OWNERS, _TIMES = range(2**63), range(-1, 2**32 - 1), range(-(2**94), 2**94)


@frozen
class Step:
    """One path going from one state to another. In memory, paths are absolute."""

    path: str
    number: int  # names its backup within the run
    before: State
    after: State


@frozen
class Entry:
    """A step of a finished run."""

    store: Store
    step: Step
    run: str  # starts with the time, so that runs sort by age
    command: str
    root: str  # the install or folder that the run was for
    stamp: str = ""  # of the release that was installed there
    record: str | None = None  # the wheel's RECORD that lists the path
    stale: bool = False  # the path had been replaced by the time of a later run

    @property
    def backup(self) -> str | None:
        if self.step.before.kind != "file":
            return None
        return f"{self.store.backups(self.run)}/{self.step.number}.bak"


@frozen
class Plan:
    run: str
    command: str
    peers: tuple[Store, ...]  # the other stores of the same run
    steps: tuple[Step, ...]


Journals = Mapping[Store, Sequence[Entry]]


def read_journal(store: Store, path: str | None = None) -> list[Entry]:
    def parse(document: Any) -> list[Entry]:
        return [_entry(store, item) for item in field(document, "changes", list)]

    entries = read(store, path or store.journal, parse) or []
    for run in {entry.run for entry in entries}:
        require_plain_folder(store.backups(run))
    return entries


def read_plan(store: Store, path: str) -> Plan | None:
    def parse(document: Any) -> Plan:
        peers = [store.absolute(as_path(peer)) for peer in field(document, "peers", list)]
        return Plan(
            word(document, "run", _RUN),
            word(document, "command", _COMMAND),
            tuple(Store(real_path(peer)) for peer in peers),
            tuple(_step(store, item) for item in field(document, "steps", list)),
        )

    return read(store, path, parse)


def encode_journal(store: Store, entries: Sequence[Entry]) -> bytes:
    changes = [
        _step_fields(store, entry.step)
        | {"run": entry.run, "command": entry.command, "root": store.relative(entry.root)}
        | ({"stamp": entry.stamp} if entry.stamp else {})
        | ({"record": store.relative(entry.record)} if entry.record else {})
        | ({"stale": True} if entry.stale else {})
        for entry in entries
    ]
    return encode(store, changes=changes)


def encode_plan(store: Store, plan: Plan) -> bytes:
    return encode(
        store,
        run=plan.run,
        command=plan.command,
        peers=[store.relative(peer.home) for peer in plan.peers],
        steps=[_step_fields(store, step) for step in plan.steps],
    )


def _step_fields(store: Store, step: Step) -> dict[str, object]:
    return {
        "path": store.relative(step.path),
        "number": step.number,
        "before": _state_fields(step.before),
        "after": _state_fields(step.after),
    }


def _state_fields(state: State) -> dict[str, object] | None:
    if state.kind == "link":
        return {"link": state.target, "owner": state.owner, "group": state.group}
    if state.kind == "file":
        return {state.method: state.digest, "size": state.size, "modified": state.modified}
    return None


def _entry(store: Store, item: Any) -> Entry:
    return Entry(
        store,
        _step(store, item),
        word(item, "run", _RUN),
        word(item, "command", _COMMAND),
        store.home if item.get("root") == "." else _path(store, item, "root"),
        word(item, "stamp", f"({_DIGEST})?", ""),
        _path(store, item, "record") if "record" in item else None,
        field(item, "stale", bool, False),
    )


def _step(store: Store, item: Any) -> Step:
    path, number = _path(store, item, "path"), integer(item, "number", _COUNTS)
    before, after = _state(item, "before"), _state(item, "after")
    if before == after:
        raise ValueError(f"the change to {path} changes nothing")
    return Step(path, number, before, after)


def _state(step: Any, name: str) -> State:
    if step.get(name, "") is None:
        return ABSENT
    item = field(step, name, dict)
    if "link" in item:
        owner, group = integer(item, "owner", _OWNERS, -1), integer(item, "group", _OWNERS, -1)
        return State("link", target=as_path(item["link"]), owner=owner, group=group)
    method: Method = "crc32s" if "crc32s" in item else "sha256"
    size, digest = integer(item, "size", _COUNTS), word(item, method, _DIGEST)
    return State("file", size, digest, method, modified=integer(item, "modified", _TIMES, 0))


def _path(store: Store, item: Any, name: str) -> str:
    path = as_path(field(item, name, str))
    if any(part in ("", ".", "..", STORE_NAME) for part in path.split("/")):
        raise ValueError(f"the path {path} is not a plain one below {store.home}")
    return store.absolute(path)
