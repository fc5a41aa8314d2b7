"""Prints results as the Markdown tables of docs/benchmarks.md."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

MEMORY_LIMIT = 128e6


class Row(NamedTuple):
    cells: Sequence[str]
    meets_target: bool = True


def print_table(headings: Sequence[str], rows: Iterable[Row]) -> bool:
    """Whether every row met its target."""
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    results = []
    for row in rows:
        print(f"| {' | '.join(row.cells)} |{'' if row.meets_target else ' MISSED'}", flush=True)
        results.append(row.meets_target)
    return all(results)


def seconds(value: float) -> str:
    return f"{value:.2f} s"


def megabytes(value: float) -> str:
    return f"{value / 1e6:,.0f} MB"
