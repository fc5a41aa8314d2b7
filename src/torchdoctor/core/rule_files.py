"""Parses one rule file, and checks it against the class that describes its kind."""

import dataclasses
import sys
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torchdoctor.core import limits
from torchdoctor.core.decoding import decode_text
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.rule_formats import Site

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_T = TypeVar("_T")


class RuleFile(NamedTuple):
    path: str
    values: dict[str, Any]


def parse(path: str, data: bytes) -> RuleFile:
    if len(data) > limits.RULE_FILE_BYTES:
        raise bad_file(path, f"it is larger than {limits.RULE_FILE_BYTES >> 10} kB")
    text = decode_text(data)
    if any(line.count(".") > limits.RULE_LINE_DOTS for line in text.split("\n")):
        raise bad_file(path, f"it has a line with more than {limits.RULE_LINE_DOTS:,} dots")
    try:
        values: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise bad_file(path, f"it is not valid TOML: {str(error)[:200]}") from error
    stated = values.pop("format", FORMAT)
    if type(stated) is not int or stated.bit_length() > 32:
        raise bad_file(path, f"the key `format` must be a number such as {FORMAT}")
    if stated != FORMAT:
        problem = f"the key `format` is {stated}, and this release reads format {FORMAT}"
        raise bad_file(path, problem)
    return RuleFile(path, values)


def build(kind: type[_T], values: Mapping[str, Any], path: str, prefix: str = "") -> _T:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in values.keys() - fields.keys():
        known = f"Known keys: {', '.join(fields)}"
        raise bad_file(path, f"the key `{prefix}{key}` is unknown", known)
    for key, field in fields.items():
        if key not in values and field.default is dataclasses.MISSING:
            raise bad_file(path, f"the key `{prefix}{key}` is missing")
    return kind(**{k: _value(fields[k].type, v, path, prefix + k) for k, v in values.items()})


def check_patterns(site: Site, path: str) -> None:
    """Wildcards that can trade characters make matching take a power of a path's length."""
    for pattern in (*site.roots, *site.software, *site.cpu_specific, *site.node_local):
        names = pattern.replace("{", "*").split("/")
        if sum(max(0, name.count("*") - 1) for name in names) > limits.PATTERN_CHOICES:
            raise bad_file(path, f"the pattern `{pattern[:80]}` has too many wildcards")


def bad_file(path: str, problem: str, *hints: str) -> TorchDoctorError:
    return TorchDoctorError(f"bad rule file {path}: {problem}", *hints)


def _value(wanted: Any, value: Any, path: str, key: str) -> Any:
    if wanted in (str, bool) and isinstance(value, wanted):
        return value
    if typing.get_origin(wanted) is tuple and isinstance(value, list):
        item = typing.get_args(wanted)[0]
        if item is str and any(isinstance(v, str) and len(v) > limits.PATH_BYTES for v in value):
            raise bad_file(
                path, f"the key `{key}` has an entry of over {limits.PATH_BYTES:,} bytes"
            )
        return tuple(_value(item, v, path, f"{key}[{n}]") for n, v in enumerate(value, 1))
    if isinstance(wanted, type) and dataclasses.is_dataclass(wanted) and isinstance(value, dict):
        return build(wanted, value, path, f"{key}.")
    expected = {str: "a string", bool: "true or false"}.get(wanted)
    expected = expected or ("a list" if typing.get_origin(wanted) else "a table")
    raise bad_file(path, f"the key `{key}` must be {expected}")
