"""Tries wheels on the model, and chooses one of each package."""

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torchdoctor.core.findings import (
    IMPORTS_CHECK,
    Evidence,
    Finding,
    Remedy,
    Skipped,
    any_fails,
    worst_first,
)
from torchdoctor.core.names import stem
from torchdoctor.core.options import Options
from torchdoctor.core.text import command, count
from torchdoctor.diagnose.examine import Diagnosis, examine
from torchdoctor.diagnose.saved_node import on_saved_node
from torchdoctor.diagnose.selection import check_settings
from torchdoctor.diagnose.summary import summarise
from torchdoctor.features.wheels import advice, checks
from torchdoctor.installs.python.wheels.loading import REQUIREMENTS_CHECK
from torchdoctor.installs.python.wheels.placing import (
    PlacedWheel,
    Placement,
    as_if_installed,
    links_wheel_to_torch,
)
from torchdoctor.installs.python.wheels.request import WheelRequest, read_request
from torchdoctor.installs.world import World
from torchdoctor.machine.facts import SavedNode
from torchdoctor.packages.wheel_files import WheelFile
from torchdoctor.repair.advice import with_advice
from torchdoctor.results import InstallReport, WheelReport, WheelsReport, WheelVerdict

_GPU_LIBRARIES = {"libtorch_cuda", "libc10_cuda", "libcudart", "libtorch_hip", "libamdhip64"}


class _Trial(NamedTuple):
    """What is kept of one trial. Its model is dropped, so that memory does not grow with wheels."""

    wheels: tuple[WheelFile, ...]
    report: WheelsReport
    other_build: Remedy | None = None  # What to look for, where that would cure an error.
    is_for_gpus: bool = False
    awaits_any_torch: bool = False  # Nothing says which torch an installer would bring.

    @property
    def install(self) -> InstallReport:
        return self.report.installs[0]

    @property
    def fits(self) -> bool:
        return not any_fails(self.install.findings, self.report.strict)


def scan_wheels(
    world: World, paths: Sequence[str], options: Options, saved: SavedNode | None
) -> WheelsReport:
    """Judges the wheels among some paths, for the environment and the job that the others name."""
    return _Trials(read_request(world, paths, options, "scan"), options, saved).run()


class _Trials:
    """Tries the wheels that have no rival together, and then each rival with those before it."""

    def __init__(self, request: WheelRequest, options: Options, saved: SavedNode | None) -> None:
        self._request = request
        self._strict = options.strict
        self._saved = saved
        self._settings = check_settings(request.world, options, "scan")

    def run(self) -> WheelsReport:
        trials: list[_Trial] = []
        winners: list[_Trial] = []
        for groups in self._rounds():
            settled = [wheel for each in winners if each.fits for wheel in each.wheels]
            own = [self._refused(group) or self._tried(group, settled) for group in groups]
            trials += own
            winners.append(max(own, key=self._merit))
        fits = all(winner.fits for winner in winners)
        chosen = [wheel for winner in winners for wheel in winner.wheels]
        if not fits:
            closing = self._why_none(next(each for each in winners if not each.fits))
        elif any(winner.awaits_any_torch for winner in winners):
            closing = Remedy("install the torch that you mean to use, and then scan again")
        else:
            closing = advice.how_to_install(self._request, chosen)
        paths = {wheel.path for wheel in chosen} if fits and closing and closing.action else set()
        installs = (
            replace(each, wheels=tuple(replace(w, chosen=w.path in paths) for w in each.wheels))
            for each in (trial.install for trial in trials)
        )
        libraries = max(trial.report.libraries_checked for trial in trials)
        report = replace(trials[0].report, installs=tuple(installs), libraries_checked=libraries)
        return replace(report, fits=fits, advice=closing)

    def _rounds(self) -> list[list[list[WheelFile]]]:
        """Each round lists the groups of wheels among which one is chosen. Torch's comes first."""
        packages = self._request.by_package
        lone = [wheels[0] for wheels in packages.values() if not wheels[1:]]
        refused = [wheel for wheel in lone if self._refusals(wheel)]
        together = [wheel for wheel in lone if wheel not in refused]
        rivals = [[[wheel] for wheel in wheels] for wheels in packages.values() if wheels[1:]]
        first = 1 if len(packages.get("torch", ())) > 1 else 0
        middle = [*([[together]] if together else []), *([[wheel]] for wheel in refused)]
        return [*rivals[:first], *middle, *rivals[first:]]

    def _refusals(self, wheel: WheelFile) -> list[Finding]:
        found = checks.refusals(self._request, wheel)
        return [finding for finding in found if finding.rule not in self._settings.ignored]

    def _refused(self, wheels: list[WheelFile]) -> _Trial | None:
        if not (findings := self._refusals(wheels[0])):
            return None
        present = replace(self._present, findings=(), skipped=())
        words = (wheels[0].file_name, *wheels[0].requirements)
        for_torch = wheels if any("torch" in text.partition(";")[0] for text in words) else []
        diagnosis = self._with(present, findings)
        culprits = dict.fromkeys(diagnosis.findings, wheels[0])
        return self._trial(diagnosis, wheels, "refused", culprits, for_torch)

    def _tried(self, wheels: list[WheelFile], settled: list[WheelFile]) -> _Trial:
        gc.collect()  # The model of the trial before this one is full of cycles.
        placement = as_if_installed(self._request, [*settled, *wheels])
        world, diagnosis = placement.world, self._diagnosis(placement)
        own = [wheel for wheel in placement.wheels if wheel.file in wheels]
        for_torch = [wheel.file for wheel in own if links_wheel_to_torch(world, wheel)]
        lacks_torch = bool(for_torch) and not placement.install.is_torch
        is_pinned = any(need.is_exact for need in placement.needs.awaited if "torch" in need.name)
        is_open = lacks_torch and not diagnosis.errors and not is_pinned
        if is_open:
            diagnosis = self._with(diagnosis, [_no_torch(for_torch[0])])
        culprits = {f: w.file for w in own for f in diagnosis.findings if _is_of_its_build(f, w)}
        trial = self._trial(
            diagnosis, wheels, _verdict(diagnosis, lacks_torch), culprits, for_torch
        )
        files = filter(None, (world.store.find(path) for w in own for path in w.libraries))
        needed = {stem(name) for elf in files for name in elf.linkage.needed}
        return trial._replace(is_for_gpus=bool(needed & _GPU_LIBRARIES), awaits_any_torch=is_open)

    def _diagnosis(self, placement: Placement) -> Diagnosis:
        """Changes to variables are tried, but no repair of files: they are not there to repair."""
        settings, install = self._settings, placement.install
        diagnosis = with_advice(examine(placement.world, install, settings), settings, repairs=())
        if self._saved:
            diagnosis = on_saved_node(diagnosis, self._saved, settings.ignored)
        findings = (
            advice.without_repairs_in_place(finding, self._request)
            for finding in diagnosis.findings
            if not _is_about_what_is_awaited(finding, placement)
        )
        diagnosis = replace(diagnosis, findings=tuple(findings))
        added = [
            *checks.wheel_findings(self._request, placement, diagnosis),
            *checks.gpu_checks(placement, diagnosis, self._saved),
        ]
        return self._with(diagnosis, added)

    def _with(self, diagnosis: Diagnosis, results: Sequence[Finding | Skipped]) -> Diagnosis:
        root, ignored = diagnosis.install.root, self._settings.ignored
        found = (replace(r, install=root) for r in results if isinstance(r, Finding))
        findings = [*diagnosis.findings, *(f for f in found if f.rule not in ignored)]
        skipped = (r for r in results if isinstance(r, Skipped) and r.check not in ignored)
        return replace(
            diagnosis, findings=tuple(worst_first(findings)), skipped=(*diagnosis.skipped, *skipped)
        )

    def _trial(
        self,
        diagnosis: Diagnosis,
        wheels: Sequence[WheelFile],
        verdict: WheelVerdict,
        culprits: Mapping[Finding, WheelFile],
        for_torch: Sequence[WheelFile],
    ) -> _Trial:
        """Sums up a trial. Another build of its wheel would cure each finding in `culprits`."""
        request, saved = self._request, self._saved
        gpus = saved.gpus if saved else None
        report = summarise(WheelsReport, [diagnosis], self._strict, saved, gpus)
        install, findings, first = report.installs[0], [], None
        for finding, summed in zip(diagnosis.findings, install.findings, strict=True):
            remedies = summed.remedies
            if (wheel := culprits.get(finding)) and finding.severity != "note":
                torch = install if wheel in for_torch and wheel.name != "torch" else None
                other = Remedy(advice.build_to_seek(request, wheel.name, torch, saved))
                cures = [replace(each, action=None) for each in finding.remedies if each.action]
                remedies, first = (*cures, other), first or other
            findings.append(replace(summed, remedies=remedies))
        entries = []
        for wheel in wheels:
            old, version = request.packages.named(wheel.name), str(wheel.stated.version)
            replaces = old.version if old else None
            entries.append(WheelReport(wheel.path, wheel.name, version, verdict, replaces))
        install = replace(install, findings=tuple(findings), wheels=tuple(entries))
        return _Trial(tuple(wheels), replace(report, installs=(install,)), first)

    @cached_property
    def _present(self) -> Diagnosis:
        """The environment without any of the wheels."""
        return examine(self._request.world, self._request.present_install, self._settings)

    def _merit(self, trial: _Trial) -> tuple[object, ...]:
        """Among wheels that fit: no warning, the GPU if torch has one, and then pip's own order."""
        findings, stated = trial.install.findings, trial.wheels[0].stated
        warnings = sum(finding.severity == "warning" for finding in findings)
        torch, saved = self._request.torch, self._saved
        wants_gpus = bool(torch and (torch.cuda or torch.rocm))
        if trial.wheels[0].name == "torch":
            wants_gpus = bool(checks.gpus_of(saved)) if saved else wants_gpus or not torch
        cuda = (trial.install.cuda or "").replace(".", "")
        return (
            trial.fits,
            trial.install.wheels[0].verdict != "refused",
            -warnings,
            trial.is_for_gpus == wants_gpus,
            stated.version.epoch,
            stated.version.release,
            bool(cuda) and f"cu{cuda}" in (stated.version.local or ""),
            stated.version,
            -(self._request.target.rank(stated.tags) or 0),
            stated.build,
        )

    def _why_none(self, best: _Trial) -> Remedy | None:
        """Says what to do where a package has no wheel that fits. `best` came nearest."""
        request, name = self._request, best.wheels[0].name
        is_torch_kept = request.torch is not None and "torch" not in request.by_package
        if best.install.loads[0].torch_fails and is_torch_kept and self._present.errors:
            arguments = (*self._present.install.arguments, *self._settings.options)
            text = "torch does not load here even without a new wheel, so start with that"
            return Remedy(text, command("torchdoctor", "scan", *arguments))
        rivals = request.by_package[name]
        start = f"none of the {count(len(rivals), 'wheel')} of {name} fits" if rivals[1:] else ""
        text = ": ".join(filter(None, [start, best.other_build.text if best.other_build else ""]))
        return Remedy(text) if text else None


def _is_of_its_build(finding: Finding, wheel: PlacedWheel) -> bool:
    files = (wheel.file.path, *wheel.libraries)
    is_its_own = finding.subject == wheel.file.name or os.path.normpath(finding.object) in files
    return is_its_own and finding.rule in advice.CURED_BY_ANOTHER_BUILD


def _verdict(diagnosis: Diagnosis, lacks_torch: bool) -> WheelVerdict:
    if diagnosis.errors:
        return "fails"
    (simulation,) = diagnosis.simulations
    if lacks_torch or simulation.process is None:
        return "not checked"
    gaps = {item.check for item in diagnosis.skipped} & {REQUIREMENTS_CHECK, IMPORTS_CHECK}
    return "may load" if gaps or simulation.may_fail or simulation.failing_roles else "loads"


def _is_about_what_is_awaited(finding: Finding, placement: Placement) -> bool:
    awaited = {need.name for need in placement.needs.awaited}
    return finding.rule == "package-conflict" and finding.subject in awaited


def _no_torch(wheel: WheelFile) -> Finding:
    return Finding(
        "missing-package",
        "warning",
        wheel.path,
        "torch",
        f"{wheel.name} was built against some torch, and this environment has none",
        (Evidence("outcome", "an installer would bring the newest, which it may not match"),),
    )
