"""The differences between two saved files."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from torchdoctor import __version__
from torchdoctor.checks.diff import Difference
from torchdoctor.core.text import count
from torchdoctor.node.documents import SCHEMA
from torchdoctor.report.terminal import Line

_MAX_LIBRARIES = 12
_ABSENT = {"finding": "not reported", "library": "not loaded", "module": "not loaded"}
_ABSENT |= {"variable": "not set"}


def diff_lines(found: Sequence[Difference], first: str, second: str) -> Iterator[Line]:
    if not found:
        yield f"{first} and {second} do not differ in anything that bears on loading torch."
        return
    yield [(f"{first} and {second} have {count(len(found), 'difference')}.", "bold")]
    minor = [d for d in found if d.topic == "library" and not d.is_likely_cause][_MAX_LIBRARIES:]
    width, left_out = max(len(first), len(second)) + 2, set(minor)
    for difference in (d for d in found if d not in left_out):
        yield ""
        mark = [("  (likely cause)", "bold red")] * difference.is_likely_cause
        yield [(difference.name, "bold"), *mark]
        for name, value in ((first, difference.first), (second, difference.second)):
            yield [(f"  {name.ljust(width)}", "dim"), value or absence(difference.topic)]
    if minor:
        yield ""
        yield f"{count(len(minor), 'more library', 'more libraries')} too; --format json lists all."


def absence(topic: str) -> str:
    """What to show for a side that does not have it."""
    return _ABSENT.get(topic, "none")


def diff_json(found: Sequence[Difference], first: str, second: str) -> dict[str, object]:
    return {
        "schema": SCHEMA,
        "torchdoctor": __version__,
        "command": "diff",
        "ok": not found,
        "first": first,
        "second": second,
        "differences": [asdict(difference) for difference in found],
    }
