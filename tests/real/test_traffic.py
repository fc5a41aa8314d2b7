"""What a scan of real CUDA PyTorch asks of the file system, as strace sees it."""

import re
from collections import Counter
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from fixtures import gpu
from fixtures.real_installs import site_packages
from tests.support import TORCHDOCTOR, bed, execute

pytestmark = pytest.mark.real
PAGE = 4096


def calls_on_the_install(build, *arguments, env=None):
    """Each as (call, path, the rest of its line)."""
    options = ["-ff", "-y", "-s0", "--trace=%file,getdents64,pread64,read,mmap"]
    root, log = bed("cuda-torch"), build.folder / "trace"
    result = execute("strace", *options, "-o", log, TORCHDOCTOR, *arguments, root, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    text = "".join(path.read_text() for path in build.folder.glob("trace.*"))
    return re.findall(rf'^(\w+)\(.*?["<]({re.escape(str(root))}/[^">]*)[">](.*)', text, re.M)


def ranges_read(calls, path):
    reads = (rest for call, name, rest in calls if (call, name) == ("pread64", path))
    spans = (map(int, re.search(r"(\d+)\) = (\d+)", rest).groups()) for rest in reads)
    return [range(start, start + length) for start, length in spans]


def bytes_read_of(calls, path, section_name):
    with open(path, "rb") as file:
        section = ELFFile(file).get_section_by_name(section_name)
    start, size = (section["sh_offset"], section["sh_size"]) if section else (0, 0)
    spans = ranges_read(calls, path)
    return sum(len(range(max(s.start, start), min(s.stop, start + size))) for s in spans)


@pytest.mark.parametrize("verb", ["scan", "preflight"])
def test_each_path_is_asked_about_once_and_no_code_is_read(build, verb):
    # This one file is read twice: for its imports, and as text for the libraries that it preloads.
    calls = [c for c in calls_on_the_install(build, verb) if not c[1].endswith("torch/__init__.py")]
    asked = [(call, path) for call, path, rest in calls if "AT_EMPTY_PATH" not in rest]
    asked = Counter(item for item in asked if item[0] not in ("pread64", "getdents64"))
    assert [item for item, times in asked.items() if times > 1] == []
    assert {call for call, _ in asked} <= {"newfstatat", "statx", "openat", "readlink", "statfs"}
    listed = [Path(path) for call, path, _ in calls if call == "getdents64"]
    assert 0 < len({folder for folder in listed if not any(folder.glob("*.py"))}) < 20

    files = {path for call, path, _ in calls if call == "pread64"}
    assert [path for path in files if max(Counter(ranges_read(calls, path)).values()) > 1] == []
    libraries = [path for path in files if ".so" in path]
    assert len(libraries) > 40
    for path in libraries:  # small things are read by the page, which a section may share
        assert bytes_read_of(calls, path, ".text") <= 2 * PAGE, path
        assert bytes_read_of(calls, path, ".nv_fatbin") <= 2 * PAGE, path


def test_only_the_headers_of_gpu_code_are_read(build):
    env = {"LD_LIBRARY_PATH": gpu.driver(build)}
    calls = calls_on_the_install(build, "preflight", "--gpus", "1", env=env)
    backend = str(site_packages(bed("cuda-torch")) / "torch/lib/libtorch_cuda.so")
    assert 10_000 < bytes_read_of(calls, backend, ".nv_fatbin") < 500_000


@pytest.mark.parametrize("options", [[], ["--host", "none"], ["--format", "json"]])
def test_scan_stays_under_128_megabytes(options):
    result = execute("time", "-q", "-f", "%M", TORCHDOCTOR, "scan", bed("cuda-torch"), *options)
    assert "torch" in result.stdout and int(result.stderr) * 1024 < 128e6


def test_long_library_path_costs_a_few_calls_for_each_folder(build):
    folders = [build.file(f"modules/{number}/lib/README").parent for number in range(40)]
    log, env = build.folder / "trace", {"LD_LIBRARY_PATH": ":".join(map(str, folders))}
    result = execute("strace", "-o", log, "-s4096", TORCHDOCTOR, "scan", bed("cuda-torch"), env=env)
    assert result.returncode == 0
    # The rest is the real loader's, starting Python.
    ours = [
        line for line in log.read_text().splitlines() if re.search("NOFOLLOW|O_DIRECTORY", line)
    ]
    assert 40 < sum(f"{build.folder}/modules/" in line for line in ours) < 40 * 16


def test_a_large_job_costs_one_request_for_each_module_and_no_churn_of_memory(build):
    script, log = build.file("serve.py", "import vllm.entrypoints.llm\n"), build.folder / "trace"
    options = ["-o", log, "-s4096", "--trace=%file,munmap"]
    result = execute("strace", *options, TORCHDOCTOR, "scan", bed("serving"), script)
    assert result.returncode == 0, result.stdout
    calls = Counter(re.findall(r'(?m)^(\w+)\((?:.*/site-packages/.*\.py"|0x)', log.read_text()))
    assert calls["openat"] > 2500
    assert calls["newfstatat"] + calls["statx"] < calls["openat"] / 4
    assert calls["munmap"] < 1000
