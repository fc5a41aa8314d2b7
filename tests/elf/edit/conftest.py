import pytest

from fixtures.builder import Builder
from fixtures.editor_subjects import build_host
from tests.elf.edit.bench import Runner


@pytest.fixture(scope="session")
def load(tmp_path_factory, build_cache):
    return Runner(build_host(Builder(tmp_path_factory.mktemp("host"), build_cache)))
