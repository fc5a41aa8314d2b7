"""Compares what the journals say with what is there now."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from torchdoctor.core.values import frozen
from torchdoctor.repair.store.digests import Method, method_for
from torchdoctor.repair.store.journal import Entry, Journals, read_journal
from torchdoctor.repair.store.layout import Store, stores_above
from torchdoctor.repair.store.state import ABSENT, State, release_stamp, state_of


@frozen
class Trace:
    """The past of one path. Each of its entries is in exactly one of the three groups."""

    path: str
    now: State
    chain: tuple[Entry, ...]  # lead back from `now`, newest first
    reverted: tuple[Entry, ...]  # their original is back already, as after a reinstall
    lost: tuple[Entry, ...]  # something else replaced what they wrote
    reinstalled: bool


def load(stores: Iterable[Store]) -> dict[Store, list[Entry]]:
    """The journals of `stores`, and of those inside them that speak of the same folders."""
    journals: dict[Store, list[Entry]] = {}
    queue, above = list(stores), cache(_readable_above)
    while queue:
        store = queue.pop()
        if store not in journals:
            journals[store] = read_journal(store)
            for folder in {os.path.dirname(entry.step.path) for entry in journals[store]}:
                queue += above(folder)
    return journals


def load_around(stores: Iterable[Store], paths: Iterable[str]) -> dict[Store, list[Entry]]:
    """The journals of `stores`, and the others that may speak of `paths`."""
    folders = {os.path.dirname(path) for path in paths}
    return load({*stores, *(store for folder in folders for store in _readable_above(folder))})


def methods(journals: Journals) -> Callable[[str], Method]:
    """How to digest a path. One method for all of its past lets its states be compared."""
    by_path = _by_path(entry for own in journals.values() for entry in own)

    def method_of(path: str) -> Method:
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        return _method_of(by_path.get(path, ())) or method_for(size)

    return method_of


def trace(entries: Iterable[Entry], *, quick: bool = False) -> list[Trace]:
    """`quick` trusts a file's size and age. Never overwrite anything on its word."""
    by_path = _by_path(entries)
    now = {
        path: state_of(path, _method_of(own) or "sha256", own[0].step.after if quick else ABSENT)
        for path, own in by_path.items()
    }
    stamp = cache(release_stamp)

    def is_other_release(entry: Entry) -> bool:
        wheel_is_gone = entry.record is not None and not os.path.lexists(entry.record)
        return wheel_is_gone or entry.stamp not in ("", stamp(entry.root))

    return [
        _follow(path, now[path], own, [entry for entry in own if is_other_release(entry)])
        for path, own in by_path.items()
    ]


def refreshed(own: Sequence[Entry], traces: Iterable[Trace]) -> list[Entry]:
    """A journal without what is reverted, and with what is lost marked as stale."""
    reverted, lost = set[Entry](), set[Entry]()
    for past in traces:
        reverted.update(past.reverted)
        lost.update(past.lost)
    return [replace(e, stale=True) if e in lost else e for e in own if e not in reverted]


def backup_bytes(entries: Iterable[Entry]) -> int:
    return sum(entry.step.before.size for entry in entries)


def _follow(path: str, now: State, entries: list[Entry], outdated: list[Entry]) -> Trace:
    # By content, not by time: the clocks of two nodes need not agree.
    # A digest proves that a file is ours. That a name is still free, or a link, proves nothing.
    doubtful = {entry for entry in outdated if entry.step.after.kind != "file"}
    writers: dict[State, list[Entry]] = {}
    for entry in reversed(entries):
        if entry not in doubtful:
            writers.setdefault(entry.step.after, []).append(entry)
    chain, state = [], now
    while writers.get(state):
        chain.append(writers[state].pop())  # the newest
        state = chain[-1].step.before
    rest = _except(entries, chain)
    reverted = _starting_from([now, *(entry.step.before for entry in chain)], rest)
    return Trace(path, now, tuple(chain), reverted, _except(rest, reverted), bool(outdated))


def _starting_from(states: list[State], entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """The entries that began in one of `states`, or where another of them ended."""
    starts: dict[State, list[Entry]] = {}
    for entry in entries:
        starts.setdefault(entry.step.before, []).append(entry)
    found: list[Entry] = []
    while states:
        following = starts.pop(states.pop(), [])
        found += following
        states += (entry.step.after for entry in following)
    return tuple(found)


def _except(entries: Iterable[Entry], others: Iterable[Entry]) -> tuple[Entry, ...]:
    unwanted = set(others)
    return tuple(entry for entry in entries if entry not in unwanted)


def _by_path(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Newest first."""
    by_path: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.run, reverse=True):
        by_path.setdefault(entry.step.path, []).append(entry)
    return by_path


def _method_of(entries: Iterable[Entry]) -> Method | None:
    states = (state for entry in entries for state in (entry.step.after, entry.step.before))
    return next((state.method for state in states if state.kind == "file"), None)


def _readable_above(folder: str) -> list[Store]:
    return [store for store in stores_above(folder) if os.access(store.journal, os.R_OK)]
