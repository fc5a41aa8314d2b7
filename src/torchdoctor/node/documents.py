"""Reads saved reports and node files, which anyone may have written."""

import json
import os
from typing import Any, TypeVar, cast

from torchdoctor.core import limits
from torchdoctor.core.decoding import decode_text, in_locale
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen

Json = dict[str, Any]
SCHEMA = 1
_HOW = "Save one with `torchdoctor scan --format json` or `torchdoctor node --format json`."
_KINDS = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_T = TypeVar("_T")


@frozen
class Record:
    """A JSON object whose values are checked as they are taken. Unknown keys are passed over."""

    values: dict[str, Any]
    file: str
    place: str = ""

    def optional(self, key: str, kind: type[_T]) -> _T | None:
        value = self.values.get(key)
        return None if value is None else self._checked(key, value, kind)

    def required(self, key: str, kind: type[_T]) -> _T:
        if key not in self.values:
            raise self.bad(key, "is missing")
        return self._checked(key, self.values[key], kind)

    def text(self, key: str) -> str:
        return self.optional(key, str) or ""

    def flag(self, key: str) -> bool:
        return key in self.values and self.required(key, bool)

    def texts(self, key: str) -> list[str]:
        return self._items(key, str)

    def record(self, key: str) -> "Record":
        return Record(self.optional(key, dict) or {}, self.file, f"{self.place}{key}.")

    def records(self, key: str) -> list["Record"]:
        items = enumerate(self._items(key, dict))
        return [Record(item, self.file, f"{self.place}{key}[{n}].") for n, item in items]

    def bad(self, key: str, problem: str) -> TorchDoctorError:
        return unusable(self.file, f"the key `{self.place}{key[:80]}` {problem}")

    def _items(self, key: str, kind: type[_T]) -> list[_T]:
        items = enumerate(self.optional(key, list) or ())
        return [self._checked(f"{key}[{n}]", item, kind) for n, item in items]

    def _checked(self, key: str, value: object, kind: type[_T]) -> _T:
        if not isinstance(value, kind) or type(value) is not kind:  # true is no number
            raise self.bad(key, f"must be {_KINDS[kind]}")
        if isinstance(value, int) and value.bit_length() > 64:
            raise self.bad(key, "is too large a number")
        if isinstance(value, str) and len(value) > limits.VARIABLE_BYTES:
            raise self.bad(key, "is longer than any path or variable can be")
        if isinstance(value, str) and not _is_system_text(value):
            raise self.bad(key, "holds a character that no path or variable can")
        return cast(_T, in_locale(value)) if isinstance(value, str) else value


def read_document(path: str) -> Record:
    try:
        with open(path, "rb", opener=_open_at_once) as file:
            data = file.read(limits.JSON_BYTES + 1)
    except OSError as error:
        raise unusable(path or "''", f"it cannot be read: {error.strerror}") from error
    if is_oversized(data):
        raise unusable(path, "it is far larger than any report")
    try:
        values = json.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}" if data.strip() else "it is empty"
        raise unusable(path, problem) from error
    if not isinstance(values, dict) or "schema" not in values:
        raise unusable(path, "it is not a report or a node file of torchdoctor's")
    document = Record(values, path)
    if (schema := document.required("schema", int)) != SCHEMA:
        raise TorchDoctorError(
            f"cannot use {path}: it has format {schema}, and this release reads format {SCHEMA}",
            "Upgrade torchdoctor, or save the file again with this release.",
        )
    document.required("node", dict)
    return document


def is_oversized(data: bytes) -> bool:
    """Told before parsing: a value of three bytes can take seventy in memory."""
    return len(data) > limits.JSON_BYTES or sum(map(data.count, b",[{")) > limits.JSON_VALUES


def recorded_variables(document: Record) -> dict[str, str]:
    document.required("environment", dict)
    variables = document.record("environment")
    return {name: variables.required(name, str) for name in variables.values}


def unusable(path: str, problem: str) -> TorchDoctorError:
    return TorchDoctorError(f"cannot use {path}: {problem}", _HOW)


def _open_at_once(path: str, flags: int) -> int:
    """A pipe such as `<(ssh ...)` is read to its end. One with no writer counts as empty."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    os.set_blocking(descriptor, True)
    return descriptor


def _is_system_text(text: str) -> bool:
    try:
        return b"\0" not in text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return False
