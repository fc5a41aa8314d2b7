"""Pins are judged as packaging judges them, and its slow parser is left alone where it can be."""

import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from fixtures import founding
from tests.support import execute
from torchdoctor.fs.view import FileView
from torchdoctor.packages.environment import Packages, _plainly_allows

RELEASES = st.lists(st.sampled_from(["0", "1", "2", "10", "01"]), min_size=1, max_size=4).map(
    ".".join
)
VERSIONS = st.builds(str.__add__, RELEASES, st.sampled_from(["", "", "+cu130", "rc1", ".post1"]))
SIGNS = st.sampled_from(["==", ">=", "<=", "<", ">", "~=", "!="])
CLAUSES = st.builds(str.__add__, SIGNS, RELEASES) | st.builds("=={}.*".format, RELEASES)


def unmet(site, *requirements, **installed):
    """The pins of a torch with these requirements that the `installed` versions do not meet."""
    site.mkdir()
    for name, version in {"torch": "2.14.1", **installed}.items():
        (site / f"{name}-{version}.dist-info").mkdir()
    lines = "".join(f"Requires-Dist: {text}\n" for text in requirements)
    (site / "torch-2.14.1.dist-info/METADATA").write_text(lines)
    packages = Packages(FileView(), [str(site)], "3.11", "x86_64")
    return [pin.name for pin in packages.unmet_pins()]


@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(CLAUSES, max_size=2), VERSIONS)
def test_agrees_with_packaging(tmp_path, clauses, version):
    text = f"nvidia-x[a,b]{','.join(clauses)}; python_version > '3'"
    try:
        is_met = Requirement(text).specifier.contains(version, prereleases=True)
    except ValueError:
        is_met = True  # A requirement that cannot be read is not held against anyone.
    site = tmp_path / str(len(list(tmp_path.iterdir())))
    assert unmet(site, text, nvidia_x=version) == ([] if is_met else ["nvidia-x"])


@pytest.mark.parametrize(
    ("requirement", "expected"),
    [
        ("triton (>=3.8.0)", []),
        ("triton==3.8.0+git12ab", []),
        ("triton (>=3.9)", ["triton"]),
        ("triton==3.7; python_version < '3.11'", []),
        ("nvidia-absent==1; platform_machine == 'aarch64'", []),
        ("nvidia-absent==1; platform_machine == 'x86_64'", ["nvidia-absent"]),
    ],
)
def test_the_forms_that_wheels_use(tmp_path, requirement, expected):
    assert unmet(tmp_path / "site", requirement, triton="3.8.0+site") == expected


@pytest.mark.parametrize(("pin", "is_parsed"), [("~=3.8.0", False), ("~=3.9.0", True)])
def test_whole_requirements_are_parsed_only_when_a_pin_can_matter(build, pin, is_parsed):
    env = founding.python_torch(build)
    (folder,) = env.site.glob("torch-*.dist-info")
    build.file(folder / "METADATA", f"Requires-Dist: triton{pin}; os_name == 'posix'\n")
    build.file(env.site / "triton-3.8.0.dist-info/METADATA")
    result = execute(sys.executable, "-X", "importtime", "-m", "torchdoctor", "scan", env.root)
    assert ("package-conflict" in result.stdout) == is_parsed
    assert ("packaging.requirements" in result.stderr) == is_parsed


NUMBERS = st.lists(st.sampled_from("0129"), min_size=2, max_size=4).map(".".join)


@settings(derandomize=True, database=None)
@given(st.sampled_from(["==", ">=", "~=", "<"]), NUMBERS, NUMBERS, st.booleans())
def test_a_pin_of_plain_numbers_is_judged_as_packaging_does(operator, limit, version, is_post):
    version += ".post0" if is_post else ""
    expected = SpecifierSet(operator + limit).contains(version)
    assert _plainly_allows(operator + limit, version) == expected
