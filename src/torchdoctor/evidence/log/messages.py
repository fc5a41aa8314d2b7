"""The message around a place in a log: its line, with the lines that it was wrapped over."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from torchdoctor.evidence.log.phrases import PREFIX

_REACH = 1000  # bytes of one line, on either side
_LOOK_BACK = 6000
_WRAPPED_LINES = 2  # on either side
_FINDING_LINES = 30  # more than a finding has
_NARROWEST_WRAP = 70
_PREFIX = re.compile(PREFIX)
# What opens a part of torchdoctor's own output in which symptoms are only cited.
_OWN = re.compile(
    rb"\b(?:error|warning|note)\[[\w-]+\]: |  seen as   |^not checked\b|^torchdoctor preflight "
    rb'|^ +"(?:rule|check|symptoms)": |^Seen in logs\b| is asked for by '
)
_IN_INSTALL = re.compile(
    rb"(?<![^\s'\"(\x98])(/[\w./+@~\x80-\xff-]*?)"
    rb"(?:(/(?:lib)?torch)/(?:lib|libs|deps)/|(/(?:site|dist)-packages)/torch)"
)
_PROGRAM = re.compile(
    rb"(?<!\S)(\.{0,2}/[\w./+@~\x80-\xff-]+): (?:error while loading shared|symbol lookup error"
    rb"|\S+: version `|cannot execute: required)"
)


class Line(NamedTuple):
    start: int
    end: int
    prefix: bytes
    body: bytes


class Message(NamedTuple):
    text: bytes  # on one line, without the prefixes of all but its first
    start: int
    end: int


def message_at(log: bytes, start: int, end: int) -> Message:
    lines = [_line_at(log, start)]
    while lines[-1].end < end and (following := _following(log, lines[-1])):
        lines.append(following)
    for _ in range(_WRAPPED_LINES):
        if (above := _preceding(log, lines[0])) and _continues(above, lines[0]):
            lines.insert(0, above)
        if (below := _following(log, lines[-1])) and _continues(lines[-1], below):
            lines.append(below)
    first = (lines[0].prefix + lines[0].body).strip()
    text = b" ".join([first, *(line.body.strip() for line in lines[1:])])
    return Message(text, lines[0].start, lines[-1].end)


def is_own_output(log: bytes, position: int) -> bool:
    """Whether it lies in, or is indented below, a line that torchdoctor wrote."""
    for line in islice(_upwards(log, position), _FINDING_LINES):
        if _OWN.search(line.body):
            return True
        if not line.body.startswith(b"  "):
            break
    return False


def named_install(log: bytes, message: Message) -> str | None:
    """The program or the torch that a message speaks of, or else the traceback above it."""
    if program := _PROGRAM.search(message.text):
        return os.fsdecode(program[1])
    above = log[max(message.start - _LOOK_BACK, 0) : message.start]
    found = _IN_INSTALL.findall(message.text)[:1] or _IN_INSTALL.findall(above)[-1:]
    for folder, tree, site in found:
        return os.fsdecode(folder + (tree or site + b"/torch"))
    return None


def _line_at(log: bytes, position: int) -> Line:
    """A bare CR ends one too: a progress bar draws itself again after it."""
    low, high = max(position - _REACH, 0), min(position + _REACH, len(log))
    start = max(log.rfind(b"\n", low, position), log.rfind(b"\r", low, position), low - 1) + 1
    ends = (log.find(mark, position, high) for mark in (b"\n", b"\r"))
    end = min((found for found in ends if found >= 0), default=high)
    prefix = _PREFIX.match(log, start, end)
    split = prefix.end() if prefix else start
    return Line(start, end, log[start:split], log[split:end])


def _following(log: bytes, line: Line) -> Line | None:
    gap = log[line.end : line.end + 3].lstrip(b"\r")
    return _line_at(log, log.index(b"\n", line.end) + 1) if gap.startswith(b"\n") else None


def _preceding(log: bytes, line: Line) -> Line | None:
    gap = log[max(line.start - 3, 0) : line.start]
    if not gap.endswith(b"\n"):
        return None
    return _line_at(log, line.start - len(gap) + len(gap[:-1].rstrip(b"\r")))


def _upwards(log: bytes, position: int) -> Iterator[Line]:
    """From its own line on, and of its own rank only."""
    line: Line | None = (first := _line_at(log, position))
    while line and position - line.start < _LOOK_BACK:
        if line.prefix == first.prefix:
            yield line
        line = _preceding(log, line)


def _continues(above: Line, line: Line) -> bool:
    """R indents by two what follows a colon, or did not fit."""
    if above.prefix != line.prefix or not re.match(rb"  \S", line.body):
        return False
    is_full = len(above.body) + len(line.body.split()[0]) >= _NARROWEST_WRAP
    return is_full or above.body.rstrip().endswith(b":")
