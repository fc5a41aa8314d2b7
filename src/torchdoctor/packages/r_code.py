"""Reads from an installed package's own code what its `.onLoad` does. None of it is run."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from itertools import islice
from typing import Any

from torchdoctor.core.values import frozen
from torchdoctor.packages.r_objects import Cell, Database, Symbol, links, texts

_MOST_OBJECTS = 200  # torch's .onLoad reaches about 60.
_MOST_WORDS = 1 << 11  # No more are read of one object.
_MOST_STEPS = 1 << 16
_DEEPEST = 60
# These evaluate every argument. Any other function may leave its arguments alone, or catch errors.
_EAGER = frozenset(("{", "(", "<-", "<<-", "=", "!", "==", "!=", "c", "list", "invisible"))
# These evaluate their first argument, and perhaps the others.
_BRANCHING = frozenset(("if", "while", "switch", "&&", "||", "$"))
_LOADING = frozenset(("loadNamespace", "asNamespace", "getNamespace"))
_LINUX_TESTS = ({"sysname", "Linux"}, {"sysname", "tolower", "linux"}, {"OS.type", "unix"})
_LEAVING = frozenset(("return", "quit", "q"))


@frozen
class StartUp:
    """What a package's `.onLoad` is sure to do."""

    packages: tuple[str, ...] = ()  # It uses these through `::` or loadNamespace, in this order.
    opens_own_code: bool = False  # It calls library.dynam, in the place of a useDynLib.


@frozen
class Mentions:
    """All that `.onLoad` and the functions that it names have in them, whether or not they run."""

    names: frozenset[str] = frozenset()
    strings: tuple[str, ...] = ()  # In the order of the code.
    variables: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # The string constants.


def start_up(database: Database) -> StartUp:
    """Follows `.onLoad` as far as it goes with no condition and no handler."""
    walk = _SureWalk(database)
    walk.call(".onLoad", 0)
    return StartUp(tuple(walk.packages), walk.opens_own_code)


def mentions(database: Database) -> Mentions:
    """Gathers the names and strings of all the code that `.onLoad` can reach by name."""
    names, strings, own_strings = {".onLoad"}, dict[str, None](), {}
    reached = [".onLoad"]
    for name in reached:
        words = list(islice(database.words(name), _MOST_WORDS))
        symbols = [word for word in words if isinstance(word, Symbol)]
        if not symbols:
            own_strings[name] = tuple(words)
        if len(strings) < _MOST_STEPS:
            strings |= {word: None for word in words if not isinstance(word, Symbol)}
        more = [each for each in dict.fromkeys(symbols) if each not in names and each in database]
        reached += more[: _MOST_OBJECTS - len(reached)]
        names.update(symbols)
    return Mentions(frozenset(names), tuple(strings), own_strings)


class _SureWalk:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._called: set[str] = set()
        self._steps = _MOST_STEPS
        self.packages: dict[str, None] = {}
        self.opens_own_code = False

    def call(self, name: str, depth: int) -> None:
        if name not in self._called and len(self._called) < _MOST_OBJECTS:
            self._called.add(name)
            function = self._database.get(name)
            if isinstance(function, Cell) and function.is_function:
                self._evaluate(function.rest, depth + 1)

    def _evaluate(self, code: Any, depth: int) -> bool:
        """Tells whether the code after this is still sure to run."""
        if not (isinstance(code, Cell) and code.is_call):
            return True
        function, *arguments = (cell.value for cell in links(code))
        self._steps -= 1 + len(arguments)
        if self._steps < 0 or depth > _DEEPEST:
            return False
        if not isinstance(function, Symbol):
            self._evaluate(function, depth + 1)
        elif function in ("::", ":::"):
            self.packages |= {each: None for each in arguments[:1] if isinstance(each, Symbol)}
        elif function in _LOADING and function not in self._database:
            self.packages |= {name: None for each in arguments[:1] for name in texts(each)[:1]}
        elif function in _EAGER:
            return all(self._evaluate(each, depth + 1) for each in arguments)
        elif function == "function":
            return True
        elif function in _BRANCHING:
            for first in arguments[:1]:
                self._evaluate(first, depth + 1)
                if function in ("if", "&&") and self._holds_on_linux(first, depth):
                    return all(self._evaluate(each, depth + 1) for each in arguments[1:2])
        elif function in self._database:
            self.call(function, depth)
        elif function == "library.dynam":
            self.opens_own_code = True
        leaves = list(_leaves(code))
        self._steps -= len(leaves)
        return not any(isinstance(leaf, Symbol) and leaf in _LEAVING for leaf in leaves)

    def _holds_on_linux(self, code: Any, depth: int) -> bool:
        """Knows a comparison of the system's name, and a function that is nothing else."""
        self._steps -= 1
        if not (isinstance(code, Cell) and code.is_call) or self._steps < 0 or depth > _DEEPEST:
            return False
        function, *arguments = (cell.value for cell in links(code))
        if function in ("==", "identical"):
            words = {
                text
                for leaf in _leaves(code)
                for text in (*texts(leaf), leaf)
                if isinstance(text, str)
            }
            return any(words >= pair for pair in _LINUX_TESTS)
        if function in ("{", "(") and len(arguments) == 1:
            return self._holds_on_linux(arguments[0], depth + 1)
        own = (
            self._database.get(function) if isinstance(function, Symbol) and not arguments else None
        )
        return (
            isinstance(own, Cell) and own.is_function and self._holds_on_linux(own.rest, depth + 1)
        )


def _leaves(code: Any) -> Iterator[Any]:
    """Yields the names and constants of some code, from left to right."""
    pending, seen = [code], set()
    while pending:
        part = pending.pop()
        if not isinstance(part, Cell):
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            pending += (part.rest, part.value)
