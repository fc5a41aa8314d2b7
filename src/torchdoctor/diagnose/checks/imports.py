"""Checks for imports that fail before a library is opened, and for pins that break nothing."""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from os.path import basename

from torchdoctor.core.actions import Drop, InTurn, entries_of
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.text import command, count, listing
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case
from torchdoctor.diagnose.occasions import on_occasion, remoteness
from torchdoctor.installs.python.interpreter import built_for
from torchdoctor.installs.sequence import FailedImport
from torchdoctor.packages.environment import UnmetPin
from torchdoctor.packages.records import Records

_MAX_FOLDERS = 6


def failed_imports(case: Case) -> Iterator[Finding]:
    """Reports each module that is absent, lost, unreadable, too old, or for another Python."""
    simulation = case.simulation
    if not simulation.failed_imports and case.install.job and case.install.job.has_program:
        return
    records = Records(case.view, simulation.packages)
    found: dict[tuple[str, str], Finding] = {}
    for failure in sorted(simulation.failed_imports, key=lambda each: remoteness(each.occasion)):
        finding = on_occasion(_WRITERS[failure.cause](case, records, failure), failure.occasion)
        # One command puts back all the files of a package, so it is said once.
        found.setdefault((finding.rule, finding.remedies[0].command or finding.subject), finding)
    yield from found.values()
    yield from _harmless_pins(case, {finding.subject for finding in found.values()})


def _absent(case: Case, records: Records, failure: FailedImport) -> Finding:
    installers, name = case.simulation.installers, failure.module
    pin = records.pin_for(failure.importer, name) if failure.importer else None
    if pin and pin.installed:
        return _too_old(case, records, failure)
    evidence = [Evidence("searched", listing(failure.folders, _MAX_FOLDERS))]
    if pin and pin.holder.name == "torch":
        remedy = _for_torch(case, pin)
    elif pin:
        action = installers.install(pin.wanted, beside=pin.holder)
        remedy = Remedy(f"install it for {pin.holder.name}", action=action)
    elif "." in name:
        remedy = Remedy("correct its name, or install a release of its package that has it")
    elif name in sys.stdlib_module_names:
        remedy = Remedy("use a Python that has it; one that lacked a library when built may not")
    elif name == "torch":
        remedy = Remedy(
            "activate the job's environment, or install it", action=installers.install(name)
        )
    else:
        # A module's name need not be its package's, and a stranger may own a package of that name.
        remedy = Remedy("activate the job's environment, or install the package that provides it")
    python = case.simulation.host.path if case.simulation.host else "Python"
    message = f"{_importer(failure)} imports {name}, which {python} does not find"
    subject = pin.name if pin else name
    place = failure.importer or case.install.root
    return Finding("missing-package", "error", place, subject, message, tuple(evidence), (remedy,))


def _for_torch(case: Case, pin: UnmetPin) -> Remedy:
    """Installs all that torch lacks at once, since the next import would stop at the next one."""
    packages = case.simulation.packages
    if wording.absent_wheels_that_fail(case):
        return wording.completion(case)
    # Its NVIDIA wheels may have been left out on purpose, for a CUDA that the site supplies.
    absent = (each.wanted for each in packages.unmet_pins_of(pin.holder) if not each.installed)
    wanted = dict.fromkeys([pin.wanted, *absent])
    action = case.simulation.installers.install(*sorted(wanted), beside=pin.holder)
    return Remedy("install what torch requires", action=action)


def _too_old(case: Case, records: Records, failure: FailedImport) -> Finding:
    pin = records.pin_for(failure.importer, failure.module)
    assert pin is not None
    assert pin.installed is not None
    what = f"{failure.lacked} from {failure.module}" if failure.lacked else failure.module
    return Finding(
        "package-conflict",
        "error",
        pin.installed.folder,
        pin.name,
        f"{pin.holder.name} needs {pin.wanted}, and {pin.installed.version} is installed",
        (Evidence("lacks", f"{what}, which {_importer(failure)} imports"),),
        wording.version_remedies(case, "install that version", pin.wanted, pin.installed),
    )


def _lost(case: Case, records: Records, failure: FailedImport) -> Finding:
    owner = records.owner(failure.path)
    name = owner.name if owner else records.conda_owner(failure.path) or "its package"
    lost = records.lost_modules(owner) if owner else []
    evidence = [Evidence("missing", failure.path)]
    if len(lost) > 1:
        evidence.append(Evidence("also", f"{count(len(lost) - 1, 'more module')} of {name}"))
    evidence.append(Evidence("likely", "a scratch purge, or an install that was cut short"))
    return Finding(
        "incomplete-install" if name == "torch" else "package-conflict",
        "error",
        failure.path,
        basename(failure.path),
        f"{name} installed the module {failure.module}, which is gone",
        tuple(evidence),
        (_reinstall(case, records, failure.path),),
    )


def _other_python(case: Case, records: Records, failure: FailedImport) -> Finding:
    host, version = case.simulation.host, built_for(failure.path)
    assert host is not None
    top = failure.module.partition(".")[0]
    is_other_release = version and version != host.version
    made_for = f"Python {version}" if is_other_release else "another kind of machine or Python"
    entries = entries_of(case.world.env, "PYTHONPATH")
    imposed = tuple(e for e in entries if e and case.view.contains(e, failure.path))
    if not imposed:
        remedies: tuple[Remedy, ...] = (_reinstall(case, records, failure.path),)
    else:
        # That folder may serve another Python, so nothing is installed into it.
        drop, owner = Drop("PYTHONPATH", imposed), records.owner(failure.path)
        text = wording.OFF_PYTHONPATH
        remedies = (Remedy(text, action=drop),)
        if owner:
            both = InTurn((drop, case.simulation.installers.install(owner.name)))
            remedies += (Remedy(f"{text}, and install it for this Python", action=both),)
    return Finding(
        "wrong-host",
        "error",
        failure.path,
        top,
        f"this {top} was built for {made_for}, and {host.label} cannot import it",
        (Evidence("file", failure.path), *(Evidence("entry", each) for each in imposed)),
        remedies,
    )


def _unreadable(case: Case, records: Records, failure: FailedImport) -> Finding:
    path, message = failure.path, f"this user may not read the module {failure.module}"
    return wording.unusable_file(path, message, wording.unreadable_remedy(case, path))


def _shadowed(case: Case, records: Records, failure: FailedImport) -> Finding:
    path = os.path.dirname(failure.path) if failure.path.endswith("__init__.py") else failure.path
    folder, name = os.path.split(path)
    remedy = Remedy("give it another name", command("mv", "-n", path, f"{folder}/my_{name}"))
    message = f"`import torch` finds {path}, which is not PyTorch"
    return Finding("shadowed-install", "error", path, "torch", message, (), (remedy,))


def _stated(case: Case, records: Records, failure: FailedImport) -> Finding:
    assert failure.finding is not None
    return failure.finding


def _reinstall(case: Case, records: Records, path: str) -> Remedy:
    """Reinstalls a file's package with the installer that put it there."""
    installers, owner = case.simulation.installers, records.owner(path)
    if owner:
        return Remedy("reinstall it", action=installers.reinstall(owner, path))
    if by_conda := installers.reinstall_file(path):
        return Remedy("reinstall it", action=by_conda[1])
    return Remedy("build or install it again, with this Python")


def _importer(failure: FailedImport) -> str:
    return failure.occasion.chain[-1] if failure.occasion.chain else "the job"


def _harmless_pins(case: Case, reported: Collection[str]) -> Iterator[Finding]:
    """Notes the requirements of torch that are unmet, although its import does without them."""
    packages, host = case.simulation.packages, case.simulation.host
    torch = packages.named("torch") if case.install.is_torch and host and not host.doubt else None
    if torch is None or torch.installer == "conda" or case.simulation.failing_roles:
        return
    if pins := [pin for pin in packages.unmet_pins_of(torch) if pin.name not in reported]:
        wanted = [pin.wanted for pin in pins]
        outcome = "`import torch` does not depend on it; other parts of torch may"
        yield Finding(
            "package-conflict",
            "note",
            torch.folder,
            pins[0].name,
            f"torch asks for {listing(wanted)}, which the environment does not have",
            (Evidence("outcome", outcome),),
            (Remedy("install it", action=case.simulation.installers.install(*wanted)),),
        )


_WRITERS: dict[str, Callable[[Case, Records, FailedImport], Finding]] = {
    "absent": _absent,
    "too-old": _too_old,
    "lost": _lost,
    "other-python": _other_python,
    "unreadable": _unreadable,
    "shadowed": _shadowed,
    "stated": _stated,
}
