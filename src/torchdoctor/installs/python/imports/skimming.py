"""Reads installed modules quickly: patterns find the imports at column 0, outside strings.

Parsing the 1,900 modules of a scientific job takes longer than importing them, so the parser gets
only those `if`, `try` and `with` statements that hold an import. The tests hold the result to that
of parsing the whole.
"""

import codecs
import re
from contextlib import suppress
from functools import lru_cache

from torchdoctor.core import limits
from torchdoctor.installs.python.imports.conditions import Setting
from torchdoctor.installs.python.imports.parsing import Reader, Unreadable, parse
from torchdoctor.installs.python.imports.statements import Block, Import, Statement

_PLAIN = (
    rb"(?:from +[\w.]+ +)?import"
    rb"(?: +(?! )[\w., *]+| *\([\w\s,]*(?:#[^\n]*\n[\w\s,]*)*\) *)(?=\r?\n|#|\Z)"
)
_START = re.compile(
    rb"\n(?=[iftw])(?:(?P<plain>%s)|import[ \t]|from[ \t.]|(?P<block>try:|if[ (]|with[ (]))"
    % _PLAIN
)
_BLOCK_END = re.compile(rb"\n(?![\s#)\]}]|(?:else|elif|except|finally)\b)")
# An `if` is known to import only with one of these in its test, or an import in a later clause.
_MAY_HOLD = (b"version_info", b"linux", b"Linux", b"posix", b"!=", b"not ")
_LOGICAL_LINE = re.compile(rb"(?:[^\n\\(]|\\\r?\n|\([^)]*\))*")
_FUNCTION = re.compile(rb"\n( {1,40})(?:async )?def .*(?:\n[\r\n]*\1[ )].*)+")
_COMMENT = re.compile(rb"#[^\n]*")

_STRING_OR_COMMENT = (
    rb"#[^\n]*"
    rb'|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    rb"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    rb'|"(?!"")[^"\\\n]*(?:\\\r?.[^"\\\n]*)*"'
    rb"|'(?!'')[^'\\\n]*(?:\\\r?.[^'\\\n]*)*'"
)
_TOKEN = re.compile(_STRING_OR_COMMENT, re.S)
# The count is bounded because the matcher keeps a note of each repetition.
_CODE = re.compile(rb"[^\"'#]*(?:(?:%s)[^\"'#]*){0,500}" % _STRING_OR_COMMENT, re.S)


def skim(source: bytes, setting: Setting) -> Block:
    """Finds the imports that run with a module, apart from those in its classes and loops."""
    text = b"\n" + source.removeprefix(codecs.BOM_UTF8)
    found: list[Statement] = []
    known = position = 0  # The text up to `known` is accounted for, and no string is open there.
    lines, counted = 0, 1
    # Most of a module comes after its last import.
    end = text.find(b"\n\n", text.rfind(b"import")) % (len(text) + 1)
    while (start := _START.search(text, position, end)) and len(found) < limits.LIST_ENTRIES:
        (before, position), (plain, is_block) = start.span(), start.groups()
        at = before + 1
        if is_block and not _may_import(text, at, position := _next_statement(text, at)):
            continue
        if known < before - 1 and (known := _past_strings(text, known, at)) > at:
            position = known
        elif plain:
            found += _imports(plain)
            known = position
        else:
            known = position = _block_end(text, at) if is_block else _line_end(text, at)
            lines, counted = lines + text.count(b"\n", counted, at), at
            found += _parsed(text[at:position], setting._replace(lines_before=lines))
    return tuple(found)


def _next_statement(text: bytes, at: int) -> int:
    end = _BLOCK_END.search(text, at)
    return end.start() if end else len(text)


def _may_import(text: bytes, at: int, end: int) -> bool:
    if text.find(b"import ", at, end) < 0:
        return False
    if not text.startswith(b"if", at):
        return True
    block = text[at:end]
    test, later_clauses = block.partition(b":\n")[0], block.partition(b"\nel")[2]
    return b"import " in later_clauses or any(word in test for word in _MAY_HOLD)


def _past_strings(text: bytes, known: int, target: int) -> int:
    """Gives `target` if it lies in code, and otherwise the end of the string that holds it."""
    while known < target:
        code = _CODE.match(text, known, target)
        assert code is not None
        if (known := code.end()) < target:
            token = _TOKEN.match(text, known)
            # A quote that is never closed ends a valid module, or stands in a newer f-string.
            is_long = text.startswith((b'"""', b"'''"), known)
            line_end = -1 if token or is_long else text.find(b"\n", known)
            known = token.end() if token else len(text) if line_end < 0 else line_end
    return known


def _block_end(text: bytes, at: int) -> int:
    end = _next_statement(text, at)
    while (at := _past_strings(text, at, end)) > end:
        end = _next_statement(text, at)
    return end


def _line_end(text: bytes, at: int) -> int:
    line = _LOGICAL_LINE.match(text, at, at + limits.PATH_BYTES)
    assert line is not None
    return max(line.end(), _past_strings(text, at, line.end()))


@lru_cache(maxsize=1 << 12)  # Half of all statements have stood in an earlier module.
def _imports(plain: bytes) -> list[Import]:
    text = (_COMMENT.sub(b"", plain) if b"#" in plain else plain).replace(b"(", b" ").rstrip(b") ")
    if text.startswith(b"import"):
        return [Import(w[0], (), (w[-1].partition(".")[0],)) for w in _items(text[6:].decode())]
    _, module, _, listed = f"{text.decode()} ,".split(maxsplit=3)
    if "as" not in (names := tuple(listed.replace(",", " ").split())):
        return [Import(module, names, names)]
    items = _items(listed)
    return [Import(module, tuple([w[0] for w in items]), tuple([w[-1] for w in items]))]


def _items(listed: str) -> list[list[str]]:
    """Splits a list such as `a as b, c` into the words of each item."""
    return [words for item in listed.split(",") if (words := item.split())]


def _parsed(text: bytes, setting: Setting) -> Block:
    """Functions are most of a long block, so it is tried without their bodies first."""
    is_affordable = len(text) <= limits.PARSED_BYTES
    for each in dict.fromkeys([_FUNCTION.sub(_emptied, text), text] if is_affordable else []):
        with suppress(Unreadable):
            return parse(each.decode(errors="replace"), Reader(setting))
    return ()  # Leaving out what it imports claims nothing.


def _emptied(function: re.Match[bytes]) -> bytes:
    """Keeps the number of lines. What opens or closes a string is not a whole function."""
    text = function[0]
    if text.count(b'"""') % 2 or text.count(b"'''") % 2:
        return text
    return b"\n" * text.count(b"\n") + function[1] + b"def _(): pass"
