"""Shell variables and their expansion, as R's ldpaths and Renviron files use them."""

import re

from torchdoctor.core import limits

_PLAIN = re.compile(r"""[^$`'"]+""")
_NAME = re.compile(r"\$(\w+)")
_BRACE = re.compile(r"\$\{|\}")
_PARAMETER = re.compile(r"(\w+)(?:(:?)([-=+])(.*))?", re.S)


class NotUnderstood(Exception):
    pass


class Variables(dict[str, str]):
    _room = limits.SHELL_BYTES  # a few lines of A=$A$A would fill any memory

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
        """What the text at one place stands for, and where it ends."""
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
        self._room -= len(text)
        if self._room < 0:
            raise NotUnderstood
        return text


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += -1 if brace.group() == "}" else 1
        if not depth:
            return brace.start()
    raise NotUnderstood
