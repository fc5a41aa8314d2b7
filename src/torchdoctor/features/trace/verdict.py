"""Goes from a job's trace files to its report."""

import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.core import limits
from torchdoctor.core.children import describe_status
from torchdoctor.core.findings import Finding, Remedy, Skipped
from torchdoctor.core.names import is_torch_library
from torchdoctor.core.text import command, count
from torchdoctor.diagnose.examine import CheckSettings, Diagnosis, examine
from torchdoctor.diagnose.summary import summarise
from torchdoctor.features.trace.blame import Suspect, suspects
from torchdoctor.features.trace.ended import EndedJob, Member, program_of
from torchdoctor.features.trace.folder import TraceFolder
from torchdoctor.features.trace.last_words import known_symptom, last_words, shows_crash
from torchdoctor.features.trace.post_mortem import PostMortem, seen_in_trace, weighed
from torchdoctor.features.trace.reader import read_trace
from torchdoctor.features.trace.rebuild import TRACE_CHECK, rebuild
from torchdoctor.installs.launch.command import follow_command
from torchdoctor.installs.launch.model import Launch
from torchdoctor.installs.plain import single_file
from torchdoctor.installs.simulate import HostChoice
from torchdoctor.installs.world import World
from torchdoctor.repair.advice import with_advice
from torchdoctor.results import TraceOutcome, TraceReport

_CANNOT_START = (126, 127)


def members_of(folder: TraceFolder) -> tuple[Member, ...]:
    """Reads every file, in the order in which the processes started."""
    files = sorted(folder.files.values(), key=lambda file: (file.first_seen, file.pid))
    members = [Member(each, file) for file in files for each in read_trace(folder.read(file))]
    return tuple(members[-limits.LIST_ENTRIES :])


def unchecked_report(job: EndedJob, why: str) -> TraceReport:
    """Makes the report of a job whose processes were not examined."""
    outcome: TraceOutcome = "unknown" if job.status else "succeeded"
    reason = f"Nothing was checked, because {why}."
    return _with_ending(summarise(TraceReport, [], False), job, outcome, reason)


def conclude(own: World, job: EndedJob) -> TraceReport:
    """Says why a job failed. For one that succeeded, it records what was loaded."""
    job = replace(job, shows_crash=shows_crash(last_words(job.output), own.rules))
    found = suspects(job, own) if job.status else []
    suspect = next((each for each in found if not _is_noise(each)), None)
    main = _main_member(job)
    subjects = {suspect.member: suspect} if suspect else {}
    diagnoses: list[Diagnosis] = []
    gaps = list(_gaps(job))
    has_doubt = suspect is None or suspect.strength == "survived"
    for member in dict.fromkeys([*subjects, *([main] if main and has_doubt else [])]):
        its_suspect = subjects.get(member)
        rebuilt = rebuild(own, job, member, its_suspect)
        if rebuilt is None:
            name = member.process.program
            gaps.append(Skipped(TRACE_CHECK, f"the file of the program {name} was not found"))
            diagnoses += _without_model(own, its_suspect)
            continue
        gaps += rebuilt.disagreements
        if job.status:
            diagnoses.append(PostMortem(own, job, member, rebuilt, its_suspect).diagnosis())
        else:
            diagnosis = examine(rebuilt.world, rebuilt.install, rebuilt.settings)
            diagnoses.append(replace(diagnosis, findings=()))
    if not job.members and job.status in _CANNOT_START:
        diagnoses += _never_started(own, job)
    report = summarise(TraceReport, diagnoses, False)
    outcome, reason, advice = _outcome(own, job, report.findings, main)
    return replace(_with_ending(report, job, outcome, reason), advice=advice, gaps=tuple(gaps))


def _is_noise(suspect: Suspect) -> bool:
    return suspect.strength == "survived" and (suspect.is_probe or suspect.call is None)


def _main_member(job: EndedJob) -> Member | None:
    """Picks the process that did the job's work, and after a crash, one that did not exit."""

    def rank(numbered: tuple[int, Member]) -> tuple[bool, bool, int, int]:
        number, member = numbered
        process = member.process
        mapped = [path for call in (process.startup, *process.calls) for path in call.mapped]
        has_torch = any(is_torch_library(os.path.basename(path)) for path in mapped)
        is_cut_short = bool(job.status) and not (process.has_exited or process.is_fork)
        return has_torch, is_cut_short and (has_torch or job.has_crashed), len(mapped), number

    candidates = [(n, m) for n, m in enumerate(job.members) if not m.process.is_replaced]
    return max(candidates, key=rank)[1] if candidates else None


def _without_model(own: World, suspect: Suspect | None) -> Iterator[Diagnosis]:
    if suspect and suspect.strength != "survived":
        program = suspect.member.process.program
        is_sure = suspect.strength == "named" or not suspect.is_probe
        finding = replace(seen_in_trace(suspect), install=os.path.dirname(program))
        finding = weighed(finding, "error" if is_sure else "warning", suspect.reason)
        yield Diagnosis(own, single_file(program), (), (finding,), ())


def _never_started(own: World, job: EndedJob) -> Iterator[Diagnosis]:
    """Scans a program that no loader got to see, as when its own loader is missing."""
    launch = follow_command(own, job.command)
    if isinstance(launch, Launch) and launch.install:
        settings = CheckSettings(HostChoice())
        diagnosis = examine(launch.world, launch.install, settings)
        if any(each.start_fault or each.absences for each in diagnosis.simulations):
            yield with_advice(diagnosis, settings)


def _gaps(job: EndedJob) -> Iterator[Skipped]:
    if job.was_full:
        yield Skipped(TRACE_CHECK, "the temporary folder's disk filled up, so the trace has gaps")
    elif job.dropped:
        files = count(job.dropped, "trace file")
        yield Skipped(TRACE_CHECK, f"{files} of the job's many processes had to be dropped")
    if any(member.process.has_gap for member in job.members):
        yield Skipped(TRACE_CHECK, "a process made so many calls that the middle ones were lost")


def _outcome(
    own: World, job: EndedJob, findings: Sequence[Finding], main: Member | None
) -> tuple[TraceOutcome, str, tuple[Remedy, ...]]:
    levels = {finding.severity for finding in findings}
    again = command("torchdoctor", "trace", "--", *job.command)
    text = "let trace read the job's last words, which it can only from a file"
    log = () if job.output is not None else (Remedy(text, f"{again} 2> trace.log"),)
    if not job.status:
        return "succeeded", "Nothing needs explaining.", ()
    if "error" in levels:
        return "linkage", "This is the cause.", ()
    if "warning" in levels:
        return "maybe linkage", "This may be the cause.", () if job.has_crashed else log
    if not job.was_stopped and (symptom := known_symptom(last_words(job.output), own.rules)):
        rule, line = symptom
        remedy = Remedy("read what that usually means", command("torchdoctor", "explain", rule))
        return "unknown", f"No load explains it, but its output has: {line}", (remedy,)
    if job.has_launched:
        launcher = Remedy("put `torchdoctor trace --` after srun and its options, in the script")
        return "unknown", "Nothing failed to load here, but its tasks were not traced.", (launcher,)
    if job.was_full or not job.members:
        return "unknown", "It left too little trace to say why.", ()
    if job.has_crashed:
        text = "check that its code suits this node's CPU and GPUs"
        check = Remedy(text, command("torchdoctor", "preflight", "--probe"))
        preloads = (each.sample.env.get("LD_PRELOAD") for each in job.members if each.sample)
        preload = next(filter(None, (job.env.get("LD_PRELOAD"), *preloads)), None)
        without = [Remedy(f"run it without the preloaded {preload}")] if preload else []
        return "unknown", "It crashed, and nothing that it loaded explains that.", (*without, check)
    if main and job.is_cut_short(main):
        name = os.path.basename(main.process.program)
        return "unknown", f"No load explains it, but {name} crashed or was killed.", log
    if job.fatal_signal == signal.SIGKILL:
        reason = "That is not linkage: a job is killed so when it runs out of memory or time."
    elif job.was_stopped:
        reason = "That is not linkage: it was stopped from outside."
    elif findings and job.output is None:
        reason = "That is not linkage, unless the job's own message is about what follows."
    else:
        reason = "That is not linkage: no failed load led to it. See the job's own message."
    return "not linkage", reason, ()


def _with_ending(
    report: TraceReport, job: EndedJob, outcome: TraceOutcome, reason: str
) -> TraceReport:
    return replace(
        report,
        program=program_of(job.command),
        status=job.status if job.status >= 0 else 128 - job.status,
        signal=describe_status(job.status).partition(" (")[0] if job.status < 0 else None,
        outcome=outcome,
        reason=reason,
    )
