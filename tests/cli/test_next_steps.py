"""What a new user gets wrong, and the line that then puts it right."""

import sys

import pytest

from fixtures import founding
from tests.support import TORCHDOCTOR, doctor
from tests.terminal import on_terminal


def line_with(word, text):
    (line,) = (line for line in text.splitlines() if word in line)
    return line


@pytest.fixture
def program(build):
    """Linked to a LibTorch that nothing points to."""
    for name in ("libtorch.so", "libtorch_cpu.so"):
        build.lib(f"downloads/libtorch/lib/{name}")
    return build.program("project/train", needs=["libtorch.so", "libtorch_cpu.so"])


def test_a_program_that_lacks_libtorch_is_told_to_name_its_folder_once(shell, build, program):
    assert "cannot open shared object file" in shell.run(program).stderr
    text = shell.cli("scan", program).stdout
    assert text.count("error[missing-library]") == 2
    assert text.index("--add-path") < text.index("on a cluster")
    line = line_with("--add-path", text).replace("FOLDER", f"{build.folder}/downloads/libtorch/lib")
    assert shell.paste(line).returncode == 0
    assert shell.run(program).returncode == 0


def test_modules_come_first_where_there_are_some(shell, build, program):
    shell.env["MODULEPATH"] = build.folder / "modules"
    text = shell.cli("scan", program).stdout
    assert text.index("module spider") < text.index("--add-path") and "on a cluster" not in text


def test_a_program_is_named_as_one(shell, build, program):
    assert f"{program}, which uses LibTorch;" in shell.cli("preflight", program).stdout
    assert " will start." in shell.cli("scan", build.program("plain")).stdout
    assert " will load." in shell.cli("scan", build.lib("libplain.so")).stdout


def test_r_libs_that_was_forgotten_is_offered(shell, build):
    shell.use_r()
    shell.env["HOME"] = build.folder / "my home"
    founding.r_torch(build, "my home/.local/R/4.5.0/torch")
    result = shell.cli("scan")
    assert result.returncode == 2
    assert "error[missing-library]" in shell.paste(line_with("export", result.stderr)).stdout


@pytest.mark.parametrize("rest", [["train.sh"], ["-c", "true"]])
def test_a_command_without_the_two_dashes(rest):
    result = doctor("preflight", "sh", *rest)
    assert result.returncode == 2 and "put -- before it" in result.stderr
    assert "put --" not in doctor("preflight", "--gpsu", "--", "sh", *rest).stderr


def test_a_name_in_place_of_a_path(shell):
    assert "give no path" in shell.cli("scan", "torch").stderr
    line = line_with("that name", shell.cli("scan", "sh").stderr).partition(": ")[2]
    assert "will start" in shell.paste(line).stdout


def test_help_as_a_command():
    assert doctor("help").stdout == doctor("--help").stdout
    assert doctor("help", "undo").stdout == doctor("undo", "--help").stdout


def test_a_misspelt_rule():
    result = doctor("scan", "--ignore", "missing-libary", "/bin/sh")
    assert result.returncode == 2 and "Did you mean missing-library?" in result.stderr
    assert max(map(len, result.stderr.splitlines())) < 80


def test_an_error_that_fix_cannot_repair_leads_to_more_help(shell, build, program):
    line = line_with("To read more", shell.cli("scan", program).stdout).partition(": ")[2]
    assert "missing-library" in shell.paste(line).stdout
    shell.use_r()
    assert "To read more" not in shell.cli("scan", founding.r_torch(build)).stdout


def test_a_guess_keeps_the_name_that_why_was_given(shell, build):
    shell.use_r()
    shell.env["R_LIBS"] = founding.r_torch(build).parent
    for name in ("cudart", "it's (absent)"):
        line = line_with("Did you mean", shell.cli("why", name, "/absent").stderr)
        assert name in shell.paste(line.partition(": ")[2]).stdout


def test_a_dry_run_does_not_read_as_done(shell, build):
    shell.use_r()
    text = shell.cli("fix", "--dry-run", founding.r_torch(build)).stdout
    assert "Nothing was changed" in text and "That would leave no errors." in text


@pytest.mark.parametrize("start", [[TORCHDOCTOR], [sys.executable, "-m", "torchdoctor"]])
def test_remedies_can_be_pasted_where_we_are_not_on_the_path(shell, build, start):
    shell.use_r()
    torch = founding.r_torch(build)
    text = on_terminal([*start, "scan", torch], shell.env | {"NO_COLOR": "1"})
    typed = f"{line_with('alias', text)}\n{line_with('  torchdoctor fix', text)}\nexit\n"
    assert shell.load_error(torch / "lib/liblantern.so")
    on_terminal(["sh", "-i"], shell.env, typed)
    assert not shell.load_error(torch / "lib/liblantern.so")
