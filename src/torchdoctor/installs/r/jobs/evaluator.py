"""Reads R code as R would run it, with values only where the code spells them out.

This has variables, promises and calls. `constructs.py` has conditions, loops and handlers, and
`effects.py` has the functions that load something or change how a later load goes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Literal, NamedTuple

from torchdoctor.core import limits, memory
from torchdoctor.installs.r.jobs import values
from torchdoctor.installs.r.jobs.record import Exit, Record
from torchdoctor.installs.r.jobs.state import State
from torchdoctor.installs.r.jobs.syntax import Call, Constant, Function, Name, Node, parse
from torchdoctor.installs.r.jobs.values import Vector
from torchdoctor.installs.sequence import Certainty

_CHARACTERS_IN_A_STEP = 64
# These are sure to evaluate their arguments. Any other function may keep them for later.
_EAGER = frozenset(
    (
        *("+", "-", "*", "/", "^", ":", "%%", "%/%", "%*%", "@", "sum", "mean", "round"),
        *("print", "cat", "message", "summary", "str", "format", "capture.output", "system.time"),
        *("as.numeric", "as.integer", "as.array", "as.matrix", "stopifnot"),
    )
)
_HANDS_ON = (
    *("(", "invisible", "force"),
    *("suppressWarnings", "suppressMessages", "suppressPackageStartupMessages"),
)
_QUOTES = ("quote", "bquote", "expression", "substitute", "alist", "~", "?", "on.exit")
# These count as called where they are only handed on. Data often has the name of any other.
_HEEDED_AS_VALUES = (
    *("library", "require", "requireNamespace", "loadNamespace", "sys.source", "source", "eval"),
    *("dyn.load", ".libPaths", "Sys.setenv", "Sys.unsetenv", "readRenviron", "setwd"),
    *("install.packages", "file.copy", "file.symlink"),
)

# R does not run an expression with which a profile ends, unless the line has its end too.
Use = Literal["profile", "program", "sourced"]

_parsed = lru_cache(maxsize=4)(parse)


class Scope:
    """An environment."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.variables: dict[str, Value | Promise] = {}
        self.dots: Arguments | None = None

    def chain(self) -> Iterator["Scope"]:
        """Yields this scope, and those around it."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


class Closure:
    """A function of the job's own."""

    def __init__(self, definition: Function, scope: Scope, file: str) -> None:
        self.definition, self.scope, self.file = definition, scope, file
        self.is_read = False
        self.has_escaped = False


class Builtin:
    """A function of R or of a package, which is known by its name alone."""

    def __init__(self, name: str) -> None:
        self.name = name


Value = Vector | Closure | Builtin | None  # None is a value that is not known.


class Promise:
    """An argument, which R evaluates only when it is first used."""

    def __init__(self, node: Node | None, scope: Scope, value: Value = None) -> None:
        self.node, self.scope, self.value = node, scope, value
        self.is_kept = node is None


_LEFT_OUT = Promise(None, Scope())  # As the first argument of `f(, 1)` is.
Arguments = Sequence[tuple[str | None, Promise]]


class Invocation(NamedTuple):
    """One call of a builtin."""

    name: str
    arguments: Arguments
    scope: Scope


Effect = Callable[["Evaluator", Invocation], Value]


class Leaving(Exception):
    """The job leaves the code that it is in."""

    def __init__(self, way: Exit, value: Value = None) -> None:
        self.way, self.value = way, value


class _TooMuch(Exception):
    """The code goes beyond a limit."""


def match(formals: Sequence[str], arguments: Arguments) -> tuple[dict[str, Promise], Arguments]:
    """Matches arguments by name, by the start of a name, and by place. Gives the rest too."""
    exact = set(formals)
    bound = {tag: promise for tag, promise in arguments if tag and tag in exact}
    leading = formals[: formals.index("...")] if "..." in exact else formals
    left = []
    for tag, promise in (each for each in arguments if each[0] not in bound):
        starting = [f for f in leading if f.startswith(tag) and f not in bound] if tag else []
        if len(starting) == 1:
            bound[starting[0]] = promise
        else:
            left.append((tag, promise))
    free, rest = [formal for formal in reversed(leading) if formal not in bound], []
    for tag, promise in left:
        if free and not tag:
            bound[free.pop()] = promise
        else:
            rest.append((tag, promise))
    return {tag: promise for tag, promise in bound.items() if promise is not _LEFT_OUT}, rest


def called(node: Node | None) -> str | None:
    """Names the function that a node calls, without its package."""
    function = node.function if isinstance(node, Call) else None
    if isinstance(function, Call) and called(function) in ("::", ":::") and function.arguments:
        return spelled(function.arguments[-1][1])
    return spelled(function)


def spelled(node: Node | None) -> str | None:
    """Gives the text of a name or of a string, where R takes either."""
    if isinstance(node, Constant) and node.values and isinstance(node.values[0], str):
        return node.values[0]
    return node.text if isinstance(node, Name) else None


class Evaluator:
    """Reads the files of one run, one after another."""

    def __init__(self, state: State, record: Record, effects: Mapping[str, Effect]) -> None:
        self.state, self.record, self.globals = state, record, Scope()
        self.python: tuple[str, str] | None = None  # What reticulate has been told to use.
        self._effects = effects
        self._packages_of: dict[str, list[str]] = {}
        for package, _, name in (each.partition("::") for each in effects if "::" in each):
            self._packages_of.setdefault(name, []).append(package)
        self._closures: list[Closure] = []
        self._overwritten: list[dict[tuple[Scope, str], Value | Promise]] = []
        self._entered: list[Closure] = []
        self._source_room = limits.R_SOURCE_BYTES

    @contextmanager
    def at_top_level(self) -> Iterator[None]:
        """Reads code that no exception may leave."""
        try:
            yield
        except Leaving as leaving:
            if leaving.way == "quit":
                here = self.record.context._replace(is_undecided=True)
                self.record.context = here.at_most("possible", "the job does not end before it")
        except (_TooMuch, RecursionError):
            self.record.unread("is too long, or too deeply nested, to be followed")

    def run_text(self, text: str, name: str, scope: Scope, use: Use = "sourced") -> None:
        """Reads the code of a file, or of `-e`."""
        record, line = self.record, self.record.line
        files = record.context.files
        with record.within(record.context._replace(files=(*files, name), answer="ignored")):
            record.line = 1
            self._source_room -= len(text)
            if self._source_room < 0 or name in files:
                record.unread("is too long to be followed, or runs itself")
            else:
                parsed = _parsed(text)
                is_cut = use == "profile" and not parsed.is_ended
                for node in parsed.expressions[: -1 if is_cut else None]:
                    with self.at_top_level() if use != "sourced" else nullcontext():
                        self.evaluate(node, scope)
                if is_cut:
                    self.state.cut_profiles.append(name)
                if parsed.bad_line:
                    record.line = parsed.bad_line
                    record.unread("could not be parsed as R")
        record.line = line

    def read_uncalled_functions(self) -> None:
        """What they load is possible, since S3 methods and hooks are not called by name."""
        self.record.is_past_the_end = True
        for closure in self._closures:  # The list grows meanwhile.
            if not closure.is_read:
                self.escape(closure)

    def evaluate(self, node: Node | None, scope: Scope) -> Value:
        """Follows an expression, and gives its value if that is known."""
        self._spend(1)
        if isinstance(node, Constant):
            return node.values
        if isinstance(node, Function):
            self._closures.append(Closure(node, scope, self.record.file))
            return self._closures[-1]
        if isinstance(node, Name):
            return self.variable(node.text, scope)
        return node and self._call(node, scope)

    def force(self, promise: Promise | None) -> Value:
        """Evaluates an argument, once."""
        if promise and not promise.is_kept:
            promise.is_kept = True
            promise.value = self.evaluate(promise.node, promise.scope)
        return promise.value if promise else None

    def vector(self, promise: Promise | None) -> Vector | None:
        """Evaluates an argument that should be data."""
        value = self.force(promise)
        self.escape(value)
        return value if isinstance(value, tuple) else None

    def texts(self, promise: Promise | None) -> list[str] | None:
        """Evaluates an argument as texts."""
        vector = self.vector(promise)
        return None if vector is None else list(map(values.text_of, vector))

    def text(self, promise: Promise | None) -> str | None:
        """Evaluates an argument as one text."""
        texts = self.texts(promise)
        return texts[0] if texts and len(texts) == 1 else None

    def truth(self, promise: Promise | None, default: bool | None = None) -> bool | None:
        """Evaluates an argument as a condition."""
        if promise is None:
            return default
        vector = self.vector(promise) or ()
        return bool(vector[0]) if len(vector) == 1 and not isinstance(vector[0], str) else None

    def variable(self, name: str, scope: Scope) -> Value:
        """Looks a name up."""
        for each in scope.chain():
            if name in each.variables:
                value = each.variables[name]
                return self.force(value) if isinstance(value, Promise) else value
        builtin = self.builtin(name)
        return builtin if builtin.name in self._effects else values.constant(self.state, name)

    def builtin(self, name: str, package: str | None = None) -> Builtin:
        """Gives a function that the job has not defined, with its package where that matters."""
        packages = [package] if package else self._packages_of.get(name, ())
        known = (p for p in packages if f"{p}::{name}" in self._effects)
        owner = next((p for p in known if p == package or p in self.record.attached), None)
        return Builtin(f"{owner}::{name}" if owner else name)

    def function(self, name: str, scope: Scope) -> Closure | Builtin:
        """Looks a name up as R does for a call, past any data of that name."""
        holders = (each for each in scope.chain() if name in each.variables)
        found = (self.variable(name, holder) for holder in holders)
        own = next((f for f in found if isinstance(f, Closure | Builtin)), None)
        return own or self.builtin(name)

    def assign(self, name: str, value: Value, scope: Scope) -> None:
        """Sets a variable."""
        if self._overwritten:
            first = value if isinstance(value, Closure) else None
            self._overwritten[-1].setdefault((scope, name), scope.variables.get(name, first))
        is_outer = scope is self.globals and "return" in self.record.exits
        if is_outer or self.record.exits & {"break", "next", "error"}:
            self.escape(value)
            value = None
        scope.variables[name] = value

    def apply(self, function: Value, arguments: Arguments, scope: Scope) -> Value:
        """Calls a function."""
        if isinstance(function, Closure):
            return self._enter(function, arguments)
        name = function.name if isinstance(function, Builtin) else ""
        if effect := self._effects.get(name):
            return effect(self, Invocation(name, arguments, scope))
        if name in _HANDS_ON and arguments:
            return self.force(arguments[0][1])
        if name in values.FUNCTIONS or name in _EAGER:
            return self._computed(name, arguments)
        if name.startswith("torch_") and "torch" in self.record.folders:
            # This is where a job dies that has gone on after require(torch) or try().
            self.record.load_package("torch", attaches=False)
        self.hand_over(arguments, "possible" if name in _QUOTES else "likely")
        self.record.may_fail()
        return None

    def hand_over(self, arguments: Arguments, certainty: Certainty = "likely") -> None:
        """Reads the arguments of a function that is not known, and may or may not use them."""
        for _, promise in arguments:
            if not promise.is_kept and isinstance(promise.node, Call):
                with self.perhaps(f"the code at {self.record.place} is run", certainty):
                    self.force(promise)
            self.escape(self.force(promise))

    def escape(self, value: Value) -> None:
        """Reads a function that goes where its calls cannot be seen."""
        if isinstance(value, Closure) and not value.has_escaped:
            value.has_escaped = True
            arguments = [
                (tag, Promise(None, value.scope)) for tag, _ in value.definition.parameters
            ]
            with self.perhaps(f"a function in {value.file} is called"):
                self.escape(self._enter(value, arguments, is_escaping=True))
        elif isinstance(value, Builtin) and value.name in _HEEDED_AS_VALUES:
            with self.perhaps(f"{value.name}() is called"):
                self.apply(value, [(None, Promise(None, self.globals))], self.globals)

    @contextmanager
    def perhaps(
        self, trigger: str, certainty: Certainty = "possible"
    ) -> Iterator[dict[tuple[Scope, str], Value | Promise]]:
        """Reads code that may not run. The variables that it changes are unknown afterwards."""
        record, before = self.record, dict[tuple[Scope, str], Value | Promise]()
        self._overwritten.append(before)
        try:
            with record.within(
                record.context.at_most(certainty, trigger)._replace(is_undecided=True)
            ):
                yield before
        except Leaving as leaving:
            self.escape(leaving.value)
            record.exits.add(leaving.way)
        finally:
            self._overwritten.pop()
        for (scope, name), old in before.items():
            if (new := scope.variables[name]) != old:
                scope.variables[name] = old
                self.assign(name, None, scope)
                self.escape(new if isinstance(new, Closure | Builtin) else None)
                self.escape(old if isinstance(old, Closure | Builtin) else None)

    @contextmanager
    def catching(self, *ways: Exit) -> Iterator[None]:
        """Reads code after which the job goes on, in whichever of these ways it is left."""
        earlier = self.record.exits.intersection(ways)
        try:
            yield
        except Leaving as leaving:
            if leaving.way not in ways:
                raise
        finally:
            self.record.exits = self.record.exits.difference(ways) | earlier

    def _spend(self, steps: int) -> None:
        self.state.work += steps
        if self.state.work > limits.R_STEPS:
            raise _TooMuch
        memory.check()

    def _call(self, call: Call, scope: Scope) -> Value:
        name = spelled(call.function)
        function = self.function(name, scope) if name else self.evaluate(call.function, scope)
        arguments: list[tuple[str | None, Promise]] = []
        for tag, node in call.arguments:
            if isinstance(node, Name) and node.text == "...":
                dots = next((each.dots for each in scope.chain() if each.dots is not None), ())
                arguments += dots
                self._spend(len(dots))
            else:
                arguments.append((tag, Promise(node, scope) if node else _LEFT_OUT))
        self._spend(len(arguments))
        self.record.line = call.line
        return self.apply(function, arguments, scope)

    def _enter(self, closure: Closure, arguments: Arguments, is_escaping: bool = False) -> Value:
        parameters, record = closure.definition.parameters, self.record
        self._spend(1 + len(parameters) * len(arguments) // 8)
        closure.is_read = True
        bound, rest = match([tag or "" for tag, _ in parameters], arguments)
        scope = Scope(closure.scope)
        for tag, default in parameters:
            if tag == "...":
                scope.dots = [(None, bound[tag])] if tag in bound else rest
            elif tag:
                scope.variables[tag] = bound.get(tag) or Promise(default, scope)
        here, value = record.context, None
        files = here.files if closure.file == record.file else (*here.files, closure.file)
        answer = "tested" if here.answer == "needed" else here.answer
        if closure in self._entered and not is_escaping:
            # One more call, with no known argument, stands for all of a recursion.
            self.hand_over(arguments)
            self.escape(closure)
            return None
        self._entered.append(closure)
        try:
            with record.within(here._replace(files=files, answer=answer)), self.catching("return"):
                try:
                    value = self.evaluate(closure.definition.body, scope)
                except Leaving as leaving:
                    if leaving.way != "return":
                        raise
                    value = leaving.value
                if "return" in record.exits:
                    self.escape(value)
                    value = None
        finally:
            self._entered.pop()
        self.hand_over([each for each in arguments if not each[1].is_kept], "possible")
        return value

    def _computed(self, name: str, arguments: Arguments) -> Vector | None:
        context = self.record.context
        if name == "stopifnot":
            context = context._replace(answer="needed")
        elif context.answer == "needed" and name != "isTRUE":
            context = context._replace(answer="tested")
        with self.record.within(context):
            vectors = [(tag, self.vector(promise)) for tag, promise in arguments]
        known = [(tag, vector) for tag, vector in vectors if vector is not None]
        if name not in values.FUNCTIONS or len(known) < len(vectors):
            return None
        given = [vector for tag, vector in known if not tag]
        try:
            result = values.FUNCTIONS[name](self.state, given, {t: v for t, v in known if t})
        except (ValueError, IndexError, TypeError):  # These are not the arguments that it takes.
            result = None
        read = (each for vector in (*(v for _, v in known), result or ()) for each in vector)
        self._spend(sum(1 + len(str(each)) // _CHARACTERS_IN_A_STEP for each in read))
        is_small = all(len(str(each)) <= limits.VARIABLE_BYTES for each in result or ())
        return result if is_small else None
