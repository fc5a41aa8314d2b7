"""The two JSON files of a store: the journal of finished runs, and the plan of one under way.

Anyone who can write to the install can write these, so every field is checked on the way in.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import decode_text
from torchdoctor.core.text import command
from torchdoctor.repair.store import STORE_NAME
from torchdoctor.repair.store.digests import Method
from torchdoctor.repair.store.layout import Store, require_plain_folder
from torchdoctor.repair.store.state import ABSENT, State

FORMAT = 2
MAX_BYTES = 256 << 20
T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """One path going from one state to another. In memory, paths are absolute."""

    path: str
    number: int  # names its backup within the run
    before: State
    after: State


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Plan:
    run: str
    command: str
    peers: tuple[Store, ...]  # the other stores of the same run
    steps: tuple[Step, ...]


Journals = Mapping[Store, Sequence[Entry]]


def read_journal(store: Store, path: str | None = None) -> list[Entry]:
    def parse(document: Any) -> list[Entry]:
        return [_entry(store, item) for item in _field(document, "changes", list)]

    entries = _read(store, path or store.journal, parse) or []
    for run in {entry.run for entry in entries}:
        require_plain_folder(store.backups(run))
    return entries


def read_plan(store: Store, path: str) -> Plan | None:
    def parse(document: Any) -> Plan:
        peers = [store.absolute(_text(peer)) for peer in _field(document, "peers", list)]
        return Plan(
            _run(document),
            _command(document),
            tuple(Store(os.path.realpath(peer)) for peer in peers),
            tuple(_step(store, item) for item in _field(document, "steps", list)),
        )

    return _read(store, path, parse)


def encode_journal(store: Store, entries: Sequence[Entry]) -> bytes:
    changes = [
        _step_fields(store, entry.step)
        | {"run": entry.run, "command": entry.command, "root": store.relative(entry.root)}
        | ({"stamp": entry.stamp} if entry.stamp else {})
        | ({"record": store.relative(entry.record)} if entry.record else {})
        | ({"stale": True} if entry.stale else {})
        for entry in entries
    ]
    return _encode(changes=changes)


def encode_plan(store: Store, plan: Plan) -> bytes:
    return _encode(
        run=plan.run,
        command=plan.command,
        peers=[store.relative(peer.home) for peer in plan.peers],
        steps=[_step_fields(store, step) for step in plan.steps],
    )


def _encode(**fields: object) -> bytes:
    return json.dumps({"format": FORMAT, **fields}, indent=1).encode("ascii") + b"\n"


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


def _read(store: Store, path: str, parse: Callable[[Any], T]) -> T | None:
    try:
        if os.path.lexists(path) and (os.path.islink(path) or not os.path.isfile(path)):
            raise ValueError("it is not a regular file")
        with open(path, "rb") as file:
            document = json.loads(decode_text(file.read(MAX_BYTES)))
        version = _field(document, "format", int)
        if version > FORMAT:
            raise TorchDoctorError(
                f"{path} is in format {version}, and this torchdoctor reads up to format {FORMAT}",
                "A newer release wrote it. Run the command with that release.",
            )
        if version < 1:
            raise ValueError(f"there is no format {version}")
        return parse(document)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise TorchDoctorError(
            f"{path} is damaged: {error}",
            "Restore it from a backup of yours if you can.",
            f"To keep the files as they are, with no undo: {command('rm', '-r', store.folder)}",
        ) from error


def _entry(store: Store, item: Any) -> Entry:
    step = _step(store, item)
    return Entry(
        store,
        step,
        _run(item),
        _command(item),
        store.home if item.get("root") == "." else _path(store, item, "root"),
        _field(item, "stamp", str, ""),
        _path(store, item, "record") if "record" in item else None,
        _field(item, "stale", bool, False),
    )


def _step(store: Store, item: Any) -> Step:
    path, number = _path(store, item, "path"), _field(item, "number", int)
    return Step(path, number, _state(item, "before"), _state(item, "after"))


def _state(step: Any, name: str) -> State:
    if step.get(name, "") is None:
        return ABSENT
    item = _field(step, name, dict)
    if "link" in item:
        owner, group = _field(item, "owner", int, -1), _field(item, "group", int, -1)
        if not (-1 <= owner < 2**32 and -1 <= group < 2**32):
            raise ValueError("a link has an impossible owner")
        return State("link", target=_text(item["link"]), owner=owner, group=group)
    method: Method = "crc32s" if "crc32s" in item else "sha256"
    size, digest = _field(item, "size", int), _field(item, method, str)
    return State("file", size, digest, method, modified=_field(item, "modified", int, 0))


def _path(store: Store, item: Any, name: str) -> str:
    path = _text(_field(item, name, str))
    if any(part in ("", ".", "..", STORE_NAME) for part in path.split("/")):
        raise ValueError(f"the path {path} is not a plain one below {store.home}")
    return store.absolute(path)


def _run(item: Any) -> str:
    return _word(item, "run", r"[0-9A-Za-z][0-9A-Za-z.-]{0,63}")


def _command(item: Any) -> str:
    return _word(item, "command", r"[a-z -]{1,32}")


def _word(item: Any, name: str, pattern: str) -> str:
    word = _field(item, name, str)
    if not re.fullmatch(pattern, word):
        raise ValueError(f'"{name}" is not a name that torchdoctor would write')
    return word


def _text(value: object) -> str:
    if not isinstance(value, str) or not value or b"\0" in os.fsencode(value):
        raise ValueError("a path is empty or not text")
    return value


def _field(item: Any, name: str, kind: type[T], default: T | None = None) -> T:
    value = item.get(name, default) if isinstance(item, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f'"{name}" is missing or of the wrong type')
    return value
