"""Picks the failed call that ended a job, if there is one, and says how sure that is.

Healthy runs are full of failed calls. One counts only if the job's last output names it, or if it
was the last thing that its process did and the job did not go on afterwards.
"""

import os
from collections.abc import Iterator
from typing import Literal

from torchdoctor.core.names import stem
from torchdoctor.core.values import frozen_by_identity
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError
from torchdoctor.features.trace.ended import EndedJob, Member
from torchdoctor.features.trace.last_words import (
    as_evidence,
    known_symptom,
    last_words,
    line_naming,
)
from torchdoctor.features.trace.reader import TracedCall
from torchdoctor.fs.view import FileView
from torchdoctor.installs.world import World

_LOADER_GAVE_UP = 127  # The loader's exit status, at start-up and at a lazy binding.
_DYING_SECONDS = 20  # A process that lives longer than this after a failure has got over it.
_NAMED_WITHIN = 256  # So many of a process's last failures are sought in the output.
_MODULE_TAGS = (".cpython-", ".abi3.")
_STANDARD_MODULES = "/lib-dynload/"  # Python opens these even as it prints a traceback.

Strength = Literal[
    "named",  # The job's last output names it.
    "last",  # Its process did nothing more, and the job ended with that process.
    "survived",  # It was its process's last call, but the job is seen to have gone on.
]
_RANKS: tuple[Strength, ...] = ("named", "last", "survived")


@frozen_by_identity
class Suspect:
    """A failure in one process: of a call, or else of a symbol that was looked up after all."""

    member: Member
    call: TracedCall | None
    strength: Strength
    reason: str  # The evidence for the strength, as a clause.

    @property
    def is_probe(self) -> bool:
        """Whether it only asked for a library that is not there, as working programs often do."""
        call = self.call
        return call is not None and not call.mapped and call is not self.member.process.startup

    @property
    def has_failed_to_load(self) -> bool:
        """Whether the loader refused the call, rather than a library's own code giving up."""
        return self.call is not None and self.call.state != "starting"


def suspects(job: EndedJob, world: World) -> list[Suspect]:
    """Lists the failures that may have ended a job, the likeliest first."""
    words = last_words(job.output)
    known = known_symptom(words, world.rules)
    symptom = known[1] if known and not world.rules.rule(known[0]).preflight_only else None
    found = [
        each for member in job.members for each in _suspects_in(job, member, world, words, symptom)
    ]
    return sorted(found, key=lambda s: (_RANKS.index(s.strength), s.is_probe))


def _suspects_in(
    job: EndedJob, member: Member, world: World, words: str, symptom: str | None
) -> Iterator[Suspect]:
    process = member.process
    if process.is_replaced or (process.is_direct and process.startup.state == "mapping"):
        return
    failed = list(_failures(job, member, world.view))
    last = _last_thing(member, failed)
    if job.was_stopped and not process.has_exited and process.startup not in failed:
        words, symptom = "", None  # It was alive to the end, whatever it had printed.
    for call in sorted(failed[: -_NAMED_WITHIN - 1 : -1], key=lambda call: not call.mapped):
        # Programs print what they have probed for, so an earlier probe needs the very last line.
        is_recent = call.mapped or (last and _family(last.name) == _family(call.name))
        if line := line_naming(words if is_recent else words.rpartition("\n")[2], _names_of(call)):
            yield Suspect(member, call, "named", as_evidence(line))
            break
    if process.undefined:
        path, symbol = process.undefined
        if line := line_naming(words, [f"symbol: {symbol}", f"symbol {symbol}", f"({symbol})"]):
            yield Suspect(member, None, "named", as_evidence(line))
        elif not process.has_exited and _is_binding(job, world, path, symbol):
            yield Suspect(member, None, *_strength(job, member, None))
    # A package may go on after a failed load, and complain in its own words when it is used.
    broken = next((call for call in reversed(failed) if call.mapped), None)
    if broken and symptom:
        yield Suspect(member, broken, "named", as_evidence(symptom))
    if last:
        yield Suspect(member, last, *_strength(job, member, last))
    if broken and broken is not last:
        yield Suspect(member, broken, "survived", f"{_name(member)} went on to load other things")


def _is_binding(job: EndedJob, world: World, path: str, symbol: str) -> bool:
    """Tells a lazy binding, which ends a process, from a dlsym, which is logged in the same way."""
    if (elf := world.store.find(path)) is None or not os.path.isabs(path):
        return job.status == _LOADER_GAVE_UP
    try:
        named = elf.symbols.named(os.fsencode(symbol))
    except ElfError:
        return False
    return any(each.section == c.SHN_UNDEF and each.binding != c.STB_WEAK for each in named)


def _failures(job: EndedJob, member: Member, view: FileView) -> Iterator[TracedCall]:
    """Yields a process's failed calls, less those that it went on to make good."""
    process = member.process
    # A call that is cut off has failed, unless the process was stopped in the middle of it.
    unfinished = () if job.was_stopped or job.was_full else ("mapping",)
    if process.startup.state in unfinished and not process.is_fork:
        yield process.startup
    loaded: dict[str, int] = {}
    for number, call in enumerate(process.calls):
        if call.state in ("loaded", "starting"):
            loaded |= dict.fromkeys(map(_family, call.mapped), number)
    for number, call in enumerate(process.calls):
        is_reopening = call.next_reopened and view.same(call.tried or call.name, call.next_reopened)
        is_made_good = loaded.get(_family(call.name), -1) > number
        if call.state in ("failed", *unfinished) and not (is_reopening or is_made_good):
            yield call


def _family(path: str) -> str:
    """A library may be tried under several versions and folders. A module is its own path."""
    name = os.path.basename(path)
    return stem(name) if name.startswith("lib") else path


def _names_of(call: TracedCall) -> list[str]:
    names = [call.name, call.wanted if call.is_wanting else ""]
    return [os.path.basename(name) for name in names if ".so" in name or not call.caller]


def _last_thing(member: Member, failed: list[TracedCall]) -> TracedCall | None:
    """Finds the failure after which a process loaded nothing of its own choosing."""
    process, known, trailing = member.process, set(failed), []
    # The innermost call whose initialisers never returned is where the process ended.
    unfinished = [each for each in (process.startup, *process.calls) if each.state == "starting"]
    if process.startup in failed:
        return process.startup
    for call in reversed(process.calls):
        if call in known:
            trailing.append(call)
        elif _is_work(call):
            break
    # Of several tries at one library, the one that found a file says the most.
    alike = [call for call in trailing if _family(call.name) == _family(trailing[0].name)]
    last = max(alike, key=lambda call: bool(call.mapped), default=None)
    is_later = last and unfinished and last.offset > unfinished[-1].offset and last.mapped
    return unfinished[-1] if unfinished and not is_later and not process.is_fork else last


def _is_work(call: TracedCall) -> bool:
    return call.state == "loaded" and bool(call.mapped) and _STANDARD_MODULES not in call.name


def _strength(job: EndedJob, member: Member, call: TracedCall | None) -> tuple[Strength, str]:
    process, file = member.process, member.file
    if job.was_stopped:
        return "survived", "the job was stopped from outside"
    if call and process.has_exited and not process.is_fork:
        seconds = file.written - file.not_after(call.offset)
        if seconds > _DYING_SECONDS:
            return "survived", f"{_name(member)} ran on for {seconds:.0f} s"
    is_fatal = call is None or call is process.startup or call.state == "starting"
    # Python turns a failed load into an exception, and so does not crash of one.
    has_crashed = job.has_crashed and not process.has_exited
    if has_crashed and call and _is_pythons(call) and (call.state == "failed" or not call.mapped):
        return "survived", f"{_name(member)} crashed later"
    if successor := _successor(job, member):
        return "survived", f"the job went on, in {_name(successor)}"
    if call is None and job.status != _LOADER_GAVE_UP and process.pid == job.pid:
        return "survived", f"{_name(member)} went on"
    if job.output and job.output.strip() and not job.has_crashed and not is_fatal:
        return "survived", "the job's last output does not mention it"
    return "last", f"it was the last thing that {_name(member)} did"


def _is_pythons(call: TracedCall) -> bool:
    """Tells whether a call is an import, or was made through ctypes."""
    return _STANDARD_MODULES in call.caller or any(tag in call.name for tag in _MODULE_TAGS)


def _successor(job: EndedJob, member: Member) -> Member | None:
    """Finds a process that shows the job to have carried on after a member had ended."""
    file, sample = member.file, member.sample
    if member.process.pid == job.pid:
        return None
    position = job.members.index(member)
    for number, other in enumerate(job.members):
        work = [call for call in other.process.calls if _is_work(call)]
        if other.file is file:
            is_parent = member.process.is_fork and not other.process.is_fork
            last = max((call.offset for call in member.process.calls), default=0)
            if is_parent and work and work[-1].offset > last:
                return other
        elif number > position:
            # Commands such as cp and date are how a script tidies up after a failure.
            is_tidying = not work and _name(other) != _name(member)
            # A worker that started late is like the one that failed, or is killed for its sake.
            is_twin = sample and other.sample and sample.arguments == other.sample.arguments
            is_whole = other.process.has_exited or job.has_crashed
            if other.file.first_seen >= file.written and is_whole and not (is_tidying or is_twin):
                return other
        elif work and other.process.pid == (sample.parent if sample else job.pid):
            went_on = other.file.not_before(work[-1].offset)
            if went_on >= file.written:
                return other
    return None


def _name(member: Member) -> str:
    return os.path.basename(member.process.program)
