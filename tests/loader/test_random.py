"""Random layouts, judged by the real loader. TORCHDOCTOR_SEEDS=0:5000 runs a longer range."""

import os

import pytest

from tests.loader.conftest import NATIVE
from tests.loader.lab import Lab
from tests.loader.layouts import Layout
from tests.support import HAS_NAMESPACES

SEEDS = range(*map(int, os.environ.get("TORCHDOCTOR_SEEDS", "0:40").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_model_agrees_with_the_real_loader(tmp_path, build_cache, glibc, seed, record_property):
    isolated = glibc is not NATIVE or (HAS_NAMESPACES and seed % 2)
    outcome = Layout(Lab(tmp_path, build_cache, glibc, isolated), seed).check()
    record_property("verdicts", outcome.verdicts)
