"""What preflight concluded on one node, as a plain value, and the merging of many of them."""

import json
import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torchdoctor.core.findings import SEVERITIES, Evidence, Finding, Remedy, Skipped
from torchdoctor.evidence.srun import Reply, Round
from torchdoctor.node.documents import is_oversized

Status = Literal["failed", "not checked", "passed"]
_ORDER: tuple[Status, ...] = ("failed", "not checked", "passed")
_KILLED = 128  # a shell adds the signal's number to it

# A tuple is a list of just those items, a list one of any length, and a set a choice of values.
_REMEDY = (str, str | None, bool, bool)
_FINDING = (str, set(SEVERITIES), str, str, str, str, [(str, str)], [_REMEDY])
_SHAPE = {
    "strict": bool,
    "subject": str,
    "hardware": str,
    "findings": [_FINDING],
    "skipped": [(str, str)],
    "unchecked": [str],
    "breakdown": str | None,
    "is_misuse": bool,
    "report": dict,
}


@dataclass(frozen=True)
class Verdict:
    strict: bool = False
    subject: str = ""  # the installs and their hosts, in words
    hardware: str = ""
    findings: tuple[Finding, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    unchecked: tuple[str, ...] = ()  # why the job may still fail
    breakdown: str | None = None  # why the node itself counts as failed
    is_misuse: bool = False  # something that the user named is not there, or is not usable
    report: dict[str, Any] = field(default_factory=dict)  # as JSON, where that was asked for

    @property
    def status(self) -> Status:
        failing = ("error", "warning") if self.strict else ("error",)
        if self.breakdown or any(finding.severity in failing for finding in self.findings):
            return "failed"
        return "not checked" if self.unchecked else "passed"

    @property
    def ok(self) -> bool:
        return self.status == "passed" or (self.status == "not checked" and not self.strict)


@dataclass(frozen=True)
class Group:
    nodes: tuple[str, ...]
    verdict: Verdict  # that of the first of them


def encode(verdict: Verdict) -> bytes:
    findings = [
        [
            *(f.rule, f.severity, f.object, f.subject, f.message, f.install, f.evidence),
            [[r.text, r.command, r.automatic, r.is_additional] for r in f.remedies],
        ]
        for f in verdict.findings
    ]
    skipped = [[item.check, item.reason] for item in verdict.skipped]
    return json.dumps({**vars(verdict), "findings": findings, "skipped": skipped}).encode()


def decode(message: bytes) -> Verdict | None:
    """None for anything that `encode` of this release did not write."""
    try:
        values = json.loads(message)
    except (ValueError, RecursionError):
        return None
    if not _fits(values, _SHAPE) or (values["is_misuse"] and not values["unchecked"]):
        return None
    values["findings"] = tuple(map(_finding, values["findings"]))
    values["skipped"] = tuple(Skipped(*pair) for pair in values["skipped"])
    values["unchecked"] = tuple(values["unchecked"])
    return Verdict(**values)


def merge(answers: Round, strict: bool) -> list[Group]:
    """Nodes with the same findings share a group. Those that failed come first."""
    verdicts = {node: _verdict(answers.replies.get(node), strict) for node in answers.nodes}
    verdicts |= {node: Verdict(strict, unchecked=(why,)) for node, why in answers.refusals.items()}
    is_found_somewhere = any(verdict.subject for verdict in verdicts.values())
    groups: dict[object, tuple[Verdict, list[str]]] = {}
    for node, own in verdicts.items():
        is_lacking = own.is_misuse and is_found_somewhere
        verdict = Verdict(strict, breakdown=own.unchecked[0]) if is_lacking else own
        groups.setdefault(tuple(_likeness(node, verdict)), (verdict, []))[1].append(node)
    merged = [Group(tuple(nodes), verdict) for verdict, nodes in groups.values()]
    return sorted(merged, key=lambda group: _ORDER.index(group.verdict.status))


def _verdict(reply: Reply | None, strict: bool) -> Verdict:
    message = (reply.message if reply else None) or b""
    if not is_oversized(message) and (verdict := decode(message)):
        return verdict
    if reply is None or reply.status is None:
        return Verdict(strict, breakdown="it did not answer")
    try:
        ending = f"was killed by {signal.Signals(reply.status - _KILLED).name}"
    except ValueError:
        ending = f"ended with status {reply.status} and no report"
    last_words = f": {reply.last_line[:300]}" if reply.last_line else ""
    return Verdict(strict, breakdown=f"the check {ending}{last_words}")


def _likeness(node: str, verdict: Verdict) -> Iterator[str]:
    """All that has to agree. Evidence is left out, and so is what differs between any two nodes."""
    yield from (verdict.subject, verdict.hardware, verdict.breakdown or "")
    texts = [f"{f.severity} {f.rule} {f.object} {f.message}" for f in verdict.findings]
    for text in (*texts, *verdict.unchecked):
        yield re.sub(r"(GPU|MIG)-[0-9a-f-]{8,}", "", text).replace(node, "")


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        has_keys = isinstance(value, dict) and value.keys() == shape.keys()
        return has_keys and all(_fits(value[key], shape[key]) for key in shape)
    if isinstance(shape, tuple):
        has_length = isinstance(value, list) and len(value) == len(shape)
        return has_length and all(map(_fits, value, shape))
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    return isinstance(value, shape)


def _finding(values: list[Any]) -> Finding:
    rule, severity, path, subject, message, install, pairs, rows = values
    evidence = tuple(Evidence(*pair) for pair in pairs)
    remedies = tuple(Remedy(*row) for row in rows)
    return Finding(rule, severity, path, subject, message, evidence, remedies, install=install)
