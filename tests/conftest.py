import pytest

from fixtures.builder import Builder
from tests.release import Release
from tests.shell import Shell


@pytest.fixture(scope="session")
def build_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("build-cache")


@pytest.fixture
def build(tmp_path, build_cache):
    return Builder(tmp_path, build_cache)


@pytest.fixture
def shell(build, monkeypatch):
    return Shell(build, monkeypatch)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))
