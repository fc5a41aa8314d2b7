"""Damage that suits a file's structure: to a binary's fields, a text's words or JSON's values."""

import json
import re
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

Mutation = Callable[[bytes, Random], bytes]
MAX_BYTES = 1 << 19

_EDGES = [0, 1, 2, *((1 << bits) + step for bits in (7, 8, 12, 16, 31, 32, 63) for step in (-1, 0))]
_WORDS = [
    *(b"", b"\0", b"\xff", b"\r\n", b"\n", b" ", b"\\", b'"', b"'", b"\x1b[2J", b"\xef\xbb\xbf"),
    *(b"/", b"../", b"*", b"*/", b"[", b"]", b"[z-a]", b"{", b"}", b"(", b"${", b"$ORIGIN", b"%s"),
    *(b"-1", b"0", b"9" * 5000, "\N{SUPERSCRIPT TWO}".encode(), b"true", b"[]", b"{}", b'""'),
]
_STRINGS = [
    *(b"", b" ", b"0", b"1.", b".", b"1.2.3", b"9" * 4000, "\N{SUPERSCRIPT TWO}".encode(), b"-x"),
    *(b"/", b"*", b"**", b"[", b"[z-a]", b"{name}", b"{0}", b"..", rb"\u0000", rb"\u001b[2J"),
]
_VALUES = [
    *(None, True, 0, -1, 1 << 64, -(10**400), 10**400, 1.5, float("nan"), [], {}, [None], [[]]),
    *({"": None}, "", " ", "\0", "\ud800", "\udcff", "\x1b[2J", "/", "9" * 5000, "a/" * 3000),
]


def set_field(data: bytes, random: Random) -> bytes:
    """A count, an offset or a size becomes an extreme one, or is a little off."""
    width = random.choice([1, 2, 4, 4, 8, 8])
    at = _busy_place(data, random) // width * width
    old = int.from_bytes(data[at : at + width], "little")
    near = old + random.choice([-1, 1]) * random.choice([1, 4, 8, 24])
    new = random.choice([random.choice(_EDGES), near, -1, random.randint(0, len(data))])
    return data[:at] + (new % (1 << 8 * width)).to_bytes(width, "little") + data[at + width :]


def copy_field(data: bytes, random: Random) -> bytes:
    """Makes one table overlap another, or a chain point back at itself."""
    width = random.choice([4, 8, 16])
    source, at = (_busy_place(data, random) // width * width for _ in range(2))
    return data[:at] + data[source : source + width] + data[at + width :]


def cut(data: bytes, random: Random) -> bytes:
    return data[: _busy_place(data, random)]


def replace_word(data: bytes, random: Random) -> bytes:
    words = re.findall(rb"\w+|\W", data[: 1 << 16]) or [b""]
    words[random.randrange(len(words))] = random.choice(random.choice([_WORDS, _WORDS, words]))
    return b"".join(words) + data[1 << 16 :]


def replace_string(data: bytes, random: Random) -> bytes:
    """Leaves TOML or Python well formed, so that the value gets to where it is used."""
    if not (strings := list(re.finditer(rb"""(?<== )\[?["']([^"'\n]*)""", data[: 1 << 16]))):
        return replace_word(data, random)
    start, end = random.choice(strings).span(1)
    return data[:start] + random.choice(_STRINGS) + data[end:]


def repeat(data: bytes, random: Random) -> bytes:
    """Shows up recursion, and any work that grows faster than the input."""
    at = _busy_place(data, random)
    piece = data[at : at + random.choice([1, 1, 2, 3, 5, 8, 20])] or b"a"
    if random.random() < 0.3:
        piece = random.choice(data.splitlines(keepends=True) or [piece])
        at = max(data.find(piece), 0)
    times = min(random.choice([2, 2, 3, 40, 40, 1500, 100_000]), MAX_BYTES // 2 // len(piece))
    return data[:at] + piece * times + data[at:]


def replace_value(data: bytes, random: Random) -> bytes:
    """In JSON, a value is dropped or gets another type. Other text has a word replaced."""
    try:
        root = [json.loads(data)]
        places = list(_places(root))
    except (ValueError, RecursionError):
        return replace_word(data, random)
    holder, key = random.choice(places)
    if random.random() < 0.15 and holder is not root:
        del holder[key]
    else:
        holder[key] = random.choice(_VALUES)
    return json.dumps(root[0]).encode()


def suited_to(data: bytes) -> list[Mutation]:
    if data.count(0) > len(data) // 50:
        return [*[set_field] * 8, *[copy_field] * 3, cut]
    if data.startswith((b"{", b"[{")):
        return [*[replace_value] * 10, replace_word, repeat]
    return [*[replace_word] * 3, *[replace_string] * 3, *[repeat] * 3, cut]


def mutated(data: bytes, random: Random) -> bytes:
    return random.choice(suited_to(data))(data, random)[:MAX_BYTES]


def _busy_place(data: bytes, random: Random) -> int:
    """Most of a small binary is padding."""
    for _ in range(50):
        at = random.randint(0, len(data))
        if any(data[max(at - 8, 0) : at + 8]):
            break
    return at


def _places(holder: Any) -> Iterator[tuple[Any, Any]]:
    # The first few items of a list stand for the rest.
    for key in list(holder) if isinstance(holder, dict) else range(min(len(holder), 3)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
