"""Matches a phrase as a log may spell it, coloured or wrapped, and finds the message around it."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice, takewhile
from typing import NamedTuple

# srun --label, torchrun and knitr put these labels before each line.
_LABELS = (rb" {0,6}\d{1,7}:", rb"\[[a-z]{1,9}\d{1,7}\]:", rb"#[>#]")
PREFIX = b"".join(rb"(?:%b(?: |(?! )))?" % label for label in _LABELS)
_GAP = rb"(?:(?:[ \t]|\xc2?\xa0){1,40}|[ \t]{0,40}\r{0,2}\n%b[ \t]{0,40})" % PREFIX
# A quote may be one of R's curly ones, even after any wrong conversion.
_QUOTE = rb"(?:['`\"]|\?{1,3}|[\x80-\xff]{1,9}|<U\+201[89CD]>|\\u201[89cd]|(?:<[0-9a-f]{2}>){3})"
_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[@-~]|\(B|\][^\a\x1b\r\n]{0,2000}(?:\a|\x1b\\))"  # Colours, links.
)
_LETTERS = bytes(range(65, 91)) + bytes(range(97, 123))
_ONLY_LETTERS = bytes(byte if byte in _LETTERS else 32 for byte in range(256))
_LINE_ENDS = bytes.maketrans(b"\r", b"\n")
_VARYING = b"\x000123456789" + bytes(range(128, 256))

_REACH = 1000  # Bytes of one line, on either side.
LOOK_BACK = 6000  # Bytes above a message in which its traceback is sought.
_WRAPPED_LINES = 2  # Lines on either side of a match.
_FINDING_LINES = 30  # More lines than a finding has.
_NARROWEST_WRAP = 70
_PREFIX = re.compile(PREFIX)
# These open the parts of torchdoctor's own output in which symptoms are only cited.
_OWN = re.compile(
    rb"\b(?:error|warning|note)\[[\w-]+\]: |  seen as   |^not checked\b|^torchdoctor preflight "
    rb'|^ +"(?:rule|check|symptoms)": |^Seen in logs\b| is asked for by '
)


def encoded(text: str) -> bytes:
    """Encodes text as UTF-8, and restores any bytes that were not valid in it."""
    return text.encode(errors="surrogateescape")


def plain(data: bytes) -> bytes:
    """Strips NULs and escape sequences from a log, and keeps every newline."""
    return _ESCAPE.sub(b"", data.replace(b"\0", b""))


def possible_in(data: bytes, phrases: Iterable[str]) -> set[str]:
    """Gives the phrases that have all of their words in `data`, which is nearly always none.

    Without its numbers a log says the same few things again and again. So a hundred searches of
    its distinct words cost less than a few searches of the log itself.
    """
    lines = set(data.translate(_LINE_ENDS, _VARYING).split(b"\n"))
    words = b" ".join(set(plain(b"\n".join(lines)).translate(_ONLY_LETTERS).split()))
    alphabet = bytes(letter for letter in _LETTERS if letter in words)

    @cache
    def has(word: bytes) -> bool:
        return not word.translate(None, alphabet) and word in words

    return {phrase for phrase in phrases if all(map(has, _words(phrase)))}


@cache
def pattern(text: str) -> re.Pattern[bytes]:
    """Compiles a phrase so that it matches with any kind of quotes, and wrapped at any space."""
    parts = re.split("(\\s+|['`\"\u2018\u2019\u201c\u201d])", text.strip())
    return re.compile(
        b"".join(
            re.escape(encoded(part)) if n % 2 == 0 else _GAP if part.isspace() else _QUOTE
            for n, part in enumerate(parts)
        )
    )


class _LogLine(NamedTuple):
    start: int
    end: int
    prefix: bytes
    body: bytes


class Message(NamedTuple):
    """One message of a log lies between these offsets, and may take several lines there."""

    text: bytes  # The message on one line, without the prefixes of all but its first.
    start: int
    end: int


def message_at(log: bytes, start: int, end: int) -> Message:
    """Gives the whole message around a match, with the lines that it was wrapped over."""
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
    """Tells whether a position lies in, or is indented below, a line that torchdoctor wrote."""
    for line in islice(_upwards(log, position), _FINDING_LINES):
        if _OWN.search(line.body):
            return True
        if not line.body.startswith(b"  "):
            break
    return False


def traceback_above(log: bytes, position: int) -> bytes:
    """Gives the indented lines directly above a position, which are the frames of an exception."""
    above = islice(_upwards(log, position), 1, None)
    frames = [line.body for line in takewhile(lambda line: line.body.startswith(b"  "), above)]
    return b"\n".join(reversed(frames))


@cache
def _words(text: str) -> list[bytes]:
    return sorted(encoded(text).translate(_ONLY_LETTERS).split(), key=len, reverse=True)


def _line_at(log: bytes, position: int) -> _LogLine:
    """Gives the line around a position. A bare CR ends a line too, as in a progress bar."""
    low, high = max(position - _REACH, 0), min(position + _REACH, len(log))
    start = max(log.rfind(b"\n", low, position), log.rfind(b"\r", low, position), low - 1) + 1
    ends = (log.find(mark, position, high) for mark in (b"\n", b"\r"))
    end = min((found for found in ends if found >= 0), default=high)
    prefix = _PREFIX.match(log, start, end)
    split = prefix.end() if prefix else start
    return _LogLine(start, end, log[start:split], log[split:end])


def _following(log: bytes, line: _LogLine) -> _LogLine | None:
    gap = log[line.end : line.end + 3].lstrip(b"\r")
    return _line_at(log, log.index(b"\n", line.end) + 1) if gap.startswith(b"\n") else None


def _preceding(log: bytes, line: _LogLine) -> _LogLine | None:
    gap = log[max(line.start - 3, 0) : line.start]
    if not gap.endswith(b"\n"):
        return None
    return _line_at(log, line.start - len(gap) + len(gap[:-1].rstrip(b"\r")))


def _upwards(log: bytes, position: int) -> Iterator[_LogLine]:
    """Yields the line at a position and those above it that have the same rank's prefix."""
    line: _LogLine | None = (first := _line_at(log, position))
    while line and position - line.start < LOOK_BACK:
        if line.prefix == first.prefix:
            yield line
        line = _preceding(log, line)


def _continues(above: _LogLine, line: _LogLine) -> bool:
    """Tells whether a line continues the one above, as R indents by two after a colon or a wrap."""
    if above.prefix != line.prefix or not re.match(rb"  \S", line.body):
        return False
    is_full = len(above.body) + len(line.body.split()[0]) >= _NARROWEST_WRAP
    return is_full or above.body.rstrip().endswith(b":")
