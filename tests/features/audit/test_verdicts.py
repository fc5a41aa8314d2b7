"""Each verdict is held against the real import, and against `scan`."""

import json
import os
import pickle
import re
import shutil
import sys

import pytest

import torchdoctor
from fixtures import founding, gpu
from tests.support import needs_tool

MAGMA = "libmagma.so.2"


def test_verdicts_agree_with_the_import_and_with_scan(site, shell, build):
    envs = {name: site.venv(name) for name in ("sound", "cut", "no-python")}
    envs |= {"purged": site.purged_venv("purged"), "lacks": site.venv("lacks", cuda_needs=[MAGMA])}
    os.truncate(envs["cut"].torch / "lib/libtorch_cpu.so", 200)
    for link in (envs["no-python"].root / "bin").glob("python*"):
        link.unlink()
        link.symlink_to("/gone/python3")
    report = site.audit()
    for name, env in envs.items():
        scan, install = shell.scan(env.root), report.install(name)
        imports = env.python.exists() and site.imports(env)
        assert install["ok"] == scan["ok"] == imports == (name == "sound")
        assert install["root"] == scan["installs"][0]["root"]
        own = [each for each in report["findings"] if each["install"] == install["root"]]
        assert own == [each | {"path": str(env.root)} for each in scan["findings"]]
    assert not report["ok"]


def test_the_auditor_s_own_paths_neither_cure_nor_harm(site, shell, build):
    sound, lacking = site.venv("sound"), site.venv("lacking", cuda_needs=[MAGMA])
    before = site.audit()
    build.lib(f"mine/{MAGMA}")
    shell.env["LD_LIBRARY_PATH"] = build.folder / "mine"
    assert site.imports(lacking)
    broken = site.purged_venv("../broken")
    user_site = "me/.local/lib/python{}.{}/site-packages".format(*sys.version_info)
    build.link(user_site, broken.site)
    shell.env |= {"PYTHONPATH": broken.site, "HOME": build.folder / "me"}
    shell.env |= {"VIRTUAL_ENV": broken.root, "TORCH_HOME": "/x", "R_LIBS": "/x"}
    assert not site.imports(sound)
    assert site.audit() == before and before.statuses == {"sound": "loads", "lacking": "fails"}
    assert site.audit("--env", f"LD_LIBRARY_PATH={build.folder}/mine")["ok"]


def test_a_purge_that_leaves_only_folders_is_an_error(site, build):
    env = site.venv("venv")
    package = founding.r_torch(build, "site/R/torch", healthy=True)
    (package / "Meta").mkdir(), (package / "R").mkdir()
    for path in [*env.site.rglob("*"), *package.rglob("*")]:
        if not path.is_dir():
            path.unlink()
    assert site.shell.run(env.python, "-c", "import torch; torch.version").returncode
    report = site.audit()
    assert report.statuses == {"venv": "fails", "R/torch": "fails"}
    assert report.install("venv")["version"] == "2.7.1" and report.install("venv")["also_in"] == []


def test_an_environment_that_has_lost_its_torch_folder_counts_once(site):
    env = site.venv("venv")
    shutil.rmtree(env.torch)
    assert (env.root / "lib64").is_symlink() and not site.imports(env)
    (install,) = site.audit()["installs"]
    assert (install["status"], install["also_in"]) == ("fails", [])


def test_a_torch_folder_that_is_past_recognition_costs_one_line(site):
    env = site.venv("venv")
    shutil.rmtree(env.site)
    (env.torch / "nn").mkdir(parents=True)
    shutil.rmtree(site.venv("no-torch").site)
    assert site.shell.run(env.python, "-c", "import torch; torch.version").returncode
    assert site.audit().gaps == [("venv", f"too little is left of {env.torch} to tell what it is")]


def test_a_mere_warning_has_its_repair(site, shell, build):
    build.lib(
        site.libtorch("t") / "lib/libtorch.so", needs=["libc10.so"], runpath="$ORIGIN:relative"
    )
    report = site.audit()
    assert report["ok"] and report.rules("t") == ["warning unsafe-search-path"]
    assert (
        report.problems("t")[0]["remedies"] == shell.scan(site.top / "t")["findings"][0]["remedies"]
    )
    shell.paste(report.command("t"))
    assert site.audit().rules("t") == []


def test_a_link_into_a_cache_that_was_purged_is_an_error(site, build):
    build.link("site/p/renv/library/R-4.5/x86_64-pc-linux-gnu/torch", build.folder / "gone/torch")
    build.file("site/p/renv/activate.R")
    report = site.audit()
    ((path, status),) = report.statuses.items()
    assert status == "fails" and report.command(path).endswith("/p && Rscript -e 'renv::repair()'")


def test_a_torch_that_several_pythons_import_counts_once(site, build):
    env = site.venv("ann/env")
    user_site = site.top / "ann/.local" / env.site.relative_to(env.root)
    user_site.parent.mkdir(parents=True)
    env.site.rename(user_site)
    config = (env.root / "pyvenv.cfg").read_text()
    build.file(env.root / "pyvenv.cfg", config.replace("packages = false", "packages = true"))
    site.shell.env["HOME"] = site.top / "ann"
    assert site.imports(env)
    (install,) = site.audit("--env", f"HOME={site.top}/ann", "--env", "PATH=/bin/none")["installs"]
    assert (install["status"], install["host"]) == ("loads", str(env.python))
    assert install["also_in"] == [str(user_site)]
    (user_site / "torch/lib/libc10.so").unlink()
    assert not site.imports(env)
    options = ["--env", f"HOME={site.top}/ann", "--env", "PATH=/bin/none"]
    assert f"  [uses {user_site}/torch]" in site.run(*options, folders=[env.root]).stdout


def test_a_folder_called_torch_in_the_home_is_not_taken_for_the_environment_s(site, build):
    env = site.venv("ann/env")
    build.file("site/ann/.Rprofile"), build.file("site/ann/torch/__init__.py", "import nothing")
    report = site.audit("--env", f"HOME={site.top}/ann")
    assert report.statuses == {"ann/env": "loads"} and site.imports(env)


def test_the_remedy_works_when_it_is_pasted_anywhere(site, shell, build):
    lantern = founding.r_torch(build, "site/ann's R/torch") / "lib/liblantern.so"
    assert shell.load_error(lantern)
    shell.cd(build.folder)
    line = site.audit(folders=["site"]).command("ann's R/torch")
    shell.cd("/")
    shell.use_r()
    shell.paste(line)
    assert not shell.load_error(lantern) and site.audit()["ok"]


def module(build, name, library, **options):
    root = build.lib(f"apps/{name}/lib/{library}", **options).parents[1]
    build.file(f"modules/{name}.lua", f'prepend_path("LD_LIBRARY_PATH", "{root}/lib")\n')
    return root


def test_what_only_a_module_supplies_is_no_damage(site, shell, build):
    needy = site.venv("needy", cuda_needs=[MAGMA], cuda_calls=["solve"])
    (site.venv("damaged", cuda_needs=[MAGMA]).torch / "lib/libc10.so").unlink()
    fitting = module(build, "magma/2.6", MAGMA, defines=["solve"])
    module(build, "magma/2.8", "libmagma.so.3")
    assert not site.imports(needy) and site.audit().statuses["needy"] == "fails"
    shell.env["MODULEPATH"] = build.folder / "modules"
    report = site.audit()
    assert report.statuses == {"needy": "needs module", "damaged": "fails"}
    assert report.command("needy") == "module load magma/2.6" and report.install("needy")["ok"]
    assert report.command("damaged").startswith("module load magma/2.6 && ")
    alone = site.run(folders=[needy.root])
    assert alone.returncode == 0 and f"needs module magma/2.6: {MAGMA}" in alone.stdout
    shell.env["LD_LIBRARY_PATH"] = fitting / "lib"
    assert site.imports(needy)


def test_a_module_does_not_excuse_a_library_that_was_purged(site, shell, build):
    (site.venv("venv").site / "nvidia/cu12/lib" / founding.CUDART).unlink()
    founding.r_torch(build, "site/torch")
    module(build, "cuda/12.6", founding.CUDART)
    shell.env["MODULEPATH"] = build.folder / "modules"
    if not founding.machine_has_cudart():
        assert site.audit().statuses == {"venv": "fails", "torch": "fails"}


def test_r_is_sought_among_the_modules(site, shell, build):
    home = founding.r_home(build, "apps/R/4.4.1", version="4.4.1")
    founding.r_home(build, "apps/R/4.6.0", version="4.6.0")
    for version in ("4.4.1", "4.6.0"):
        build.file(
            f"modules/R/{version}.lua", f'prepend_path("PATH", "{home.parent}/{version}/bin")'
        )
    founding.r_torch(build, "site/torch", healthy=True, built="4.4.0")
    assert site.audit().statuses == {"torch": "in doubt"} and "in doubt" in site.run().stdout
    shell.env["MODULEPATH"] = build.folder / "modules"
    install = site.audit().install("torch")
    assert (install["status"], install["modules"]) == ("loads", ["R/4.4.1"])
    assert install["host"] == f"{home}/bin/exec/R"


def test_a_saved_node_marks_what_works_here_and_would_break_there(site, shell, build):
    site.libtorch("cpu"), site.venv("cuda"), site.purged_venv("purged")
    site.venv("zlib", cuda_needs=["libz.so.1"])

    def node(name, without=None, **driver):
        shell.env["LD_LIBRARY_PATH"] = gpu.driver(build, folder=name, **driver)
        saved = json.loads(shell.cli("node", "--format", "json").stdout)
        del shell.env["LD_LIBRARY_PATH"]
        saved["node"]["name"] = name
        saved["node"]["libraries"] = [n for n in saved["node"]["libraries"] if n != without]
        return build.file(f"{name}.json", json.dumps(saved))

    def breaking(report):
        return [os.path.basename(i["path"]) for i in report["installs"] if i["breaks_there"]]

    upgraded = site.audit("--node", node("upgraded", without="libz.so.1"))
    assert breaking(upgraded) == ["zlib"] and upgraded.rules("zlib") == ["error missing-library"]
    assert upgraded.install("purged")["works_here"] is False and upgraded["for_node"] == "upgraded"
    old = node("old", version="470.57.02", cuda="11.4")
    report = site.audit("--node", old)
    assert breaking(report) == ["cuda", "zlib"] and report.rules("cuda") == ["error driver-too-old"]
    assert (
        "error[driver-too-old]" in shell.cli("preflight", site.top / "cuda", "--node", old).stdout
    )
    text = site.run("--node", old).stdout
    assert "2 of them work here and would break on old" in text
    assert text.count("[works here, breaks on old]") == 2


def test_a_repair_is_not_said_to_cure_what_only_the_saved_node_lacks(site, shell, build):
    lib = site.libtorch("t") / "lib"
    build.lib(lib / "libtorch.so", needs=["libz.so.1"], runpath="$ORIGIN:relative")
    saved = json.loads(shell.cli("node", "--format", "json").stdout)
    saved["node"]["libraries"].remove("libz.so.1")
    report = site.audit("--node", build.file("node.json", json.dumps(saved)))
    assert report.rules("t") == ["error missing-library", "warning unsafe-search-path"]
    repairs = [any(r["automatic"] for r in each["remedies"]) for each in report.problems("t")]
    assert repairs == [False, True]


def test_an_image_s_installs_are_found_with_no_folder(site, shell, build):
    founding.borrow_glibc(build)
    founding.r_home(build, "usr/lib/R")
    build.link("usr/bin/R", "/usr/lib/R/bin/R")
    build.file("etc/passwd", f"builder:x:{os.getuid()}:0::/home/builder:/bin/sh\n")
    build.file("etc/os-release")
    founding.r_torch(build, "usr/lib/R/library/torch", healthy=True)
    # This machine has that library, and the image has not.
    build.lib(site.libtorch("libtorch") / "lib/libtorch.so", needs=["libz.so.1"])
    site.libtorch("../proc/libtorch")
    assert site.audit()["ok"]
    report = site.audit("--sysroot", build.folder, folders=[])
    assert report.statuses == {"/usr/lib/R/library/torch": "loads", "/site/libtorch": "fails"}
    assert {each["owner"] for each in report["installs"]} == {"builder"}
    for folder in ("/site", site.top):
        assert site.audit("--sysroot", build.folder, folders=[folder]).statuses == {
            "/site/libtorch": "fails"
        }


@needs_tool("strace")
@pytest.mark.parametrize("cores", [1, 2])
def test_a_shared_file_is_read_once_by_each_worker_and_each_core_has_one(site, build, cores):
    cores = sorted(os.sched_getaffinity(0))[:cores]
    originals = [site.venv("../a"), site.venv("../b")]
    for number in range(8):
        original = originals[number % 2].root
        shutil.copytree(original, site.top / str(number), symlinks=True, copy_function=os.link)
    log = build.folder / "log"
    prefix = ["taskset", "-c", ",".join(map(str, cores))]
    prefix += ["strace", "-ff", "-y", "--seccomp-bpf", "-s0", "-e", "pread64", "-o", log]
    assert set(site.audit(prefix=prefix).statuses.values()) == {"loads"}
    for name, copies in (("libtorch_cpu.so", 2), ("libc.so.6", 1)):
        first_block = rf"pread64\(\d+<\S+/{name}>, \S+ 4096, 0\)"
        reads = [
            len(re.findall(first_block, log.read_text())) for log in build.folder.glob("log.*")
        ]
        assert sum(map(bool, reads)) == len(cores) and max(reads) <= copies


def test_the_python_api(site, shell):
    site.venv("sound"), site.purged_venv("purged")
    before, steps = os.listdir("/proc/self/fd"), []
    with shell._environment():
        report = torchdoctor.audit(site.top, jobs=1, progress=lambda *step: steps.append(step))
    assert os.listdir("/proc/self/fd") == before and steps[-1] == ("installs checked", 2, 2)
    assert [each.ok for each in report.installs] == [False, True] and not report.ok
    assert torchdoctor.to_json(pickle.loads(pickle.dumps(report))) == site.audit()
    assert repr(report).startswith("<AuditReport: not ok, 2 installs")
    with pytest.raises(torchdoctor.TorchDoctorError, match="takes no --host"):
        torchdoctor.audit(site.top, torchdoctor.Options(host="python"))


def test_a_shared_file_that_binds_in_one_install_need_not_in_the_next(site, shell, build):
    shared = build.lib("libtorch.so", needs=["libc10.so"], reads=["c10_flag"], runpath="$ORIGIN")
    for name in "abc":
        lib = site.libtorch(name) / "lib"
        build.lib(lib / "libc10.so", variables=[] if name == "b" else ["c10_flag"])
        (lib / "libtorch.so").unlink()
        os.link(shared, lib / "libtorch.so")
        assert bool(shell.load_error(lib / "libtorch.so")) == (name == "b")
    assert site.audit("--jobs", "1").statuses == {"a": "loads", "b": "fails", "c": "loads"}
