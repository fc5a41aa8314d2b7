"""dist/torchdoctor.pyz, on Pythons that have nothing installed."""

import ast
import json
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

from fixtures import founding, gpu, slurm
from tests.release import NEWEST, OLDEST, ROOT, python
from tests.support import bed, impostors, snapshot
from tests.terminal import completed, on_terminal
from torchdoctor.cli.declarations import COMMAND_NAMES

pytestmark = pytest.mark.real


@pytest.fixture(params=[OLDEST, NEWEST])
def interpreter(request):
    return python(request.param)


@pytest.fixture
def installed(release, shell, build, interpreter):
    """Copied onto PATH under its usual name. The shell has no home."""
    program = build.file("my tools/torchdoctor", release.zipapp.read_bytes())
    program.chmod(0o755)
    build.link("my tools/python3", interpreter)
    shell.env["PATH"] = f"{program.parent}:{founding.r_home(build)}/bin:/usr/bin:/bin"
    return program


def test_it_holds_licences_and_nothing_compiled(release):
    with zipfile.ZipFile(release.zipapp) as archive:
        names = archive.namelist()
        assert not [name for name in names if archive.read(name).startswith(b"\x7fELF")]
    packages = {name.split("/")[0].removesuffix(".py") for name in names if name.endswith(".py")}
    licensed = "".join(n.split("/")[1] for n in names if n.startswith("licences/"))
    others = {name for name in packages if not name.startswith(("__main__", "torchdoctor_"))}
    assert {"tomli", "torchdoctor"} <= others
    assert not [name for name in others if name not in licensed.replace("-", "_")]


def test_it_holds_all_of_the_wheel(release):
    with zipfile.ZipFile(release.zipapp) as archive, zipfile.ZipFile(release.wheel) as wheel:
        left_out = set(wheel.namelist()) - set(archive.namelist())
    assert not [name for name in left_out if ".dist-info/" not in name]


def test_it_can_be_imported(release, shell, build, interpreter):
    environment = founding.python_torch(build, cuda_needs=["libabsent.so.1"])
    code = "import sys, torchdoctor; print(torchdoctor.scan(sys.argv[1]).findings[0].rule)"
    shell.env["PYTHONPATH"] = release.zipapp
    assert shell.run(interpreter, "-c", code, environment.root).stdout == "missing-library\n"


def test_every_command_works(installed, shell, build):
    torch, environment = founding.r_torch(build), founding.python_torch(build)
    lantern = torch / "lib/liblantern.so"
    build.file("job.log", "Error: Lantern is not loaded.\n")
    shell.env |= {"R_LIBS": torch.parent, "LD_LIBRARY_PATH": gpu.driver(build)}
    shell.env |= {"CUDA_LIB": founding.cuda_module(build) / "lib", "VENV": environment.root}
    shell.cd(build.file("work/empty", "").parent)
    steps = [
        ("scan", 1, "error[missing-library]"),
        ("scan --format json > before.json", 1, ""),
        ("scan --format markdown", 1, "missing-library"),
        ("tree", 1, "libtorch_cpu.so"),
        ("why cudart", 1, "tried"),
        ("explain", 0, "missing-library"),
        ("explain missing-library", 0, "search path"),
        ("explain --log ../job.log", 1, "Lantern is not loaded"),
        (f"fix && R {lantern}", 0, "\nloaded"),
        ("undo", 0, ""),
        (f"fix --add-path $CUDA_LIB && R {lantern}", 0, "\nloaded"),
        ("scan --format json > after.json", 0, ""),
        ("diff before.json after.json", 1, "missing-library"),
        (f"undo && ! R {lantern}", 0, ""),
        (f"setrpaths --path {lantern} --add_path $CUDA_LIB && R {lantern}", 0, "\nloaded"),
        ("trace -- $VENV/bin/python -c 'raise SystemExit(3)' 2>&1", 3, "not linkage"),
        ("audit $VENV --format csv", 0, "PyTorch"),
        ("node", 0, "NVIDIA A100"),
        ("preflight --gpus 1 -- $VENV/bin/python -c 'print(6 * 7)'", 0, "42"),
        ("preflight --gpus 2 $VENV", 1, "error[gpu-unavailable]"),
        (f"preflight --probe --strict --gpus 0 {bed('cpu-torch')}", 0, "passed"),
    ]
    assert {line.split()[0] for line, _, _ in steps} == set(COMMAND_NAMES)
    for line, status, shown in steps:
        result = shell.run("sh", "-c", f"torchdoctor {line}")
        assert result.returncode == status, (line, result.stderr)
        assert shown in result.stdout, line
    assert "\x1b[" in on_terminal(["torchdoctor", "tree"], shell.env)
    assert completed("torchdoctor pre\t--min-\t", shell.env).endswith("preflight --min-capability")


def test_the_probe_starts_the_real_r(installed, shell, build):
    crash = "__attribute__((constructor)) void start(void) { __builtin_trap(); }"
    library = build.lib("libcrash.so", code=crash)
    result = shell.run(installed, "preflight", "--probe", "--host", "/usr/bin/R", library)
    assert result.returncode == 1 and "SIGILL" in result.stdout, result.stdout + result.stderr


def test_a_link_named_setrpaths_works(installed, shell, build):
    link, library = build.link("setrpaths.sh", installed), build.lib("liba.so", needs=["libb.so"])
    folder = build.lib("elsewhere/libb.so").parent
    assert shell.load_error(library)
    assert shell.run(link, "--path", library, "--add_path", folder).returncode == 0
    assert not shell.load_error(library)


def imported_at_run_time(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield node.module
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from imported_at_run_time(child)


def imported_by_the_source():
    for path in (ROOT / "src").rglob("*.py"):
        yield from imported_at_run_time(ast.parse(path.read_text()))


def test_no_module_that_was_left_out_is_needed(release, shell):
    elsewhere = {*sys.stdlib_module_names, "lief", "tomllib", "torchdoctor"}
    names = {name for name in imported_by_the_source() if name.split(".")[0] not in elsewhere}
    code = f"import sys; sys.path.insert(0, sys.argv[1]); import {', '.join(sorted(names))}"
    result = shell.run(python(OLDEST), "-I", "-S", "-c", code, release.zipapp)
    assert {"typer", "rich.progress"} <= names and result.returncode == 0, result.stderr


def test_it_writes_nothing_and_reads_stored_bytecode(release, shell, build):
    log, torch = build.folder / "calls", founding.r_torch(build)
    home = build.file("home/empty", "").parent
    shell.env |= {"HOME": home, "TMPDIR": home}
    before, opens = snapshot(home), {}
    for version in (OLDEST, NEWEST):
        trace = ["strace", "-f", "-e", "trace=%file", "-o", log]
        result = shell.run(*trace, python(version), "-B", release.zipapp, "scan", torch)
        assert "error[missing-library]" in result.stdout
        calls = log.read_text()
        assert not [word for word in ("O_WRONLY", "O_RDWR", "O_CREAT", "mkdir") if word in calls]
        opens[version] = calls.count(f'"{release.zipapp}", O_RDONLY')
    assert snapshot(home) == before
    assert opens[NEWEST] < opens[OLDEST] / 2  # which reads each module's source


def test_other_packages_and_the_working_folder_do_not_confuse_it(release, shell, build):
    venv.create(build.folder / "other", symlinks=True)
    (site,) = build.folder.glob("other/lib/python3*/site-packages")
    wrong = "raise SystemExit(f'{__file__} was imported')"
    for folder in (site, build.folder / "extra", build.folder / "work"):
        for name in ("torchdoctor", "typer", "rich", "packaging", "tomli", "json", "dataclasses"):
            build.file(folder / f"{name}.py", wrong)
    build.file(site / "elftools/__init__.py", "")
    build.file(site / "early.pth", "import elftools\n")
    shell.env["PYTHONPATH"] = f"{build.folder}/extra::."
    shell.cd(build.folder / "work")
    shell.use_r()
    torch, start = founding.r_torch(build), [build.folder / "other/bin/python", release.zipapp]
    assert "was imported" in shell.run(start[0], "-c", "import json").stderr
    for words in (
        ["--help"],
        ["scan", "--format=json", founding.python_torch(build).root],
        ["fix", torch, "--add-path", founding.cuda_module(build) / "lib"],
    ):
        result = shell.run(*start, *words)
        assert result.returncode == 0, result.stderr
    assert not shell.load_error(torch / "lib/liblantern.so")


def test_no_module_on_a_jobs_pythonpath_is_imported(installed, shell, build, interpreter):
    shell.env["PYTHONPATH"] = impostors(build, interpreter, "import runpy")
    assert "was imported" in shell.run(interpreter, "-c", "import signal").stderr
    root = founding.python_torch(build).root
    result = shell.run(installed, "preflight", root, "--", "printenv", "PYTHONPATH")
    assert result.stdout == f"{shell.env['PYTHONPATH']}\n" and "PyTorch 2.7.1" in result.stderr


def test_lief_is_taken_from_the_python_that_runs_it(release, shell, build):
    library = build.lib("liba.so", needs=["libb.so"])
    words = ["fix", library, "--engine=lief", "--add-path", build.lib("elsewhere/libb.so").parent]
    assert "needs LIEF" in shell.run(python(NEWEST), release.zipapp, *words).stderr
    assert shell.load_error(library)
    assert shell.run(sys.executable, release.zipapp, *words).returncode == 0
    assert not shell.load_error(library)


def test_an_old_python_is_told_what_to_do(release, shell, build):
    shell.env["PATH"] = build.folder / "tools"
    start = [python("3.6"), release.zipapp, "scan", "/bin/sh"]
    result = shell.run(*start)
    assert (result.returncode, result.stdout) == (2, "")
    assert "needs Python 3.10 or newer" in result.stderr and "module avail" in result.stderr
    build.link("tools/python3.10", python(OLDEST))
    build.link("tools/python3.12", "/bin/false")
    line = shell.run(*start).stderr.splitlines()[-1].partition(": ")[2]
    assert "No errors" in shell.run("/bin/sh", "-c", line).stdout


def test_an_old_python_does_not_cost_the_job(release, shell, build):
    shell.env["PATH"] = build.folder / "tools"
    shell.env["PYTHONPATH"] = build.file("mine/subprocess.py", "raise SystemExit(9)").parent
    root, job = founding.python_torch(build).root, ["--", "/usr/bin/printenv"]
    start, direct = [python("3.6"), release.zipapp, "preflight", root], shell.run(job[1]).stdout
    result = shell.run(*start, *job)
    assert result.stdout == direct and "not checked: it needs Python 3.10" in result.stderr
    assert shell.run(*start, "--", "A=1 2", job[1], "A").stdout == "1 2\n"
    assert shell.run(*start[:2], "trace", *job).stdout == direct
    strict = shell.run(*start, "--strict", *job)
    assert (strict.returncode, strict.stdout) == (2, "")
    build.link("tools/python3.10", python(OLDEST))
    result = shell.run(*start, *job)
    assert result.stdout == direct and "PyTorch 2.7.1" in result.stderr


def test_all_nodes_of_a_real_job_are_checked(installed, shell, build):
    environment = founding.python_torch(build)
    build.file("work/json.py", "raise SystemExit('the job folder was imported from')")
    line = f"torchdoctor preflight --all-nodes --save all.json {environment.root}"
    script = build.file("work/job.sh", f"#!/bin/sh\n{line}\n")
    with tempfile.TemporaryDirectory() as folder, slurm.running(Path(folder)) as cluster:
        build.link(cluster.local_on("gpu01") / "driver", gpu.driver(build))
        env = shell.env | {"LD_LIBRARY_PATH": cluster.local / "driver", "PYTHONPATH": "."}
        job = cluster.sbatch(script, "--nodes=2", "--gpus-per-node=1", cwd=script.parent, env=env)
    assert job.status == 1 and "error[driver-missing]" in job.stdout, job.stdout + job.stderr
    groups = json.loads((script.parent / "all.json").read_text())["groups"]
    assert {g["hostlist"]: g["status"] for g in groups} == {"gpu01": "passed", "gpu02": "failed"}
