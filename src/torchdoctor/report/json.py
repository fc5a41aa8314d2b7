"""Reports as JSON values. Keys may be added here, and never renamed or removed."""

import os
from collections.abc import Mapping
from dataclasses import asdict

from torchdoctor import __version__
from torchdoctor.api import FixReport, PreflightReport, Report
from torchdoctor.api.reports import is_forecast
from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.changes import Change, EditElf, Link
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.findings import Finding, Remedy
from torchdoctor.core.rules import Rules
from torchdoctor.core.text import command
from torchdoctor.evidence.gpu.driver import driver_on_disk
from torchdoctor.installs.model import Session, World
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.node.documents import SCHEMA, Json
from torchdoctor.node.facts import Node, read_node
from torchdoctor.node.gpus import GpuFacts
from torchdoctor.node.identity import operating_system, slurm_job
from torchdoctor.node.saved import SavedNode, gpu_facts_to_json
from torchdoctor.node.sites import active_sites
from torchdoctor.node.variables import loading_variables
from torchdoctor.report.headline import headline
from torchdoctor.report.terminal import Line


def to_json(report: Report) -> Json:
    """The object that `--format json` prints."""
    sessions = [session for diagnosis in report.diagnoses for session in diagnosis.sessions]
    world = report.diagnoses[0].world if report.diagnoses else None
    result = {
        "schema": SCHEMA,
        "torchdoctor": __version__,
        "command": "scan",
        "ok": report.ok,
        "strict": report.strict,
        "installs": [_install(diagnosis) for diagnosis in report.diagnoses],
        "verdicts": [_verdict(diagnosis, report) for diagnosis in report.diagnoses],
        "loads": [_load(session) for session in sessions],
        "findings": [finding_json(finding) for finding in report.findings],
        "skipped": [asdict(item) for item in report.skipped],
        "node": _scanned_node(report),
        **(_setting(world.env, world.rules) if world else _setting(os.environ, Rules())),
    }
    if isinstance(report, PreflightReport):
        known = {item.reason for item in report.skipped}
        gaps = [{"check": "preflight", "reason": r} for r in report.unchecked if r not in known]
        result |= {"skipped": [*map(asdict, report.skipped), *gaps]}
        result |= {"command": "preflight", "not_checked": list(report.unchecked)}
    if isinstance(report, FixReport):
        undo_paths = report.outcome.undo_paths if report.outcome.changes else ()
        result |= {
            "command": "fix",
            "dry_run": report.dry_run,
            "changes": [_change(change, text) for change, text in report.outcome.changes],
            "caveats": list(report.outcome.caveats),
            "follow_ups": [_remedy(remedy) for remedy in report.outcome.follow_ups],
            "backup_bytes": report.outcome.backup_bytes,
            "undo": command("torchdoctor", "undo", *undo_paths) if undo_paths else None,
        }
    return result


def node_to_json(world: World, saved: SavedNode) -> Json:
    """A node file."""
    sites = active_sites(world.rules.sites.values(), world.env, [saved.loader or ""])
    facts = _node(saved.node, saved.gpus, sites[0].label if sites else None, saved.glibc)
    facts["os"] = operating_system(world.view)
    return {
        "schema": SCHEMA,
        "torchdoctor": __version__,
        "command": "node",
        "kind": "node",
        "node": facts | {"loader": saved.loader, "libraries": sorted(saved.libraries)},
        **_setting(world.env, world.rules),
    }


def _install(diagnosis: Diagnosis) -> Json:
    install = diagnosis.install
    return {
        "kind": install.kind,
        "root": install.root,
        "version": install.version,
        "libtorch": install.libtorch,
        "cuda": install.cuda,
        "rocm": install.rocm,
        "cxx11_abi": diagnosis.cxx11_abi,
    }


def _verdict(diagnosis: Diagnosis, report: Report) -> Json:
    host = next((session.host for session in diagnosis.sessions if session.host), None)
    # Preflight judges the job, whose errors need not stop the load that the headline speaks of.
    lines = () if isinstance(report, PreflightReport) else headline(diagnosis, is_forecast(report))
    return {
        "host": host and host.path,
        "host_label": host and host.label,
        "headline": list(map(_plain, lines)),
    }


def _plain(line: Line) -> str:
    return "".join(span if isinstance(span, str) else span[0] for span in line)


def _load(session: Session) -> Json:
    build = session.process.settings.build if session.process else None
    return {
        "host": session.host.path if session.host else None,
        "host_label": session.host.label if session.host else None,
        "target": session.target,
        "loader": build and build.path,
        "glibc": build and build.release_text,
        "objects": [_object(loaded) for loaded in session.objects],
        "late_objects": [_object(loaded) for loaded in session.late_objects],
        "symbols_checked": session.process.relocator.checked if session.process else 0,
    }


def _object(loaded: LoadedObject) -> Json:
    return {
        "path": loaded.path,
        "name": loaded.name,
        "via": loaded.place.via,
        "real_path": loaded.file.real_path,
        "size": loaded.file.entry.size,
    }


def finding_json(finding: Finding) -> Json:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "install": finding.install,
        "object": finding.object,
        "subject": finding.subject,
        "message": finding.message,
        "evidence": [f"{label} {text}" for label, text in finding.evidence],
        "remedies": [_remedy(remedy) for remedy in finding.remedies],
    }


def _remedy(remedy: Remedy) -> Json:
    fixed = {"text": remedy.text, "command": remedy.command, "automatic": remedy.automatic}
    return fixed | {"additional": True} if remedy.is_additional else fixed


def _change(change: Change, text: str) -> Json:
    action = (
        "edit" if isinstance(change, EditElf) else "link" if isinstance(change, Link) else "move"
    )
    return {"action": action, "path": change.path, "text": text}


def _setting(env: Mapping[str, str], rules: Rules) -> Json:
    return {"environment": loading_variables(env, rules), "job": slurm_job(env)}


def _scanned_node(report: Report) -> Json:
    saved = report.saved
    if not report.diagnoses:
        facts = _node(saved.node if saved else read_node(), GpuFacts(), None, None)
        return facts | {"os": None if saved else operating_system(FileView())}
    first = report.diagnoses[0]
    session = next((session for session in first.sessions if session.process), None)
    glibc = session.process.settings.build.release_text if session and session.process else None
    gpus = report.gpus or driver_on_disk(first.world, session)
    facts = _node(first.world.system.node, gpus, first.site, saved.glibc if saved else glibc)
    return facts | {"os": None if saved else operating_system(first.world.view)}


def _node(node: Node, gpus: GpuFacts, site: str | None, glibc: str | None) -> Json:
    return {
        "name": node.name,
        "kernel": node.kernel,
        "machine": node.cpu.machine,
        "cpu": node.cpu.model,
        "cpu_vendor": node.cpu.vendor,
        "x86_level": node.cpu.x86_level or None,
        "page_size": node.page_size,
        "address_space_limit": node.address_space_limit,
        "site": site,
        "glibc": glibc,
        "gpu": gpu_facts_to_json(gpus),
        "cpu_flags": sorted(node.cpu.flags),
    }
