"""Checks the installs that a walk has found, each as its owner would meet it."""

import gc
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.findings import LOADING_CHECK, Finding, Remedy, Skipped, worst_first
from torchdoctor.core.text import command, count
from torchdoctor.core.values import frozen
from torchdoctor.diagnose.examine import CheckSettings, Diagnosis, examine
from torchdoctor.diagnose.merging import merged
from torchdoctor.diagnose.summary import plain_finding
from torchdoctor.features.audit.disk import Whereabouts
from torchdoctor.features.audit.modules import WithModules, has_doubtful_host, with_modules
from torchdoctor.features.audit.owners import Owner
from torchdoctor.features.audit.result import AuditedInstall, Build, Status
from torchdoctor.features.audit.site import Terms, Visitor
from torchdoctor.features.audit.workers import Failure, Pool
from torchdoctor.installs.model import Install
from torchdoctor.installs.places import lost_package, purged_installs, torches_in
from torchdoctor.installs.world import World
from torchdoctor.repair.advice import with_advice

# The report of one forged install must not crowd out those of all the others.
_MOST_FINDINGS, _MOST_CHARACTERS = 50, 1 << 18
_CHECKS_BETWEEN_FULL_COLLECTIONS = 8


@frozen
class Found:
    """An install that is yet to be checked."""

    install: AuditedInstall
    owner: Owner
    identity: tuple[int, ...]  # It is the same for each way to one place, on one node.
    real_root: str
    family: tuple[int, ...]  # It is the same for installs whose libraries are hard links.


def found_in(visitor: Visitor, place: str, owner: Owner) -> Iterator[Found]:
    """Recognises the installs of one place."""
    world = visitor.world(place, owner)
    view = world.view
    for number, install in enumerate(_installs(world, place)):
        kind = install.kind
        build = Build(
            kind.name, kind.label, install.version, install.libtorch, install.cuda, install.rocm
        )
        # Each project that links to a package in renv's cache has other packages around it.
        folder = view.stat(os.path.dirname(place) if view.is_link(place) else place).entry
        main = view.find(install.main)
        yield Found(
            AuditedInstall(install.root, place, owner.name, build, owner.home),
            owner,
            (folder.device, folder.inode, number),
            view.real(install.root),
            (main.entry.device, main.entry.inode) if main else (),
        )
    visitor.shelf.make_room(is_alike=False)


def in_order(found: Sequence[Found]) -> list[Found]:
    """Puts side by side the installs that share their files, which are then parsed once."""
    return sorted(found, key=lambda each: (each.family, each.install.path))


def check_all(
    found: Sequence[Found], terms: Terms, hung_mounts: list[str]
) -> Iterator[tuple[int, AuditedInstall]]:
    """Yields the outcome for each install as it comes, with the install's place in `found`."""
    pool = Pool(partial(_Checker, terms), terms.jobs, terms.seconds, hung_mounts)
    for (number, each), outcome in pool.answers(list(enumerate(found))[::-1]):
        yield number, unchecked(each, outcome.reason) if isinstance(outcome, Failure) else outcome


def unchecked(found: Found, reason: str) -> AuditedInstall:
    """Gives the outcome for an install whose check was not finished."""
    return replace(found.install, skipped=(Skipped(LOADING_CHECK, reason),))


class _Checker:
    """Checks one install after another, in a worker."""

    def __init__(self, terms: Terms, whereabouts: Whereabouts) -> None:
        self._terms, self._settings = terms, terms.settings
        self._visitor = Visitor(terms, whereabouts)
        self._checks = itertools.count(1)
        self._family: tuple[int, ...] | None = None

    def __call__(self, task: tuple[int, Found]) -> AuditedInstall:
        _, found = task
        self._visitor.shelf.make_room(is_alike=found.family == self._family)
        self._family = found.family or None
        # The last install's model is full of cycles. Older garbage is small, and slow to find.
        gc.collect(1 if next(self._checks) % _CHECKS_BETWEEN_FULL_COLLECTIONS else 2)
        world = self._visitor.world(found.install.path, found.owner)
        lost = lost_package(world.view, found.install.path)
        if lost and lost.rule not in self._terms.ignored:
            return replace(found.install, status="fails", findings=(lost,))
        installs = _installs(world, found.install.path)
        install = next((each for each in installs if each.root == found.install.root), None)
        if install is None:
            raise TorchDoctorError(f"it is no longer there, as seen from {world.system.node.name}")
        return _within_limits(self._judged(found.install, world, install))

    def _judged(self, entry: AuditedInstall, world: World, install: Install) -> AuditedInstall:
        def in_world(world: World) -> Diagnosis:
            return examine(world, install, self._settings)

        here = with_modules(world, in_world)
        if saved := self._terms.saved:
            from torchdoctor.diagnose.node_findings import for_work_on

            node = replace(saved.node, user=world.system.node.user, group=world.system.node.group)
            there = replace(here.diagnosis.world, system=replace(world.system, node=node))
            entry = replace(entry, works_here=not here.diagnosis.errors)
            # No trial checks the node again, so a repair tried later would seem to cure its errors.
            diagnosis = for_work_on(self._advised(in_world(there)), saved, self._terms.ignored)
        else:
            diagnosis = self._advised(here.diagnosis)
        hosts = (each.host for each in diagnosis.simulations)
        findings = worst_first(here.findings(merged(diagnosis.findings)))
        return replace(
            entry,
            status=_status(diagnosis, here),
            host=next((host.path for host in hosts if host), None),
            modules=here.names,
            findings=tuple(map(plain_finding, findings)),
            skipped=diagnosis.skipped,
        )

    def _advised(self, diagnosis: Diagnosis) -> Diagnosis:
        return with_advice(_sparing_trials(diagnosis, self._settings), self._settings)


def _installs(world: World, place: str) -> list[Install]:
    """Lists each install once, although an environment's lib64 leads to its lib again."""
    firsts: dict[str, Install] = {}
    for install in torches_in(world, place) or purged_installs(world, place):
        firsts.setdefault(world.view.real(install.root), install)
    return list(firsts.values())


def _sparing_trials(diagnosis: Diagnosis, settings: CheckSettings) -> Diagnosis:
    """Tries no repair for a mere warning that the owner can avoid without any command.

    A trial takes as long as the check itself, and many a healthy conda environment has such a
    warning, about the order of imports.
    """
    if diagnosis.errors:
        return diagnosis
    line = command("torchdoctor", "scan", *diagnosis.install.arguments, *settings.options)
    later = Remedy("see whether a repair would cure it for good", line)
    findings = (
        replace(f, remedies=(f.remedies[0], later), cures=(), wanted=())
        if f.cures and f.severity == "warning" and f.remedies and not f.remedies[0].command
        else f
        for f in diagnosis.findings
    )
    return replace(diagnosis, findings=tuple(findings))


def _status(diagnosis: Diagnosis, here: WithModules) -> Status:
    if diagnosis.errors:
        return "fails"
    if not any(simulation.process for simulation in diagnosis.simulations):
        return "not checked"
    if here.cured:
        return "needs module"
    is_unsure = any(item.check == LOADING_CHECK for item in diagnosis.skipped)
    return "in doubt" if is_unsure or has_doubtful_host(diagnosis) else "loads"


def _within_limits(install: AuditedInstall) -> AuditedInstall:
    kept: list[Finding] = []
    room = _MOST_CHARACTERS
    for finding in install.findings[:_MOST_FINDINGS]:
        texts = [finding.message, finding.subject, *(text for _, text in finding.evidence)]
        texts += (f"{remedy.text}{remedy.command}" for remedy in finding.remedies)
        room -= sum(map(len, texts))
        if kept and room < 0:
            break
        kept.append(finding)
    if left_out := len(install.findings) - len(kept):
        reason = f"{count(left_out, 'more finding')} left out; `torchdoctor scan` shows all"
        skipped = (*install.skipped, Skipped("findings", reason))
        return replace(install, findings=tuple(kept), skipped=skipped)
    return install
