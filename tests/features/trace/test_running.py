"""The job's streams, signals and status are its own, and the trace leaves nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import TORCHDOCTOR, needs_namespaces
from tests.terminal import on_terminal
from tests.tracing import finish, start, trace
from torchdoctor.core import limits

# Under make, signal 32 starts out ignored, and glibc's own functions refuse to change that.
DIES_OF = """
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(void) {
    long number = %d, by_default[4] = {0};
    syscall(SYS_rt_sigaction, number, by_default, 0L, 8L);
    return kill(getpid(), number);
}
"""
COUNTS_SIGNALS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
print("ready", flush=True)
while signal.sigwait([signal.SIGUSR1, signal.SIGUSR2]) == signal.SIGUSR1:
    print("one", flush=True)
"""


@pytest.fixture
def scratch(shell, build):
    (build.folder / "tmp").mkdir()
    shell.env["TMPDIR"] = build.folder / "tmp"
    return build.folder / "tmp"


def wait_until(test):
    deadline = time.monotonic() + 60
    while not test():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


def test_a_job_that_works_has_its_streams_to_itself(shell, scratch):
    script = 'cat; echo err >&2; stat -c %a "${LD_DEBUG_OUTPUT%/*}"; echo "$LD_DEBUG_OUTPUT"'
    done = shell.run(TORCHDOCTOR, "trace", "--", "sh", "-c", script, input="in\n")
    typed, mode, output = done.stdout.splitlines()
    assert (done.returncode, typed, mode, done.stderr) == (0, "in", "700", "err\n")
    assert output.startswith(f"{scratch}/") and not any(scratch.iterdir())


def test_only_the_loaders_variables_are_added(shell):
    shell.env |= {"LANG": "C", "PATH": "/nonexistent"}  # Python would add LC_CTYPE.
    plain, traced = (
        shell.run("/usr/bin/env").stdout,
        shell.cli("trace", "--", "/usr/bin/env").stdout,
    )
    added = set(traced.splitlines()) ^ set(plain.splitlines())
    assert {line.partition("=")[0] for line in added} == {"LD_DEBUG", "LD_DEBUG_OUTPUT"}


def test_an_inner_srun_gets_the_variables_that_it_would_have_had(shell, build):
    build.file("slurm/srun", "#!/bin/bash -p\nenv | grep -v '^\\(SHLVL\\|_\\)=' | sort\n").chmod(
        0o755
    )
    shell.env |= {"PATH": f"{build.folder}/slurm:/usr/bin:/bin", "PYTHONDONTWRITEBYTECODE": "1"}
    script = "module() { :; }; export -f module; PATH=/new:$PATH; srun; exit 1"
    job = trace(shell, "bash", "-c", script)
    assert job.stdout == shell.run("bash", "-c", script).stdout and "BASH_FUNC" in job.stdout
    assert job["outcome"] == "unknown" and "after srun" in job.stderr


def test_signals_are_ignored_and_blocked_as_without_trace(shell):
    def masks(*prefix):
        look = ("grep", "^Sig[IB]", "/proc/self/status")
        return shell.run("env", "--ignore-signal=HUP,CHLD", "--block-signal=USR1", *prefix, *look)

    assert masks(TORCHDOCTOR, "trace", "--").stdout == masks().stdout != ""


def test_a_terminal_stays_a_terminal():
    script = "test -t 0 && test -t 1 && test -t 2 && read word && echo got $word"
    assert "got x" in on_terminal([TORCHDOCTOR, "trace", "--", "sh", "-c", script], {}, "x\n")


@pytest.mark.parametrize(
    ("script", "status", "saved"),
    [("exit 0", 0, 0), ("exit 7", 7, 7), ("kill -SEGV $$", -11, 139), ("kill -KILL $$", -9, 137)],
)
def test_it_ends_as_the_job_did(shell, scratch, script, status, saved):
    job = trace(shell, "sh", "-c", script)
    assert (job.status, job["status"], job.problems) == (status, saved, [])
    assert job["signal"] == (signal.Signals(-status).name if status < 0 else None)
    assert bool(job.stderr) == bool(status) and not any(scratch.iterdir())


@pytest.mark.parametrize("number", [32, 40])
def test_a_signal_that_has_no_name_is_given_by_its_number(shell, build, number):
    job = trace(shell, build.program("ends", code=DIES_OF % number))
    assert (job["status"], job["signal"]) == (128 + number, f"signal {number}")
    assert f"ends was ended by signal {number}. " in job.stderr and "from outside" in job.stderr


@pytest.mark.parametrize(
    ("content", "mode", "status"), [(None, 0, 127), ("exit 5\n", 0o755, 5), ("\0", 0o755, 126)]
)
def test_a_command_is_started_as_a_shell_starts_it(shell, build, content, mode, status):
    if content:
        build.file("job", content).chmod(mode)
    assert shell.run("bash", "-c", build.folder / "job").returncode == status
    assert trace(shell, build.folder / "job").status == status


def test_a_command_may_set_variables_or_be_a_function(shell):
    done = shell.paste('f() { echo "$A"; return 4; }; export -f f; torchdoctor trace -- A=1 f')
    assert (done.returncode, done.stdout) == (4, "1\n") and "trace: f exited" in done.stderr


def test_a_missing_command_is_a_mistake(shell):
    assert shell.cli("trace").returncode == shell.cli("trace", "--", "").returncode == 2
    assert "put -- before it" in shell.cli("trace", "sh", "-c", "true").stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once(shell, send):
    job = start(shell, sys.executable, "-c", COUNTS_SIGNALS, start_new_session=True)
    assert job.stdout.readline() == "ready\n"
    send(job.pid, signal.SIGUSR1)
    assert job.stdout.readline() == "one\n"
    job.send_signal(signal.SIGUSR2)  # It is passed on after any second SIGUSR1.
    ended = finish(shell, job)
    assert (ended.status, ended.stdout) == (0, "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_job_that_is_stopped_is_not_blamed_on_linkage(shell, scratch, number):
    code = (
        "import ctypes, time\ntry: ctypes.CDLL('libgone.so')\nexcept OSError: print(flush=True)\n"
    )
    job = start(shell, sys.executable, "-c", code + "time.sleep(300)", start_new_session=True)
    job.stdout.readline()
    os.killpg(job.pid, number)
    ended = finish(shell, job)
    assert (ended.status, ended["outcome"], ended["findings"]) == (-number, "not linkage", [])
    assert not any(scratch.iterdir())


def test_killing_trace_kills_the_job_and_leaves_nothing(shell, scratch):
    with start(shell, "sh", "-c", "echo $$; exec sleep 300") as job:
        pid = int(job.stdout.readline())
        wait_until(
            lambda: len(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()) > 1
        )
        job.kill()
    wait_until(lambda: not is_running(pid) and not any(scratch.iterdir()))


def test_what_the_job_leaves_running_prints_no_trace(shell, build, scratch):
    go, out = build.folder / "go", build.folder / "out"
    os.mkfifo(go)
    script = f"(read word < {go}; /bin/echo later) > {out} 2>&1 &"
    assert shell.cli("trace", "--", "sh", "-c", script).returncode == 0
    go.write_text("\n")
    wait_until(lambda: not any(scratch.iterdir()))
    assert out.read_text() == "later\n"


def test_a_later_trace_removes_what_a_killed_one_left(shell, scratch):
    with start(shell, "sh", "-c", "echo; exec sleep 300", start_new_session=True) as job:
        job.stdout.readline()
        (folder,) = scratch.iterdir()
        os.utime(folder, (0, 0))
        shell.cli("trace", "--", "true")
        assert folder.exists()
        os.killpg(job.pid, signal.SIGKILL)
    os.utime(folder, (0, 0))
    wait_until(lambda: shell.cli("trace", "--", "true") and not any(scratch.iterdir()))


def test_the_loader_writes_nothing_into_a_scripts_own_files(shell, build):
    result = build.folder / "result"
    script = f"exec 3>{result} 4>&3 5>&3 9>&3; echo mine >&3"
    debugging = ("env", "LD_DEBUG=files", f"LD_DEBUG_OUTPUT={build.folder}/ld")
    shell.run(*debugging, "bash", "-c", f"exec 3>&-; {script}")
    assert "calling fini" in result.read_text()
    trace(shell, "bash", "-c", f"exec 3>&-; {script}")
    assert result.read_text() == "mine\n"


def test_closed_streams_stop_no_job(shell, build):
    line = f"{TORCHDOCTOR} trace -- sh -c 'touch {build.folder}/ran; exit 3' <&- >&- 2>&-"
    assert shell.run("sh", "-c", line).returncode == 3 and (build.folder / "ran").exists()


@pytest.mark.parametrize(
    ("prefix", "reason"),
    [("LD_DEBUG=statistics LD_DEBUG_OUTPUT=ld", "LD_DEBUG"), ("ulimit -f 1;", "ulimit -f")],
)
def test_a_job_that_cannot_be_traced_still_runs(shell, build, prefix, reason):
    shell.cd(build.folder)
    done = shell.paste(f"{prefix} torchdoctor trace -- sh -c 'echo ran; exit 3'")
    assert (done.returncode, done.stdout) == (3, "ran\n")
    assert len(done.stderr.splitlines()) == 1 and reason in done.stderr


def test_the_jobs_own_modules_do_not_disturb_the_trace(shell, build):
    shell.env["PYTHONPATH"] = build.file("broken/selectors.py", "raise ImportError('no')").parent
    done = shell.run(TORCHDOCTOR, "trace", "--", "sh", "-c", "echo ran; exit 3")
    assert (done.returncode, done.stdout) == (3, "ran\n") and "not linkage" in done.stderr


def test_a_report_that_cannot_be_saved_changes_no_status(shell, build):
    done = shell.cli("trace", "--save", build.folder / "absent/r.json", "--", "true")
    assert done.returncode == 0 and "was not saved" in done.stderr


def _on_tmpfs(scratch, size):
    mount = f'mount -t tmpfs -o size={size} tmpfs {scratch} && exec "$@"'
    return ("unshare", "-rm", "sh", "-c", mount, "sh")


@needs_namespaces
def test_a_full_temporary_folder_is_passed_over(shell, scratch):
    job = trace(shell, "sh", "-c", "echo $LD_DEBUG_OUTPUT", before=_on_tmpfs(scratch, "8k"))
    assert job.stdout.startswith("/tmp/.torchdoctor") and job["loads"]


@needs_namespaces
def test_a_disk_that_fills_up_is_admitted_and_nothing_is_blamed(shell, scratch):
    script = f"cat /dev/zero > {scratch}/big; {sys.executable} -c 'import _json; exit(4)'"
    job = trace(shell, "sh", "-c", script, before=_on_tmpfs(scratch, "20m"))
    assert (job.status, job.stdout, job["outcome"], job.problems) == (4, "", "unknown", [])
    assert "filled up" in job.stderr


def test_a_flood_of_calls_is_cut_down_and_the_last_one_is_still_blamed(shell, build):
    broken = build.lib("libbroken.so", needs=["libgone.so"])
    code = f"""
import ctypes, os, time
trace = f"{{os.environ['LD_DEBUG_OUTPUT']}}.{{os.getpid()}}"
while not os.path.exists(trace + "-kept"):
    try: ctypes.CDLL("x" * 200 + ".so")
    except OSError: pass
print(os.path.getsize(trace + "-kept"))
ctypes.CDLL({str(broken)!r})
"""
    job = trace(shell, sys.executable, "-c", code)
    assert int(job.stdout) <= limits.TRACE_FILE_BYTES
    assert job.finding("missing-library")["subject"] == "libgone.so"
    assert "the middle ones were lost" in job.stderr


def test_the_files_of_many_processes_are_dropped_as_the_job_goes(shell):
    count = 'ls "${LD_DEBUG_OUTPUT%/*}" | wc -l'
    script = f"for i in $(seq {limits.TRACE_FILES + 50}); do /bin/true; done; "
    script += f"until [ $({count}) -le {limits.TRACE_FILES} ]; do sleep 0.1; done; exit 1"
    job = trace(shell, "sh", "-c", script, stdin=subprocess.DEVNULL)
    assert job["outcome"] == "not linkage" and "had to be dropped" in job.stderr


def test_what_a_job_puts_in_the_folder_is_neither_followed_nor_waited_for(shell, build, scratch):
    precious = build.file("precious", "x" * (limits.TRACE_FILE_BYTES + 1))
    script = f'cd "${{LD_DEBUG_OUTPUT%/*}}"; ln -s {precious} ld.1; mkfifo ld.2; '
    script += "head -c 9999 /dev/urandom > ld.3; exit 1"
    assert trace(shell, "sh", "-c", script)["outcome"] == "not linkage"
    assert precious.stat().st_size > limits.TRACE_FILE_BYTES and not any(scratch.iterdir())
