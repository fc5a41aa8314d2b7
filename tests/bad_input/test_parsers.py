"""Every fuzz target, on damaged copies of its seeds. The copies are the same in each run."""

from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from fuzz import harness
from fuzz.mutations import mutated


@pytest.mark.parametrize("target", harness.target_names())
def test_damage_gives_a_result_or_a_clear_error(build, target):
    for parser in harness.parsers_of(target, build):
        for seed in parser.seeds:
            parser.feed(seed)
        try_damaged_copies(parser)


def try_damaged_copies(parser):
    @settings(
        max_examples=parser.examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        seed=st.integers(0, len(parser.seeds) - 1),
        edits=st.lists(st.integers(0, 1 << 32), min_size=1, max_size=4),
    )
    def check(seed, edits):
        data = parser.seeds[seed]
        for edit in edits:
            data = mutated(data, Random(f"{parser.name} {edit}"))
        note(f"{parser.name}: {data[:2000]!r}")
        harness.try_input(parser, data)

    check()


@pytest.mark.parametrize(
    ("feed", "failure"),
    [
        (lambda data: data[1], IndexError),
        (lambda data: bytes(1 << 30), MemoryError),
        (lambda data: any(False for _ in iter(int, 1)), harness.Hang),
    ],
)
def test_the_harness_notices(monkeypatch, feed, failure):
    monkeypatch.setattr(harness, "CPU_SECONDS", 0.05)
    with pytest.raises(failure):
        harness.try_input(harness.Parser("broken", [], feed), b"")
