"""The summary, the table, and the progress on a terminal."""

import csv
import io
import os
from dataclasses import replace

import pytest

import torchdoctor
from fixtures import founding
from tests.support import TORCHDOCTOR
from tests.terminal import on_terminal
from torchdoctor.core.findings import Skipped
from torchdoctor.features.audit.render import audit_lines


def rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout, newline="")))


def test_installs_are_grouped_by_cause_and_builds_are_counted(site, build):
    site.venv("sound"), site.libtorch("libtorch")
    for name in ("ann", "bob"):
        site.venv(name, cuda_needs=["libmagma.so.2"])
    site.purged_venv("cy")
    report, result = site.audit(), site.run()
    first = report["by_cause"][0]
    assert (first["rule"], first["subject"]) == ("missing-library", "libmagma.so.2")
    assert first["installs"] == [report.install(name)["root"] for name in ("ann", "bob")]
    builds = [(each["build"], each["installs"]) for each in report["builds"]]
    assert builds == [("PyTorch 2.7.1+cu126 (CUDA 12.6)", 4), ("LibTorch 2.7.1", 1)]
    headline, commonest, *_, counts, assumed = result.stdout.split("\n\n")
    assert result.returncode == 1 and headline.endswith("3 with errors, 2 without errors.")
    assert commonest.startswith("error[missing-library]: libmagma.so.2, in 2 installs")
    owner = report.install("ann")["owner"]
    assert f"  {owner}  {site.top}/ann  PyTorch 2.7.1+cu126 (CUDA 12.6)\n" in commonest
    assert report.command("bob") in commonest and "     4  PyTorch" in counts
    assert assumed.startswith("Assumed") and result.stderr == ""
    assert site.run("--ignore", "missing-library", folders=[site.top / "ann"]).returncode == 0


def test_an_empty_folder_is_no_error(site):
    result = site.run()
    assert result.returncode == 0 and result.stdout.startswith("No torch install was found")


def test_the_table_has_a_row_for_each_install_and_each_gap(site):
    site.venv("sound"), site.purged_venv("purged"), site.venv("a/b/c")
    result, report = site.run("--format", "csv", "--depth", "1"), site.audit("--depth", "1")
    purged, sound, gap = rows(result)
    assert [row["status"] for row in (purged, sound, gap)] == ["fails", "loads", "not walked"]
    assert purged["command"] == report.command("purged") and purged["path"] == f"{site.top}/purged"
    assert "--depth" in gap["not_checked"] and result.returncode == 1
    assert result.stderr.startswith("Assumed")


def test_the_table_names_each_folder_that_leads_to_an_install(site, build):
    cached = founding.r_torch(build, "cache/torch")
    links = [build.link(f"site/{name}/renv/library/R-4.5/x/torch", cached) for name in "abc"]
    (row,) = rows(site.run("--format", "csv"))
    assert [row["path"], *row["also_in"].split("\n")] == list(map(str, links))


def test_many_reasons_for_one_gap_are_counted(site):
    site.libtorch("t")
    report = torchdoctor.audit(site.top)
    skipped = tuple(Skipped("imports", f"{name} was not found") for name in "abcde")
    report = replace(report, installs=(replace(report.installs[0], skipped=skipped),))
    assert "t: a was not found; b was not found; and 3 more'" in str(list(audit_lines(report)))


@pytest.mark.parametrize("start", ["=", "+", "-", "@", " =", "\uff1d"])
def test_a_user_s_text_is_no_formula(site, build, start):
    name = f"{start}SUM(1,2).so"
    needed = build.lib("x.so", soname=name)
    build.lib(site.libtorch("t") / "lib/libtorch.so", flags=["--no-as-needed", needed])
    (row,) = rows(site.run("--format", "csv"))
    assert row["subject"] == f"'{name}"
    assert not any(cell.strip().startswith(tuple("=+-@\uff1d")) for cell in row.values())


def test_odd_names_survive_and_cannot_act_on_a_terminal(site, shell, build):
    kept, escaped = 'a, "b"\nc; é $(x)', os.fsdecode(b"\x1b[2J\xff")
    for name in (kept, escaped):
        founding.r_torch(build, "made/torch").parent.rename(site.top / name)
    report = site.audit()
    assert set(report.statuses) == {f"{kept}/torch", f"{escaped}/torch"}
    table, text = site.run("--format", "csv"), site.run()
    paths = {row["path"] for row in rows(table)}
    assert paths == {f"{site.top}/{kept}/torch", f"{site.top}/\\x1b[2J\\xff/torch"}
    assert "\x1b" not in table.stdout + text.stdout
    shell.use_r()
    for row in rows(table):
        shell.paste(row["command"])
    assert site.audit()["ok"]


def test_a_terminal_shows_progress(site):
    site.venv("a"), site.venv("b")
    received = on_terminal([TORCHDOCTOR, "audit", site.top], {})
    assert "folders listed" in received and "2 of 2 installs checked" in received
