"""Checks documents that anyone may have written, and turns values into JSON and back.

A stored format is read through `Record`, key by key, so that it outlives the classes behind it.
`build` and `plain` go by a class's own fields. They serve rule files, whose classes are the format,
and messages between processes of one release.
"""

import dataclasses
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from torchdoctor.core import limits
from torchdoctor.core.text import decode_text, in_locale
from torchdoctor.core.values import frozen

Json = dict[str, Any]
FlawKind = Literal["missing", "unknown", "type", "range", "form"]
_T = TypeVar("_T")
_TYPE_NAMES: dict[object, str] = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
# The format of reports and node files. Keys may be added to it, and never renamed or removed.
SCHEMA = 1


@frozen
class Flaw:
    """What is wrong with one value of a document."""

    kind: FlawKind
    place: str  # The path to the object that holds the key, as in "node.gpu."
    key: str
    problem: str  # The rest of "the key ...", as in "must be a string".
    hints: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"the key `{self.place}{self.key[:80]}` {self.problem}"


# Each format words a flaw for its own users.
Complaint = Callable[[Flaw], Exception]


def parse(data: bytes) -> object:
    """Parses JSON as people save it, and raises ValueError for any damage."""
    import json  # A scan in text would never use it.

    try:
        return json.loads(decode_text(data))
    except RecursionError as error:
        raise ValueError(str(error)) from error


def is_oversized(data: bytes) -> bool:
    """Tells before parsing that JSON is too large: a value of three bytes can take seventy."""
    return len(data) > limits.JSON_BYTES or sum(map(data.count, b",[{")) > limits.JSON_VALUES


@frozen
class Record:
    """A JSON object whose values are checked as they are taken. Unknown keys are passed over."""

    values: Json
    complain: Complaint
    place: str = ""

    def exact(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        """Takes a value just as it was written. The key may be absent if there is a default."""
        if key not in self.values and default is None:
            raise self.bad(key, "is missing", "missing")
        return self._typed(key, self.values.get(key, default), kind)

    def integer(self, key: str, allowed: range, default: int | None = None) -> int:
        """Takes a whole number that lies in a range."""
        if (value := self.exact(key, int, default)) not in allowed:
            raise self.bad(key, "is out of range", "range")
        return value

    def word(self, key: str, pattern: str, default: str | None = None) -> str:
        """Takes a string that matches a regular expression."""
        if not re.fullmatch(pattern, value := self.exact(key, str, default)):
            raise self.bad(key, "is not what torchdoctor would write")
        return value

    def required(self, key: str, kind: type[_T]) -> _T:
        """Takes a value that is fit for the system: a path, a variable or a 64-bit number."""
        return self._usable(key, self.exact(key, kind))

    def optional(self, key: str, kind: type[_T]) -> _T | None:
        """Takes a value as `required` does, or None where it is null or absent."""
        return None if self.values.get(key) is None else self.required(key, kind)

    def text(self, key: str) -> str:
        """Takes a string, which is empty where it is null or absent."""
        return self.optional(key, str) or ""

    def flag(self, key: str) -> bool:
        """Takes a truth value, which is false where it is absent."""
        return self.exact(key, bool, False)

    def texts(self, key: str) -> list[str]:
        """Takes a list of strings, which is empty where it is null or absent."""
        return self._items(key, str)

    def record(self, key: str) -> "Record":
        """Takes an object, which is empty where it is null or absent."""
        return Record(self.optional(key, dict) or {}, self.complain, f"{self.place}{key}.")

    def records(self, key: str) -> list["Record"]:
        """Takes a list of objects, which is empty where it is null or absent."""
        items = enumerate(self._items(key, dict))
        return [Record(item, self.complain, f"{self.place}{key}[{n}].") for n, item in items]

    def bad(self, key: str, problem: str, kind: FlawKind = "form") -> Exception:
        """Makes the error to raise for one of this object's keys."""
        return self.complain(Flaw(kind, self.place, key, problem))

    def _items(self, key: str, kind: type[_T]) -> list[_T]:
        items = ((f"{key}[{n}]", item) for n, item in enumerate(self.optional(key, list) or ()))
        return [self._usable(name, self._typed(name, item, kind)) for name, item in items]

    def _typed(self, key: str, value: object, kind: type[_T]) -> _T:
        if type(value) is not kind:  # `isinstance` would take `true` for a number.
            raise self.bad(key, f"must be {_TYPE_NAMES[kind]}", "type")
        return value

    def _usable(self, key: str, value: _T) -> _T:
        if isinstance(value, int) and value.bit_length() > 64:
            raise self.bad(key, "is too large a number", "range")
        if not isinstance(value, str):
            return value
        if len(value) > limits.VARIABLE_BYTES:
            raise self.bad(key, "is longer than any path or variable can be")
        if not _is_system_text(value):
            raise self.bad(key, "holds a character that no path or variable can")
        return cast(_T, in_locale(value))


def plain(value: object) -> object:
    """Gives the JSON form of a dataclass or a set, as the `default` of a JSON encoder."""
    if isinstance(value, frozenset):
        return sorted(value)
    # A field that is neither shown nor compared is of use only in the process that made it.
    sent = (each for each in dataclasses.fields(cast(Any, value)) if each.repr or each.compare)
    return {each.name: getattr(value, each.name) for each in sent}


def build(
    kind: type[_T], values: object, complain: Complaint, longest_entry: int | None = None
) -> _T:
    """Makes a dataclass from parsed JSON or TOML, holding each value to its field's type.

    `longest_entry` limits the strings in lists.
    """
    return cast(_T, _Builder(complain, longest_entry).value(kind, values, ""))


def _is_system_text(text: str) -> bool:
    try:
        return b"\0" not in text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return False


@frozen
class _Builder:
    complain: Complaint
    longest_entry: int | None

    def value(self, wanted: Any, value: Any, key: str) -> Any:
        if type(value) is wanted:
            return value
        origin, arguments = get_origin(wanted), get_args(wanted)
        if origin in (typing.Union, types.UnionType) and type(None) in arguments:
            return None if value is None else self.value(arguments[0], value, key)
        if origin is Literal and isinstance(value, str) and value in arguments:
            return value
        if origin in (tuple, frozenset) and isinstance(value, list):
            is_fixed = origin is tuple and ... not in arguments
            kinds = arguments if is_fixed else arguments[:1] * len(value)
            return origin(self._items(kinds, value, key))
        if origin is dict and isinstance(value, dict):
            return {name: self.value(arguments[1], item, key) for name, item in value.items()}
        if hasattr(wanted, "_fields") and isinstance(value, list):  # A named tuple is wanted.
            return wanted(*self._items(tuple(wanted.__annotations__.values()), value, key))
        if dataclasses.is_dataclass(wanted) and isinstance(value, dict):
            return self._instance(wanted, value, f"{key}." if key else "")
        expected = _TYPE_NAMES.get(wanted) or ("a list" if origin else "a table")
        raise self.complain(Flaw("type", "", key, f"must be {expected}"))

    def _items(self, kinds: tuple[Any, ...], items: list[Any], key: str) -> list[Any]:
        if len(kinds) != len(items):
            raise self.complain(Flaw("form", "", key, f"must have {len(kinds)} entries"))
        longest = self.longest_entry if str in kinds[:1] else None
        if longest and any(isinstance(item, str) and len(item) > longest for item in items):
            raise self.complain(Flaw("form", "", key, f"has an entry of over {longest:,} bytes"))
        pairs = enumerate(zip(kinds, items, strict=True), 1)
        return [self.value(kind, item, f"{key}[{number}]") for number, (kind, item) in pairs]

    def _instance(self, kind: Any, values: Mapping[str, Any], place: str) -> Any:
        fields = {each.name: each for each in dataclasses.fields(kind)}
        if unknown := [key for key in values if key not in fields]:
            known = f"Known keys: {', '.join(fields)}"
            raise self.complain(Flaw("unknown", place, unknown[0], "is unknown", (known,)))
        for key, each in fields.items():
            if key not in values and each.default is dataclasses.MISSING:
                raise self.complain(Flaw("missing", place, key, "is missing"))
        return kind(**{k: self.value(fields[k].type, v, place + k) for k, v in values.items()})
