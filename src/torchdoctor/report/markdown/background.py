"""The sections of a ticket that say where it happened."""

import sys
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from torchdoctor import __version__
from torchdoctor.core.text import size
from torchdoctor.node.documents import Json
from torchdoctor.node.saved import gpu_facts_from_json
from torchdoctor.report.headline import KIND_NAMES
from torchdoctor.report.markdown.privacy import Privacy
from torchdoctor.report.markdown.syntax import facts, fenced, section
from torchdoctor.report.node import gpu_summary

_TOLD_ELSEWHERE = ("HOME", "LOADEDMODULES", "EBVERSION")
_ABIS = {True: "C++11", False: "pre-C++11", None: None}


def background(document: Json) -> Iterator[str]:
    variables = document.get("environment", {})
    modules = [name for name in variables.get("LOADEDMODULES", "").split(":") if name]
    installs, verdicts = document.get("installs", ()), document.get("verdicts", ())
    for install, verdict in zip_longest(installs, verdicts, fillvalue=Json()):
        yield section("Install", _install(install | verdict, document["loads"]))
    yield section("Machine", _machine(document["node"]), _gpus(document["node"]))
    yield section("Slurm job", _job(document.get("job")))
    yield section("Loaded modules", fenced(modules) or "None.")
    lines = (f"{n}={value}" for n, value in variables.items() if not n.startswith(_TOLD_ELSEWHERE))
    yield section("Variables that affect loading", fenced(lines) or "None is set.")


def about(document: Json, privacy: Privacy, arguments: Sequence[str] | None) -> str:
    version = document.get("torchdoctor", __version__)
    line = privacy.command_line(sys.argv[1:] if arguments is None else arguments)
    return section(
        "About this report",
        facts({"torchdoctor": version, "Run by Python": sys.version.split()[0], "Command": line}),
        "`$HOME` and `$USER` stand for the home folder and the user name.",
    )


def _install(install: Json, loads: list[Json]) -> str:
    own = [load for load in loads if load["host"] == install.get("host")]
    host = install.get("host") and f"{install['host_label']} ({install['host']})"
    return facts(
        {
            "What": " ".join(filter(None, [KIND_NAMES.get(install["kind"]), install["version"]])),
            "Folder": install["root"],
            "LibTorch": install.get("libtorch"),
            "Built for CUDA": install.get("cuda"),
            "Built for ROCm": install.get("rocm"),
            "C++ ABI": _ABIS[install.get("cxx11_abi")],
            "Host program": host,
            "Loader": own[0].get("loader") if own else None,
        }
    )


def _machine(node: Json) -> str:
    level = f"x86-64-v{node['x86_level']}" if node.get("x86_level") else node["machine"]
    limit = node.get("address_space_limit")
    return facts(
        {
            "Node": node["name"],
            "Site": node.get("site"),
            "OS": node.get("os"),
            "Kernel": node["kernel"],
            "glibc": node.get("glibc"),
            "Loader": node.get("loader"),
            "CPU": f"{node['cpu']} ({level})" if node.get("cpu") else level,
            "Page size": f"{node['page_size']:,} bytes",
            "ulimit -v": size(limit) if limit else "unlimited",
        }
    )


def _gpus(node: Json) -> str:
    gpus = gpu_facts_from_json(node["gpu"])
    if gpus.source == "none" and gpus.unasked and not gpus.installed:
        summary = None  # "no GPU" would claim too much
    elif gpus.source == "none" and gpus.unasked:
        summary = ", ".join(gpu.name for gpu in gpus.installed)
    else:
        summary = gpu_summary(gpus)
    rows = {
        "GPUs": summary,
        "Driver library": gpus.library and gpus.library + " (a stub)" * gpus.stub,
        "Driver version": gpus.version,
        "Kernel module": gpus.kernel_module,
        "Newest CUDA that it runs": node["gpu"].get("cuda"),
        "Driver's error code": str(gpus.error or ""),
        "Driver's crash": gpus.crash,
        "Why the driver was not asked": gpus.unasked,
    }
    silence = ["The driver did not answer in time."] * gpus.timed_out
    absence = ["No NVIDIA driver was found."] * (bool(node.get("glibc")) and not gpus.library)
    return section("GPUs and driver", facts(rows), *silence, *absence)


def _job(job: Json | None) -> str:
    if not job:
        return "Not run inside a job."
    labels = {"id": "Job", "array_task": "Array task", "gpus_on_node": "GPUs on this node"}
    return facts({labels.get(key, key.capitalize()): value for key, value in job.items()})
