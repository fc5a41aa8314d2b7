"""Reads what R has serialised in an installed package: .rds files, and its database of code.

The format is that of R's src/main/serialize.c. Only what describes a package, and the source of a
function, is given a value. Nothing is ever evaluated.
"""

import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from torchdoctor.fs.view import FileView

_MOST_BYTES = 4 << 20  # One object, once it is unpacked. torch's index has half a megabyte.
FORBIDDEN = "may not be read by this user"
_MOST_FETCHED = 4 << 20  # All that is read of one database, past which its code is not known.
_MOST_VALUES = 1 << 17
_DEEPEST = 100

_SYMBOL, _PAIRS, _CLOSURE, _ENVIRONMENT, _PROMISE, _CALL, _SPECIAL, _BUILTIN, _TEXT = range(1, 10)
_LOGICALS, _INTEGERS, _REALS, _COMPLEXES, _TEXTS, _DOTS = 10, 13, 14, 15, 16, 17
_LIST, _EXPRESSIONS, _BYTECODE, _BYTES, _S4 = 19, 20, 21, 24, 25
_ALTERNATIVE, _PAIRS_WITH_ATTRIBUTES, _CALL_WITH_ATTRIBUTES = 238, 239, 240
_SHARED_AGAIN, _SHARED, _REFERENCE = 243, 244, 255
_NAMED_ENVIRONMENTS = (247, 248, 249)
_CONSTANTS = (241, 242, 250, 251, 252, 253, 254)  # NULL, and R's own environments and markers.
_CELLS = (_PAIRS, _CALL, _CLOSURE, _PROMISE, _DOTS)
_COMPILED_CELLS = (_PAIRS, _CALL, _PAIRS_WITH_ATTRIBUTES, _CALL_WITH_ATTRIBUTES)
_WIDTHS = {_REALS: 8, _COMPLEXES: 16, _BYTES: 1}
_HAS_ATTRIBUTES, _HAS_TAG = 1 << 9, 1 << 10
_OTHER_FORMATS = (b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"A\n", b"B\n")
# The end of the flags of a text that is marked as ASCII or UTF-8, and its length if that is short.
_WORD = re.compile(rb"\x09(?:(?<=\0\x04\0\x09)|(?<=\0\0\x80\x09))\0\0\0(.)", re.S)
_INTEGER, _TWO_INTEGERS = struct.Struct(">i"), struct.Struct(">ii")


class Damaged(Exception):
    """R could not read it either. The text says what is wrong, as a predicate."""


class NotUnderstood(Exception):
    """It may well be sound, but it is in a form or of a size that is not read here."""


class Symbol(str):
    """A name in R code, as opposed to a string."""


class Vector(list[Any]):
    """A list, or a vector of strings or integers."""

    names: Sequence[Any] = ()

    def get(self, name: str) -> Any:
        """Gives the first element of a name, or None."""
        place = self.names.index(name) if name in self.names else len(self)
        return self[place] if place < len(self) else None


class Cell:
    """One link of a pairlist. In a call, the first value is the function."""

    __slots__ = ("kind", "rest", "tag", "value")

    def __init__(self, kind: int) -> None:
        self.kind = kind
        self.tag: Any = None
        self.value: Any = None
        self.rest: Any = None

    @property
    def is_call(self) -> bool:
        """Whether a call starts here."""
        return self.kind in (_CALL, _CALL_WITH_ATTRIBUTES)

    @property
    def is_function(self) -> bool:
        """Whether this is a function, whose `value` has its parameters and `rest` its body."""
        return self.kind == _CLOSURE


def vector(value: Any) -> Vector:
    """Gives a vector as it is, and an empty one for anything else."""
    return value if isinstance(value, Vector) else Vector()


def texts(value: Any) -> list[str]:
    """Gives the strings of a vector."""
    return [each for each in vector(value) if isinstance(each, str)]


def read_rds(view: FileView, path: str) -> Any:
    """Reads a file that saveRDS wrote."""
    data = _read(view, path, 0, _MOST_BYTES)
    if data.startswith(_OTHER_FORMATS):
        raise NotUnderstood
    return _unserialise(_unpacked(data) if data.startswith(b"\x1f\x8b") else data)


def _unserialise(data: bytes) -> Any:
    """Reads one object in R's portable format."""
    if not data.startswith(b"X\n"):
        raise Damaged("is not what R wrote there" if data else "is empty")
    try:
        return _Reader(data).whole()
    except struct.error:
        raise (NotUnderstood if len(data) >= _MOST_BYTES else Damaged("is cut short")) from None


class Database:
    """The objects of a package, which lie in an .rdb file and are listed in an .rdx file."""

    def __init__(self, view: FileView, stem: str) -> None:
        self._view = view
        self.path = f"{stem}.rdb"
        index = vector(read_rds(view, f"{stem}.rdx"))
        variables = vector(index.get("variables"))
        self._keys = dict(zip(texts(variables.names), variables, strict=False))
        self._room = _MOST_FETCHED
        self._is_zlib = index.get("compressed") == [1]
        keys = (*variables, *vector(index.get("references")))
        # What R writes is a pair of integers, unless the source code has been kept.
        self.size = max((sum(key) if type(key) is tuple else _end(key) for key in keys), default=0)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def get(self, name: str) -> Any:
        """Reads an object, or gives None if there is none that can be understood."""
        data = self._serialised(name)
        try:
            return _unserialise(data) if data is not None else None
        except NotUnderstood:
            return None

    def words(self, name: str) -> Iterator[str]:
        """Yields the symbols and strings of an object without reading its structure."""
        data = self._serialised(name) or b""
        for found in _WORD.finditer(data):
            start, end = found.start(), found.end()
            text = data[end : end + found[1][0]].decode(errors="replace")
            # A symbol is its kind and a text, and a single string is its kind, a 1 and a text.
            is_symbol = data.endswith(b"\0\0\0\1", 0, start - 3) and data[start - 8] != _TEXTS
            yield Symbol(text) if is_symbol else text

    def _serialised(self, name: str) -> bytes | None:
        key = self._keys.get(name, ())
        if not self._is_zlib or not _end(key) or key[1] > self._room:
            return None
        # Four bytes give the length that it unpacks to.
        data = _unpacked(_read(self._view, self.path, *key)[4:])
        self._room -= max(key[1], len(data))
        return data


def _end(key: Any) -> int:
    """A key is an offset and a length."""
    match key:
        case [int(offset), int(length)] if offset >= 0 and length > 0:
            return offset + length
    return 0


def _read(view: FileView, path: str, offset: int, length: int) -> bytes:
    try:
        return view.read(path, offset, length) if offset else view.read_once(path, length)
    except PermissionError:
        raise Damaged(FORBIDDEN) from None
    except OSError:
        raise Damaged("is missing") from None


def _unpacked(data: bytes) -> bytes:
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, _MOST_BYTES)
    except zlib.error:
        raise Damaged("is corrupt") from None


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 2
        self._references: list[Any] = []
        self._shared: dict[int, Cell] = {}
        self._room = _MOST_VALUES

    def whole(self) -> Any:
        version, _, _ = self._integer(), self._integer(), self._integer()
        if version == 3:
            self._bytes(self._integer())  # The name of the writer's encoding.
        elif version != 2:
            raise NotUnderstood
        return self._item(0)

    def _integer(self) -> int:
        (number,) = _INTEGER.unpack_from(self._data, self._at)
        self._at += 4
        return int(number)

    def _bytes(self, length: int) -> bytes:
        (data,) = struct.unpack_from(f"{max(length, 0)}s", self._data, self._at)
        self._at += len(data)
        return bytes(data)

    def _spend(self, values: int, depth: int = 0) -> int:
        self._room -= values
        if self._room < 0 or values < 0 or depth > _DEEPEST:
            raise NotUnderstood
        return values

    def _item(self, depth: int) -> Any:
        self._spend(1, depth)
        flags = self._integer()
        kind, depth = flags & 255, depth + 1
        if kind in _CONSTANTS:
            return None
        if kind == _REFERENCE:
            number = flags >> 8 or self._integer()
            if not 0 < number <= len(self._references):
                raise NotUnderstood
            return self._references[number - 1]
        if kind in _CELLS:
            return self._cells(flags, depth)
        if kind in (_SYMBOL, _ENVIRONMENT, *_NAMED_ENVIRONMENTS):
            return self._referable(kind, depth)
        if kind == _BYTECODE:
            return self._source(depth)
        if kind == _ALTERNATIVE:
            _, state, attributes = self._item(depth), self._item(depth), self._item(depth)
            # A wrapper has the plain vector first.
            return _with_names(state.value if isinstance(state, Cell) else None, attributes)
        value = self._vector(kind, depth)
        return _with_names(value, self._item(depth)) if flags & _HAS_ATTRIBUTES else value

    def _vector(self, kind: int, depth: int) -> Vector | None:
        if kind == _S4:
            return None
        length = self._integer()
        if kind == _TEXTS:
            return Vector(self._texts(length))
        if kind in (_LIST, _EXPRESSIONS):
            return self._keys(length) or Vector(self._item(depth) for _ in range(length))
        if kind in (_LOGICALS, _INTEGERS):
            return Vector(struct.unpack(f">{self._spend(length)}i", self._bytes(4 * length)))
        if kind not in (*_WIDTHS, _SPECIAL, _BUILTIN):
            raise NotUnderstood
        self._bytes(length * _WIDTHS.get(kind, 1))
        return None

    def _texts(self, length: int) -> list[str | None]:
        data, at, found = self._data, self._at, []
        for _ in range(self._spend(length)):
            _, size = _TWO_INTEGERS.unpack_from(data, at)
            start, at = at + 8, at + 8 + max(size, 0)
            found.append(data[start:at].decode(errors="replace") if size >= 0 else None)
        self._bytes(at - self._at)
        return found

    def _keys(self, length: int) -> Vector | None:
        """Reads at one go a list of pairs of integers, which is most of an index."""
        start, data = _TWO_INTEGERS.pack(_INTEGERS, 2), self._data
        if length <= 0 or not data.startswith(start, self._at):
            return None
        if data.count(start, self._at, self._at + 16 * length) != length:
            return None
        return Vector(struct.iter_unpack(">8xii", self._bytes(16 * self._spend(length))))

    def _referable(self, kind: int, depth: int) -> Symbol | None:
        symbol = Symbol(self._texts(1)[0]) if kind == _SYMBOL else None
        self._references.append(symbol)
        if kind != _SYMBOL:
            self._integer()
            if kind == _ENVIRONMENT:
                for _ in ("parent", "frame", "table", "attributes"):
                    self._item(depth)
            else:
                self._texts(self._integer())
        return symbol

    def _cells(self, flags: int, depth: int) -> Cell:
        first = cell = Cell(flags & 255)
        while True:
            if flags & _HAS_ATTRIBUTES:
                self._item(depth)
            if flags & _HAS_TAG:
                cell.tag = self._item(depth)
            cell.value = self._item(depth)
            (flags,) = _INTEGER.unpack_from(self._data, self._at)
            if flags & 255 != _PAIRS:
                cell.rest = self._item(depth)
                return first
            self._at += 4
            cell = _linked(cell, _PAIRS)

    def _source(self, depth: int) -> Any:
        """Compiled code keeps its source as its first constant. The reading ends there."""
        self._integer()
        self._item(depth)  # The instructions.
        self._integer()
        source = self._compiled_cells(self._integer(), depth)
        self._room = 0
        return source

    def _compiled_cells(self, kind: int, depth: int) -> Any:
        cell = before = Cell(_PAIRS)
        while True:
            self._spend(1, depth)
            if kind == _SHARED_AGAIN:
                cell.rest = self._shared.get(self._integer())
                return before.rest
            place = self._integer() if kind == _SHARED else None
            kind = kind if place is None else self._integer()
            if kind not in _COMPILED_CELLS:
                cell.rest = self._item(depth)
                return before.rest
            cell = _linked(cell, kind)
            if place is not None:
                self._shared[place] = cell
            if kind in (_PAIRS_WITH_ATTRIBUTES, _CALL_WITH_ATTRIBUTES):
                self._item(depth)
            cell.tag = self._item(depth)
            cell.value = self._compiled_cells(self._integer(), depth + 1)
            kind = self._integer()


def links(cell: Any) -> Iterator[Cell]:
    """Yields the cells of a pairlist. A damaged file can make a ring of them, which is left."""
    seen = set()
    while isinstance(cell, Cell) and id(cell) not in seen:
        seen.add(id(cell))
        yield cell
        cell = cell.rest


def _linked(last: Cell, kind: int) -> Cell:
    last.rest = cell = Cell(kind)
    return cell


def _with_names(value: Any, attributes: Any) -> Any:
    if isinstance(value, Vector):
        named = (vector(cell.value) for cell in links(attributes) if cell.tag == "names")
        value.names = next(named, Vector())
    return value
