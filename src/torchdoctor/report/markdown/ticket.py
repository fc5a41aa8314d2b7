"""Writes the ticket for a report of scan, fix or preflight, or for a node file."""

from collections.abc import Collection, Iterator
from itertools import islice

from torchdoctor import __version__
from torchdoctor.core.codec import Json
from torchdoctor.core.text import count, quote, size
from torchdoctor.machine.facts import GpuFacts, Invocation
from torchdoctor.report.markdown.privacy import Privacy
from torchdoctor.report.markdown.syntax import code, facts, fenced, joined, prose, section
from torchdoctor.report.node import gpu_summary
from torchdoctor.report.text import remedy_label, tally
from torchdoctor.results import NodeReport, Report

_UNLISTED_VARIABLES = ("HOME", "LOADEDMODULES", "EBVERSION")
_ABIS = {True: "C++11", False: "pre-C++11", None: None}


def ticket(result: Report | NodeReport, document: Json, invocation: Invocation) -> Iterator[str]:
    """Yields a ticket's blocks. `document` is the result as JSON, the form that is masked."""
    privacy = Privacy(invocation, result.machine.environment)
    masked = privacy.applied(document | {"loads": _without_objects(document)})
    if isinstance(result, NodeReport):
        yield f"# torchdoctor node: {code(masked['node']['name'])}"
    else:
        # Other nodes' findings are only in the document, and most of those have a "seen as".
        labels = {"seen as", *(label for each in result.findings for label, _ in each.evidence)}
        yield from _outcome(masked, labels)
        entries = zip(result.installs, masked["installs"], masked["verdicts"], strict=True)
        # The trials of wheels are all made in one install.
        for install, entry, verdict in islice(entries, 1 if "wheels" in masked else None):
            yield section("Install", _install(install.label, entry | verdict, masked["loads"]))
    gpus = _gpus(result.machine.gpus, masked["node"], privacy)
    yield section("Machine", _machine(masked["node"]), gpus)
    yield section("Slurm job", _job(masked["job"]))
    variables = masked["environment"]
    modules = [name for name in variables.get("LOADEDMODULES", "").split(":") if name]
    yield section("Loaded modules", fenced(modules) or "None.")
    lines = (
        f"{n}={value}" for n, value in variables.items() if not n.startswith(_UNLISTED_VARIABLES)
    )
    yield section("Variables that affect loading", fenced(lines) or "None is set.")
    yield about_section(privacy)


def about_section(privacy: Privacy) -> str:
    """Gives the section that ends every ticket, which says how it was made."""
    rows = {
        "torchdoctor": __version__,
        "Run by Python": privacy.invocation.python_version,
        "Command": privacy.command_line(),
    }
    key = "`$HOME` and `$USER` stand for the home folder and the user name."
    return section("About this report", facts(rows), key)


def _without_objects(document: Json) -> list[Json]:
    return [load | {"objects": [], "late_objects": []} for load in document.get("loads", ())]


def _outcome(report: Json, labels: Collection[str]) -> Iterator[str]:
    yield f"# torchdoctor {_title(report)}"
    yield fenced(line for verdict in report.get("verdicts", ()) for line in verdict["headline"])
    if "groups" in report:
        exclusion = report["exclude"] and f"--exclude={quote(report['exclude'])}"
        yield section("Nodes", facts({"For sbatch": exclusion}), *map(_group, report["groups"]))
        yield "The install, machine and variables below are those of one node."
    if advice := report.get("advice"):
        yield section("What to do", fenced(filter(None, [advice["text"], advice["command"]])))
    if "changes" in report:
        yield _changes(report)
    if report["findings"]:
        yield "## Findings"
        yield from (_finding(finding, labels) for finding in report["findings"])
    yield section("Not checked", fenced(_gaps(report)))


def _title(report: Json) -> str:
    severities = [finding["severity"] for finding in report["findings"]]
    found = tally(severities)
    if "changes" in report:
        made = "planned" if report["dry_run"] else "made"
        return f"fix: {count(len(report['changes']), 'change')} {made}, leaving {found}"
    if "wheels" in report:
        wheels = count(len(report["wheels"]), "wheel")
        return f"scan of {wheels}: {'there is a fit' if report['ok'] else 'no fit'}, {found}"
    if "not_checked" not in report:
        return f"scan: {found}"
    has_failed = "error" in severities or (report.get("strict") and "warning" in severities)
    if has_failed or report.get("exclude"):
        return f"preflight failed: {found}" if has_failed else "preflight failed"
    return "preflight not checked" if report["not_checked"] else f"preflight passed: {found}"


def _group(group: Json) -> str:
    details = {"Install": group["subject"], "GPUs": group["hardware"], "Reason": group["reason"]}
    return joined(f"### {group['status']} on {code(group['hostlist'])}", facts(details))


def _changes(report: Json) -> str:
    lines = [line for c in report["changes"] for line in (c["text"], f"  {c['path']}")]
    lines += (f"note: {caveat}" for caveat in report["caveats"])
    lines += (line for remedy in report["follow_ups"] for line in _remedy("also", remedy))
    backups = size(report["backup_bytes"]) if report["backup_bytes"] else None
    return section(
        "Planned changes" if report["dry_run"] else "Changes",
        fenced(lines) or "None.",
        facts({"To take them back": report.get("undo"), "Backups": backups}),
    )


def _finding(finding: Json, labels: Collection[str]) -> str:
    """Lays out a finding as the text report does, which is what staff see when they run it."""
    lines = [f"{finding['severity']}[{finding['rule']}]: {finding['message']}"]
    for evidence in finding["evidence"]:
        # JSON joins a label to its text, and a label may have several words.
        fitting = (label for label in labels if evidence.startswith(f"{label} "))
        label = max(fitting, key=len, default=evidence.partition(" ")[0])
        lines.append(f"  {label:<9} {evidence[len(label) + 1 :]}")
    for number, remedy in enumerate(finding["remedies"]):
        label = "also" if remedy.get("additional") else remedy_label(finding["severity"], number)
        lines += _remedy(label, remedy)
    return joined(
        f"### {finding['severity']}: {prose(finding['rule'])}",
        facts(
            {"Wheel": _wheels(finding), "File": finding["object"], "Nodes": finding.get("nodes")}
        ),
        fenced(lines),
    )


def _wheels(entry: Json) -> str:
    return ", ".join(path.rpartition("/")[2] for path in entry.get("wheels", ()))


def _remedy(label: str, remedy: Json) -> list[str]:
    line = f"  {label:<9} {remedy['text']}"
    return [f"{line}:", " " * 12 + remedy["command"]] if remedy["command"] else [line]


def _gaps(report: Json) -> Iterator[str]:
    for item in report["skipped"]:
        where = f" on {item['nodes']}" if "nodes" in item else ""
        where += f" for {_wheels(item)}" if "wheels" in item else ""
        yield f"{item['check']}{where}: {item['reason']}"
    told = {item["reason"] for item in report["skipped"]}
    yield from (reason for reason in report.get("not_checked", ()) if reason not in told)


def _install(label: str, install: Json, loads: list[Json]) -> str:
    own = [load for load in loads if load["host"] == install.get("host")]
    host = install.get("host") and f"{install['host_label']} ({install['host']})"
    return facts(
        {
            "What": " ".join(filter(None, [label, install["version"]])),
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


def _gpus(gpus: GpuFacts, node: Json, privacy: Privacy) -> str:
    if gpus.source == "none" and gpus.unasked:  # "No GPU" would claim too much.
        summary = ", ".join(gpu.name for gpu in gpus.installed)
    else:
        summary = gpu_summary(gpus)
    masked = node["gpu"]
    rows = {
        "GPUs": privacy.applied(summary),
        "Driver library": masked["library"]
        and masked["library"] + (" (a stub)" if gpus.stub else ""),
        "Driver version": masked["version"],
        "Kernel module": masked["kernel_module"],
        "Newest CUDA that it runs": masked["cuda"],
        "Driver's error code": str(gpus.error or ""),
        "Driver's crash": masked["crash"],
        "Why the driver was not asked": masked["unasked"],
    }
    silence = "The driver did not answer in time." if gpus.timed_out else ""
    absence = "No NVIDIA driver was found." if node["glibc"] and not gpus.library else ""
    return section("GPUs and driver", facts(rows), silence, absence)


def _job(job: Json | None) -> str:
    if not job:
        return "Not run inside a job."
    labels = {"id": "Job", "array_task": "Array task", "gpus_on_node": "GPUs on this node"}
    return facts({labels.get(key, key.capitalize()): value for key, value in job.items()})
