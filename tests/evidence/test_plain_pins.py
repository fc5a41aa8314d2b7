"""The shortcut may say "met" only where packaging does."""

from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from torchdoctor.evidence.plain_pins import plain_pin

RELEASES = st.lists(st.sampled_from(["0", "1", "2", "10", "01"]), min_size=1, max_size=4).map(
    ".".join
)
VERSIONS = st.builds(str.__add__, RELEASES, st.sampled_from(["", "", "+cu130", "rc1", ".post1"]))
SIGNS = st.sampled_from(["==", ">=", "<=", "<", ">", "~=", "!="])
CLAUSES = st.builds(str.__add__, SIGNS, VERSIONS) | st.builds("=={}.*".format, RELEASES)


@settings(max_examples=600, derandomize=True, database=None, deadline=None)
@given(st.lists(CLAUSES, max_size=2), VERSIONS)
def test_agrees_with_packaging(clauses, version):
    text = f"nvidia-x[a,b]{','.join(clauses)}; sys_platform == 'linux'"
    try:
        wanted = Requirement(text).specifier
    except ValueError:
        return
    is_met, is_plain = (
        wanted.contains(version, prereleases=True),
        plain_pin(text).is_met_by(version),
    )
    assert is_met or not is_plain
    if not set("".join(clauses) + version) & set("!+rp"):
        assert is_met == is_plain


def test_the_forms_that_wheels_use():
    assert plain_pin("torch (>=2.14.0)").is_met_by("2.14.1+cu130")
    assert plain_pin("cuda-toolkit[cublas, nvtx]==13.0.3; x") == (
        "cuda-toolkit",
        ["cublas", "nvtx"],
        ["==13.0.3"],
    )
    assert not plain_pin("torch @ file:///torch.whl").is_met_by("2.1")
