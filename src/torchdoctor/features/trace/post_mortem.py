"""Examines one traced process, and rates each finding by the evidence that it ended the job."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity, worst_first
from torchdoctor.core.names import matches_any, without_hash
from torchdoctor.core.text import command
from torchdoctor.diagnose.case import Case
from torchdoctor.diagnose.checks.clashes import any_clashes
from torchdoctor.diagnose.examine import Diagnosis, examine
from torchdoctor.features.trace import rescan
from torchdoctor.features.trace.blame import Suspect
from torchdoctor.features.trace.ended import EndedJob, Member
from torchdoctor.features.trace.last_words import (
    as_evidence,
    last_words,
    line_naming,
    line_with_symptom,
)
from torchdoctor.features.trace.reader import TracedCall
from torchdoctor.features.trace.rebuild import Rebuilt
from torchdoctor.features.trace.rescan import Arguments, Rescan
from torchdoctor.installs.job import Job
from torchdoctor.installs.world import World
from torchdoctor.repair.advice import with_advice
from torchdoctor.repair.automatic import plan_repairs
from torchdoctor.repair.plan import Plan
from torchdoctor.repair.reordering import better_order, with_remedy
from torchdoctor.rulebook.formats import LateLoad

_NOT_THE_LOADERS = (
    *("incomplete-install", "missing-package", "package-conflict"),
    *("numpy-mismatch", "shadowed-install", "wrong-host"),
)


class PostMortem:
    """A post-mortem looks into one process of a job that has failed."""

    def __init__(
        self, own: World, job: EndedJob, member: Member, rebuilt: Rebuilt, suspect: Suspect | None
    ) -> None:
        self._own, self._job, self._member = own, job, member
        self._rebuilt, self._suspect = rebuilt, suspect
        self._call = suspect.call if suspect else None

    def diagnosis(self) -> Diagnosis:
        """Gives the findings that bear on the failure, with remedies that outlast the trace."""
        found = self._examined(rescan.nearest_arguments(self._own, self._rebuilt, self._call))
        relevant = [f for f in found.findings if self._explains(f) or self._in_background(f)]
        source = rescan.scan_of_source(self._own, self._job, self._member, self._rebuilt)
        found = self._advised(found, relevant, source) if relevant else found
        others = (f for f in found.findings if not self._explains(f))
        findings = self._of_suspect(found, source)
        findings += filter(None, (self._in_background(each, source) for each in others))
        if all(each.severity == "note" for each in findings) and not self._job.was_stopped:
            scan = source or rescan.scan_of_install(self._own, self._rebuilt)
            findings += self._before_any_load(scan)
        # A clash can also be why a library's start-up code crashed.
        is_explained = any(f.severity == "error" and f.rule != "load-failed" for f in findings)
        if self._has_crashed and not is_explained:
            findings += self._clashes(found)
        return replace(found, findings=tuple(worst_first(findings)))

    def _examined(self, typed: Arguments) -> Diagnosis:
        """Runs the checks on the recorded calls. Their commands are spelled with `typed`."""
        name = os.path.basename(self._member.process.program)
        install = replace(self._rebuilt.install, job=Job(name, typed.paths, typed.options))
        return examine(self._rebuilt.world, install, self._rebuilt.settings)

    def _explains(self, finding: Finding) -> bool:
        """Tells whether a finding is the model's account of the suspect.

        A scan only notes a driver that is absent, so the subject counts as well as the severity.
        """
        call = self._call
        is_about_it = call is not None and call.is_wanting and finding.subject == call.wanted
        return self._rebuilt.explains_failure and (finding.severity == "error" or is_about_it)

    def _of_suspect(self, found: Diagnosis, source: Rescan | None) -> list[Finding]:
        if self._suspect is None:
            return []
        own = replace(seen_in_trace(self._suspect), install=found.install.root)
        level, reason = self._rating(self._suspect, source)
        findings = list(filter(self._explains, found.findings)) or [own]
        return [weighed(self._with_setting(each), level, reason) for each in findings]

    def _advised(
        self, found: Diagnosis, relevant: list[Finding], source: Rescan | None
    ) -> Diagnosis:
        """Tries on the traced calls the repairs that a `fix` without the trace would make."""
        settings, advised = self._rebuilt.settings, None
        of_source = [source] if source and rescan.reproduces(source, relevant) else []
        others = rescan.reproductions(self._own, self._rebuilt, self._call, relevant)
        for scan in chain(of_source, others):
            plan = plan_repairs(Plan.following(scan.diagnosis, scan.settings))
            repairs = [((found.install.root, *key[1:]), each) for key, each in plan.repairs]
            advised = with_advice(self._examined(scan.arguments), settings, repairs)
            is_cured = any(r.automatic for finding in advised.findings for r in finding.remedies)
            if is_cured or plan.read_only_folder or not any(each.cures for each in relevant):
                break
        advised = advised or with_advice(found, settings, repairs=())
        order = better_order(source.diagnosis, source.settings) if source and of_source else None
        return replace(advised, findings=tuple(with_remedy(f, order) for f in advised.findings))

    def _rating(self, suspect: Suspect, source: Rescan | None) -> tuple[Severity, str]:
        if suspect.strength != "last":
            return "error" if suspect.strength == "named" else "note", suspect.reason
        call = suspect.call
        is_handled = source and call and _is_handled(source, self._rebuilt.world, call.name)
        if is_handled:
            return "note", "the job's own code catches that failure"
        if call is None or call is self._member.process.startup or is_handled is False:
            return "error", suspect.reason
        if call.is_wanting and self._own.rules.library(call.wanted).driver:
            return "note", "packages look for the driver on any node, and go on without it"
        if not suspect.is_probe:
            return "error", suspect.reason
        caller = without_hash(os.path.basename(call.caller))
        is_known = any(matches_any(caller, [e.caller]) for e in self._own.rules.entries(LateLoad))
        return "error" if is_known else "warning", suspect.reason

    def _in_background(self, finding: Finding, source: Rescan | None = None) -> Finding | None:
        """Rates what is amiss in a process although the calls that it concerns succeeded."""
        job, suspect, process = self._job, self._suspect, self._member.process
        if suspect and suspect.strength != "survived" and self._rebuilt.explains_failure:
            return None
        rule = self._own.rules.rule(finding.rule)
        if line := line_with_symptom(last_words(job.output), rule):
            return weighed(finding, "error", as_evidence(line))
        if finding.rule == "stale-lock":
            return self._of_lock(finding, source)
        if finding.rule == "driver-not-linkable" and job.output is None and not job.was_stopped:
            has_triton = any("/triton/" in call.name for call in self._rebuilt.loaded)
            return weighed(finding, "warning", "the job had loaded Triton") if has_triton else None
        if finding.severity == "note":
            return None
        missed = {os.path.basename(call.name) for call in process.calls if call.state == "failed"}
        if finding.subject in missed and not job.was_stopped:
            return weighed(finding, "error", f"the job asked for {finding.subject} in vain")
        if self._has_crashed:
            is_sure = finding.rule == "symbol-clash" or finding.severity == "error"
            return weighed(
                finding, "error" if is_sure and job.has_crashed else "warning", self._crash
            )
        is_last = any(finding.object in call.mapped for call in self._rebuilt.loaded[-1:])
        if finding.severity == "error" and is_last and not job.was_stopped:
            return weighed(finding, "error", "it was the last thing that the job loaded")
        return weighed(finding, "note", "nothing ties it to the job's failure")

    @property
    def _has_crashed(self) -> bool:
        job, member = self._job, self._member
        return not member.process.has_exited and (job.has_crashed or job.is_cut_short(member))

    @property
    def _crash(self) -> str:
        return "the job crashed" if self._job.has_crashed else "its process ended without exiting"

    def _of_lock(self, finding: Finding, source: Rescan | None) -> Finding | None:
        """A job that had to be stopped may have waited for a lock, or else have left it behind."""
        try:
            is_older = os.stat(finding.object).st_mtime < self._member.file.first_seen
        except OSError:
            return None
        if not self._job.was_stopped:
            return None
        if not is_older:
            return weighed(finding, "note", "the job was stopped while it built this")
        is_used = source is not None and rescan.reproduces(source, [finding])
        reason = "the lock is older than the job, which had to be stopped"
        return weighed(finding, "error" if is_used else "warning", reason)

    def _before_any_load(self, scan: Rescan | None) -> Iterator[Finding]:
        """Takes from a scan the errors that stop a job without a failed call of the loader."""
        words = last_words(self._job.output)
        for finding in scan.diagnosis.errors if scan else ():
            if finding.rule in _NOT_THE_LOADERS:
                own = replace(finding, install=self._rebuilt.install.root)
                line = line_with_symptom(words, self._own.rules.rule(finding.rule))
                if line := line or line_naming(words, [finding.subject]):
                    yield weighed(own, "error", as_evidence(line))
                elif self._job.output is None:
                    yield weighed(own, "warning", "a scan of the job finds this")

    def _clashes(self, found: Diagnosis) -> list[Finding]:
        """Looks for takeovers that no table knows, where a crash has no other explanation."""
        clashes = (each for s in found.simulations for each in any_clashes(Case(s)))
        rooted = (replace(each, install=found.install.root) for each in clashes)
        return [weighed(each, "warning", self._crash) for each in rooted]

    def _with_setting(self, finding: Finding) -> Finding:
        """Points out a loader's variable that is not what the job was started with."""
        env = self._rebuilt.world.env
        names = ("LD_LIBRARY_PATH", "LD_PRELOAD")
        changed = [name for name in names if env.get(name, "") != self._job.env.get(name, "")]
        lines = (Evidence("job sets", f"{name}={env.get(name, '')}") for name in changed)
        return replace(finding, evidence=(*finding.evidence, *lines))


def weighed(finding: Finding, level: Severity, reason: str) -> Finding:
    """Gives a finding its severity in a trace, and the reason as its first evidence."""
    label = {"error": "blamed", "warning": "suspect", "note": "excused"}[level]
    # What a scan had to leave open, the run has decided.
    rest = (line for line in finding.evidence if line.label != "only if" or level == "note")
    return replace(finding, severity=level, evidence=(Evidence(label, reason), *rest))


def seen_in_trace(suspect: Suspect) -> Finding:
    """Words a failure from the trace alone, where the model has no explanation of it."""
    process, call = suspect.member.process, suspect.call
    if call is None:
        assert process.undefined
        path, symbol = process.undefined
        text = "use the release of it that the job's code was written for. To see what it defines"
        remedy = Remedy(text, command("nm", "-D", "--defined-only", path))
        message = f"the job looks up {symbol} in {os.path.basename(path)}, which does not have it"
        return Finding("undefined-symbol", "error", path, symbol, message, (), (remedy,))
    path = call.at_work or (call.mapped or [call.name])[-1]
    name = os.path.basename(path)
    if call.state == "starting":
        message = f"{name} loaded, and its start-up code ended the process"
        text = "see whether it does so by itself, or only beside the job's other libraries"
        remedy = Remedy(text, command("env", f"LD_PRELOAD={path}", "true"))
        evidence = (Evidence("file", path),)
        return Finding("load-failed", "error", path, name, message, evidence, (remedy,))
    rule, subject = ("missing-library", call.wanted) if call.is_wanting else ("load-failed", name)
    line = command("ls", "-lL", "--", *call.mapped[-2:]) if call.mapped else None
    remedy = Remedy("see whether the files have changed, or differ on this node", line)
    message = f"{os.path.basename(call.name)} did not load"
    return Finding(rule, "error", path, subject, message, tuple(_as_written(call)), (remedy,))


def _as_written(call: TracedCall) -> Iterator[Evidence]:
    if call.caller:
        yield Evidence("for", call.caller)
    if call.complaint:
        yield Evidence("seen as", call.complaint)
    elif call.is_wanting:
        yield Evidence("stopped", f"in the search for {call.wanted}")
    elif call.at_work:
        yield Evidence("stopped", f"while it relocated {call.at_work}")
    yield Evidence("model", "it cannot reproduce this failure, so the trace is believed")


def _is_handled(source: Rescan, world: World, name: str) -> bool | None:
    """Tells whether the job's source guards a call, or gives None if it does not show."""
    answers = {
        call.occasion.certainty == "possible"
        for simulation in source.diagnosis.simulations
        for call in simulation.calls
        if call.occasion.chain and not call.occasion.is_undecided
        for request in call.load.requests
        if request.name == name or ("/" in name and world.view.same(request.name, name))
    }
    return all(answers) if answers else None
