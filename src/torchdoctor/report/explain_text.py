"""`explain` for people. Sentences are wrapped; commands and quoted lines never are."""

import re
import textwrap
from collections.abc import Iterator

from torchdoctor.core.text import command, listing, printable
from torchdoctor.node.documents import Json
from torchdoctor.report.explain import log_verdict, repeats, text_blocks
from torchdoctor.report.terminal import Line

_WIDTH = 79
_INDENT = 12
_SYMPTOMS = {"Seen in logs as:": "symptoms", "Seen in logs, less often, as:": "shared_symptoms"}
_GLUE = "\0"  # stands for a space at which no line may end


def list_lines(document: Json) -> Iterator[Line]:
    rules = document["rules"]
    width = max(len(rule["rule"]) for rule in rules) + 2
    for title, preflight_only in (("scan and preflight", False), ("preflight only", True)):
        yield [(f"Checked by {title}:", "bold")]
        for rule in (rule for rule in rules if rule["preflight_only"] == preflight_only):
            yield from _labelled(rule["rule"], rule["summary"], "cyan", width)
        yield ""
    yield "For one rule:     torchdoctor explain missing-library"
    yield "For a job's log:  torchdoctor explain --log slurm-123.out"


def rule_lines(rule: Json) -> Iterator[Line]:
    yield from _heading(f"{rule['rule']}: {rule['summary']}")
    yield ""
    yield from _wrapped(rule["explanation"])
    for title, key in _SYMPTOMS.items():
        if rule[key]:
            yield ""
            yield [(title, "bold")]
            yield from (f"  {phrase}" for phrase in rule[key])
    yield ""
    yield [("What to do:", "bold")]
    yield from (f"  {line}".rstrip() for line in _wrapped(rule["remedy"], _WIDTH - 2))
    for step in rule["steps"]:
        yield ""
        text = step["text"][:1].upper() + step["text"][1:]
        yield from (f"  {line}" for line in _wrapped(f"{text}:", _WIDTH - 2))
        yield ["    ", (step["command"], "bold")]


def log_lines(document: Json) -> Iterator[Line]:
    name = "The log" if document["log"] == "-" else printable(document["log"]).replace(" ", _GLUE)
    yield from _heading(f"{name} {log_verdict(document)}")
    if document["unread"]:
        yield from _wrapped(f"The rest of it could not be read: {document['unread']}.")
    for number, cause in enumerate(document["causes"]):
        yield ""
        yield from _cause(cause, document["effects"] if number == 0 else [])
    if not document["causes"]:
        yield ""
        yield "If torch failed all the same, check it with the job's modules loaded:"
        yield ["  ", ("torchdoctor scan", "bold")]


def _cause(cause: Json, effects: list[Json]) -> Iterator[Line]:
    yield from _heading(f"{cause['rule']}: {cause['summary']}", "bold red")
    for quote in cause["quotes"]:
        yield [(f"  line {quote['line']} ".ljust(_INDENT), "dim"), quote["text"]]
    if more := repeats(cause):
        yield from _labelled("  and", more)
    for quote in effects:
        yield [("  also".ljust(_INDENT), "dim"), f"line {quote['line']}: {quote['text']}"]
    if cause["less_likely"]:
        yield from _labelled("  or", f"less likely: {listing(cause['less_likely'])}")
    if cause["basis"] == "reported":
        text = "torchdoctor wrote this in the log, with what to do just below it"
        yield from _labelled("  fix", text, "green")
    elif cause["basis"] != "vague":  # a guess is to be checked, not acted on
        yield from _labelled("  fix", cause["remedy"], "green")
    yield [("  more".ljust(_INDENT), "dim"), command("torchdoctor", "explain", cause["rule"])]
    for step in cause["steps"][:1]:
        yield from _labelled("  next", f"{step['text']}:", "green")
        yield [" " * _INDENT, (step["command"], "bold")]


def _heading(text: str, style: str = "bold") -> Iterator[Line]:
    for line in _wrapped(text):
        yield [(line, style)]


def _labelled(label: str, text: str, style: str = "dim", indent: int = _INDENT) -> Iterator[Line]:
    for number, line in enumerate(_wrapped(text, max(_WIDTH - indent, 40)) or [""]):
        yield [(("" if number else label).ljust(indent), style), line]


def _wrapped(text: str, width: int = _WIDTH) -> list[str]:
    """What stands in backticks stays on one line, and so does a line that is indented."""
    lines = []
    for block in text_blocks(text):
        glued = re.sub(r"`[^`\n]+`", lambda match: match.group().replace(" ", _GLUE), block)
        wrapped = textwrap.wrap(glued, width, break_long_words=False, break_on_hyphens=False)
        lines += ["", *(block.split("\n") if block.startswith(" ") else wrapped)]
    return [line.replace(_GLUE, " ") for line in lines[1:]]
