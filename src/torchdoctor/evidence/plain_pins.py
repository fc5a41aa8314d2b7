"""Recognises requirements that are plainly met, so that a healthy scan need not import packaging.

It never says that one is unmet: whatever is in doubt is left to that library.
"""

import operator
import re
from typing import NamedTuple

_REQUIREMENT = re.compile(r"([\w.-]+)\b ?(?:\[([\w, .-]*)\])? ?\(?([^;()]*)\)? ?(?:;|$)")
_RELEASE = r"[0-9]{1,9}(?:\.[0-9]{1,9}){0,7}"
_CLAUSE = re.compile(rf" *(==|~=|[<>]=?) *({_RELEASE})(\.\*)? *")
_INSTALLED = re.compile(rf"({_RELEASE})(?:\+[a-zA-Z0-9]+)?")
_ORDERS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt}


class PlainPin(NamedTuple):
    name: str
    extras: list[str]
    clauses: list[str]

    def is_met_by(self, version: str) -> bool:
        installed = _INSTALLED.fullmatch(version)
        return installed is not None and all(_holds(c, installed[1]) for c in self.clauses)


def plain_pin(text: str) -> PlainPin | None:
    """Whatever its marker says."""
    match = _REQUIREMENT.match(text)
    if match is None:
        return None
    extras = (match[2] or "").replace(",", " ").split()
    return PlainPin(match[1], extras, match[3].split(",") if match[3].strip() else [])


def _holds(clause: str, version: str) -> bool:
    match = _CLAUSE.fullmatch(clause)
    if match is None:
        return False
    sign, bound, is_prefix = match.groups()
    have, wanted, parts = _padded(version), _padded(bound), bound.count(".") + 1
    if is_prefix:
        return sign == "==" and have[:parts] == wanted[:parts]
    if sign == "~=" and have[: parts - 1] != wanted[: parts - 1]:
        return False
    return bool(_ORDERS.get(sign, operator.ge)(have, wanted))


def _padded(release: str) -> list[int]:
    return [*map(int, release.split(".")), *[0] * 8][:8]
