"""glibc-private-conflict, glibc-relr-conflict and bundled-glibc."""

from collections.abc import Iterator

from torchdoctor.checks import wording
from torchdoctor.checks.case import Case, Problem, name_of, severity
from torchdoctor.core.cures import Cure, SetAside
from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity
from torchdoctor.core.text import count, listing
from torchdoctor.evidence.glibc import BundledGlibc, is_glibc_part
from torchdoctor.loader.faults import Fault, MissingVersion, UnboundSymbol, UnsupportedRelr
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.loader.versions import RELR_VERSION

PRIVATE = "GLIBC_PRIVATE"
_Conflict = MissingVersion | UnboundSymbol


def glibc_conflicts(case: Case) -> Iterator[Finding]:
    bundled = case.dossier.bundled_glibc
    private = case.claim(Fault, lambda p: _version_of(p.fault) == PRIVATE)
    relr = case.claim(Fault, lambda p: _version_of(p.fault) == RELR_VERSION)
    # Once two glibcs are known to meet, whatever else they lack of each other is the same cause.
    knock_on = case.claim(Fault, lambda p: (private or relr) and _involves(case, p.fault, bundled))
    level = severity([*private, *relr, *knock_on])
    alone = {_version_of(f): f for f in reversed(bundled.standalone_faults)} if bundled else {}
    for version, problems in ((PRIVATE, private), (RELR_VERSION, relr)):
        fault = problems[0].fault if problems else alone.get(version)
        is_repeat = not problems and version == PRIVATE and (relr or RELR_VERSION in alone)
        if isinstance(fault, MissingVersion | UnboundSymbol) and not is_repeat:
            yield _conflict(case, fault, version, level, is_hit=bool(problems))
    if bundled and not (private or relr or alone.keys() & {PRIVATE, RELR_VERSION}):
        yield _bundled(
            case, bundled, case.claim(Fault, lambda p: _involves(case, p.fault, bundled))
        )
    for problem in case.claim(UnsupportedRelr):
        yield _packed(case, problem)


def _version_of(fault: Fault) -> str | None:
    if isinstance(fault, MissingVersion):
        return fault.version.name
    return (
        fault.symbol.version.name
        if isinstance(fault, UnboundSymbol) and fault.symbol.version
        else None
    )


def _involves(case: Case, fault: Fault, bundled: BundledGlibc | None) -> bool:
    if not isinstance(fault, MissingVersion | UnboundSymbol):
        return False
    parties = [party for party in (fault.requester, fault.provider) if party]
    if len(parties) == 2 and all(is_glibc_part(party.elf) for party in parties):
        return True
    return any(_is_bundled(case, party, bundled) for party in parties)


def _is_bundled(case: Case, loaded: LoadedObject, bundled: BundledGlibc | None) -> bool:
    return bool(bundled and any(case.around.same(loaded.path, path) for path in bundled.paths))


def _conflict(case: Case, fault: _Conflict, version: str, level: Severity, is_hit: bool) -> Finding:
    bundled, requester, provider = case.dossier.bundled_glibc, fault.requester, fault.provider

    def called(loaded: LoadedObject | None) -> str:
        if loaded is None:
            return "glibc"
        return "the bundled " * _is_bundled(case, loaded, bundled) + loaded.file_name

    need = (
        version
        if isinstance(fault, MissingVersion)
        else f"{wording.symbol_name(fault.symbol)}@{version}"
    )
    cause = (
        "pieces of two glibc builds meet" if version == PRIVATE else "that libc is older than 2.36"
    )
    message = f"{called(requester)} needs {need}, which {called(provider)} lacks: {cause}"
    parties = [party for party in (requester, provider) if party]
    evidence = [Evidence("loaded", wording.origin_of(case, party)) for party in parties]
    if not is_hit:
        host = case.session.host.label if case.session.host else "this program"
        outcome = "fails on another piece of it" if level == "error" else "is not affected"
        text = f"ldd, and any program that links to this library; {host} has its libc already and"
        evidence.append(Evidence("hits", f"{text} {outcome}"))
    is_ours = any(_is_bundled(case, party, bundled) for party in parties)
    return Finding(
        "glibc-private-conflict" if version == PRIVATE else "glibc-relr-conflict",
        level,
        requester.path,
        version,
        message,
        (*evidence, *(_inventory(bundled) if bundled else ())),
        (_remedy(case, parties, is_ours, version),),
        cures=_cures(case, bundled) if is_ours else (),
    )


def _remedy(case: Case, parties: list[LoadedObject], is_ours: bool, version: str) -> Remedy:
    if is_ours:
        return Remedy("move the whole bundled glibc aside, not one file of it", case.command("fix"))
    if any(party.place.via == "ld_library_path" for party in parties):
        text = "take the folder with the other glibc out of LD_LIBRARY_PATH; to check the result"
        return Remedy(text, case.command("scan", "--unset", "LD_LIBRARY_PATH"))
    text = (
        "use one glibc only" if version == PRIVATE else "use a build for this glibc, or a container"
    )
    return Remedy(text, case.command("why", parties[-1].name))


def _cures(case: Case, bundled: BundledGlibc | None) -> tuple[Cure, ...]:
    # A folder whose libraries are all glibc's is somebody's glibc, not an install with a stowaway.
    target = next((o for o in case.session.objects if o.path == case.session.target), None)
    is_glibc_itself = target is not None and is_glibc_part(target.elf)
    return (SetAside(bundled.paths),) if bundled and not is_glibc_itself else ()


def _inventory(bundled: BundledGlibc) -> Iterator[Evidence]:
    names = listing([name_of(path) for path in bundled.paths], limit=8)
    yield Evidence("bundled", f"glibc {bundled.release}: {names}" if bundled.release else names)


def _bundled(case: Case, bundled: BundledGlibc, problems: list[Problem[Fault]]) -> Finding:
    outcome = (
        "and the load fails on them"
        if severity(problems) == "error"
        else "which can clash with a node's own"
    )
    return Finding(
        "bundled-glibc",
        severity(problems),
        case.install.lib_folder,
        "glibc",
        f"{case.install.lib_folder} holds {count(len(bundled.paths), 'file')} of glibc, {outcome}",
        (*_inventory(bundled), *wording.failure_evidence(problems)),
        (_remedy(case, [], True, ""),),
        cures=_cures(case, bundled),
    )


def _packed(case: Case, problem: Problem[UnsupportedRelr]) -> Finding:
    requester, process = problem.fault.requester, case.session.process
    is_refused = process is not None and process.settings.build.understands_relr
    outcome = f"without asking for {RELR_VERSION}, so the loader refuses it"
    outcome = outcome if is_refused else "which this loader ignores, so it will crash"
    text = "use a build linked without packed relocations (-z nopack-relative-relocs)"
    return Finding(
        "glibc-relr-conflict",
        severity([problem]),
        requester.path,
        "DT_RELR",
        f"{requester.file_name} has packed relocations, {outcome}",
        (Evidence("loaded", wording.origin_of(case, requester)),),
        (Remedy(text, case.command("why", requester.name)),),
    )
