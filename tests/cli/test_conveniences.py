"""Help, the version, colour and completion, as a user meets them."""

import re
import sys
from importlib import metadata

import pytest

from fixtures import founding
from tests.command_lines import command_lines, parse
from tests.support import TORCHDOCTOR, doctor, execute, needs_tool
from tests.terminal import BASH, ZSH, completed, on_terminal
from torchdoctor.cli.declarations import COMMAND_NAMES

ON_PATH = {"PATH": f"{TORCHDOCTOR.parent}:/usr/bin:/bin"}


def test_the_version_by_either_way_of_starting():
    expected = f"torchdoctor {metadata.version('torchdoctor')}\n"
    assert doctor("--version").stdout == expected
    assert execute(sys.executable, "-m", "torchdoctor", "--version").stdout == expected
    assert execute(sys.executable, "-m", "torchdoctor", "scan", "/absent").returncode == 2


def test_the_list_of_commands_cuts_no_summary_short():
    listed = doctor("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in listed] == list(COMMAND_NAMES)
    assert not [line for line in listed if line.endswith("...")]


@pytest.mark.parametrize("name", COMMAND_NAMES)
def test_help_fits_a_terminal_and_has_an_example_that_parses(name):
    text = on_terminal([TORCHDOCTOR, name, "--help"], {"NO_COLOR": "1"})
    assert max(map(len, text.splitlines())) <= 80
    examples = list(command_lines(re.search(r"Examples?:(.*?)(\n\n|$)", text, re.S)[1]))
    assert name in [words[0] for words in examples]
    for words in examples:
        parse(words)


@pytest.mark.parametrize(
    "line",
    [
        "torchdoctor scna",
        "srun --gpus=1 torchdoctor node --formt json > node.json",
        "true && torchdoctor preflight --gpus two -- python train.py",
        "python3 dist/torchdoctor.pyz why",
        "python3 -m torchdoctor --versoin",
        "torchdoctor setrpaths --add_origin",
    ],
)
def test_a_wrong_example_would_be_noticed(line):
    (words,) = command_lines(line)
    with pytest.raises((Exception, SystemExit)):
        parse(words)


@pytest.mark.parametrize("words", [["scan"], ["tree"], ["preflight"], ["scan", "/absent"]])
def test_colour_is_for_terminals_and_no_color_turns_it_off(shell, build, words):
    shell.use_r()
    shell.env["R_LIBS"] = founding.r_torch(build).parent
    shell.env["PATH"] += f":{TORCHDOCTOR.parent}"
    coloured = on_terminal([TORCHDOCTOR, *words], shell.env)
    plain = on_terminal([TORCHDOCTOR, *words], shell.env | {"NO_COLOR": "1"})
    logged = shell.cli(*words)
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured) == plain
    assert plain.split() == (logged.stdout + logged.stderr).split()


def test_a_terminal_breaks_sentences_between_words_and_a_log_does_not(shell, build):
    shell.use_r()
    torch = founding.r_torch(build, "a folder whose name has spaces and is rather long/torch")
    shown = on_terminal([TORCHDOCTOR, "scan", torch], shell.env | {"NO_COLOR": "1"})
    logged = shell.cli("scan", torch).stdout
    (command,) = (line for line in logged.splitlines() if "  torchdoctor fix" in line)
    assert len(command) > 80 and command in shown.splitlines()
    assert not [line for line in shown.splitlines() if len(line) > 80 and "/" not in line]
    sentence = "liblantern.so needs libcudart.so.12, which is not on its search path"
    assert sentence in logged and sentence not in shown


completions = pytest.mark.parametrize(
    ("keys", "line"),
    [
        ("torchdoctor pre\t--min-\t", "torchdoctor preflight --min-capability"),
        ("torchdoctor tree --format d\t", "torchdoctor tree --format dot"),
        ("torchdoctor scan {folder}/libfo\t", "torchdoctor scan {folder}/libfound.so"),
    ],
)


@needs_tool("bash")
@completions
def test_completion_in_bash(build, keys, line):
    folder = build.file("libfound.so", "").parent
    assert completed(keys.format(folder=folder), ON_PATH) == line.format(folder=folder)


@needs_tool("bash")
def test_installed_completion_works_in_the_next_shell(tmp_path):
    env = ON_PATH | {"HOME": tmp_path}
    on_terminal(BASH, env, "torchdoctor --install-completion\nexit\n")
    assert completed("torchdoctor setr\t", env, setup=". ~/.bashrc") == "torchdoctor setrpaths"


@needs_tool("zsh")
@completions
def test_installed_completion_in_zsh(build, keys, line):
    folder = build.file("libfound.so", "").parent
    env = ON_PATH | {"HOME": folder}
    on_terminal(["zsh", "-c", "torchdoctor --install-completion; true"], env)
    keys = keys.format(folder=folder).replace("\t", "\t\t", 1)  # the first only loads the script
    assert completed(keys, env, setup="", shell=ZSH) == line.format(folder=folder)


@needs_tool("fish")
def test_installed_completion_in_fish(build):
    library = build.file("libfound.so", "")
    env = ON_PATH | {"HOME": build.folder}
    on_terminal(["fish", "-c", "torchdoctor --install-completion; true"], env)
    for typed, offered in {"pre": "preflight", f"scan {build.folder}/libfo": library}.items():
        answer = on_terminal(["fish", "-c", f"complete -C 'torchdoctor {typed}'"], env)
        assert answer.split()[0] == str(offered)
