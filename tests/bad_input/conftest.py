import pytest

from fuzz import harness
from fuzz.commands import Root


@pytest.fixture
def limited():
    """The test fails if it hangs, or allocates 128 MB."""
    with harness.within_limits():
        yield


@pytest.fixture
def root(build):
    return Root(build)
