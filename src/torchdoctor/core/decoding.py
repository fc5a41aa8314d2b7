"""Text files as people save them."""

import codecs
import os


def decode_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def in_locale(text: str) -> str:
    """Text that was read as UTF-8, as Python spells a path of the same bytes in this locale."""
    return text if text.isascii() else os.fsdecode(text.encode("utf-8", "surrogateescape"))
