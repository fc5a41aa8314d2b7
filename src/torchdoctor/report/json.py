"""Reports as JSON values. Keys may be added here, and never renamed or removed."""

from dataclasses import asdict
from typing import Any

from torchdoctor import __version__
from torchdoctor.api import FixReport, Report
from torchdoctor.checks.examine import Diagnosis
from torchdoctor.core.changes import Change, EditElf, Link
from torchdoctor.core.findings import Finding
from torchdoctor.installs.model import Session
from torchdoctor.loader.objects import LoadedObject

SCHEMA = 1
Json = dict[str, Any]


def to_json(report: Report) -> Json:
    """The object that `--format json` prints."""
    sessions = [session for diagnosis in report.diagnoses for session in diagnosis.sessions]
    result = {
        "schema": SCHEMA,
        "torchdoctor": __version__,
        "ok": report.ok,
        "installs": [_install(diagnosis) for diagnosis in report.diagnoses],
        "loads": [_load(session) for session in sessions],
        "findings": [_finding(finding) for finding in report.findings],
        "skipped": [asdict(item) for item in report.skipped],
        "node": _node(report.diagnoses[0]),
    }
    if isinstance(report, FixReport):
        result |= {
            "dry_run": report.dry_run,
            "changes": [_change(change, text) for change, text in report.outcome.changes],
            "caveats": list(report.outcome.caveats),
            "follow_ups": [
                {"text": r.text, "command": r.command} for r in report.outcome.follow_ups
            ],
            "backup_bytes": report.outcome.backup_bytes,
        }
    return result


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


def _load(session: Session) -> Json:
    build = session.process.settings.build if session.process else None
    return {
        "host": session.host.path if session.host else None,
        "target": session.target,
        "loader": build and build.path,
        "glibc": build and build.release_text,
        "objects": [_object(loaded) for loaded in session.objects],
        "late_objects": [_object(loaded) for loaded in session.late_objects],
        "symbols_checked": session.process.relocator.checked if session.process else 0,
    }


def _object(loaded: LoadedObject) -> Json:
    return {"path": loaded.path, "name": loaded.name, "via": loaded.place.via}


def _finding(finding: Finding) -> Json:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "install": finding.install,
        "object": finding.object,
        "subject": finding.subject,
        "message": finding.message,
        "evidence": [f"{label} {text}" for label, text in finding.evidence],
        "remedies": [
            {"text": remedy.text, "command": remedy.command, "automatic": remedy.automatic}
            for remedy in finding.remedies
        ],
    }


def _change(change: Change, text: str) -> Json:
    action = (
        "edit" if isinstance(change, EditElf) else "link" if isinstance(change, Link) else "move"
    )
    return {"action": action, "path": change.path, "text": text}


def _node(diagnosis: Diagnosis) -> Json:
    node = diagnosis.world.system.node
    return {
        "name": node.name,
        "kernel": node.kernel,
        "machine": node.cpu.machine,
        "cpu": node.cpu.model,
        "x86_level": node.cpu.x86_level or None,
        "page_size": node.page_size,
        "address_space_limit": node.address_space_limit,
        "site": diagnosis.site,
    }
