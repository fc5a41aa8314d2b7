"""The rules, and the rules behind a log, as JSON values. Text and Markdown are made from these."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from torchdoctor import __version__
from torchdoctor.core.rule_formats import Rule
from torchdoctor.core.rules import Rules
from torchdoctor.core.text import count, quote
from torchdoctor.node.documents import SCHEMA, Json

if TYPE_CHECKING:
    from torchdoctor.checks.log import Cause, Reading

_HEAD = {"schema": SCHEMA, "torchdoctor": __version__, "command": "explain"}


def rules_json(rules: Rules, names: list[str]) -> Json:
    return _HEAD | {"rules": [_rule(name, rules.rule(name)) for name in names]}


def log_json(reading: "Reading", rules: Rules) -> Json:
    return _HEAD | {
        "ok": not (reading.causes or reading.unread),
        "log": reading.name,
        "lines": reading.lines,
        "unread": reading.unread,
        "causes": [_cause(cause, rules.rule(cause.rule)) for cause in reading.causes],
        "effects": [quote._asdict() for effect in reading.effects for quote in effect.quotes[:1]],
    }


def log_verdict(document: Json) -> str:
    """What follows the log's name in the first sentence."""
    causes = document["causes"]
    if not causes:
        return f"has no symptom that torchdoctor knows, in {count(document['lines'], 'line')}."
    if causes[0]["basis"] == "vague":
        return f"shows a failure, but not its cause. The best guess is {causes[0]['rule']}."
    if len(causes) == 1:
        return f"points to {causes[0]['rule']}."
    return f"points to {len(causes)} causes. Start with {causes[0]['rule']}."


def repeats(cause: Json) -> str | None:
    more = cause["lines"] - len(cause["quotes"])
    floor = "at least " * cause["is_count_capped"]
    return f"{floor}{count(more, 'more line')} of this kind" if more else None


def text_blocks(text: str) -> Iterator[str]:
    """A rule file's paragraphs, and its runs of indented lines, which are shown as they are."""
    lines = (line.rstrip() for line in text.expandtabs(4).split("\n"))
    for (has_text, _), run in groupby(lines, lambda line: (bool(line), line.startswith(" "))):
        if has_text:
            yield "\n".join(run)


def _rule(name: str, rule: Rule) -> Json:
    return {
        "rule": name,
        "summary": rule.summary,
        "explanation": rule.explanation,
        "symptoms": [*rule.symptoms, *rule.vague_symptoms],
        "shared_symptoms": list(rule.shared_symptoms),
        "remedy": rule.remedy,
        "steps": _steps(rule, None),
        "preflight_only": rule.preflight_only,
    }


def _cause(cause: "Cause", rule: Rule) -> Json:
    return {
        "rule": cause.rule,
        "summary": rule.summary,
        "basis": cause.weight.name.lower(),
        "quotes": [quote._asdict() for quote in cause.quotes],
        "lines": cause.lines,
        "is_count_capped": cause.is_count_capped,
        "less_likely": list(cause.rivals),
        "remedy": rule.remedy,
        "steps": _steps(rule, cause.install),
    }


def _steps(rule: Rule, install: str | None) -> list[Json]:
    def filled(line: str) -> str:
        if install is None:
            return line.replace(" {install}", "").replace("{install}", "PATH")
        return line.replace("{install}", quote(install))

    return [{"text": step.text, "command": filled(step.command)} for step in rule.steps]
