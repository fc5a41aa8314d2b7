"""An audit runs nothing, changes nothing, and comes to an end whatever the folders hold."""

import os
import re
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fixtures import founding, silent_mount
from tests.bad_input.forgery import Forgery
from tests.support import PLAIN_ENV, TORCHDOCTOR, needs_tool

LONG_AGO = 10**9
WRITING = "O_WRONLY|O_RDWR|O_CREAT|O_TRUNC"
# These are all the calls that may name a file in the folders.
LOOKING = {"openat", "newfstatat", "statx", "lstat", "readlink", "readlinkat", "statfs", "getxattr"}
LOOKING |= {"getcwd", "access", "faccessat", "faccessat2"}


def plant_traps(site, build):
    """Each would leave a mark if it were run, or would hang whoever opened it."""
    mark = build.folder / "ran"
    code = f"open({str(mark)!r}, 'w')\n"
    env = site.venv("ann/venv")
    for name in ("sitecustomize.py", "usercustomize.py", "torch/__init__.py"):
        build.file(env.site / name, code)
    build.file(env.site / "trap.pth", f"import os; {code}")
    assert site.imports(env) and mark.exists()
    mark.unlink()
    for name in ("ann/json.py", "ann/csv.py", "ann/torchdoctor/__init__.py"):
        build.file(site.top / name, code)
    for name in ("ann/.torchdoctor/rules/x.toml", "ann/rules/missing-library.toml"):
        build.file(site.top / name, "not TOML")
    founding.r_torch(build, "site/ann/R/x-library/4.5/torch")
    build.file("site/ann/.Rprofile", f'file.create("{mark}")\n')
    build.file("site/ann/.Renviron", f"TORCHDOCTOR_RULES={site.top}/ann/rules\n")
    odd = site.venv("ann/odd")
    for path in (odd.root / "pyvenv.cfg", odd.torch / "version.py", odd.torch / "lib/libc10.so"):
        path.unlink()
        os.mkfifo(path)
    build.link(odd.site / "zero.pth", "/dev/zero")
    os.mkfifo(site.top / "ann/DESCRIPTION")
    site.purged_venv("bob/venv")
    return mark


def state(top):
    """All that lstat says. Reading a link cannot be done without touching its time of access."""
    paths = [top, *top.rglob("*")]

    def look():
        for path, info in ((path, path.lstat()) for path in paths):
            read = None if stat.S_ISLNK(info.st_mode) else info.st_atime_ns
            yield path, info.st_mode, info.st_ino, info.st_mtime_ns, info.st_ctime_ns, read

    return paths, lambda: list(look())


@needs_tool("strace")
def test_nothing_is_run_written_or_marked_as_read(site, shell, build):
    mark, log = plant_traps(site, build), build.folder / "log"
    paths, look = state(site.top)
    for path in paths:
        os.utime(path, (LONG_AGO, LONG_AGO), follow_symlinks=False)
    before = look()
    shell.cd(site.top / "ann")
    report = site.audit(prefix=["strace", "-f", "--seccomp-bpf", "-e", "%file", "-o", log])
    assert look() == before and not mark.exists()
    assert len(report.statuses) == 4 and report.statuses["ann/odd"] == "fails"
    calls = re.findall(r"(?m)^\d+ +(\w+)\((.*)", log.read_text())
    assert [name for name, _ in calls].count("execve") == 1
    inside = [(name, rest) for name, rest in calls[1:] if f'"{site.top}' in rest]
    assert {name for name, _ in inside} <= LOOKING and len(inside) > 100
    opened = [rest for name, rest in inside if name == "openat"]
    assert not any(re.search(f"{WRITING}|odd/pyvenv.cfg|toml|ann/DESC", rest) for rest in opened)
    assert not any("/dev/zero" in rest for name, rest in calls if name == "openat")
    # This shows that the file system would have told.
    shell.scan(site.top / "bob/venv")
    assert look() != before or os.statvfs(site.top).f_flag & os.ST_NOATIME


def forged(site, name, count):
    """A LibTorch whose library asks for `count` others, in each of many folders."""
    folders = ":".join(f"$ORIGIN/{number}" for number in range(20))
    file = Forgery(site.build.lib(site.libtorch(name) / "lib/libtorch.so", rpath=folders))
    file.add_needed([file.add_string(b"%d" % number + b"x" * 240) for number in range(count)])
    file.finish()


def test_a_forged_install_that_takes_too_much_memory_costs_one_line(site, shell):
    site.venv("a"), forged(site, "b", 4000), site.purged_venv("c")
    shell.env["TORCHDOCTOR_MEMORY_MB"] = 48
    report = site.audit("--jobs", "1")
    assert report.statuses == {"a": "loads", "b": "not checked", "c": "fails"}
    assert report.gaps == [("b", "these files take more than 48 MB of memory to check")]
    assert report.install("b")["ok"] is None


def test_a_forged_install_cannot_flood_the_report(site):
    forged(site, "b", 120)
    report = site.audit()
    assert len(report["findings"]) == 50 and "70 more findings" in report["skipped"][-1]["reason"]


def workers(parent):
    return [int(pid) for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()]


def start_on_a_forgery(site, *options):
    """Gives the running audit, and its worker once that has the forged library open."""
    forged(site, "libtorch", 4000), site.venv("venv")
    command = [TORCHDOCTOR, "audit", site.top, "--jobs", "1", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    audit = subprocess.Popen(command, env=PLAIN_ENV, text=True, **pipes)
    while audit.poll() is None:
        for worker in workers(audit.pid):
            try:
                held = [os.readlink(each) for each in Path(f"/proc/{worker}/fd").iterdir()]
            except OSError:
                continue
            if f"{site.top}/libtorch/lib/libtorch.so" in held:
                return audit, worker
        time.sleep(0.002)
    raise AssertionError(audit.communicate())


@pytest.mark.parametrize(
    ("number", "reason"),
    [(signal.SIGSEGV, "sudden end: SIGSEGV"), (signal.SIGSTOP, "the time limit of 8 s ran out")],
)
def test_a_check_that_crashes_or_never_ends_costs_one_line(site, number, reason):
    audit, worker = start_on_a_forgery(site, "--timeout", "8")
    os.kill(worker, number)
    output, _ = audit.communicate(timeout=120)
    (line,) = (line for line in output.splitlines() if line.startswith("not checked"))
    assert f"{site.top}/libtorch" in line and reason in line
    assert audit.returncode == 0 and "1 not checked, 1 without errors" in output


def test_ctrl_c_ends_the_workers_too(site):
    audit, worker = start_on_a_forgery(site)
    audit.send_signal(signal.SIGINT)
    assert audit.communicate(timeout=120) == ("", "") and audit.returncode == -signal.SIGINT
    assert not os.path.exists(f"/proc/{worker}")


@pytest.mark.real
def test_a_hung_mount_costs_one_line(site, shell, build):
    site.venv("ann/venv"), site.purged_venv("bob/venv")
    mounts = [site.top / "ann/mnt", build.folder / "software"]
    for mount in mounts:
        mount.mkdir()
    needy = [f"cy/{number}" for number in range(4)]
    for name in needy:
        build.lib(site.libtorch(name) / "lib/libtorch.so", needs=["libz.so.1"], rpath=mounts[1])
    prefix = ["unshare", "-m", sys.executable, silent_mount.__file__, *mounts, "--"]
    shell.env["TORCHDOCTOR_DEBUG"] = ""  # A worker would keep the standard error open.
    report = site.audit("--timeout", "5", "--jobs", "1", prefix=prefix)
    unchecked = dict.fromkeys(needy, "not checked")
    assert report.statuses == {"ann/venv": "loads", "bob/venv": "fails", **unchecked}
    hung = [f"the file system at {mount} does not answer" for mount in mounts]
    assert report.gaps == [("ann/mnt", hung[0]), *((name, hung[1]) for name in needy)]
    named = [mounts[0] / name for name in "abcdef"]
    report = site.audit("--timeout", "2", prefix=prefix, folders=named)
    assert report.gaps == [("ann/mnt", hung[0])]
