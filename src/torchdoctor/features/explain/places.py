"""Finds the file that a message blames, and the paths here that a command can check it by."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchdoctor.core.names import matches_any
from torchdoctor.features.explain.messages import LOOK_BACK, Message, traceback_above
from torchdoctor.rulebook.formats import Clue
from torchdoctor.rulebook.rules import Rules

_MOST_SPACES = 8  # A path in a message is tried with up to this many.
# The first of these that matches gives the text that ends in the file's path.
_BLAMED = [
    re.compile(pattern)
    for pattern in (
        r"unable to load shared object \W{1,3}?(/.+?\.so)",  # R
        r"\((?:required|needed) by ([^()]+)\)",
        r"^(.*?/liblantern\.so) - (?!.*: undefined symbol)",
        r"(?:^|:)([^:]+): (?:undefined symbol|symbol \S+ version|error while loading"
        r"|cannot (?:open shared|execute|enable exec|allocate memory in|read file|map zero)"
        r"|failed to map|file too short|invalid ELF|wrong ELF|ELF (?:load|file)|CPU ISA level)",
        r"Error relocating ([^:]+):",  # musl
        r"Could not load this library: (.+)",  # torch.ops.load_library
    )
]
_PROGRAM = re.compile(
    r"(?<!\S)(\.{0,2}/[^\s:]+): (?:error while loading shared|symbol lookup error"
    r"|\S+: version `|cannot execute: required)"
)
_IN_INSTALL = re.compile(
    rb"(?<![^\s'\"(\x98])(/[\w./+@~\x80-\xff-]*?)"
    rb"(?:(/(?:lib)?torch)/(?:lib|libs|deps)/|(/(?:site|dist)-packages)/torch(?![\w.-]))"
)
_INTERPRETER = re.compile(r"/(?:python[\d.]*t?|exec/R)$")
_SYMBOL = re.compile(r"undefined symbol: (\w+)|: symbol (\w+), version|No module named '([\w.]+)")
_FRAME = re.compile(r'File "([^"\n]+)", line')


class Blame(NamedTuple):
    """One message, with the file and the symbol that it is about, where it names them."""

    text: str
    traceback: str  # The indented lines that lead up to it.
    spellings: tuple[str, ...]  # A path may have spaces, so this has each guess, shortest first.
    symbol: str

    @property
    def file(self) -> str | None:
        """The file that failed, by the spelling that exists here if one does."""
        return self.existing_file or next(iter(self.spellings), None)

    @property
    def existing_file(self) -> str | None:
        """The file that failed, if its path leads to a file from here."""
        paths = (path for path in self.spellings if path.startswith(("/", "./", "../")))
        return next(filter(os.path.isfile, paths), None)

    def fits(self, clue: Clue) -> bool:
        """Tells whether the message meets every condition of a clue."""
        file = os.path.join("/", self.spellings[0]) if self.spellings else ""
        last_frame = "".join(_FRAME.findall(self.traceback)[-1:])
        return (
            any(phrase in self.text for phrase in clue.phrases)
            and (not clue.files or matches_any(file, clue.files))
            and (not clue.except_files or (bool(file) and not matches_any(file, clue.except_files)))
            and (not clue.symbols or matches_any(self.symbol, clue.symbols))
            and (not clue.mentions or any(word in self.text for word in clue.mentions))
            and (not clue.raised_in or matches_any(last_frame, clue.raised_in))
            and not any(frame in self.traceback for frame in clue.except_frames)
        )


def blame(log: bytes, message: Message) -> Blame:
    """Reads from a message what it blames."""
    text = os.fsdecode(message.text)
    match = next(filter(None, (pattern.search(text) for pattern in _BLAMED)), None)
    words = match[1].strip().split(" ") if match else []
    guesses = (" ".join(words[-n:]).lstrip("'\"") for n in range(1, _MOST_SPACES + 2))
    symbol = _SYMBOL.search(text)
    return Blame(
        text,
        os.fsdecode(traceback_above(log, message.start)),
        tuple(dict.fromkeys(filter(None, guesses))),
        symbol[symbol.lastindex or 0] if symbol else "",
    )


def named_installs(log: bytes, message: Message) -> list[str]:
    """Lists the torch of the traceback above a message, and that which the message names."""
    traceback = _IN_INSTALL.findall(traceback_above(log, message.start))
    above = _IN_INSTALL.findall(log[max(message.start - LOOK_BACK, 0) : message.start])
    found = [*traceback[-1:], *_IN_INSTALL.findall(message.text)[:1], *above[-1:]]
    return [os.fsdecode(folder + (tree or site + b"/torch")) for folder, tree, site in found]


def arguments(blamed: Blame, installs: list[str], rules: Rules) -> Iterator[str]:
    """Yields what to give `scan` so that it checks what failed. Every path exists here."""
    file = blamed.existing_file
    program = _PROGRAM.search(blamed.text)
    # An interpreter that dies of a library has opened that library itself.
    is_interpreter = program and file != program[1] and _INTERPRETER.search(program[1])
    if program and os.path.isfile(program[1]) and not is_interpreter:
        yield program[1]
        return
    install = next(filter(os.path.exists, installs), None)
    # A library that the tables know is one that torch needs, and is checked with that.
    is_own_target = file and not rules.library(file).names and not _is_below(file, install)
    if file and is_own_target and "unable to load shared object" in blamed.text:
        yield from (file, "--host", "R")
    elif file and is_own_target:
        yield from filter(None, [install, file])
    elif install:
        yield install


def _is_below(path: str, folder: str | None) -> bool:
    return folder is not None and path.startswith(f"{folder}/")
