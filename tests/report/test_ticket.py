"""Support tickets, from real reports."""

import json
import platform
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchdoctor
from fixtures import founding, gpu
from tests import job_support
from tests.python_jobs import broken_module
from tests.report.rendered import HOSTILE, headings, ticket_of, visible
from torchdoctor.core.text import printable
from torchdoctor.features.preflight.render import all_nodes_json, example_report
from torchdoctor.report.lines import plain_text
from torchdoctor.report.markdown import syntax
from torchdoctor.report.text import paragraphs
from torchdoctor.results import NodeGroup

STORED = Path(__file__).parents[1] / "machine"


@pytest.fixture
def torch(shell, build, monkeypatch):
    """The founding case, in the home of a user who is running a job."""
    shell.use_r()
    torch = founding.r_torch(build, "home/jdoe/R lib/torch")
    shell.env |= {"HOME": build.folder / "home/jdoe", "R_LIBS": torch.parent, "API_KEY": "s3cret"}
    shell.env |= {"LOADEDMODULES": "StdEnv/2023:r/4.5.0", "LD_LIBRARY_PATH": "/scratch/jdoe/lib"}
    shell.env |= {"SLURM_JOB_ID": "4711", "SLURM_JOB_PARTITION": "gpu-short"}
    monkeypatch.setenv("USER", "jdoe")
    return torch


def test_scan_tells_what_staff_would_ask_and_its_command_works(shell, torch):
    assert shell.load_error(torch / "lib/liblantern.so")
    markdown = ticket_of(shell.scan().report, ["scan", str(torch)])
    text = visible(markdown)
    for fact in (
        "R torch 0.16.3 (LibTorch 2.7.1, CUDA 12.6) in $HOME/R lib/torch will not load.",
        "error[missing-library]: liblantern.so needs libcudart.so.12",
        "  searched  $HOME/R lib/torch/lib",
        "Host program: R 4.5.0",
        f"glibc: {platform.libc_ver()[1]}",
        f"OS: {platform.freedesktop_os_release()['PRETTY_NAME']}",
        "Job: 4711\nPartition: gpu-short",
        "StdEnv/2023\nr/4.5.0",
        "LD_LIBRARY_PATH=/scratch/$USER/lib",
        f"torchdoctor: {torchdoctor.__version__}",
        """Command: torchdoctor scan "$HOME"'/R lib/torch'""",
    ):
        assert fact in text
    assert not any(word in markdown for word in ("jdoe", "API_KEY", "s3cret"))
    (line,) = (line for line in text.split("\n") if line.strip().startswith("torchdoctor fix"))
    assert shell.paste(line).returncode == 0
    assert not shell.load_error(torch / "lib/liblantern.so")


def test_fix_tells_its_changes_and_how_to_take_them_back(shell, torch):
    planned, made = (visible(ticket_of(shell.fix(dry_run=dry).report)) for dry in (True, False))
    assert planned.startswith("torchdoctor fix: 1 change planned, leaving no errors")
    assert "would then load" in planned and "take them back" not in planned
    assert "link libcudart.so.12" in made and "take them back: torchdoctor undo" in made


def test_secrets_in_options_and_in_the_jobs_command_stay_out(shell, torch):
    env = {"TOKEN": "s3cret's \x1b s3cret", "PLAIN": "s3cret", "CUDA": "12.6"}
    report = shell.scan(env=env)
    assert "s3cret" in report.command("missing-library")
    arguments = "preflight --env TOKEN=s3cret --env=PLAIN=s3cret --env CUDA=12.6 -- R -k s3cret"
    text = visible(ticket_of(report.report, arguments.split()))
    assert not any(word in text for word in ("s3cret", "TOKEN", "PLAIN"))
    assert "torch' --env CUDA=12.6\n" in text
    assert "preflight --env CUDA=12.6 -- R  # 5 of its words left out" in text
    assert "s3cret" not in ticket_of(report.report, ["preflight", "--", "KEY=s3cret R"])


def test_preflight_alone_and_merged(build):
    python = founding.python_torch(build).python
    options = job_support.options({"LD_LIBRARY_PATH": gpu.driver(build, [gpu.A100] * 2)})
    good, bad = (torchdoctor.preflight((), options, command=[python], gpus=n) for n in (2, 3))
    text = visible(ticket_of(good))
    assert text.startswith("torchdoctor preflight passed")
    assert "2 x NVIDIA A100-SXM4-40GB (8.0), driver 580.65.06" in text

    groups = [
        NodeGroup(("g1", "g2"), bad),
        NodeGroup(("g3",), job_support.report(breakdown="it did not answer")),
        NodeGroup(("g4",), good),
    ]
    text = visible(ticket_of(example_report(groups), [], all_nodes_json(groups)))
    assert text.startswith("torchdoctor preflight failed: 1 error")
    for fact in ("failed on g3\nReason: it did not answer", "Nodes: g[1-2]", "--exclude='g[1-3]'"):
        assert fact in text
    assert "will not load" not in text and "Host program: Python 3" in text


def test_preflight_that_could_not_check():
    text = visible(ticket_of(torchdoctor.preflight(command=["no-such-program"])))
    assert text.startswith("torchdoctor preflight not checked")
    assert "the program no-such-program was not found" in text


def test_node(shell):
    markdown = shell.cli("node", "--format", "markdown").stdout
    assert headings(markdown)[1:3] == ["Machine", "GPUs and driver"]
    assert platform.release() in visible(markdown)


def test_diff_masks_both_users(shell, build, torch):
    first = shell.scan()
    second = json.loads(json.dumps(shell.fix()).replace("jdoe", "asmith"))
    second["environment"] |= {"API_KEY": "s3cret", "CUDA": HOSTILE}
    files = build.file("a", json.dumps(first)), build.file("asmith/b", json.dumps(second))
    text = visible(shell.cli("diff", "--format", "markdown", *files).stdout)
    assert "missing-library (libcudart.so.12)\n  A  error: " in text and HOSTILE in text
    assert not any(word in text for word in ("jdoe", "asmith", "API_KEY", "s3cret"))


def test_text_from_files_stays_text(shell, build):
    name = f"{HOSTILE}\n# heading\n```\n\x1b[2J"
    shell.env |= {"LOADEDMODULES": "```\n# heading", "CUDA": name, "SLURM_JOB_ID": name}
    markdown = ticket_of(shell.scan(build.lib(f"{name}/libtop.so", needs=[name])).report, [name])
    assert visible(markdown).count(printable(name)) >= 6
    assert "heading" not in headings(markdown)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(" \t\n`*_[]()<>!#&;|~\\-+=.1a:/\x1b", min_size=1).filter(str.strip))
def test_any_value_is_shown_as_it_is(text):
    assert visible(syntax.facts({"x": text})) == f"x: {printable(text)}"
    assert visible(syntax.fenced([text, text])) == f"{printable(text)}\n" * 2
    sentence = printable(" ".join(text.split()))
    shown = visible(syntax.prose(text))
    assert shown == sentence or "`" in text
    assert shown.replace("`", "") == sentence.replace("`", "")


def test_each_command_prints_one(shell, torch):
    saved = STORED / "report-format-1.json"
    for status, *words in (
        (1, "scan", "--env", "KEY=s3cret"),
        (0, "fix", "--dry-run"),
        (1, "preflight", "--", "R", "s3cret"),
        (0, "node"),
        (1, "diff", saved, STORED / "node-format-1.json"),
    ):
        result = shell.cli(words[0], "--format", "markdown", *words[1:])
        text = visible(result.stdout + result.stderr)
        assert result.returncode == status and text.startswith(f"torchdoctor {words[0]}")
        assert f"Command: torchdoctor {words[0]} --format markdown" in text
        assert "jdoe" not in text and "s3cret" not in text


def test_findings_are_laid_out_as_in_the_text_report(shell, build):
    env = founding.python_torch(build)
    broken_module(build, env.site / "broken")
    script = build.file("train.py", "def later():\n    import broken")
    report = shell.scan(env.root, script).report
    lines = list(map(plain_text, paragraphs(report.findings)))
    labelled = [line[:12] for line in lines if line.startswith("  ")]
    assert {"  only if   ", "  if needed "} <= set(labelled)
    shown = visible(ticket_of(report)).split("\n")
    assert [line[:12] for line in shown if line.startswith("  ")] == labelled
