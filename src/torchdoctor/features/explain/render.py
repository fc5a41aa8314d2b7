"""Renders `explain` for people: as text, in which only sentences are wrapped, and as Markdown."""

import re
import textwrap
from collections.abc import Iterator
from itertools import groupby

from torchdoctor.core.codec import Json
from torchdoctor.core.text import command, count, listing, printable
from torchdoctor.machine.facts import Invocation
from torchdoctor.report.lines import Line
from torchdoctor.report.markdown.privacy import Privacy
from torchdoctor.report.markdown.syntax import code, facts, fenced, joined, prose, section
from torchdoctor.report.markdown.ticket import about_section

_WIDTH = 79
_INDENT = 12
_SYMPTOMS = {"Seen in logs as:": "symptoms", "Seen in logs, less often, as:": "shared_symptoms"}
_GROUPS = ("Checked by scan and preflight:", "Checked by preflight only:", "Named in logs only:")
_GUESSES = ("vague", "warning")
_GLUE = "\0"  # It stands for a space at which no line may end.


def list_lines(document: Json) -> Iterator[Line]:
    """Yields the list of rules as text, grouped by the commands that check them."""
    rules = document["rules"]
    width = max(len(rule["rule"]) for rule in rules) + 2
    for title in _GROUPS:
        yield [(title, "bold")]
        for rule in (rule for rule in rules if _group(rule) == title):
            yield from _labelled(rule["rule"], rule["summary"], "cyan", width)
        yield ""
    yield "For one rule:     torchdoctor explain missing-library"
    yield "For a job's log:  torchdoctor explain --log slurm-123.out"


def rule_lines(rule: Json) -> Iterator[Line]:
    """Yields one rule as text: its explanation, its symptoms and what to do."""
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
    """Yields the verdict on a log as text, and then each cause with its quoted lines."""
    name = "The log" if document["log"] == "-" else printable(document["log"]).replace(" ", _GLUE)
    yield from _heading(f"{name} {_log_verdict(document)}")
    if document["unread"]:
        yield from _wrapped(f"The rest of it could not be read: {document['unread']}.")
    for number, cause in enumerate(document["causes"]):
        yield ""
        yield from _cause(cause, document["effects"] if number == 0 else [])
    for death in document["deaths"]:
        yield ""
        yield from _heading(f"{death['name']}: The job {death['what']}.")
        yield from map(_quote_line, death["quotes"])
        yield from _labelled("  fix", death["advice"], "green")
    if document["next"]:
        yield ""
        yield _before_trace(document)
        yield ["  ", (document["next"], "bold")]


def rule_list(document: Json) -> str:
    """Gives the list of rules as a Markdown page, with a summary of each."""
    items = (f"- {code(rule['rule'])}: {prose(rule['summary'])}" for rule in document["rules"])
    return joined("# torchdoctor's rules", "\n".join(items)) + "\n"


def rule_page(rule: Json, heading: str = "#") -> str:
    """Gives one rule as Markdown, under a heading of the given level."""
    blocks = [f"{heading} {prose(rule['rule'])}", prose(rule["summary"])]
    blocks += _text(rule["explanation"])
    if rule["symptoms"]:
        blocks += ["Seen in logs as:", fenced(rule["symptoms"])]
    if rule["shared_symptoms"]:
        blocks += ["A less likely cause of:", fenced(rule["shared_symptoms"])]
    return joined(*blocks, *_advice(rule)) + "\n"


def log_ticket(document: Json, invocation: Invocation) -> str:
    """Gives the causes in a log as a Markdown ticket, with the user's details masked."""
    privacy = Privacy(invocation)
    masked = privacy.applied(document)
    return (
        joined(
            "# torchdoctor explain",
            f"{code(masked['log'])} {prose(_log_verdict(masked))}",
            facts({"The rest could not be read": masked["unread"]}),
            *map(_cause_section, masked["causes"]),
            *map(_death_section, masked["deaths"]),
            section("Also in the log", fenced(map(_quoted, masked["effects"]))),
            *([_before_trace(masked), fenced([masked["next"]], "sh")] if masked["next"] else []),
            about_section(privacy),
        )
        + "\n"
    )


def _cause(cause: Json, effects: list[Json]) -> Iterator[Line]:
    yield from _heading(f"{cause['rule']}: {cause['summary']}", "bold red")
    yield from map(_quote_line, cause["quotes"])
    if more := _further_lines(cause):
        yield from _labelled("  and", more)
    for quote in effects:
        yield [("  also".ljust(_INDENT), "dim"), _quoted(quote)]
    if cause["less_likely"]:
        yield from _labelled("  or", f"less likely: {listing(cause['less_likely'])}")
    if cause["basis"] == "reported":
        text = "torchdoctor wrote this in the log, with what to do just below it"
        yield from _labelled("  fix", text, "green")
    elif cause["basis"] not in _GUESSES:  # A guess is to be checked, not acted on.
        yield from _labelled("  fix", cause["remedy"], "green")
    yield [("  more".ljust(_INDENT), "dim"), command("torchdoctor", "explain", cause["rule"])]
    for step in cause["steps"][:1]:
        yield from _labelled("  next", f"{step['text']}:", "green")
        yield [" " * _INDENT, (step["command"], "bold")]


def _group(rule: Json) -> str:
    return _GROUPS[2 if rule["log_only"] else 1 if rule["preflight_only"] else 0]


def _quote_line(quote: Json) -> Line:
    return [(f"  line {quote['line']} ".ljust(_INDENT), "dim"), quote["text"]]


def _before_trace(document: Json) -> str:
    condition = "If that finds nothing" if document["causes"] else "If the job failed"
    return f"{condition}, run the job's command again to see what it loads:"


def _heading(text: str, style: str = "bold") -> Iterator[Line]:
    for line in _wrapped(text):
        yield [(line, style)]


def _labelled(label: str, text: str, style: str = "dim", indent: int = _INDENT) -> Iterator[Line]:
    for number, line in enumerate(_wrapped(text, max(_WIDTH - indent, 40)) or [""]):
        yield [(("" if number else label).ljust(indent), style), line]


def _wrapped(text: str, width: int = _WIDTH) -> list[str]:
    """Wraps text, but keeps whole what stands in backticks and any line that is indented."""
    lines = []
    for block in _text_blocks(text):
        glued = re.sub(r"`[^`\n]+`", lambda match: match.group().replace(" ", _GLUE), block)
        wrapped = textwrap.wrap(glued, width, break_long_words=False, break_on_hyphens=False)
        lines += ["", *(block.split("\n") if block.startswith(" ") else wrapped)]
    return [line.replace(_GLUE, " ") for line in lines[1:]]


def _cause_section(cause: Json) -> str:
    more = _further_lines(cause)
    return section(
        prose(cause["rule"]),
        prose(cause["summary"]),
        fenced([*map(_quoted, cause["quotes"]), *([f"and {more}"] if more else [])]),
        facts({"Less likely": ", ".join(cause["less_likely"])}),
        *_advice(cause),
    )


def _death_section(death: Json) -> str:
    return section(
        prose(death["name"]),
        prose(f"The job {death['what']}."),
        fenced(map(_quoted, death["quotes"])),
        *_text(death["advice"]),
    )


def _quoted(quote: Json) -> str:
    return f"line {quote['line']}: {quote['text']}"


def _advice(rule: Json) -> Iterator[str]:
    yield from _text(rule["remedy"])
    lines = (line for step in rule["steps"] for line in (f"# {step['text']}", step["command"]))
    yield fenced(lines, "sh")


def _text(text: str) -> Iterator[str]:
    for block in _text_blocks(text):
        yield fenced(block.split("\n")) if block.startswith(" ") else prose(block)


def _log_verdict(document: Json) -> str:
    """Gives what follows the log's name in the first sentences."""
    causes, deaths = document["causes"], listing([death["what"] for death in document["deaths"]])
    if causes:
        return _of_causes(causes) + (f" It also shows that the job {deaths}." if deaths else "")
    if deaths:
        return f"shows that the job {deaths}. The install is not at fault for that."
    return f"has no symptom that torchdoctor knows, in {count(document['lines'], 'line')}."


def _of_causes(causes: list[Json]) -> str:
    if causes[0]["basis"] == "warning":
        return f"has no error that torchdoctor knows, but a warning points to {causes[0]['rule']}."
    if causes[0]["basis"] == "vague":
        return f"shows a failure, but not its cause. The best guess is {causes[0]['rule']}."
    if len(causes) == 1:
        return f"points to {causes[0]['rule']}."
    return f"points to {len(causes)} causes. Start with {causes[0]['rule']}."


def _further_lines(cause: Json) -> str | None:
    more = cause["lines"] - len(cause["quotes"])
    floor = "at least " if cause["is_count_capped"] else ""
    return f"{floor}{count(more, 'more line')} of this kind" if more else None


def _text_blocks(text: str) -> Iterator[str]:
    """Yields a rule's paragraphs, and its runs of indented lines, which are shown as they are."""
    lines = (line.rstrip() for line in text.expandtabs(4).split("\n"))
    for (has_text, _), run in groupby(lines, lambda line: (bool(line), line.startswith(" "))):
        if has_text:
            yield "\n".join(run)
