"""The wheel and the repository, through each installer, on the oldest and the newest Python."""

import json
import zipfile

import pytest

from fixtures import founding
from tests.release import INDEX_ENV, NEWEST, OLDEST, ROOT, python
from tests.support import bed, execute

pytestmark = pytest.mark.real


def test_the_wheel_is_pure_and_holds_every_file_of_the_package_and_the_rules(release):
    assert release.wheel.name.endswith("-py3-none-any.whl")
    wanted = {
        f"torchdoctor/{path.relative_to(base)}"
        for base, top in ((ROOT, "rules"), (ROOT / "src/torchdoctor", ""))
        for path in (base / top).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(release.wheel) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted


def install(installer, source, interpreter, home, caches):
    env = INDEX_ENV | {"HOME": home, "UV_CACHE_DIR": caches / "uv", "PIP_CACHE_DIR": caches / "pip"}
    env |= {"PIP_NO_COMPILE": "false"}  # which, to pip, means not to compile: it takes longest
    tools = bed("installers") / "bin"
    commands = {
        "pip": [
            [interpreter, "-m", "venv", "--without-pip", home / ".local"],
            [interpreter, "-m", "pip", "--python", home / ".local", "install", source],
        ],
        "pipx": [[tools / "pipx", "install", "--backend=pip", "--python", interpreter, source]],
        "uv": [[tools / "uv", "tool", "install", "--python", interpreter, source]],
    }
    for command in commands[installer]:
        result = execute(*command, env=env)
        assert result.returncode == 0, result.stderr
    return home / ".local/bin/torchdoctor"


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("source", ["wheel", "url"])
@pytest.mark.parametrize("installer", ["pip", "pipx", "uv"])
def test_an_install_diagnoses_other_environments(release, shell, build, installer, source, version):
    home = build.folder / "home"
    program = install(installer, getattr(release, source), python(version), home, release.folder)
    own = program.resolve().parents[1]
    assert (own / f"lib/python{version}/site-packages/torchdoctor/rules").is_dir()
    assert not list(own.rglob("*.so*")), "some clusters' pip refuses compiled wheels"
    as_module = shell.run(own / "bin/python", "-m", "torchdoctor", "--version")
    assert as_module.stdout.startswith("torchdoctor ")

    other = bed("cpu-torch")
    report = json.loads(shell.run(program, "scan", "--format=json", other).stdout)
    assert report["ok"] and report["loads"][0]["host"].startswith(f"{other}/bin/python")

    shell.use_r()
    torch = founding.r_torch(build)
    assert "libcudart.so.12" in shell.load_error(torch / "lib/liblantern.so")
    assert "error[missing-library]" in shell.run(program, "scan", torch).stdout
    fixed = shell.run(program, "fix", torch, "--add-path", founding.cuda_module(build) / "lib")
    assert fixed.returncode == 0, fixed.stderr
    assert not shell.load_error(torch / "lib/liblantern.so")
