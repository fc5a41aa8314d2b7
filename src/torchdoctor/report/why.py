"""The story of a library or symbol, as lines."""

import os
from collections.abc import Iterator, Sequence

from torchdoctor.checks.wording import place_name
from torchdoctor.core.text import listing
from torchdoctor.elf import constants as c
from torchdoctor.elf.demangle import demangle
from torchdoctor.evidence.why import Request, Story
from torchdoctor.loader.defects import Effect
from torchdoctor.loader.objects import Attempt
from torchdoctor.loader.trace import Binding
from torchdoctor.report.terminal import Line
from torchdoctor.report.tree import how_found, occasion

_EFFECTS = {
    Effect.END_LIST: "; the rest of this list is abandoned",
    Effect.FATAL: "; the loader gives up here",
}


def story_lines(story: Story) -> Iterator[Line]:
    session = story.session
    host = f"{session.host.label} ({session.host.path})" if session.host else "a process of its own"
    yield [(f"{session.target} in {host}", "bold")]
    yield from _requests(story.requests)
    for binding in story.bindings:
        yield ""
        yield from _binding(binding)
    for definer in story.definers:
        yield f"{definer.path} defines it, and nothing in the process uses it."


def _requests(requests: Sequence[Request]) -> Iterator[Line]:
    """Those that only reuse a file, and show no new copy of it, are gathered at the end."""
    repeats: dict[tuple[str, str], list[str]] = {}
    told: set[object] = set()
    for request in requests:
        lookup = request.lookup
        copies = {lookup.found, *(os.path.normpath(loser.path) for loser in request.losers)}
        if lookup.found and not lookup.attempts and copies <= told:
            requesters = repeats.setdefault((lookup.name, lookup.found.path), [])
            requesters.append(lookup.requester.file_name)
        else:
            yield ""
            yield from _request(request)
        told |= copies
    for (name, path), requesters in repeats.items():
        yield ""
        yield f"{name} is also asked for by {listing(requesters, len(requesters))}"
        yield _row("reused", path, "green")


def _request(request: Request) -> Iterator[Line]:
    lookup = request.lookup
    why = occasion(request.step, lookup)
    asker = f"{lookup.requester.path} ({why})" if why else lookup.requester.path
    yield [(lookup.name, "bold"), f" is asked for by {asker}"]
    for attempt in lookup.attempts:
        if attempt.defect and attempt.defect.effect is not Effect.RISK:
            reason = attempt.defect.reason + _EFFECTS.get(attempt.defect.effect, "")
            yield _row("tried", f"{_where(request, attempt)}: {reason}", "dim")
    if lookup.found:
        label = "reused" if lookup.reused else "loaded"
        yield _row(label, f"{lookup.found.path} ({how_found(lookup)})", "green")
    else:
        yield _row("result", "not found", "red")
    for loser in request.losers:
        reason = loser.defect.reason if loser.defect else "is never reached"
        yield _row("lost", f"{_where(request, loser)}: {reason}", "yellow")


def _where(request: Request, attempt: Attempt) -> str:
    return f"{attempt.path} ({place_name(attempt.place, request.lookup.requester)})"


def _binding(binding: Binding) -> Iterator[Line]:
    reference, name = binding.reference, os.fsdecode(binding.reference.name)
    version = f"@{reference.version.name}" if reference.version else ""
    readable = demangle(name)
    yield [(readable + version, "bold"), f" is used by {binding.requester.path}"]
    if readable != name:
        yield _row("symbol", name, "dim")
    if binding.tried:
        yield _row("tried", listing([loaded.file_name for loaded in binding.tried], 12), "dim")
    if binding.provider:
        yield _row("bound to", binding.provider.path, "green")
    elif reference.binding == c.STB_WEAK:
        yield _row("result", "not found, which a weak reference allows", "green")
    else:
        yield _row("result", "not found", "red")
    for loser, reason in binding.losers:
        yield _row("lost", f"{loser.path}: {reason}", "yellow")


def _row(label: str, text: str, style: str) -> Line:
    return [(f"  {label:<10}", style), text]
