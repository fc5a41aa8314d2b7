"""Judges a job: the installs that it will load, on the node that it is on."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchdoctor.checks import elsewhere
from torchdoctor.checks.examine import Diagnosis, Inquiry, examine
from torchdoctor.checks.extension_policy import for_job, spare_steps
from torchdoctor.checks.node.cpu import after_trial
from torchdoctor.checks.node.examine import check_node
from torchdoctor.checks.node.probe import DISAGREEMENT, probe
from torchdoctor.checks.survey import check_rule_names
from torchdoctor.core.findings import Evidence, Finding, Skipped, worst_first
from torchdoctor.core.values import frozen
from torchdoctor.evidence.gpu.driver import ask_driver
from torchdoctor.installs import arguments, discover
from torchdoctor.installs.command import Launch, Unknown, follow
from torchdoctor.installs.model import Install, World
from torchdoctor.node.gpus import Demand, GpuFacts, needed_gpus
from torchdoctor.node.job import Job
from torchdoctor.node.saved import SavedNode

_ALSO_IN_SCAN = ("driver-stub", "unlinked-backend")
_NAME_IT = "to check an install anyway, give its path"


@frozen
class Judgement:
    diagnoses: tuple[Diagnosis, ...] = ()
    gpus: GpuFacts | None = None
    unchecked: tuple[str, ...] = ()  # why the job may still fail, if there is no error


@dataclass
class _Subject:
    """One install, and what has been learnt of it so far."""

    diagnosis: Diagnosis
    inquiry: Inquiry
    doubt: str | None
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def judgements(
    world: World,
    inquiry: Inquiry,
    paths: Sequence[str],
    job: Job,
    saved: SavedNode | None,
    advise: Callable[[Diagnosis, Inquiry], Diagnosis],
) -> Iterator[Judgement]:
    """Each is fuller than the last, so that an error that is known survives a time limit."""
    deadline = time.monotonic() + job.seconds
    check_rule_names(world, inquiry)
    subjects = _subjects(world, inquiry, paths, job)
    if isinstance(subjects, Unknown):
        yield Judgement(unchecked=(subjects.reason,))
        return
    unchecked = [subject.doubt for subject in subjects if subject.doubt]
    certain = [subject for subject in subjects if not subject.doubt]
    gpus = None

    def so_far(*pending: str) -> Judgement:
        diagnoses = tuple(_judged(subject, job, saved) for subject in subjects)
        gaps = [s.reason for d in diagnoses for s in d.skipped if s.check == elsewhere.UNDECIDED]
        return Judgement(diagnoses, gpus, tuple(dict.fromkeys([*unchecked, *gaps, *pending])))

    for subject in certain:
        yield so_far("the checks of the node did not finish")
        diagnosis, demand = subject.diagnosis, _demand(job, subject.diagnosis.install, saved)
        session = next(iter(diagnosis.sessions), None)
        needs_gpu = needed_gpus(demand, {} if saved else world.env) > 0
        if saved:
            gpus = saved.gpus
        elif needs_gpu or demand.gpus is None:  # a job that wants none does not wait for a driver
            gpus = ask_driver(diagnosis.world, session, deadline - time.monotonic())
        subject.findings, subject.skipped = check_node(
            diagnosis, demand, gpus or GpuFacts(), is_this_node=saved is None
        )
        if needs_gpu or (gpus and gpus.timed_out):
            unchecked += (s.reason for s in subject.skipped if s.check == "gpu-unavailable")
        if job.probe:
            yield so_far("the trial load did not finish")
            found, gave_up = probe(diagnosis, needs_gpu, deadline - time.monotonic())
            if not gave_up:
                subject.findings = list(map(after_trial, subject.findings))
            subject.findings += found
            subject.skipped += gave_up
            unchecked += (item.reason for item in gave_up)
    yield so_far()
    if any(finding.severity != "note" for s in subjects for finding in s.diagnosis.findings):
        for subject in subjects:  # last, as trying repairs on the model can take seconds
            subject.diagnosis = advise(subject.diagnosis, subject.inquiry)
        yield so_far()


def _subjects(
    world: World, inquiry: Inquiry, paths: Sequence[str], job: Job
) -> list[_Subject] | Unknown:
    launch = follow(world, job.command, job.is_one_of_many) if job.command else None
    if paths:
        named = [arguments.resolve(world, path, "preflight") for path in paths]
        if empty := [path for path in named if not discover.at_path(world, path)]:
            return Unknown(f"no torch install was found in {empty[0]}")
        installs = arguments.installs_named(world, named, "preflight")
        return [_subject(world, inquiry, install, launch) for install in installs]
    if launch is None:
        found = [_subject(world, inquiry, i, None) for i in discover.without_paths(world)]
        return found or Unknown(f"no torch install was found; {_NAME_IT}")
    if isinstance(launch, Unknown):
        return Unknown(f"{launch.reason}; {_NAME_IT}")
    if launch.install is None:
        reason = f"no torch install was found for {launch.host.label} ({launch.host.path})"
        return Unknown(launch.doubt or reason)
    subject = _subject(world, inquiry, launch.install, launch)
    if launch.install.kind == "plain" and not subject.diagnosis.errors:
        reason = f"{job.command[0]} is not linked to torch, and could start anything"
        return Unknown(f"{reason}; {_NAME_IT}")
    subject.doubt = subject.doubt or launch.doubt
    return [subject]


def _subject(
    world: World, inquiry: Inquiry, install: Install, launch: Launch | Unknown | None
) -> _Subject:
    if isinstance(launch, Launch) and _loads(launch, install):
        world = launch.world
        if inquiry.hosting.host is None and launch.host.kind != "other":
            inquiry = replace(inquiry, hosting=replace(inquiry.hosting, host=launch.host.path))
    diagnosis = examine(world, install, inquiry)
    doubts = [session.host.doubt for session in diagnosis.sessions if session.host]
    if not diagnosis.errors and not any(session.process for session in diagnosis.sessions):
        doubts += [item.reason for item in diagnosis.skipped]
    return _Subject(diagnosis, inquiry, next(filter(None, doubts), None))


def _loads(launch: Launch, install: Install) -> bool:
    if (launch.host.kind, install.kind) == ("r", "r-torch"):
        return True
    return launch.install is not None and launch.world.view.same(launch.install.root, install.root)


def _demand(job: Job, install: Install, saved: SavedNode | None) -> Demand:
    """Before there is an allocation to go by, checking against a GPU node implies a GPU."""
    is_implied = saved and install.cuda and (saved.gpus.devices or saved.gpus.installed)
    return replace(job.demand, gpus=1) if is_implied and job.demand.gpus is None else job.demand


def _judged(subject: _Subject, job: Job, saved: SavedNode | None) -> Diagnosis:
    diagnosis, ignored = for_job(subject.diagnosis, job.required), subject.inquiry.ignored
    if saved:
        spare = [step for s in diagnosis.sessions for step in spare_steps(s, job.required)]
        diagnosis = elsewhere.on_saved_node(diagnosis, saved, ignored, spare)
    findings = [own for own in diagnosis.findings if not _is_superseded(own, subject.findings)]
    if not job.required and any(found.subject == DISAGREEMENT for found in subject.findings):
        findings = [_softened(own, "the trial load worked all the same") for own in findings]
    findings += (replace(found, install=diagnosis.install.root) for found in subject.findings)
    if subject.doubt:
        remark = "an error, if the job loads this install in this program"
        findings = [_softened(finding, remark) for finding in findings]
    return replace(
        diagnosis,
        findings=tuple(found for found in worst_first(findings) if found.rule not in ignored),
        skipped=tuple(dict.fromkeys([*diagnosis.skipped, *subject.skipped])),
    )


def _is_superseded(own: Finding, by_node_checks: list[Finding]) -> bool:
    return own.rule in _ALSO_IN_SCAN and any(
        other.rule == own.rule and (other.severity == "error" or own.severity != "error")
        for other in by_node_checks
    )


def _softened(finding: Finding, remark: str) -> Finding:
    if finding.severity != "error":
        return finding
    evidence = (*finding.evidence, Evidence("outcome", remark))
    return replace(finding, severity="warning", evidence=evidence)
