import pytest

from fixtures import glibc as glibc_builds
from tests.loader.lab import Lab
from tests.support import HAS_NAMESPACES, bed

OTHER_BUILDS = ["2.17", "2.28", "2.34", "2.39", "2.41", "2.41-arm64"]
NATIVE = glibc_builds.native()


@pytest.fixture(params=["native", *(pytest.param(n, marks=pytest.mark.real) for n in OTHER_BUILDS)])
def glibc(request):
    if request.param == "native":
        return NATIVE
    return glibc_builds.from_bed(bed(f"glibc-{request.param}"))


@pytest.fixture
def lab(tmp_path, build_cache, glibc):
    return Lab(tmp_path, build_cache, glibc, isolated=glibc is not NATIVE)


@pytest.fixture
def root_lab(tmp_path, build_cache, glibc):
    """For tests that write system files: the cache, the preload file or a default folder."""
    if glibc is NATIVE and not HAS_NAMESPACES:
        pytest.skip("no user namespaces")
    return Lab(tmp_path, build_cache, glibc, isolated=True)


@pytest.fixture
def native_lab(tmp_path, build_cache):
    return Lab(tmp_path, build_cache, NATIVE, isolated=False)
