"""Finding PyTorch, and following its import."""

import pytest

from fixtures import founding
from fixtures.builder import run
from fixtures.founding import CUDART
from tests.support import TORCHDOCTOR, execute
from torchdoctor.installs.python.preloading import Preload, read_preloading

PATH_OF_TORCH = "import torch; print(torch.__path__[0], end='')"
PRELOADING = """
import ctypes, glob, os, sys

def _preload_cuda_deps(lib_folder, lib_name):
    for path in sys.path:
        for found in glob.glob(os.path.join(path, "nvidia", lib_folder, "lib", lib_name)):
            return ctypes.CDLL(found)
    raise ValueError(lib_name)

def _load_global_deps():
    path = os.path.join(os.path.dirname(__file__), "lib", "libtorch_global_deps.so")
    try:
        ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        with open("/proc/self/maps") as maps:
            if "nvidia/cu12/lib/libcudart.so" not in maps.read():
                return
        _preload_cuda_deps("nvjitlink", "libnvJitLink.so.*[0-9]")
    except OSError as err:
        cuda_libs = {"cuda_runtime": "libcudart.so.*[0-9]", "cufft": "libcufft.so.*[0-9]"}
        for folder, name in cuda_libs.items():
            _preload_cuda_deps(folder, name)
        ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)

_load_global_deps()
print(open("/proc/self/maps").read())
"""


@pytest.fixture
def env(build):
    return founding.python_torch(build)


def roots(report):
    return [install["root"] for install in report["installs"]]


def test_every_natural_path_leads_to_the_install(shell, env):
    lib = env.torch / "lib"
    for path in (
        env.root,
        env.root / "bin",
        env.python,
        env.site,
        env.torch,
        lib,
        lib / "libc10.so",
        env.site / "nvidia",
    ):
        report = shell.scan(path)
        assert (roots(report), report["findings"]) == ([str(env.torch)], [])
        assert report["loads"][0]["host"] == str(env.python)
    assert (report["installs"][0]["version"], report["installs"][0]["cuda"]) == (
        "2.7.1+cu126",
        "12.6",
    )


def test_active_environment_and_a_projects_own(shell, build):
    env = founding.python_torch(build, "project/.venv")
    shell.env["PATH"] = f"{env.root}/bin"
    assert roots(shell.scan()) == [str(env.torch)]
    shell.env = {}
    shell.cd(env.root.parent)
    assert roots(shell.scan()) == [str(env.torch)]


@pytest.mark.parametrize("way", ["PYTHONPATH", "pth", "user site"])
def test_module_search_path_is_the_interpreters(shell, build, env, way):
    other = founding.python_torch(build, "other")
    if way == "PYTHONPATH":
        shell.env["PYTHONPATH"] = other.site
    else:
        env.torch.rename(env.site / "gone")
    if way == "pth":
        build.file(env.site / "more.pth", f"# a comment\r\n{other.site}\r\n")
    if way == "user site":
        settings = (env.root / "pyvenv.cfg").read_text()
        build.file(env.root / "pyvenv.cfg", settings.replace("packages = false", "packages = true"))
        shell.env["PYTHONUSERBASE"] = other.root
    shell.env["VIRTUAL_ENV"] = env.root
    assert shell.run(env.python, "-B", "-c", PATH_OF_TORCH).stdout == str(other.torch)
    report = shell.scan()
    assert roots(report) == [str(other.torch)] and report.problems == []
    assert ("shadowed-install" in report.notes) == (way == "PYTHONPATH")


def test_torch_for_another_python_is_an_error(shell, env):
    next(env.torch.glob("_C.*")).rename(env.torch / "_C.cpython-36m-x86_64-linux-gnu.so")
    assert shell.run(env.python, "-B", "-c", "import torch").returncode
    assert shell.scan(env.root).problems == ["error wrong-host"]


def test_missing_core_module_is_an_incomplete_install(shell, env):
    next(env.torch.glob("_C.*")).unlink()
    assert shell.run(env.python, "-B", "-c", "import torch").returncode
    assert shell.scan(env.root).problems == ["error incomplete-install"]


def purge(folder):
    """Leaves the folders, as a purge of scratch space does."""
    run("find", folder, "-type", "f", "-delete")


def test_a_purge_that_leaves_only_folders_is_an_incomplete_install(shell, env):
    purge(env.site)
    assert "AttributeError" in shell.run(env.python, "-c", "import torch; torch.os").stderr
    for path in (env.root, env.python, env.site, env.torch):
        report = shell.scan(path)
        assert (roots(report), report.problems) == ([str(env.torch)], ["error incomplete-install"])
        assert report.command("incomplete-install").endswith(" torch==2.7.1")


@pytest.mark.parametrize("kept", ["*.so*", "METADATA"])
def test_a_purge_that_spares_the_libraries_is_an_incomplete_install(shell, env, kept):
    run("find", env.site, "-type", "f", "!", "-name", "*.so*", "!", "-name", kept, "-delete")
    assert "AttributeError" in shell.run(env.python, "-c", "import torch; torch.os").stderr
    assert shell.scan(env.root).problems == ["error incomplete-install"]
    assert shell.run(TORCHDOCTOR, "audit", env.root).returncode == 1


def test_an_environment_that_has_lost_its_settings_is_attached_again(shell, env):
    (env.root / "pyvenv.cfg").unlink()
    assert "No module named 'torch'" in shell.run(env.python, "-B", "-c", "import torch").stderr
    report = shell.scan(env.root)
    assert report.problems == ["error wrong-host"]
    assert "lost its pyvenv.cfg" in shell.run(TORCHDOCTOR, "audit", env.root).stdout
    assert shell.paste(report.command("wrong-host")).returncode == 0
    assert shell.run(env.python, "-B", "-c", "import torch").returncode == 0
    assert shell.scan(env.root).problems == []


def test_a_user_site_beside_a_link_to_python_is_no_lost_environment(shell, build):
    local = founding.python_torch(build, "home/.local")
    (local.root / "pyvenv.cfg").unlink()
    owner = {"HOME": str(local.root.parent)}
    assert execute(local.python, "-B", "-c", "import torch", env=owner).returncode == 0
    assert shell.scan(local.torch).problems == []


def test_a_job_on_a_purged_torch_fails_and_is_stopped(shell, build, env):
    purge(env.site)
    script = build.file("train.py", "import torch\ntorch.os\n")
    assert "AttributeError" in shell.run(env.python, script).stderr
    assert shell.scan(env.root, script).problems == ["error incomplete-install"]
    gate = shell.run(TORCHDOCTOR, "preflight", "--", env.python, script)
    assert gate.returncode == 1 and "incomplete-install" in gate.stderr
    assert "AttributeError: module" not in gate.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "code",
    [
        "import json",
        "try:\n    from torch import os\nexcept ImportError:\n    pass",
        "try:\n    import torch\n    torch.os\nexcept Exception:\n    pass",
    ],
)
def test_a_job_that_does_without_a_purged_torch_is_started(shell, build, env, code):
    purge(env.site)
    script = build.file("train.py", f"{code}\nprint('ran')\n")
    assert shell.run(env.python, script).stdout == "ran\n"
    assert shell.run(TORCHDOCTOR, "preflight", "--", env.python, script).stdout == "ran\n"


@pytest.mark.parametrize("is_whole_purge", [True, False])
def test_a_purged_copy_does_not_hide_a_later_one(shell, build, env, is_whole_purge):
    purged = founding.python_torch(build, "purged")
    (purged.torch / "__init__.py").unlink()
    (record,) = purged.site.glob("torch-*.dist-info/RECORD")
    record.write_text(record.read_text() + "torch/__init__.py,,\n")
    if is_whole_purge:
        purge(purged.site)
    shell.env["PYTHONPATH"] = purged.site
    assert shell.run(env.python, "-B", "-c", PATH_OF_TORCH).stdout == str(env.torch)
    report = shell.scan(env.python)
    assert (roots(report), report.problems) == ([str(env.torch)], [])


def test_host_of_another_kind_opens_the_main_library_only(shell, env):
    report = shell.scan(env.root, host=shell.host)
    assert shell.load_error(env.torch / "lib/libtorch.so") == "" and report.problems == []
    assert report["loads"][0]["target"] == str(env.torch / "lib/libtorch.so")


def test_preloading_is_read_from_the_release():
    plan = read_preloading(PRELOADING)
    assert [preload.folder for preload in plan.after_failure] == ["cuda_runtime", "cufft"]
    assert plan.after_success == (Preload("nvjitlink", "libnvJitLink.so.*[0-9]"),)


@pytest.mark.parametrize("case", ["success", "rescued", "required wheel absent"])
def test_preloading_branches_as_the_real_import_does(shell, build, env, case):
    build.file(env.torch / "__init__.py", PRELOADING)
    build.lib(env.site / "nvidia/nvjitlink/lib/libnvJitLink.so.12")
    if case != "success":
        name = "libcudart.so.99"  # so that no toolkit on this machine can answer
        (env.site / "nvidia/cu12/lib" / CUDART).rename(
            build.file(env.site / f"nvidia/cuda_runtime/lib/{name}")
        )
        build.lib(env.site / f"nvidia/cuda_runtime/lib/{name}")
        build.lib(env.torch / "lib/libtorch_global_deps.so", needs=[name])
        build.lib(env.torch / "lib/libtorch_cuda.so", needs=[name])
        env.wheel("nvidia-cuda-runtime-cu12", "12.6.77")
    cufft = "nvidia/cufft/lib/libcufft.so.11"
    if case == "rescued":
        build.lib(env.site / cufft)
    else:
        shell.index.publish("nvidia-cufft-cu12", "11.3.0", {cufft: build.lib("libcufft.so.11")})
    real, report = shell.run(env.python, "-B", "-c", "import torch"), shell.scan(env.root)
    assert report["ok"] == (real.returncode == 0) == (case != "required wheel absent")
    if report["ok"]:
        mapped = {
            line.split()[-1].rpartition("/")[2]
            for line in real.stdout.splitlines()
            if "/nvidia/" in line
        }
        assert {path.rpartition("/")[2] for path in report.mapped if "/nvidia/" in path} == mapped


def test_rocm_build_preloads_from_the_sdk_wheels(shell, build):
    env = founding.python_torch(build, cuda_needs=["libamdhip64.so.7", "libMIOpen.so.1"])
    build.file(
        env.torch / "version.py", "__version__ = '2.9.0+rocm7.0'\ncuda = None\nhip = '7.0.1'\n"
    )
    sdk = [
        build.lib(env.site / "_rocm_sdk_core/lib/libamdhip64.so.7"),
        build.lib(env.site / "_rocm_sdk_libraries_gfx942/lib/libMIOpen.so.1"),
    ]
    assert (
        not shell.scan(env.root)["ok"]
        and shell.run(env.python, "-B", "-c", "import torch").returncode
    )
    build.file(env.torch / "_rocm_init.py", "f(preload_shortnames=['amdhip64',\n 'miopen'])")
    preloads = "".join(f"ctypes.CDLL({str(path)!r}); " for path in sdk)
    assert (
        shell.run(env.python, "-B", "-c", f"import ctypes; {preloads}import torch").returncode == 0
    )
    report = shell.scan(env.root)
    assert report.problems == [] and report["installs"][0]["rocm"] == "7.0.1"


@pytest.mark.parametrize(
    ("name", "file", "table"),
    [
        ("hipdnn", "libhipdnn_backend.so", ""),
        ("new", "libother.so.1", 'LibraryEntry(\n "new",\n "libraries",\n "libother.so*", "")'),
    ],
)
@pytest.mark.parametrize("through", ["torch", "the variable"])
def test_a_rocm_preload_whose_file_has_another_name(shell, build, name, file, table, through):
    env = founding.python_torch(build, cuda_needs=[file])
    library = build.lib(env.site / "_rocm_sdk_libraries_gfx942/lib" / file)
    build.file(env.site / "rocm_sdk/_dist_info.py", table)
    build.file(env.torch / "_rocm_init.py", "f(preload_shortnames=[])")
    assert shell.run(env.python, "-B", "-c", "import torch").returncode
    assert not shell.scan(env.root)["ok"]
    if through == "torch":
        build.file(env.torch / "_rocm_init.py", f"f(preload_shortnames=[{name!r}])")
    else:
        shell.env["ROCM_SDK_PRELOAD_LIBRARIES"] = f"amdhip64; {name}"
    code = f"import ctypes; ctypes.CDLL({str(library)!r}); import torch"
    assert shell.run(env.python, "-B", "-c", code).returncode == 0
    assert shell.scan(env.root).problems == []


def test_scan_runs_none_of_the_code(shell, build, env):
    marker = build.folder / "ran"
    code = f'__attribute__((constructor)) void touch(void) {{ creat("{marker}", 0600); }}'
    build.lib(env.torch / "lib/libc10.so", code=code)
    for file in (env.torch / "version.py", env.site / "hook.pth"):
        build.file(file, f"import os; open({str(marker)!r}, 'w')\n")
    assert shell.cli("scan", env.root).returncode == 0
    assert not marker.exists()
    assert shell.load_error(env.torch / "lib/libc10.so") == "" and marker.exists()


def test_folder_on_the_path_twice_keeps_its_first_place(shell, build, env):
    other = founding.python_torch(build, "other")
    shell.env |= {"VIRTUAL_ENV": env.root, "PYTHONPATH": f"{env.site}:{other.site}"}
    assert shell.run(env.python, "-B", "-c", PATH_OF_TORCH).stdout == str(env.torch)
    assert roots(shell.scan()) == [str(env.torch)]


def test_module_whose_python_is_not_loaded_is_not_called_broken(shell, build, env):
    torch = env.torch.rename(
        build.file("module/lib/python3.6/site-packages/keep").with_name("torch")
    )
    (env.site / "nvidia").rename(torch.with_name("nvidia"))
    next(torch.glob("_C.*")).rename(torch / "_C.cpython-36m-x86_64-linux-gnu.so")
    shell.env["PATH"] = env.root / "bin"
    report = shell.scan(torch)
    assert report.problems == [] and "Python 3.6 was not found" in report.text("wrong-host")
