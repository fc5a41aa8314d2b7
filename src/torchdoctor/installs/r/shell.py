"""Follows the little shell language of R's `ldpaths`, without running it."""

import re
import shlex
from collections.abc import Mapping

from torchdoctor.core import limits

_PLAIN = re.compile(r"""[^$`'"]+""")
_NAME = re.compile(r"\$(\w+)")
_BRACE = re.compile(r"\$\{|\}")
_PARAMETER = re.compile(r"(\w+)(?:(:?)([-=+])(.*))?", re.S)

_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)=(.*)", re.S)
_STATEMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\$\{[^{}]*\}|[^;\n])+""")
_UNAME = re.compile(r"(?:\$\(|`)uname(?: -([sm]))?[)`]")


class NotUnderstood(Exception):
    """The text uses more of the shell than is followed here, or goes beyond a limit."""


class Variables(dict[str, str]):
    """These are a shell's variables, with a budget for how much text they may expand."""

    # Without a budget, a few lines of A=$A$A would fill any memory.
    _bytes_left = limits.SHELL_BYTES

    def expand(self, text: str, depth: int = 0) -> str:
        """Expands parameters and removes quotes. `${NAME=value}` assigns."""
        if depth > limits.SHELL_DEPTH:
            raise NotUnderstood
        self._spend(text)
        pieces, at, is_quoted = [], 0, False
        while at < len(text):
            if text[at] == '"':
                is_quoted, at = not is_quoted, at + 1
            else:
                piece, at = self._piece(text, at, is_quoted, depth)
                pieces.append(self._spend(piece))
        if len(result := "".join(pieces)) > limits.VARIABLE_BYTES:
            raise NotUnderstood
        return result

    def _piece(self, text: str, at: int, is_quoted: bool, depth: int) -> tuple[str, int]:
        """Gives what the text at one place stands for, and where that piece ends."""
        if text.startswith(("$(", "`"), at):
            raise NotUnderstood
        if text.startswith("${", at):
            end = _closing_brace(text, at)
            return self._parameter(text[at + 2 : end], depth + 1), end + 1
        if name := _NAME.match(text, at):
            return self.get(name[1], ""), name.end()
        if text[at] == "'" and not is_quoted and (end := text.find("'", at + 1)) > 0:
            return text[at + 1 : end], end + 1
        end = plain.end() if (plain := _PLAIN.match(text, at)) else at + 1
        return text[at:end], end

    def _parameter(self, text: str, depth: int) -> str:
        match = _PARAMETER.fullmatch(text)
        if match is None:
            raise NotUnderstood
        name, colon, operator, default = match.groups()
        is_set = bool(self.get(name)) if colon else name in self
        if operator == "+":
            return self.expand(default, depth) if is_set else ""
        if is_set or not operator:
            return self.get(name, "")
        value = self.expand(default, depth)
        if operator == "=":
            self[name] = value
        return value

    def _spend(self, text: str) -> str:
        self._bytes_left -= len(text)
        if self._bytes_left < 0:
            raise NotUnderstood
        return text


def evaluate(script: str, env: Mapping[str, str], machine: str) -> tuple[dict[str, str], list[str]]:
    """Follows a script, and gives the variables afterwards and the statements not understood."""
    variables, unknown = Variables(env), []
    branches: list[str] = []  # The state of each open `if`: "running", "waiting" or "done".
    if len(script) > limits.VARIABLE_BYTES:
        return variables, [f"all of its {len(script):,} characters"]
    script = _UNAME.sub(lambda match: machine if match[1] == "m" else "Linux", script)
    for statement in _statements(script):
        word, _, rest = statement.partition(" ")
        # No branch runs inside one that does not, so the innermost decides.
        is_running = not branches or branches[-1] == "running"
        try:
            if word == "if":
                branches.append("done")
                if is_running:
                    branches[-1] = "running" if _test(rest, variables) else "waiting"
            elif word in ("elif", "else") and branches:
                was_waiting, branches[-1] = branches[-1] == "waiting", "done"
                if was_waiting:
                    is_taken = word == "else" or _test(rest, variables)
                    branches[-1] = "running" if is_taken else "waiting"
            elif word == "fi" and branches:
                branches.pop()
            elif is_running and word in ("return", "exit"):
                break
            elif is_running:
                _perform(statement, variables)
        except NotUnderstood:
            unknown.append(statement)
    return variables, unknown


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += -1 if brace.group() == "}" else 1
        if not depth:
            return brace.start()
    raise NotUnderstood


def _statements(script: str) -> list[str]:
    code = re.sub(r"(?m)(^|\s)#.*", "", script.replace("\\\n", " "))
    statements = []
    for text in _STATEMENT.findall(code):
        statement = re.sub(r"^then\b", "", text.strip().replace("\t", " ")).strip()
        if statement.startswith("else "):
            statements.append("else")
            statement = statement.removeprefix("else ").strip()
        statements.append(statement)
    return list(filter(None, statements))


def _perform(statement: str, variables: Variables) -> None:
    word, _, rest = statement.partition(" ")
    if assignment := _ASSIGNMENT.fullmatch(statement):
        variables[assignment[1]] = variables.expand(assignment[2])
    elif word == ":":
        variables.expand(rest)
    elif word == "unset":
        for name in rest.split():
            variables.pop(name, None)
    elif word != "export":
        raise NotUnderstood


def _test(condition: str, variables: Variables) -> bool:
    try:
        words = [variables.expand(word) for word in shlex.split(condition)]
    except ValueError as error:
        raise NotUnderstood from error
    match [word for word in words if word not in ("test", "[", "]", "[[", "]]")]:
        case ["-n", value] | [value]:
            return bool(value)
        case ["-z", value]:
            return not value
        case [left, "=" | "==" | "!=" as operator, right]:
            return (left == right) != (operator == "!=")
    raise NotUnderstood
