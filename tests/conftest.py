import signal

import pytest

from fixtures.builder import Builder
from tests.release import Release
from tests.shell import Shell


def pytest_configure():
    # Under nohup or `&` these are ignored, and would be in every command that a test starts.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited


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
