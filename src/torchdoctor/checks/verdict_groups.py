"""Merges the verdicts of many nodes."""

import re
import signal
from collections.abc import Iterator

from torchdoctor.checks.verdict import Status, Verdict, decode
from torchdoctor.core.values import frozen
from torchdoctor.evidence.srun import Round
from torchdoctor.evidence.task_output import Reply
from torchdoctor.node.documents import is_oversized

_ORDER: tuple[Status, ...] = ("failed", "not checked", "passed")
_KILLED = 128  # a shell adds the signal's number to it


@frozen
class Group:
    nodes: tuple[str, ...]
    verdict: Verdict  # that of the first of them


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
