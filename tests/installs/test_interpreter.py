"""A Python's start-up, the torch that it imports, and interpreters that no longer work."""

import shlex
import shutil
import sys
import venv
import zipfile

import pytest

from fixtures import founding
from tests.interpreters import assert_starts_as_modelled, imported_file, modelled
from torchdoctor.machine.local import python_user_base

VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture
def env(build):
    return founding.python_torch(build)


def inherit(build, env):
    settings = (env.root / "pyvenv.cfg").read_text()
    build.file(env.root / "pyvenv.cfg", settings.replace("packages = false", "packages = true"))


def test_path_has_every_kind_of_entry_in_order(shell, build, env):
    build.file(env.site / "folder.egg/a.py")
    zipfile.ZipFile(env.site / "zipped.egg", "w").close()
    build.file(env.site / "easy-install.pth", "./zipped.egg\n# no\n./folder.egg \ngone\n")
    build.file("deeper/more.pth", "../last\n")
    build.file("last/a.py")
    build.file(env.site / "a.pth", f"import site; site.addsitedir('{build.folder}/deeper')\n")
    build.file(env.site / "z.pth", "import sys; sys.path.insert(0, '/first')\n")
    build.file(env.site / "outer/inner/a.py")
    inner = "os.path.join(outer.__path__[0], 'inner')"
    build.file(env.site / "o.pth", f"import sys, os, outer; sys.path.append({inner})\n")
    shell.cd(build.folder)
    shell.env["PYTHONPATH"] = "relative:/nowhere/:"
    assert assert_starts_as_modelled(shell, env.python).unknown_hooks == ()


@pytest.mark.parametrize("setting", ["", "0", "1"])
def test_user_site_can_be_turned_off(shell, build, env, setting):
    inherit(build, env)
    site = build.file(f"home/.local/lib/python{VERSION}/site-packages/a.py").parent
    shell.env |= {"HOME": build.folder / "home", "PYTHONNOUSERSITE": setting}
    assert (str(site) in assert_starts_as_modelled(shell, env.python).path) == (setting != "1")


@pytest.mark.parametrize("variables", [{}, {"HOME": ""}, {"HOME": "/a"}, {"PYTHONUSERBASE": "/b"}])
def test_user_base_is_pythons_own_with_or_without_a_home(shell, variables):
    settings = (f"{name}={value}" for name, value in variables.items())
    real = shell.run("env", "-u", "HOME", *settings, sys.executable, "-m", "site", "--user-base")
    assert real.stdout == f"{python_user_base(variables)}\n"


@pytest.mark.parametrize(
    "code",
    [
        "import sys, os; sys.path.append(os.environ['MORE'])",
        "import sys, os; sys.path += [os.environ['MORE']]",
        "import os, site; site.addsitedir(os.environ['MORE'])",
        "import sys, json; sys.modules['supplied'] = json",
    ],
)
@pytest.mark.parametrize("way", ["line", "module", "sitecustomize"])
def test_code_that_supplies_modules_is_an_unknown_hook(shell, build, env, code, way):
    shell.env["MORE"] = build.file("more/supplied.py").parent
    assert shell.run(env.python, "-B", "-c", "import supplied").returncode
    if way == "sitecustomize":
        hook = build.file("custom/sitecustomize.py", code)
        shell.env["PYTHONPATH"] = hook.parent
    else:
        build.file(env.site / "helper.py", code)
        hook = build.file(env.site / "hook.pth", code if way == "line" else "import helper")
    assert shell.run(env.python, "-B", "-c", "import supplied").returncode == 0
    assert modelled(shell, env.python).imports.unknown_hooks == (str(hook),)


def test_code_that_leaves_imports_alone_is_no_hook(shell, build, env):
    build.file(env.site / "quiet.py", "import sys, warnings\nknown = sys.path[:]\n")
    build.file(env.site / "quiet.pth", "import quiet, os; os.environ['A'] = '1'\n")
    assert assert_starts_as_modelled(shell, env.python).unknown_hooks == ()


@pytest.mark.parametrize(
    "table",
    ["[" * 30_000, "[" + "0," * 400_000 + "]", "\\'" * 400_000, "{[]: ''}", "{'a': '\\0'}", "f''"],
    ids=len,
)
def test_damaged_finder_supplies_nothing(shell, build, env, table):
    code = f"class _EditableFinder: sys.meta_path\nMAPPING = {table}\nNAMESPACES = {{}}\n"
    build.file(env.site / "finder.py", code)
    build.file(env.site / "finder.pth", "import finder\n")
    assert modelled(shell, env.python).imports.redirects == {}


def test_start_up_files_that_lead_on_and_on_are_cut_short(shell, build, env):
    for number in range(1200):
        line = f"import site; site.addsitedir('{env.site}/{number + 1}')"
        build.file(env.site / f"{number or ''}" / "next.pth", line)
    assert modelled(shell, env.python).imports.unknown_hooks


def test_environment_is_judged_by_the_torch_that_it_imports(shell, build, env):
    other = founding.python_torch(build, "other")
    library = build.lib(env.site / "torchvision/_C.so", needs=["libc10.so"], reads=["c10_gone"])
    env.wheel("torchvision", "0.22", [library], ["torch"])
    shell.env["PYTHONPATH"] = other.site
    assert imported_file(shell, env.python) == str(other.torch / "__init__.py")
    report = shell.scan(env.root)
    assert [each["root"] for each in report["installs"]] == [str(other.torch)]
    assert report["loads"][0]["host"] == str(env.python)
    assert not report["ok"] and str(env.torch) in report.text("shadowed-install")


def test_suggested_command_leads_to_the_same_install_and_host(shell, build, env):
    other = founding.python_torch(build, "other", cuda_needs=["libabsent.so.1"])
    shell.env["PYTHONPATH"] = other.site
    report = shell.scan(env.root)
    lines = (r["command"] or "" for r in report.finding("missing-library")["remedies"])
    why = next(line for line in lines if line.startswith("torchdoctor why"))
    again = shell.scan(*shlex.split(why)[3:])
    assert (again["installs"], again["loads"]) == (report["installs"], report["loads"])


def break_interpreter(build, env, how):
    if how == "base gone":
        env.python.unlink()
        build.program(env.python, needs=[f"libpython{VERSION}.so.0.gone"])
        build.file(env.root / "pyvenv.cfg", f"home = {build.folder}/gone/bin\n")
    for link in env.root.glob("bin/python*") if how != "base gone" else ():
        link.unlink()
        if how == "dangling":
            link.symlink_to(build.folder / "gone/bin/python3")


@pytest.mark.parametrize("how", ["dangling", "removed", "base gone"])
def test_broken_interpreter_is_an_error_whose_remedy_works(shell, build, env, how):
    spare = build.folder / "spare"
    venv.create(spare, symlinks=True)
    shell.env["PATH"] = f"{spare}/bin:/usr/bin:/bin"
    break_interpreter(build, env, how)
    assert shell.paste(f"{env.python} -c 'import torch'").returncode
    for path in (env.root, env.torch, *([] if how == "removed" else [env.python])):
        report = shell.scan(path)
        assert report.problems == ["error wrong-host"]
        assert report["loads"][0]["host"] == str(env.python)
    gate = shell.cli("preflight", "--probe", "--", env.python, "-c", "import torch")
    assert gate.returncode not in (0, 127) and "wrong-host" in gate.stdout + gate.stderr
    assert shell.paste(report.command("wrong-host")).returncode == 0
    assert imported_file(shell, env.python) and shell.scan(env.root).problems == []


def test_nothing_is_repaired_for_a_broken_interpreter(shell, build, env):
    shutil.move(env.site / "nvidia/cu12", env.site / "nvidia/elsewhere")
    break_interpreter(build, env, "dangling")
    shell.env["VIRTUAL_ENV"] = env.root
    assert shell.scan().problems == ["error wrong-host", "warning package-conflict"]
    report = shell.fix(env.root)
    assert report.changed == [] and not report["ok"]


def test_pythonhome_without_a_standard_library_is_an_error(shell, build, env):
    shell.env["PYTHONHOME"] = build.folder
    assert imported_file(shell, env.python) is None
    report = shell.scan(env.root)
    assert report.problems == ["error wrong-host"]
    assert report.command("wrong-host") == "unset PYTHONHOME"
