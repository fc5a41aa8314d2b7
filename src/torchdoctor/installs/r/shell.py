"""Follows the little shell language of R's `ldpaths` file, without running it."""

import re
import shlex
from collections.abc import Mapping

from torchdoctor.core import limits
from torchdoctor.installs.r.variables import NotUnderstood, Variables

_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)=(.*)", re.S)
_STATEMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\$\{[^{}]*\}|[^;\n])+""")
_UNAME = re.compile(r"(?:\$\(|`)uname(?: -([sm]))?[)`]")


def evaluate(script: str, env: Mapping[str, str], machine: str) -> tuple[dict[str, str], list[str]]:
    """The variables afterwards, and the statements that could not be followed."""
    variables, unknown = Variables(env), []
    branches: list[str] = []  # for each open `if`: "running", "waiting" or "done"
    if len(script) > limits.VARIABLE_BYTES:
        return variables, [f"all of its {len(script):,} characters"]
    script = _UNAME.sub(lambda match: machine if match[1] == "m" else "Linux", script)
    for statement in _statements(script):
        word, _, rest = statement.partition(" ")
        is_running = not branches or branches[-1] == "running"  # none runs in one that does not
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
