"""Follows the little shell language of R's `ldpaths` file, without running it."""

import re
import shlex
from collections.abc import Mapping

_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)=(.*)", re.S)
_PARAMETER = re.compile(r"(\w+)(?:(:?)([-=+])(.*))?", re.S)
_STATEMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\$\{[^}]*\}|[^;\n])+""")
_UNAME = re.compile(r"(?:\$\(|`)uname(?: -([sm]))?[)`]")


class NotUnderstood(Exception):
    pass


def evaluate(script: str, env: Mapping[str, str], machine: str) -> tuple[dict[str, str], list[str]]:
    """The variables afterwards, and the statements that could not be followed."""
    variables, unknown = dict(env), []
    branches: list[str] = []  # for each open `if`: "running", "waiting" or "done"
    script = _UNAME.sub(lambda match: machine if match[1] == "m" else "Linux", script)
    for statement in _statements(script):
        word, _, rest = statement.partition(" ")
        is_running = all(branch == "running" for branch in branches)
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


def expand(text: str, variables: dict[str, str]) -> str:
    """Expands parameters and removes quotes. `${NAME=value}` assigns."""
    result, at, is_quoted = "", 0, False
    while at < len(text):
        character = text[at]
        if text.startswith(("$(", "`"), at):
            raise NotUnderstood
        if text.startswith("${", at):
            end = _closing_brace(text, at)
            result += _parameter(text[at + 2 : end], variables)
            at = end
        elif character == "$" and (name := re.match(r"\w+", text[at + 1 :])):
            result += variables.get(name.group(), "")
            at += name.end()
        elif character == "'" and not is_quoted and (end := text.find("'", at + 1)) > 0:
            result += text[at + 1 : end]
            at = end
        elif character == '"':
            is_quoted = not is_quoted
        else:
            result += character
        at += 1
    return result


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


def _perform(statement: str, variables: dict[str, str]) -> None:
    word, _, rest = statement.partition(" ")
    if assignment := _ASSIGNMENT.fullmatch(statement):
        variables[assignment[1]] = expand(assignment[2], variables)
    elif word == ":":
        expand(rest, variables)
    elif word == "unset":
        for name in rest.split():
            variables.pop(name, None)
    elif word != "export":
        raise NotUnderstood


def _test(condition: str, variables: dict[str, str]) -> bool:
    try:
        words = [expand(word, variables) for word in shlex.split(condition)]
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


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for at in range(start, len(text)):
        depth += text.startswith("${", at) - (text[at] == "}")
        if not depth:
            return at
    raise NotUnderstood


def _parameter(text: str, variables: dict[str, str]) -> str:
    match = _PARAMETER.fullmatch(text)
    if match is None:
        raise NotUnderstood
    name, colon, operator, default = match.groups()
    is_set = bool(variables.get(name)) if colon else name in variables
    if operator == "+":
        return expand(default, variables) if is_set else ""
    if is_set or not operator:
        return variables.get(name, "")
    value = expand(default, variables)
    if operator == "=":
        variables[name] = value
    return value
