"""Scores `explain --log` on messages from public bug reports: python -m tools.log_score."""

import io
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

from torchdoctor.features.explain.causes import read_log
from torchdoctor.rulebook.rules import Rules

FOLDER = Path(__file__).parents[1] / "tests/features/explain/reports"
PARTS = ("tuning", "held-out")
_NO_CAUSE = "none"


class Sample(NamedTuple):
    address: str
    labels: tuple[str, ...]  # Any of these answers is right.
    text: str


def samples(part: str) -> list[Sample]:
    reports = (FOLDER / f"{part}.txt").read_text(encoding="utf-8")
    records = re.findall(r"(?ms)^== (\S+) ([^\n]+)\n(.*?)(?=^== |\Z)", reports)
    return [Sample(address, tuple(labels.split()), text) for address, labels, text in records]


def answer(sample: Sample, rules: Rules) -> str:
    """Gives the cause that the verdict leads with."""
    reading = read_log(io.BytesIO(sample.text.encode()), sample.address, rules)
    names = [cause.rule for cause in reading.causes] + [death.name for death, _ in reading.deaths]
    return names[0] if names else _NO_CAUSE


def grade(sample: Sample, given: str) -> Literal["right", "wrong", "unknown"]:
    if given in sample.labels:
        return "right"
    return "unknown" if given == _NO_CAUSE else "wrong"


def main() -> None:
    rules = Rules()
    for part in sys.argv[1:] or PARTS:
        answers = {sample: answer(sample, rules) for sample in samples(part)}
        tally = Counter(grade(sample, given) for sample, given in answers.items())
        print(f"{part}: {len(answers)} reports,", ", ".join(f"{n} {g}" for g, n in tally.items()))
        for sample, given in answers.items():
            if grade(sample, given) != "right":
                print(f"  {given}, not {sample.labels[0]}: {sample.address}")


if __name__ == "__main__":
    main()
