"""`explain` in Markdown: the rules for a wiki, and a log's causes for a ticket."""

from collections.abc import Iterator, Sequence

from torchdoctor.node.documents import Json
from torchdoctor.report.explain import log_verdict, repeats, text_blocks
from torchdoctor.report.markdown.background import about
from torchdoctor.report.markdown.privacy import Privacy
from torchdoctor.report.markdown.syntax import code, facts, fenced, joined, prose, section


def rule_list(document: Json) -> str:
    items = (f"- {code(rule['rule'])}: {prose(rule['summary'])}" for rule in document["rules"])
    return joined("# torchdoctor's rules", "\n".join(items)) + "\n"


def rule_page(rule: Json, heading: str = "#") -> str:
    blocks = [f"{heading} {prose(rule['rule'])}", prose(rule["summary"])]
    blocks += _text(rule["explanation"])
    if rule["symptoms"]:
        blocks += ["Seen in logs as:", fenced(rule["symptoms"])]
    if rule["shared_symptoms"]:
        blocks += ["A less likely cause of:", fenced(rule["shared_symptoms"])]
    return joined(*blocks, *_advice(rule)) + "\n"


def log_ticket(document: Json, arguments: Sequence[str] | None = None) -> str:
    privacy = Privacy()
    masked = privacy.applied(document)
    return (
        joined(
            "# torchdoctor explain",
            f"{code(masked['log'])} {prose(log_verdict(masked))}",
            facts({"The rest could not be read": masked["unread"]}),
            *map(_cause, masked["causes"]),
            section("Also in the log", fenced(map(_quoted, masked["effects"]))),
            about(document, privacy, arguments),
        )
        + "\n"
    )


def _cause(cause: Json) -> str:
    more = repeats(cause)
    return section(
        prose(cause["rule"]),
        prose(cause["summary"]),
        fenced([*map(_quoted, cause["quotes"]), *([f"and {more}"] if more else [])]),
        facts({"Less likely": ", ".join(cause["less_likely"])}),
        *_advice(cause),
    )


def _quoted(quote: Json) -> str:
    return f"line {quote['line']}: {quote['text']}"


def _advice(rule: Json) -> Iterator[str]:
    yield from _text(rule["remedy"])
    lines = (line for step in rule["steps"] for line in (f"# {step['text']}", step["command"]))
    yield fenced(lines, "sh")


def _text(text: str) -> Iterator[str]:
    for block in text_blocks(text):
        yield fenced(block.split("\n")) if block.startswith(" ") else prose(block)
