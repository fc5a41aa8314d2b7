"""Audits of real torch, real accounts, real modules and a real Slurm."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import audits
from fixtures import founding, real_installs, slurm
from fixtures.builder import Builder
from tests.audit_support import IMPORT, Audit, Site
from tests.r_stack import RStack
from tests.support import TORCHDOCTOR, UNPRIVILEGED, bed

pytestmark = pytest.mark.real
LMOD = {"BASH_ENV": "/usr/share/lmod/lmod/init/bash"}
USERS = {"ann": 41001, "bob": 41002}
LAB = 41000  # This group has ann in it, and not bob.
USER_SITE = ".local/lib/python{}.{}/site-packages".format(*sys.version_info)


@pytest.fixture
def site(shell, build):
    shell.follower = None  # An audit's advice is for each owner's shell, not for this one.
    return Site(shell, build)


def test_real_torch_is_judged_as_its_import_fares(site, shell):
    envs = {}
    for name in ("a-sound", "b-purged", "c-cut", "d-sound"):
        root = real_installs.share(bed("cpu-torch"), site.top / name)
        envs[name] = founding.Environment(site.build, root)
    (envs["b-purged"].torch / "lib/libc10.so").unlink()
    cut = envs["c-cut"].torch / "lib/libtorch_python.so"
    start = cut.read_bytes()[: 1 << 20]
    cut.unlink()
    cut.write_bytes(start)
    report = site.audit("--jobs", "1")
    for name, env in envs.items():
        scan = shell.scan(env.root)
        assert report.install(name)["ok"] == scan["ok"] == site.imports(env) == ("sound" in name)
        assert report.rules(name) == scan.problems


def test_an_order_of_imports_is_advised_without_the_trial_of_a_repair(site, shell):
    report, science = site.audit(folders=[bed("science")]), str(bed("science"))
    assert report["ok"] and report.rules(science) == ["warning missing-version"]
    order, repair = report.problems(science)[0]["remedies"]
    python = [bed("science") / "bin/python", "-B", "-c"]
    assert shell.run(*python, "import torch, pyarrow").returncode
    assert shell.run(*python, order["text"].split("`")[1]).returncode == 0
    assert "torchdoctor fix" in shell.paste(repair["command"]).stdout


def test_the_real_caches_of_uv_and_conda_are_skipped(site):
    cache = bed("uv-torch") / "cache"
    assert any(cache.glob("archive-v0/*/torch/lib/libtorch.so"))
    package = site.top / "unpacked/libtorch"
    site.libtorch(package)
    site.build.file(package / "info/index.json", "{}")
    report = site.audit(folders=[cache, site.top])
    assert report["installs"] == [] and report["folders_listed"] == 4


def test_a_clone_for_the_benchmark_is_scanned_as_its_original_is(site, shell):
    original = audits.Original(bed("cpu-torch"))
    original.clone(site.top / "own", is_shared=False)
    original.clone(site.top / "shared", is_shared=True)
    scans = [shell.scan(root) for root in (original.root, *site.top.iterdir())]
    assert len({(scan["loads"][0]["symbols_checked"], *scan.problems) for scan in scans}) == 1
    assert site.audit().statuses == {"own": "loads", "shared": "loads"}


def test_real_r_torch_with_and_without_its_r(site, shell, build):
    stack = RStack(shell, build, "debian")
    sound = stack.torch("site/ann/R/library")
    broken = stack.torch("site/bob/R/library", healthy=False)
    for package in (broken, sound):
        shell.env["R_LIBS"] = package.parent
        assert stack.works() == (package == sound)
    report = site.audit()
    assert report.statuses == {"ann/R/library/torch": "loads", "bob/R/library/torch": "fails"}
    without = site.audit("--env", "PATH=/nowhere")
    assert without.statuses == {"ann/R/library/torch": "in doubt", "bob/R/library/torch": "fails"}
    shell.env["R_LIBS"] = broken.parent
    shell.paste(report.command("bob/R/library/torch"))
    assert stack.works()


def test_a_python_from_a_module_brings_the_modules_that_it_loads(site, shell, build):
    """The interpreter needs its own module's library, and torch one that is named like none."""
    env = site.venv("venv", cuda_needs=["libodd.so.8"])
    real = Path(sys.executable).resolve()
    root = build.folder / "software/Python/3.11.7"
    python = build.file(root / "bin/python3", real.read_bytes())
    python.chmod(0o755)
    build.link(root / "lib/python3.11", Path(os.__file__).parent)
    build.lib(root / "lib/libown.so.1")
    assert shell.run("patchelf", "--add-needed", "libown.so.1", python).returncode == 0
    for link in (env.root / "bin").glob("python*"):
        build.link(link, python)
    build.file(env.root / "pyvenv.cfg", f"home = {root}/bin\n")
    other = build.lib("software/Extras/1.0/lib/libodd.so.8").parents[1]
    lines = 'local root = "{}"\nprepend_path("LD_LIBRARY_PATH", pathJoin(root, "lib"))\n'
    build.file("modules/Extras/1.0.lua", lines.format(other))
    build.file("modules/Python/3.11.7.lua", 'depends_on("Extras/1.0")\n' + lines.format(root))
    shell.env |= LMOD | {"MODULEPATH": build.folder / "modules"}
    assert not site.imports(env)
    report = site.audit()
    assert report["ok"] and report.statuses == {"venv": "needs module"}
    assert report.command("venv") == "module load Python/3.11.7"
    pasted = shell.paste(f"{report.command('venv')} && {env.python} -c 'import torch'")
    assert pasted.returncode == 0, pasted.stderr


class Accounts(Site):
    """Homes that their owners can reach, and accounts that exist in a mount namespace alone."""

    def __init__(self, shell, build):
        super().__init__(shell, build)
        rows = (f"{n}:x:{u}:{u}::{self.top / n}:/bin/sh\n" for n, u in USERS.items())
        passwd = build.file("passwd", Path("/etc/passwd").read_text() + "".join(rows))
        group = build.file("group", Path("/etc/group").read_text() + f"lab:x:{LAB}:ann\n")
        script = (
            f'mount --bind {passwd} /etc/passwd && mount --bind {group} /etc/group && exec "$@"'
        )
        self.inside = ["unshare", "-m", "sh", "-c", script, "sh"]

    def venv(self, path, **options):
        """The Python that runs the tests may lie in root's home."""
        env = super().venv(path, **options)
        for link in (env.root / "bin").glob("python*"):
            self.build.link(link, "/usr/bin/python3")
        self.build.file(
            env.root / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n"
        )
        return env

    def give(self, name, path=None):
        owner = f"{USERS[name]}:{USERS[name]}"
        assert self.shell.run("chown", "-hR", owner, self.top / (path or name)).returncode == 0

    def works_for(self, name, python):
        user = ["setpriv", f"--reuid={name}", f"--regid={USERS[name]}", "--init-groups"]
        home = ["env", f"HOME={self.top / name}"]
        return self.shell.run(*self.inside, *user, *home, python, *IMPORT).returncode == 0

    def audit(self, *arguments, prefix=()):
        return super().audit(*arguments, prefix=[*self.inside, *prefix])


@pytest.fixture
def accounts(shell, build_cache):
    shell.follower = None
    with tempfile.TemporaryDirectory() as folder:  # Only root may enter pytest's own folders.
        os.chmod(folder, 0o755)
        yield Accounts(shell, Builder(Path(folder), build_cache))


def test_an_install_is_read_with_its_owner_s_rights_and_groups(accounts):
    library = accounts.build.lib("lab/libmagma.so.2")
    os.chown(library, 0, LAB)
    library.chmod(0o640)
    envs = {name: accounts.venv(f"{name}/venv", cuda_needs=[library.name]) for name in USERS}
    for name, env in envs.items():
        accounts.build.link(env.torch / "lib" / library.name, library)
        accounts.give(name)
    assert accounts.works_for("ann", envs["ann"].python)
    assert not accounts.works_for("bob", envs["bob"].python) and accounts.imports(envs["bob"])
    os.utime(library, (1, 1))
    report = accounts.audit("--jobs", "1")
    assert report.statuses == {"ann/venv": "loads", "bob/venv": "fails"}
    assert [each["owner"] for each in report["installs"]] == ["ann", "bob"]
    assert library.stat().st_atime == 1


def test_the_owner_s_user_site_counts_and_no_other(accounts):
    """A torch in ~/.local comes before that of an environment which can see it."""
    envs = {name: accounts.venv(f"project/{name}") for name in USERS}
    purged = accounts.purged_venv("../purged")
    shutil.copytree(purged.site, accounts.top / "bob" / USER_SITE)
    (accounts.top / "ann").mkdir()
    for name, env in envs.items():
        shutil.rmtree(env.root / "lib")
        env.site.mkdir(parents=True)
        accounts.build.file(
            env.root / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = true\n"
        )
        accounts.give(name), accounts.give(name, f"project/{name}")
        assert not accounts.works_for(name, env.python)
    (install,) = accounts.audit()["installs"]
    assert (install["owner"], install["ok"], install["home"]) == (
        "bob",
        False,
        f"{accounts.top}/bob",
    )
    assert install["root"] == f"{accounts.top}/bob/{USER_SITE}/torch"
    assert install["also_in"] == [str(envs["bob"].root)]


def test_homes_that_are_closed_to_root_are_read_as_their_owners(accounts):
    """A file server that squashes root treats it so."""
    accounts.venv("ann/work/venv"), accounts.purged_venv("bob/work/venv")
    for name in USERS:
        accounts.give(name)
        for folder in (name, f"{name}/work"):
            (accounts.top / folder).chmod(0o700)
    assert accounts.shell.run(*UNPRIVILEGED, "ls", accounts.top / "ann").returncode
    report = accounts.audit(prefix=UNPRIVILEGED)
    assert report.statuses == {"ann/work/venv": "loads", "bob/work/venv": "fails"}


@pytest.mark.parametrize("dropped", ["", ",-setuid,-setgid"], ids=["as root", "as a help desk"])
def test_advice_goes_by_what_the_owner_may_write(accounts, dropped):
    for name in USERS:
        founding.r_torch(accounts.build, f"site/{name}/torch")
        accounts.give(name)
    (accounts.top / "bob/torch/lib").chmod(0o555)
    report = accounts.audit(prefix=["setpriv", f"--bounding-set=-dac_override{dropped}"])
    assert report.command("ann/torch").startswith("torchdoctor fix")
    assert not report.command("bob/torch").startswith("torchdoctor fix")


def test_a_link_does_not_lead_root_to_what_the_owner_may_not_read(accounts):
    secret = accounts.build.file("secret", "__version__ = 'hunter2'\n")
    secret.chmod(0o600)
    for name in USERS:
        accounts.build.link(accounts.venv(f"{name}/venv").torch / "version.py", secret)
        accounts.give(name)
    (accounts.top / "bob").chmod(0)
    assert accounts.shell.scan(accounts.top / "ann/venv")["installs"][0]["version"] == "hunter2"
    report = accounts.audit()
    assert "hunter2" not in str(report) and list(report.statuses) == ["ann/venv"]
    assert [path for path, _ in report.gaps] == ["bob/venv"]


@pytest.fixture(scope="module")
def cluster():
    # pytest's own folders would make the path of munge's socket too long.
    with tempfile.TemporaryDirectory() as folder, slurm.running(Path(folder)) as started:
        yield started


def on_both_nodes(cluster, site, *options, first=""):
    words = [TORCHDOCTOR, "audit", site.top, "--all-nodes", "--format", "json", *options]
    script = ["sh", "-c", f'{first}\nexec "$@"', "sh"]
    return Audit(cluster.run("salloc", "--quiet", "--nodes=2", *script, *words), site.top)


def test_the_nodes_share_the_work_and_come_to_the_same_report(cluster, site):
    site.venv("a"), site.purged_venv("b"), site.libtorch("c"), site.purged_venv("d e\n'f")
    report, alone = on_both_nodes(cluster, site), site.audit()
    assert sorted(each["node"] for each in report["installs"]) == ["gpu01"] * 2 + ["gpu02"] * 2
    assert {**report, "installs": [each | {"node": None} for each in report["installs"]]} == alone
    site.top = site.top / "c/lib"
    assert on_both_nodes(cluster, site)["installs"] == []


def test_each_node_reads_its_own_files_and_gets_the_saved_node(cluster, site, shell, build):
    for name in "ab":
        build.lib(site.libtorch(name) / "lib/libtorch.so", needs=["libx.so"], rpath=cluster.local)
    Builder(cluster.local_on("gpu01"), build.folder).lib("libx.so")
    report = on_both_nodes(cluster, site)
    assert {(i["node"], i["ok"]) for i in report["installs"]} == {("gpu01", True), ("gpu02", False)}
    saved = build.file("node.json", shell.cli("node", "--format", "json").stdout)
    report = on_both_nodes(cluster, site, "--node", saved)
    assert {each["works_here"] for each in report["installs"]} == {True, False}


def test_a_lost_node_s_installs_are_listed_as_not_checked(cluster, site):
    for name in "abcd":
        site.purged_venv(name)
    # The job has both nodes by the time that one's daemon stops answering.
    daemon = f"$(cat {cluster.folder}/slurmd-gpu02.pid)"
    try:
        report = on_both_nodes(cluster, site, "--timeout", "5", first=f"kill -STOP {daemon}")
    finally:
        cluster.run("sh", "-c", f"kill -CONT {daemon}")
    outcomes = sorted((each["node"], each["status"]) for each in report["installs"])
    assert outcomes == [("gpu01", "fails")] * 2 + [("gpu02", "not checked")] * 2
    assert [reason.startswith("it was given to gpu02: ") for _, reason in report.gaps] == [True] * 2
