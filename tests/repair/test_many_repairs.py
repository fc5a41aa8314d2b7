"""Folders in which each of many libraries needs a repair of its own."""

import cProfile
import pstats

import pytest

from tests.support import snapshot
from torchdoctor.repair.planner import LEAST_IN_BULK

MANY = 3 * LEAST_IN_BULK


def lacking(shell, build, numbers, modules=("one",)):
    """Each lacks one library from each module."""
    shell.env |= {f"EBROOT{module.upper()}": build.folder / module for module in modules}
    users = []
    for n in numbers:
        needs = [build.lib(f"{m}/lib/lib{m}{n}.so", defines=["f"]).name for m in modules]
        users.append(build.lib(f"own/libuser{n}.so", needs=needs, calls=["f"]))
    assert all(map(shell.load_error, users))
    return users


def unsafe(shell, build, numbers):
    return [build.lib(f"own/libuser{n}.so", rpath=".:$ORIGIN") for n in numbers]


def examinations(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return int(pstats.Stats(profile).get_stats_profile().func_profiles["examine"].ncalls)


@pytest.mark.parametrize("broken", [lacking, unsafe])
def test_more_files_take_no_more_trials(shell, build, broken):
    counts = []
    for numbers in (range(MANY), range(MANY, 2 * MANY)):
        folder = broken(shell, build, numbers)[0].parent
        counts.append(examinations(lambda folder=folder: shell.scan(folder)))
    assert counts[0] == counts[1] < LEAST_IN_BULK
    findings = [f for f in shell.scan(folder)["findings"] if f["severity"] != "note"]
    assert [f["remedies"][0]["automatic"] for f in findings] == [True] * 2 * MANY


@pytest.mark.parametrize("modules", [["one"], ["one", "two"]], ids=len)
def test_all_load_afterwards_and_can_be_undone(shell, build, modules):
    users = lacking(shell, build, range(MANY), modules)
    before = snapshot(build.folder / "own")
    report = shell.fix(build.folder / "own")
    assert (len(report.changed), report.problems) == (MANY, [])
    assert not any(map(shell.load_error, users))
    assert shell.cli("undo", build.folder / "own").returncode == 0
    assert snapshot(build.folder / "own") == before


@pytest.mark.parametrize("flaw", [{}, {"defines": ["f"], "needs": ["libgone.so"]}], ids=len)
def test_one_that_would_not_work_is_left_alone(shell, build, flaw):
    users = lacking(shell, build, range(MANY))
    hopeless = users.pop(7)
    build.lib("one/lib/libone7.so", **flaw)
    before = hopeless.read_bytes()
    report = shell.fix(build.folder / "own")
    assert report.problems == ["error missing-library"]
    assert "tried" in report.text("missing-library")
    assert hopeless.read_bytes() == before and not any(map(shell.load_error, users))


@pytest.mark.parametrize("broken", [lacking, unsafe])
def test_the_plan_is_that_of_one_trial_each(shell, build, monkeypatch, broken):
    folder = broken(shell, build, range(MANY))[0].parent
    in_bulk = shell.fix(folder, dry_run=True)
    monkeypatch.setattr("torchdoctor.repair.planner.LEAST_IN_BULK", MANY + 1)
    assert len(in_bulk.changed) == MANY and shell.fix(folder, dry_run=True) == in_bulk


def test_a_repair_that_cures_all_is_the_only_one(shell, build):
    shell.env["EBROOTONE"] = build.folder / "one"
    needs = [build.lib(f"one/lib/libone{n}.so").name for n in range(MANY)]
    top = build.lib("own/libtop.so", needs=needs)
    assert shell.load_error(top)
    assert shell.fix(top.parent).changed == ["edit libtop.so"]
    assert shell.load_error(top) == ""


def test_a_removal_is_tried_once_for_all_errors(shell, build):
    """Each missing library has a copy that would not load, so overrides are planned too."""
    parts = [build.lib(f"cuda/lib/libpart{n}.so", reads=["gone"]) for n in range(3)]
    top = build.lib("own/libtop.so", needs=[part.name for part in parts])
    shell.env["CUDA_HOME"] = build.folder / "cuda"
    assert shell.load_error(top)
    without = examinations(lambda: shell.scan(top))
    shell.env["LD_PRELOAD"] = build.lib("libharmless.so")
    assert examinations(lambda: shell.scan(top)) == without + 1
