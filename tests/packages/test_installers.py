"""A command names the installer that owns the package and is present, and works when pasted."""

import json
import sys

import pytest

from fixtures import founding
from fixtures.builder import run
from tests.following import failure_of, follow, paste, with_installers
from tests.support import TORCHDOCTOR, UNPRIVILEGED, needs_file_modes

FILES = {"extra/__init__.py": "import extra.part", "extra/part.py": ""}
IMPORT = ("-B", "-c", "import torch, extra")


@pytest.fixture
def env(build, shell):
    shell.follower = None  # Each test decides for itself which installers are present.
    return founding.python_torch(build)


def damaged(env):
    (env.torch / "lib/libtorch_cpu.so").write_bytes(b"")
    return next(env.site.glob("torch-*.dist-info"))


def reinstalled(shell, python, site):
    """Takes a module of `extra` away, and follows the advice."""
    (site / "extra/part.py").unlink()
    run("rm", "-rf", site / "extra/__pycache__")
    fails = failure_of(shell, python, *IMPORT)
    (line,) = follow(shell, python, fails=fails, imports=["torch", "extra"])
    return line


@pytest.mark.real
@pytest.mark.parametrize(
    ("owner", "present", "expected"),
    [
        ("pip", "pip uv", "{python} -m pip install"),
        ("uv", "pip uv", "uv pip install --python {python}"),
        ("uv", "pip", "{python} -m pip install"),
        ("pip", "uv", "uv pip install --python {python}"),
        ("poetry", "", "{python} -m ensurepip && {python} -m pip install"),
    ],
)
def test_the_owner_if_it_is_present(shell, env, owner, present, expected):
    (damaged(env) / "INSTALLER").write_text(f"{owner}\n")
    if "pip" in present:
        run(env.python, "-m", "ensurepip")
    if "uv" in present:
        with_installers(shell)
    fails = failure_of(shell, env.python, "-B", "-c", "import torch")
    (line,) = follow(shell, env.root, fails=fails)
    assert line.startswith(expected.format(python=env.python))


@pytest.mark.real
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_package_on_pythonpath_is_put_back_there(shell, build, env, installer):
    """It shares a folder with another, as NVIDIA's wheels do."""
    shell.index.publish("extra", "1.0", FILES)
    shell.index.publish("other", "1.0", {"extra/other.py": ""})
    start = f"uv pip install --python {env.python}"
    if installer == "pip":
        run(env.python, "-m", "ensurepip")
        start = f"{env.python} -m pip install"
    with_installers(shell)
    shell.env["PYTHONPATH"] = target = build.folder / "my packages"
    assert paste(shell, f"{start} --target '{target}' extra other").returncode == 0
    assert start in reinstalled(shell, env.python, target)
    assert (target / "extra/other.py").exists() and not (env.site / "extra").exists()


@pytest.mark.real
def test_a_package_from_a_file_comes_from_that_file(shell, build, env):
    wheel = shell.index.publish("extra", "1.0", FILES, at="downloads")
    shell.index.publish("extra", "1.0", {"extra/__init__.py": "raise SystemExit('a stranger')"})
    run(env.python, "-m", "ensurepip")
    assert paste(shell, f"{env.python} -m pip install {wheel}").returncode == 0
    assert reinstalled(shell, env.python, env.site).endswith(f" {wheel}")


@pytest.mark.real
def test_a_users_own_package_under_debians_python(shell, build, env):
    """Debian's Python refuses any install that is not forced, even into the user's own folder."""
    shell.index.publish("extra", "1.0", FILES)
    pip = next(path for path in map(env.root.joinpath, sys.path) if (path / "pip").is_dir())
    site = build.folder / "home/.local/lib/python3.11/site-packages"
    run("mkdir", "-p", site)
    run("cp", "-a", *env.site.iterdir(), pip / "pip", site)
    shell.env["HOME"] = build.folder / "home"
    python = "/usr/bin/python3"
    assert "externally-managed" in paste(shell, f"{python} -m pip install --user extra").stderr
    paste(shell, f"{python} -m pip install --user --break-system-packages extra")
    assert " --user --break-system-packages " in reinstalled(shell, python, site)


@pytest.mark.real
def test_pip_gets_past_a_lost_record(shell, env):
    run(env.python, "-m", "ensurepip")
    next(env.torch.glob("_C.*")).unlink()
    next(env.site.glob("torch-*.dist-info/RECORD")).unlink()
    refused = paste(shell, f"{env.python} -m pip install --force-reinstall --no-deps torch")
    assert refused.returncode and "RECORD" in refused.stderr
    fails = failure_of(shell, env.python, "-B", "-c", "import torch")
    (line,) = follow(shell, env.root, fails=fails)
    assert " --ignore-installed --no-deps " in line


@pytest.mark.real
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_purged_torch_comes_back_with_what_it_requires(shell, env, installer):
    run("find", env.site, "-type", "f", "-delete")
    if installer == "uv":
        with_installers(shell)
    fails = failure_of(shell, env.python, "-B", "-c", "import torch; torch.__file__.strip()")
    (line,) = follow(shell, env.root, fails=fails)
    assert line.startswith("uv ") == (installer == "uv")


def test_a_purged_torch_of_condas_goes_back_to_conda(shell, build, env):
    run("find", env.site, "-type", "f", "-delete")
    (env.root / "pyvenv.cfg").rename(env.root / "bin/pyvenv.cfg")
    listing = {"files": [str(env.site.relative_to(env.root) / "torch-2.7.1.dist-info/METADATA")]}
    build.file(env.root / "conda-meta/pytorch-2.7.1-cpu_0.json", json.dumps(listing))
    assert " pytorch=2.7.1=cpu_0" in shell.scan(env.torch).command("incomplete-install")


def test_no_password_reaches_a_report(shell, env):
    origin = {"url": "https://me:secret@example.org/torch-2.7.1-py3-none-any.whl"}
    (damaged(env) / "direct_url.json").write_text(json.dumps(origin))
    line = shell.scan(env.root).command("invalid-object")
    assert line.endswith(" 'torch @ https://example.org/torch-2.7.1-py3-none-any.whl'")


@pytest.mark.parametrize("maker", ["/gone/bin/mamba", "micromamba"])
def test_a_conda_that_is_absent_is_said_to_be(shell, build, env, maker):
    (damaged(env) / "INSTALLER").write_text("conda")
    (env.root / "pyvenv.cfg").rename(env.root / "bin/pyvenv.cfg")
    listing = {
        "channel": "https://me:secret@example.org/t/token/ours/linux-64",
        "files": [str((env.torch / "lib/libtorch_cpu.so").relative_to(env.root))],
    }
    build.file(env.root / "conda-meta/pytorch-2.7.1-cpu_0.json", json.dumps(listing))
    build.file(env.root / "conda-meta/history", f"# cmd: {maker} create\n")
    told = shell.scan(env.torch).text("invalid-object")
    assert f"no {maker.rpartition('/')[2]} is on PATH" in told
    assert "-c https://example.org/ours --force-reinstall pytorch=2.7.1=cpu_0" in told

    build.file("conda/bin/conda", "#!/bin/sh\n").chmod(0o755)
    shell.env["CONDA_EXE"] = build.folder / "conda/bin/conda"
    assert f"{build.folder}/conda/bin/conda install" in shell.scan(env.torch).text("invalid-object")


@needs_file_modes
def test_a_read_only_environment_is_said_to_be(shell, env):
    damaged(env)
    env.root.chmod(0o555)
    told = shell.run(*UNPRIVILEGED, TORCHDOCTOR, "scan", env.root).stdout
    env.root.chmod(0o755)
    assert "the environment is read-only to you" in told
