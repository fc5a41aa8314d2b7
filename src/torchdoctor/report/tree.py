"""The load tree of a process: drawn, as ldd's lines, or as a Graphviz graph."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torchdoctor.checks.wording import place_name
from torchdoctor.core import limits
from torchdoctor.core.text import printable
from torchdoctor.installs.model import Session, Step
from torchdoctor.loader.defects import Effect
from torchdoctor.loader.faults import BadFile, BadInterpreter
from torchdoctor.loader.objects import LoadedObject, Lookup
from torchdoctor.report.terminal import wants_colour

if TYPE_CHECKING:
    from rich.tree import Tree

_NO_ADDRESS = f"(0x{0:016x})"
_UNWRAPPED = 1 << 16
_LONGEST_DOT_TEXT = 1000  # Graphviz refuses a string of 16 kB, and escapes take room
_REUSED_FOR = {"soname": "its SONAME", "name": "that name", "inode": "the same file"}


def is_resolved(session: Session) -> bool:
    needed = (lookup for step, lookup in session.lookups() if step.role != "late")
    is_whole = not session.start_fault and not session.absences
    return is_whole and all(
        lookup.found or lookup.kind in ("auxiliary", "preload") for lookup in needed
    )


def print_trees(sessions: Sequence[Session]) -> None:
    from rich.console import Console

    console = Console(width=_UNWRAPPED, color_system="auto" if wants_colour(sys.stdout) else None)
    for session in sessions:
        for root in _trees(session):
            console.print(root)


def _trees(session: Session) -> list["Tree"]:
    """The program's, and a further one for each branch that is too deep to draw."""
    from rich.text import Text
    from rich.tree import Tree

    def label(*spans: tuple[str, str]) -> Text:
        return Text.assemble(*((printable(text), style) for text, style in spans))

    roots = [Tree(label((session.host.path if session.host else session.target, "bold")))]
    top = (roots[0], 0)
    places = {session.process.program: top} if session.process else {}  # a node and its depth
    for problem in _start_problems(session):
        roots[0].add(label((problem, "red")))
    repeats: dict[LoadedObject, list[str]] = {}
    for step, lookup in session.lookups():
        if lookup.found in places and lookup.kind != "dlopen":
            repeats.setdefault(lookup.requester, []).append(lookup.name)
            continue
        parent, depth = places.get(lookup.requester, top)
        if depth == limits.DRAWN_DEPTH:
            parent.add(label(("continued below", "dim")))
            roots.append(Tree(label((lookup.requester.path, "bold"), (", continued", "dim"))))
            parent, depth = places[lookup.requester] = roots[-1], 0
        node = parent.add(label(*_spans(step, lookup)))
        if lookup.found:
            places.setdefault(lookup.found, (node, depth + 1))
    for requester, names in repeats.items():
        places.get(requester, top)[0].add(label((f"already loaded: {', '.join(names)}", "dim")))
    return roots


def ldd_lines(sessions: Sequence[Session]) -> Iterator[str]:
    """Addresses are chosen at run time, so they are shown as zero."""
    for session in sessions:
        if len(sessions) > 1:
            yield f"{printable(session.target)}:"
        seen: set[object] = {session.process.program} if session.process else set()
        lines = list(_start_problems(session))
        for step, lookup in session.lookups():
            found = lookup.found
            if step.role == "late" or (found or lookup.name) in seen:
                continue
            seen.add(found or lookup.name)
            if found is None:
                lines.append(f"{lookup.name} => not found")
            elif found.place.via in ("interpreter", "path") and "/" in found.path:
                lines.append(f"{found.path} {_NO_ADDRESS}")
            else:
                lines.append(f"{lookup.name} => {found.path} {_NO_ADDRESS}")
        yield from (f"\t{printable(line)}" for line in lines or ["statically linked"])


def dot_lines(sessions: Sequence[Session]) -> Iterator[str]:
    yield "digraph loads {"
    yield "  rankdir=LR; node [shape=box];"
    statements: dict[str, None] = {}
    for session in sessions:
        for loaded in session.all_objects:
            statements[f"{_quoted(loaded.path)} [label={_quoted(loaded.file_name)}]"] = None
        for _, lookup in session.lookups():
            end = _quoted(lookup.found.path if lookup.found else f"not found: {lookup.name}")
            if lookup.found is None:
                statements[f"{end} [color=red, fontcolor=red]"] = None
            how = "" if lookup.reused or not lookup.found else lookup.found.place.via
            style = "dashed" if lookup.kind == "dlopen" else "solid"
            edge = f"{_quoted(lookup.requester.path)} -> {end}"
            statements[f"{edge} [label={_quoted(how)}, style={style}]"] = None
    yield from (f"  {statement};" for statement in statements)
    yield "}"


def how_found(lookup: Lookup) -> str:
    if lookup.reused:
        return f"already loaded, with {_REUSED_FOR[lookup.reused]}"
    if lookup.found is None:
        return "not found"
    return place_name(lookup.found.place, lookup.requester)


def occasion(step: Step, lookup: Lookup) -> str:
    """Why a request is made, where it is not an ordinary dependency."""
    if lookup.kind != "dlopen":
        return "" if lookup.kind == "needed" else lookup.kind
    return f"dlopen {step.label}" if step.role == "late" else "dlopen"


def _spans(step: Step, lookup: Lookup) -> list[tuple[str, str]]:
    if lookup.found is None:
        spans = [(lookup.name, "bold red"), (f" => {_failure(lookup)}", "red")]
    elif lookup.found.path == lookup.name:
        spans = [(lookup.name, "bold")]
    else:
        spans = [(lookup.name, "bold"), (f" => {lookup.found.path}", "")]
    if notes := _notes(step, lookup):
        spans.append((f" [{', '.join(notes)}]", "cyan"))
    return spans


def _failure(lookup: Lookup) -> str:
    for last in lookup.attempts[-1:]:
        if last.defect and last.defect.effect is Effect.FATAL:
            return f"{last.path} {last.defect.reason}"
    return "not found"


def _notes(step: Step, lookup: Lookup) -> list[str]:
    if lookup.found and lookup.found.place.via == "interpreter":
        return ["the loader"]
    notes = [occasion(step, lookup)]
    was_searched_for = "/" not in lookup.name
    if lookup.found and (was_searched_for or lookup.reused):
        notes.append(how_found(lookup))
    return list(filter(None, notes))


def _start_problems(session: Session) -> Iterator[str]:
    fault = session.start_fault
    if isinstance(fault, BadInterpreter):
        yield f"{fault.interpreter} => not found"
    elif isinstance(fault, BadFile):
        yield f"{fault.path} {fault.defect.reason}"
    elif fault:
        yield "a glibc build, on a musl host"
    yield from (f"{absence.path} => not found" for absence in session.absences)
    if session.process is None:
        yield from (item.reason for item in session.skipped)


def _quoted(text: str) -> str:
    if len(text) > _LONGEST_DOT_TEXT:
        text = f"{text[: _LONGEST_DOT_TEXT // 2]}...{text[-_LONGEST_DOT_TEXT // 2 :]}"
    escaped = printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'
