"""Reads how a package's own code opens its libraries while it is being imported.

Imports inside the package are followed with a regular expression. Only the few modules that name a
library, or that define or call a function on the way to it, are parsed.
"""

import ast
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache

from torchdoctor.core import limits, memory
from torchdoctor.fs.view import FileView

_LOADERS = frozenset({"load_library", "CDLL", "PyDLL", "LoadLibrary", "dlopen"})
_LONG_STRING = re.compile(
    r'"""[^"]*(?:"(?!"")[^"]*){0,500}"""|' r"'''[^']*(?:'(?!'')[^']*){0,500}'''"
)
_CLASS = re.compile(r"\nclass .*(?:\n[\r\n]*[ \t#)].*){0,2000}")
_STATEMENT = re.compile(
    r"\n(?:(?P<block>(?:def|class|async|if|try|with|for|while)\b.{0,200})|(?P<indent>[ \t]{0,16})"
    r"(?:from +(?P<base>[\w.]{1,200}) +)?import +(?P<names>\([^)]{0,8000}\)|.{0,1000}))"
)
_COMMENT, _PAST_THE_NAME = re.compile("#.*"), re.compile(r"[^\w.].*", re.S)
_NOT_RUN = re.compile(r"def|class|async|.*(TYPE_CHECKING|__main__)")
_ON_LINUX = re.compile(r"""[\w.]+(\(\))?(\.startswith\(| == )'([Ll]inux|posix)'\)?""")


class Reach(IntEnum):
    """How far a package's import goes towards opening a library."""

    NEVER = 0  # As far as its code shows.
    GUARDED = 1  # It happens under a condition, or a failure is caught.
    CERTAIN = 2


def _surest(reaches: Iterable[Reach]) -> Reach:
    """Gives the greatest, and works out none after one that is certain."""
    best = Reach.NEVER
    for reach in reaches:
        if (best := max(best, reach)) is Reach.CERTAIN:
            break
    return best


@dataclass(eq=False)
class _Scope:
    """The strings and calls of one function, or of a module's own statements."""

    module: str
    name: str = ""
    strings: list[tuple[str, Reach]] = field(default_factory=list)
    calls: dict[str, Reach] = field(default_factory=dict)


class OwnCode:
    """The source of one top-level package, which is read when the first question is asked."""

    def __init__(self, view: FileView, folder: str) -> None:
        self._view = view
        self._folder = folder
        self._texts: dict[str, str] = {}
        # Classes and docstrings belong to no scope, so a mention in them is worth no parse.
        self._outlines: dict[str, str] = {}
        self._parsed: dict[str, dict[str, _Scope]] = {}
        self._loading: dict[_Scope, Reach] = {}

    def imports(self, path: str) -> Reach:
        """Tells whether an import statement reaches the compiled module at `path`."""
        folder, name = os.path.split(path)
        return self._modules.get(f"{folder}/{name.partition('.')[0]}", Reach.NEVER)

    def opens(self, word: str, is_name: Callable[[str], object]) -> Reach:
        """Tells whether a library is opened under a name that holds `word` and passes `is_name`."""
        # A file's name starts a string, or follows a folder or a field of an f-string. Parsing
        # every module that has the word would mean all of torchaudio, for libtorchaudio.so.
        as_a_name = re.compile(rf"""{re.escape(word)}(?<=["'/}}].{{{len(word)}}})(?![\w.-]*/)""")
        reaches = (
            self._reached(scope, reach, Reach.NEVER, set())
            for scope in self._scopes_with(as_a_name.search)
            for text, reach in scope.strings
            if word in text and is_name(os.path.basename(text))
        )
        return _surest(reaches)

    def opens_globally(self, word: str) -> bool:
        """Tells whether a module that names a library also asks for RTLD_GLOBAL."""
        return any(word in text and "RTLD_GLOBAL" in text for text in self._texts.values())

    @cached_property
    def _modules(self) -> dict[str, Reach]:
        """The modules that the import reaches, each by its path without a suffix."""
        found: dict[str, Reach] = {}
        pending = {Reach.CERTAIN: [self._folder], Reach.GUARDED: []}
        room = limits.OWN_CODE_BYTES
        for reach, modules in pending.items():
            for module in modules:  # The list grows as imports are met.
                if module in found or len(found) >= limits.OWN_CODE_NAMES:
                    continue
                found[module] = reach
                path = self._source(module) if room > 0 else None
                if path is None:
                    continue
                memory.check()
                text = self._view.raw_text(path, limits.TEXT_BYTES)
                self._texts[module], room = text, room - len(text)
                code = "\n" + _LONG_STRING.sub("", text)
                self._outlines[module] = _CLASS.sub("", code)
                for imported, is_plain in self._imported(os.path.dirname(path), code):
                    waiting = pending[reach if is_plain else Reach.GUARDED]
                    if imported not in found and len(waiting) < 4 * limits.OWN_CODE_NAMES:
                        waiting.append(imported)
        return found

    def _source(self, module: str) -> str | None:
        folder, name = os.path.split(module)
        beside = self._view.names_starting(folder, name)
        if name in beside and self._view.is_file(f"{module}/__init__.py"):
            return f"{module}/__init__.py"
        return f"{module}.py" if f"{name}.py" in beside else None

    def _imported(self, here: str, code: str) -> Iterator[tuple[str, bool]]:
        """Yields the package's modules that some code imports, and whether it does so plainly."""
        site, top = os.path.split(self._folder)
        is_run, last = True, code.rfind("import ")
        end = code.find("\n\n\n", last) % (len(code) + 1)  # Most code comes after its last import.
        for match in _STATEMENT.finditer(code, 0, end):
            if match["block"]:
                is_run = not _NOT_RUN.match(match["block"])
                continue
            if match["indent"] and not is_run:
                continue
            base = match["base"] or ""
            dots = len(base) - len(base.lstrip("."))
            if not dots and top not in match[0]:
                continue
            start = os.path.normpath(here + "/.." * (dots - 1)) if dots else site
            for item in _COMMENT.sub("", match["names"]).strip("()").split(","):
                name = _PAST_THE_NAME.sub("", item.strip())
                parts = [part for part in f"{base}.{name}".split(".") if part]
                module = start
                for part in parts[: limits.OWN_CODE_DEPTH] if dots or parts[:1] == [top] else ():
                    module = f"{module}/{part}"
                    if module.startswith(f"{self._folder}/"):
                        yield module, not match["indent"]

    def _scopes_with(self, is_in: Callable[[str], object]) -> Iterator[_Scope]:
        for module in self._modules:
            if is_in(self._outlines.get(module, "")):
                yield from self._scopes(module).values()

    def _scopes(self, module: str) -> dict[str, _Scope]:
        if module not in self._parsed and len(self._parsed) < limits.OWN_CODE_PARSES:
            memory.check()
            self._parsed[module] = _parse(module, self._texts[module])
        return self._parsed.get(module, {})

    def _reached(self, scope: _Scope, reach: Reach, load: Reach, seen: set[_Scope]) -> Reach:
        """Goes up through the callers of a scope, until it comes to a module's own statements."""
        if scope in seen or len(seen) >= limits.OWN_CODE_DEPTH:
            return Reach.NEVER
        seen.add(scope)
        load = load or self._loads(scope, 0)
        if not scope.name:
            return min(reach, load, self._modules[scope.module])
        calling = self._scopes_with(lambda text: f"{scope.name}(" in text)
        callers = [caller for caller in calling if scope.name in caller.calls]
        reaches = (
            self._reached(caller, min(reach, caller.calls[scope.name]), load, seen)
            for caller in callers
            if self._scopes(caller.module).get(scope.name, scope) is scope
        )
        return _surest(reaches)

    def _loads(self, scope: _Scope, depth: int) -> Reach:
        """Tells whether a scope calls dlopen, itself or through the package's functions."""
        if scope not in self._loading:
            self._loading[scope] = best = Reach.NEVER
            for name, reach in scope.calls.items():
                callee = self._function(scope.module, name)
                if callee and callee is not scope and depth < limits.OWN_CODE_DEPTH:
                    best = max(best, min(reach, self._loads(callee, depth + 1)))
                elif name in _LOADERS:
                    best = max(best, reach)
            self._loading[scope] = best
        return self._loading[scope]

    def _function(self, module: str, name: str) -> _Scope | None:
        """Finds a function in the module that calls it, or else in one that opens libraries."""
        places = (m for m in (module, *self._openers) if f"\ndef {name}(" in self._outlines[m])
        return next((self._scopes(place).get(name) for place in places), None)

    @cached_property
    def _openers(self) -> list[str]:
        return [m for m, code in self._outlines.items() if any(f"{n}(" in code for n in _LOADERS)]


@lru_cache(maxsize=16)  # A gated job asks of a package twice: as an import, and as an extension.
def _parse(module: str, text: str) -> dict[str, _Scope]:
    """Gives a module's scopes by name. It has none if it is too large or is not understood."""
    if len(text) > limits.OWN_CODE_PARSE_BYTES:
        return {}
    scopes = {"": _Scope(module)}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
        _read_block(tree.body, scopes[""], Reach.CERTAIN)
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                scopes[node.name] = _Scope(module, node.name)
                _read_block(node.body, scopes[node.name], Reach.CERTAIN)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    return scopes


def _read_block(
    block: Sequence[ast.stmt], scope: _Scope, reach: Reach, insists: bool = False
) -> None:
    # Code that tries things in turn, and then raises an error, needs one of them to work.
    insists = insists or (_raises(block) and any(isinstance(s, ast.For | ast.Try) for s in block))
    for node in block:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        for name, value in ast.iter_fields(node):
            parts = value if isinstance(value, list) else [value]
            if name in ("body", "orelse", "finalbody"):
                is_sure = name == "finalbody" or (name == "body" and _runs(node, insists))
                _read_block(parts, scope, reach if is_sure else Reach.GUARDED, insists)
            else:
                inner = Reach.GUARDED if name in ("handlers", "cases") else reach
                _read_expressions(parts, scope, inner)
        if not insists and _may_leave(node):
            reach = Reach.GUARDED


def _may_leave(node: ast.AST) -> bool:
    """Tells whether a statement may skip those that follow it."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
        return False
    is_jump = isinstance(node, ast.Return | ast.Continue | ast.Break)
    return is_jump or any(map(_may_leave, ast.iter_child_nodes(node)))


def _runs(node: ast.stmt, insists: bool) -> bool:
    """Tells whether the body of a statement is sure to run, with its failure not swallowed."""
    match node:
        case ast.If():
            return _raises(node.orelse) or bool(_ON_LINUX.fullmatch(ast.unparse(node.test)))
        case ast.Try():
            return insists or all(_raises(handler.body) for handler in node.handlers)
        case ast.For():
            return insists or isinstance(node.iter, ast.List | ast.Tuple)
        case ast.With():
            return not any("suppress" in ast.unparse(item) for item in node.items)
    return False


def _raises(block: Sequence[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Raise)


def _read_expressions(parts: Sequence[object], scope: _Scope, reach: Reach) -> None:
    for part in (part for part in parts if isinstance(part, ast.AST)):
        nodes = list(ast.walk(part))
        is_choice = any(isinstance(node, ast.IfExp | ast.Lambda | ast.BoolOp) for node in nodes)
        own = Reach.GUARDED if is_choice else reach
        for node in nodes:
            match node:
                case ast.Constant(value=str(text)) if " " not in text:
                    scope.strings.append((text, own))
                case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                    scope.calls[name] = max(own, scope.calls.get(name, own))
