"""A phrase as a log may spell it: in colour, with other quotes, or wrapped over lines."""

import re
from collections.abc import Iterable
from functools import cache

# What srun --label, torchrun and knitr put before each line.
_LABELS = (rb" {0,6}\d{1,7}:", rb"\[[a-z]{1,9}\d{1,7}\]:", rb"#[>#]")
PREFIX = b"".join(rb"(?:%b(?: |(?! )))?" % label for label in _LABELS)
_GAP = rb"(?:(?:[ \t]|\xc2?\xa0){1,40}|[ \t]{0,40}\r{0,2}\n%b[ \t]{0,40})" % PREFIX
# R's curly quotes, also after any wrong conversion.
_QUOTE = rb"(?:['`\"]|\?{1,3}|[\x80-\xff]{1,9}|<U\+201[89CD]>|\\u201[89cd]|(?:<[0-9a-f]{2}>){3})"
_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[@-~]|\(B|\][^\a\x1b\r\n]{0,2000}(?:\a|\x1b\\))"  # colours, links
)
_LETTERS = bytes(range(65, 91)) + bytes(range(97, 123))
_ONLY_LETTERS = bytes(byte if byte in _LETTERS else 32 for byte in range(256))
_LINE_ENDS = bytes.maketrans(b"\r", b"\n")
_VARYING = b"\x000123456789" + bytes(range(128, 256))


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def plain(data: bytes) -> bytes:
    """Without NULs and escape sequences, and with every newline."""
    return _ESCAPE.sub(b"", data.replace(b"\0", b""))


def possible_in(data: bytes, phrases: Iterable[str]) -> set[str]:
    """Those that have all of their words in `data`, which is nearly always none.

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
def _words(text: str) -> list[bytes]:
    return sorted(encoded(text).translate(_ONLY_LETTERS).split(), key=len, reverse=True)


@cache
def pattern(text: str) -> re.Pattern[bytes]:
    parts = re.split("(\\s+|['`\"\u2018\u2019\u201c\u201d])", text.strip())
    return re.compile(
        b"".join(
            re.escape(encoded(part)) if n % 2 == 0 else _GAP if part.isspace() else _QUOTE
            for n, part in enumerate(parts)
        )
    )
