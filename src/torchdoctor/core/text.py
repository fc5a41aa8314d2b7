"""Small helpers for sentences and commands that people read or paste."""

import os
import re
import shlex
from collections.abc import Sequence

# Controls, line separators, marks that reorder text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text that cannot act on a terminal or start a line of its own."""
    return _UNPRINTABLE.sub(lambda match: _escaped(match.group()), text)


def quote(word: str) -> str:
    """One shell word."""
    if _UNPRINTABLE.search(word):
        return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
    return shlex.quote(word)


def command(*words: str) -> str:
    return " ".join(map(quote, words))


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(items: Sequence[str], limit: int = 4) -> str:
    """As in "a, b and c", or "a, b, c, d and 7 more"."""
    shown = (
        list(items) if len(items) <= limit + 1 else [*items[:limit], f"{len(items) - limit} more"]
    )
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def size(byte_count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if byte_count >= scale:
            return f"{byte_count / scale:.{1 if byte_count < 10 * scale else 0}f} {unit}"
    return count(byte_count, "byte")


def _escaped(character: str) -> str:
    try:
        data = os.fsencode(character)
    except UnicodeEncodeError:
        data = character.encode("utf-8", "surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in data)
