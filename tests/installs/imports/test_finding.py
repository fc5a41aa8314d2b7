"""Modules are found as the real interpreter finds them, and an absence has a cause."""

import compileall
import json
import os
import zipfile

import pytest

from fixtures import founding
from tests.python_jobs import broken_module, compiled_module, real_error
from tests.support import TORCHDOCTOR, UNPRIVILEGED, needs_file_modes


@pytest.fixture
def env(build):
    return founding.python_torch(build)


def judged(shell, env, code):
    return real_error(shell, env.python, "-c", code), shell.scan(env.root, code=code)


def assert_reaches(shell, env, code):
    error, result = judged(shell, env, code)
    assert "libgone.so.1" in error
    assert result.problems == ["error missing-library"]


def assert_healthy(shell, env, code):
    error, result = judged(shell, env, code)
    assert (error, result.problems) == ("", [])
    return result


def test_a_namespace_package_spans_folders(shell, build, env):
    build.file(env.site / "space/one.py", "from . import two")
    broken_module(build, "more/space/two")
    shell.env["PYTHONPATH"] = build.folder / "more"
    assert_reaches(shell, env, "import space.one")


def test_a_package_of_the_older_kind_spans_folders(shell, build, env):
    sharing = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"
    build.file(env.site / "space/__init__.py", sharing)
    broken_module(build, "more/space/two")
    build.file(env.site / "more.pth", str(build.folder / "more"))
    assert_reaches(shell, env, "import space.two")


def test_an_egg_is_read(shell, build, env):
    with zipfile.ZipFile(env.site / "old.egg", "w", zipfile.ZIP_DEFLATED) as egg:
        egg.writestr("old/__init__.py", "from .inner import x")
        egg.writestr("old/inner.py", "import broken")
    build.file(env.site / "easy-install.pth", "./old.egg\n")
    broken_module(build, env.site / "broken")
    assert_reaches(shell, env, "import old")


@pytest.mark.parametrize("suffix", [".abi3.so", ".so"])
def test_a_compiled_module_wins_over_source(shell, build, env, suffix):
    build.file(env.site / "both.py")
    compiled_module(build, env.site / "both", suffix, needs=["libgone.so.1"])
    assert_reaches(shell, env, "import both")


def test_a_package_wins_over_a_module_and_a_built_in_over_both(shell, build, env):
    build.file(env.site / "both/__init__.py")
    broken_module(build, env.site / "both")
    broken_module(build, "first/time")
    shell.env["PYTHONPATH"] = build.folder / "first"
    assert_healthy(shell, env, "import both, time, os.path")


def test_a_name_that_the_package_defines_is_not_its_module(shell, build, env):
    build.file(env.site / "both/__init__.py", "def core(): pass\nfrom os import sep as more")
    broken_module(build, env.site / "both/core")
    broken_module(build, env.site / "both/more")
    assert_healthy(shell, env, "from both import core, more")
    assert_reaches(shell, env, "import both.core")


@pytest.mark.parametrize(
    "line",
    [
        "sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + '/lib')",
        "ROOT = Path(__file__).resolve().parents[1]\nsys.path.append(str(ROOT / 'lib'))",
        "if 'lib' not in sys.path:\n    sys.path.append('lib')",
    ],
)
def test_a_folder_that_the_script_adds_is_searched(shell, build, env, line):
    broken_module(build, "lib/broken")
    source = f"import os, sys\nfrom pathlib import Path\n{line}\nimport broken"
    script = build.file("tools/train.py", source)
    shell.cd(build.folder)
    assert "libgone" in real_error(shell, env.python, script)
    assert shell.scan(env.root, script).problems == ["error missing-library"]


def test_a_folder_that_a_package_adds_is_searched(shell, build, env):
    adding = "import sys\ndef add():\n    sys.path.append(__path__[0] + '/_vendor')\nadd()"
    build.file(env.site / "big/__init__.py", adding)
    build.file(env.site / "big/_vendor/small.py", "import broken")
    broken_module(build, env.site / "broken")
    assert_reaches(shell, env, "import big, small")


@pytest.mark.parametrize(
    ("maker", "name"),
    [
        ("import sys\nsys.modules['made'] = sys", "made"),
        ("import sys\nsys.modules[__name__ + '.made'] = sys", "maker.made"),
    ],
)
def test_a_module_that_a_package_makes_is_not_called_absent(shell, build, env, maker, name):
    build.file(env.site / "maker/__init__.py", maker)
    result = assert_healthy(shell, env, f"import maker, {name}")
    assert any(f"{name} was not found" in item["reason"] for item in result["skipped"])


def test_bytecode_without_source_is_not_checked(shell, build, env):
    source = build.file(env.site / "closed.py", "import json")
    compileall.compile_file(source, legacy=True, quiet=1)
    source.unlink()
    result = assert_healthy(shell, env, "import closed")
    assert any("without its source" in item["reason"] for item in result["skipped"])


@pytest.mark.parametrize("name", ["absent", "json.absent"])
def test_an_absent_module_is_an_error_with_no_guess_at_its_package(shell, env, name):
    error, result = judged(shell, env, f"import {name}")
    assert error.startswith("ModuleNotFoundError")
    assert result.problems == ["error missing-package"]
    assert result.command("missing-package") is None


def needing_helper(build, source):
    env = founding.python_torch(build, requires=["helper-lib>=2", "unused"])
    build.file(env.torch / "__init__.py", (env.torch / "__init__.py").read_text() + source)
    return env


def test_an_absent_dependency_of_torch_is_an_error(shell, build):
    env = needing_helper(build, "import helper_lib")
    shell.index.publish("helper-lib", "2.0", {"helper_lib.py": ""})
    shell.index.publish("unused", "1.0")
    assert "helper_lib" in real_error(shell, env.python, "-c", "import torch")
    result = shell.scan(env.root)
    assert result.problems == ["error missing-package"]
    assert result.command("missing-package").endswith(" 'helper-lib>=2' unused")
    assert "will not load" in result["verdicts"][0]["headline"][0]


def test_an_old_dependency_is_an_error_only_where_it_stops_the_import(shell, build):
    env = needing_helper(build, "from helper_lib import recent")
    env.wheel("helper-lib", "1.0", [build.file(env.site / "helper_lib.py", "old = 1")])
    shell.index.publish("helper-lib", "2.0", {"helper_lib.py": "recent = 1"})
    assert "cannot import name" in real_error(shell, env.python, "-c", "import torch")
    result = shell.scan(env.root)
    assert result.problems == ["error package-conflict"]
    assert "recent from helper_lib" in result.text("package-conflict")
    build.file(env.site / "helper_lib.py", "recent = 1")
    assert real_error(shell, env.python, "-c", "import torch") == ""
    result = shell.scan(env.root)
    assert (result.problems, result.notes) == ([], ["package-conflict"])
    assert "helper-lib>=2 and unused" in result.text("package-conflict")


@pytest.fixture
def library(build, env):
    files = {
        "__init__.py": "from . import first\nfrom .inner import second",
        "first.py": "",
        "inner/__init__.py": "from .deep import second",
        "inner/deep.py": "second = 2",
        "unused.py": "",
    }
    env.wheel("a-library", "1.0", [build.file(env.site / "lib" / n, t) for n, t in files.items()])
    return env.site / "lib"


@pytest.mark.parametrize("name", ["first.py", "inner/__init__.py", "inner/deep.py"])
def test_a_purged_module_is_named_with_its_package(shell, env, library, name):
    (library / name).unlink()
    error, result = judged(shell, env, "import lib")
    assert "Error" in error
    assert result.problems == ["error package-conflict"]
    assert result.finding("package-conflict")["object"] == str(library / name)
    assert result.command("package-conflict").endswith("--no-deps a-library==1.0")


def test_a_purged_module_that_nothing_imports_is_no_problem(shell, env, library):
    (library / "unused.py").unlink()
    assert_healthy(shell, env, "import lib")


def test_conda_says_whose_a_purged_module_was(shell, build, env):
    shell.follower = None  # No channel has this package. Real ones are in test_following_advice.
    build.file(env.site / "lib/__init__.py", "import lib.gone")
    listed = {"files": [os.path.relpath(env.site / "lib/gone.py", env.root)]}
    build.file(env.root / "conda-meta/a-lib-1.2-py_0.json", json.dumps(listed))
    error, result = judged(shell, env, "import lib")
    assert "lib.gone" in error
    assert result.command("package-conflict").endswith("--force-reinstall a-lib=1.2=py_0")


@pytest.mark.parametrize("line", ["import fast.core", "from . import core"])
def test_a_package_for_another_python_is_named(shell, build, env, line):
    build.file("other/fast/__init__.py", line)
    compiled_module(build, "other/fast/core", ".cpython-38-x86_64-linux-gnu.so")
    build.file(env.site / "fast/__init__.py")
    shell.env["PYTHONPATH"] = build.folder / "other"
    error, result = judged(shell, env, "import fast")
    assert "Error" in error
    assert "built for Python 3.8" in result.text("wrong-host")
    cured = shell.paste(f"{result.command('wrong-host')}; {env.python} -c 'import fast'")
    assert cured.returncode == 0


@pytest.mark.parametrize("name", ["torch.py", "torch/__init__.py"])
def test_a_file_in_the_way_of_torch_is_an_error(shell, build, env, name):
    build.file(f"job/{name}")
    script = build.file("job/train.py", "import torch\ntorch.ctypes")
    assert "AttributeError" in real_error(shell, env.python, script)
    result = shell.scan(env.root, script)
    assert result.problems == ["error shadowed-install"]
    shell.cd(script.parent)
    assert shell.scan(env.root).problems == ["warning shadowed-install"]
    shell.env["PYTHONPATH"] = script.parent
    assert shell.scan(env.root).problems == ["error shadowed-install"]
    assert shell.paste(result.command("shadowed-install")).returncode == 0
    assert real_error(shell, env.python, script) == ""


@needs_file_modes
def test_a_module_that_may_not_be_read_is_an_error(shell, build, env):
    build.file(env.site / "closed.py").chmod(0)
    assert "PermissionError" in shell.run(*UNPRIVILEGED, env.python, "-c", "import closed").stderr
    done = shell.run(*UNPRIVILEGED, TORCHDOCTOR, "scan", env.root, "--import", "closed")
    assert done.returncode == 1
    assert "may not read the module closed" in done.stdout


def test_imports_past_the_limit_of_depth_are_not_checked(shell, build, env):
    for number in range(400):
        build.file(env.site / f"m{number}.py", f"import m{number + 1}")
    result = shell.scan(env.root, imports="m0")
    assert result.problems == []
    assert any("deeper than" in item["reason"] for item in result["skipped"])


@pytest.mark.parametrize("kind", ["pipe", "folder", "dangling link", "link"])
def test_a_listed_name_is_a_module_only_if_it_leads_to_a_file(shell, build, env, kind):
    build.file(env.site / "kit/__init__.py", "")
    target = build.file("elsewhere.py", "" if kind == "link" else "import absent")
    odd = env.site / "kit/odd.py"
    if "link" in kind:
        odd.symlink_to(target if kind == "link" else "nowhere")
    else:
        (os.mkfifo if kind == "pipe" else os.mkdir)(odd)
    error, result = judged(shell, env, "import kit.odd")
    assert ("No module named 'kit.odd'" in error) == (kind != "link")
    assert result.problems == ["error missing-package"] * bool(error)


@needs_file_modes
def test_a_folder_that_can_be_listed_and_not_entered_has_no_modules(shell, build, env):
    build.file("closed/twin.py", "import absent").parent.chmod(0o444)
    build.file(env.site / "twin.py", "")
    shell.env["PYTHONPATH"] = build.folder / "closed"
    assert shell.run(*UNPRIVILEGED, env.python, "-B", "-c", "import twin").returncode == 0
    assert (
        shell.run(*UNPRIVILEGED, TORCHDOCTOR, "scan", env.root, "-c", "import twin").returncode == 0
    )
