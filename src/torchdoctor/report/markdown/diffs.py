"""The ticket for the differences between two saved files."""

import os
from collections.abc import Sequence

from torchdoctor.core.rules import Rules
from torchdoctor.core.text import count
from torchdoctor.node.documents import Json
from torchdoctor.node.variables import loading_variables
from torchdoctor.report.diff import absence
from torchdoctor.report.markdown.background import about
from torchdoctor.report.markdown.privacy import Privacy
from torchdoctor.report.markdown.syntax import facts, fenced, joined, section


def diff_ticket(
    document: Json, first: Json, second: Json, arguments: Sequence[str] | None = None
) -> str:
    """`first` and `second` are the compared documents, which say whose homes to mask."""
    rules = Rules((), os.environ)  # anyone may have written them, with any variable in them
    allowed = [loading_variables(side.get("environment") or {}, rules) for side in (first, second)]
    privacy = Privacy(*({"environment": variables} for variables in allowed))
    found = privacy.applied(
        [
            item
            for item in document["differences"]
            if item["topic"] != "variable" or any(item["name"] in side for side in allowed)
        ]
    )
    findings = [item for item in found if item["topic"] == "finding"]
    causes = [item for item in found if item["is_likely_cause"]]
    others = [item for item in found if item["topic"] != "finding" and not item["is_likely_cause"]]
    sides = {"A": _side(document["first"], first), "B": _side(document["second"], second)}
    blocks = [
        f"# torchdoctor diff: {count(len(found), 'difference') if found else 'no difference'}",
        facts(privacy.applied(sides)),
        section("Findings", _listed(findings)),
        section("Likely causes", _listed(causes)),
        section("Other differences", _listed(others)),
        about(document, privacy, arguments),
    ]
    return joined(*blocks) + "\n"


def _side(path: str, document: Json) -> str:
    known = (document["node"].get(key) for key in ("name", "os", "site"))
    return ", ".join([path, *(fact for fact in known if fact and isinstance(fact, str))])


def _listed(differences: list[Json]) -> str:
    return fenced(
        line
        for item in differences
        for line in (
            item["name"],
            f"  A  {item['first'] or absence(item['topic'])}",
            f"  B  {item['second'] or absence(item['topic'])}",
        )
    )
