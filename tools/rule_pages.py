"""Makes docs/rules.md from rules/, for `make docs`."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchdoctor.core.codec import Json
from torchdoctor.features.explain.documents import rules_json
from torchdoctor.features.explain.render import rule_page
from torchdoctor.rulebook.rules import Rules

_PAGE = Path(__file__).parents[1] / "docs/rules.md"
_OPENING = """\
# Rules

<!-- Made by `make docs` from rules/. Change the rule's file there. -->

Each finding is named after a rule, and `torchdoctor explain RULE` prints its section of this page.
To start from an error message, see [help desk](help-desk.md). A site can reword the rules and add
its own: see [rule files](sites.md#rule-files).

| Severity | In `scan` |
|---|---|
| error | torch, an extension or a job's [certain import](jobs.md#certainty) will not load |
| warning | It loads, and may misbehave or fail later |
| note | Worth knowing |

A healthy install has no errors and no warnings. Most rules are errors where the load fails on
them, and warnings where it does not.
"""
_PREFLIGHT = "[`preflight`](preflight.md) adds these, and judges the job instead of the install:\n"
_LOG_ONLY = "Only [`explain --log`](logs.md) names these:\n"
_NOT_RUN = "<!-- not run: it needs an install with this fault -->\n"


def generated() -> dict[Path, str]:
    shipped = Rules()
    rules = rules_json(shipped, shipped.names)["rules"]
    parts = [_OPENING, _table(r for r in rules if not (r["preflight_only"] or r["log_only"]))]
    parts += [_PREFLIGHT, _table(rule for rule in rules if rule["preflight_only"])]
    parts += [_LOG_ONLY, _table(rule for rule in rules if rule["log_only"])]
    parts += map(_section, rules)
    return {_PAGE: "\n".join(parts)}


def _table(rules: Iterable[Json]) -> str:
    rows = (f"| [`{rule['rule']}`](#{rule['rule']}) | {rule['summary']} |\n" for rule in rules)
    return "| Rule | Means |\n|---|---|\n" + "".join(rows)


def _section(rule: Json) -> str:
    return "\n\n".join(_blocks(rule_page(rule, "##"))) + "\n"


def _blocks(markdown: str) -> Iterator[str]:
    for block in markdown.strip().split("\n\n"):
        if block.startswith("```"):
            yield _NOT_RUN * block.startswith("```sh") + block
        else:
            glued = re.sub("`[^`]+`", lambda code: code.group().replace(" ", "\0"), block)
            yield textwrap.fill(glued, 100, break_on_hyphens=False).replace("\0", " ")
