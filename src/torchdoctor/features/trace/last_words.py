"""Reads the end of a job's output for what it says of why the job ended."""

import re

from torchdoctor.rulebook.formats import Rule
from torchdoctor.rulebook.rules import Rules

_LAST_LINES = 12
_LONGEST_ERROR = 60  # More lines than this after a traceback show that the job went on.
_QUOTED = 400
# These are Python's own words for the start of a report, and for the links between its parts.
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = re.compile(r"(another exception occurred|the following exception):\W*(\w+\W+)?$")
_ERRORS_OF_CHILDREN = ("ChildFailedError", "CalledProcessError", "ProcessExitedException")
# A frame quotes source, which may name a library that has nothing to do with the error.
_QUOTED_SOURCE = re.compile(r"(\[\w+\]: ?)?    ")
_NO_ERROR = re.compile(r"Warning: |\bWARNING\b|\bINFO\b")


def last_words(output: str | None) -> str:
    """Gives the part of the output that says why a job ended, without warnings."""
    before, *reports = (output or "").split(_TRACEBACK)
    if not reports or _was_survived(reports[-1]):
        return "\n".join(_lines(reports[-1] if reports else before)[-_LAST_LINES:])
    first = len(reports) - 1
    while first and _CHAINED.search(reports[first - 1][-200:]):
        first -= 1
    lines = _lines("".join(reports[first:]))
    # Such an error only says that a child has failed. The child's own words come before it.
    if any(name in line for line in lines for name in _ERRORS_OF_CHILDREN):
        children = [each for each in reports[:first] if not _was_survived(each)]
        earlier = reports[first - 1] if first else before
        lines[:0] = _lines("".join(children)) or _lines(earlier)[-_LAST_LINES:]
    return "\n".join(lines)


def _was_survived(report: str) -> bool:
    return sum('File "' not in line for line in _lines(report)) > _LONGEST_ERROR


def _lines(text: str) -> list[str]:
    lines = (line for line in text.splitlines() if line.strip())
    return [line for line in lines if not (_QUOTED_SOURCE.match(line) or _NO_ERROR.search(line))]


def shows_crash(words: str, rules: Rules) -> bool:
    """Tells whether a shell or a launcher has said that one of the job's processes crashed."""
    return any(phrase in words for phrase in rules.rule("load-failed").vague_symptoms)


def known_symptom(words: str, rules: Rules) -> tuple[str, str] | None:
    """Finds a rule whose symptom is in the job's last words, and gives its name and that line."""
    known = {name: rules.rule(name) for name in (rules.names if words else ())}
    for name, rule in sorted(known.items(), key=lambda named: named[1].catch_all):
        if line := line_with_symptom(words, rule):
            return name, line
    return None


def line_with_symptom(words: str, rule: Rule) -> str | None:
    """Finds the last line that has one of a rule's symptoms."""
    # A rule about the node has vague symptoms that any crash would show.
    phrases = (*rule.symptoms, *(() if rule.preflight_only else rule.vague_symptoms))
    for line in reversed(words.splitlines()):
        is_about_it = not rule.mentions or any(word in line for word in rule.mentions)
        is_harmless = any(phrase in line for phrase in rule.harmless)
        if is_about_it and not is_harmless and any(phrase in line for phrase in phrases):
            return line.strip()[:_QUOTED]
    return None


def as_evidence(line: str) -> str:
    """Words a line of the output as the reason why a failure is blamed."""
    return f"the job's last output has: {line}"


def line_naming(words: str, names: list[str]) -> str | None:
    """Finds the last line that has one of some names as a whole word."""
    for name in filter(None, names):
        pattern = re.compile(rf"(?<![\w.+-]){re.escape(name)}(?![\w+-]|\.\w)")
        for line in reversed(words.splitlines()):
            if name in line and pattern.search(line):
                return line.strip()[:_QUOTED]
    return None
