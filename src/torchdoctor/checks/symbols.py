"""missing-version and undefined-symbol."""

from collections.abc import Iterator, Sequence

from torchdoctor.checks import wording
from torchdoctor.checks.case import Case, Problem, grouped, name_of, severity
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.names import natural_order, stem
from torchdoctor.core.rule_formats import Library
from torchdoctor.core.text import command, count, listing
from torchdoctor.elf.image import ElfError
from torchdoctor.evidence.copies import Copy
from torchdoctor.evidence.glibc import is_glibc_part
from torchdoctor.loader import trace
from torchdoctor.loader.faults import Fault, MissingVersion, UnboundSymbol
from torchdoctor.loader.objects import LoadedObject

_MAX_SUSPECTS = 8


def missing_versions(case: Case) -> Iterator[Finding]:
    for provider, problems in grouped(
        case.claim(MissingVersion), lambda p: p.fault.provider
    ).items():
        newest = max((p.fault for p in problems), key=lambda f: natural_order(f.version.name))
        requester, version = newest.requester, newest.version
        family = version.name.rpartition("_")[0]
        defined = [
            v.name for v in provider.elf.versions.defined if v.name.rpartition("_")[0] == family
        ]
        numbered = [name for name in defined if name[-1].isdigit()]
        evidence = [Evidence("loaded", wording.origin_of(case, provider))]
        if numbered:
            evidence.append(Evidence("newest", max(numbered, key=natural_order)))
        if len(names := list(dict.fromkeys(p.fault.version.name for p in problems))) > 1:
            evidence.append(Evidence("lacks", listing(sorted(names, key=natural_order))))
        evidence += _needed_by(problems)
        copies = [] if is_glibc_part(provider.elf) else _better_copies(case, provider, problems)
        yield Finding(
            "missing-version",
            severity(problems),
            requester.path,
            version.name,
            f"{requester.file_name} needs version {version.name} of {provider.file_name}, "
            "and the copy that is loaded is too old or of another kind",
            (*evidence, *wording.found_evidence(copies)),
            tuple(_version_remedies(case, provider, copies)),
            cures=wording.provisions(name_of(provider.name), copies),
            wanted=(version.file or provider.name,),
        )


def undefined_symbols(case: Case) -> Iterator[Finding]:
    if case.session.host is None:
        supplied = case.claim(
            UnboundSymbol, lambda p: wording.known_source(case, p.fault).host_supplied
        )
        for requester, problems in grouped(supplied, lambda p: p.fault.requester).items():
            yield _host_supplied(case, requester, problems)
    suspects = {p: wording.suspect(case, p.fault) for p in case.claim(UnboundSymbol)}
    for (_, suspect), problems in grouped(
        suspects, lambda p: (suspects[p] is None and p.fault.requester, suspects[p])
    ).items():
        yield _undefined(case, suspect, problems)


def _undefined(
    case: Case, suspect: LoadedObject | None, problems: list[Problem[UnboundSymbol]]
) -> Finding:
    problems.sort(key=lambda problem: not problem.stops_the_load)
    fault, symbols = problems[0].fault, [problem.fault.symbol for problem in problems]
    requester, first = fault.requester, wording.symbol_name(fault.symbol)
    copies = _better_copies(case, suspect, problems) if suspect else []
    if not copies:
        suspect, copies = _search_dependencies(case, requester, problems) or (suspect, [])
    known = wording.known_source(case, fault)
    evidence = [Evidence("symbol", first)] if wording.symbol_list(symbols[:1]) != first else []
    if len(symbols) > 1:
        evidence.append(
            Evidence("all", f"{count(len(symbols), 'reference')}: {wording.symbol_list(symbols)}")
        )
    if suspect:
        evidence.append(Evidence("loaded", wording.origin_of(case, suspect)))
    if fault.stopped_at:
        text = f"this loader looks no further than {fault.stopped_at.file_name}"
        evidence.append(Evidence("because", f"{text}, which has no such versioned symbol"))
    owner = case.dossier.packages.owner(suspect.path) if suspect else None
    if owner or known.what:
        source = f"package {owner.name} {owner.version}" if owner else known.what
        evidence.append(Evidence("likely", f"from {source}"))
    evidence += _out_of_scope(case, fault)
    ending = (
        f"{suspect.file_name} as loaded does not define"
        if suspect
        else "nothing in its scope defines"
    )
    when = "" if fault.fatal else "; the program will stop when it first calls it"
    return Finding(
        "undefined-symbol",
        severity(problems),
        requester.path,
        first,
        f"{requester.file_name} needs {wording.symbol_list(symbols[:1])}, which {ending}{when}",
        (*evidence, *wording.found_evidence(copies)),
        tuple(_symbol_remedies(case, fault, suspect, copies, known)),
        cures=wording.provisions(name_of(suspect.name), copies) if suspect else (),
        wanted=(suspect.name,) if suspect else tuple(lookup.name for lookup in requester.lookups),
    )


def _better_copies(
    case: Case, provider: LoadedObject, problems: Sequence[Problem[Fault]]
) -> list[Copy]:
    name, process = name_of(provider.name), case.session.process
    lookups = [lookup for _, lookup in case.session.lookups() if lookup.found is provider]
    behind = [a for lookup in lookups if process for a in trace.passed_over(process, lookup)]
    copies = [
        Copy(case.around.tidy(a.path), "install", f"later, in {wording.place_name(a.place)}")
        for a in behind
    ]
    copies += case.dossier.finder.copies(name)
    unique = {case.around.real(copy.path): copy for copy in reversed(copies)}
    needs = wording.lacks(problems)
    return [copy for copy in reversed(unique.values()) if case.dossier.supplies(copy.path, needs)]


def _search_dependencies(
    case: Case, requester: LoadedObject, problems: list[Problem[UnboundSymbol]]
) -> tuple[LoadedObject, list[Copy]] | None:
    """With nothing to go by, asks whether another copy of any direct dependency has it."""
    if problems[0].fault.provider:
        return None
    dependencies = [d for d in requester.dependencies if not is_glibc_part(d.elf)]
    for dependency in dependencies[:_MAX_SUSPECTS]:
        if copies := _better_copies(case, dependency, problems):
            return dependency, copies
    return None


def _out_of_scope(case: Case, fault: UnboundSymbol) -> Iterator[Evidence]:
    for loaded in case.session.all_objects:
        for symbol in trace.definitions(loaded, fault.symbol.name)[:1]:
            version = f" with version {symbol.version.name}" if symbol.version else ""
            text = f"{case.around.tidy(loaded.path)} defines it{version}, but cannot supply it here"
            yield Evidence("found", text)


def _needed_by(problems: list[Problem[MissingVersion]]) -> Iterator[Evidence]:
    for requester, own in list(grouped(problems, lambda p: p.fault.requester).items())[:3]:
        versions = {problem.fault.version for problem in own}
        try:
            symbols = [s for s in requester.elf.symbols.undefined if s.version in versions]
        except ElfError:
            continue
        if symbols:
            yield Evidence("for", f"{wording.symbol_list(symbols)}, in {requester.file_name}")


def _preload(copy: Copy) -> Remedy:
    return Remedy(
        "load the right copy first", wording.export("LD_PRELOAD", copy.path), is_last_resort=True
    )


def _version_remedies(case: Case, provider: LoadedObject, copies: list[Copy]) -> Iterator[Remedy]:
    if is_glibc_part(provider.elf) and not case.around.is_own(provider.path):
        text = "glibc cannot be swapped: use a build for an older glibc, or a container"
        yield Remedy(text, case.command("why", provider.name))
    elif copies:
        yield from list(wording.module_remedies(case, copies)) or [_preload(copies[0])]
    elif remedy := case.reinstall(provider.path):
        yield remedy
    else:
        yield from list(wording.package_remedies(case, provider.name)) or [
            case.inspect(provider.name)
        ]


def _symbol_remedies(
    case: Case,
    fault: UnboundSymbol,
    suspect: LoadedObject | None,
    copies: list[Copy],
    known: Library,
) -> Iterator[Remedy]:
    if copies:
        yield from list(wording.module_remedies(case, copies)) or [_preload(copies[0])]
    elif known.advice:
        yield Remedy(known.advice, known.advice_command or None)
    elif suspect and (
        remedy := case.reinstall(suspect.path) or case.reinstall(fault.requester.path)
    ):
        yield remedy
    else:
        name = wording.symbol_name(fault.symbol)
        library = stem(suspect.file_name) if suspect else "its libraries"
        text = f"use the release of {library} that it was built against; to see who has the symbol"
        yield Remedy(text, case.command("why", name))


def _host_supplied(
    case: Case, requester: LoadedObject, problems: list[Problem[UnboundSymbol]]
) -> Finding:
    known, symbols = (
        wording.known_source(case, problems[0].fault),
        [p.fault.symbol for p in problems],
    )
    scan = command("torchdoctor", "scan", case.session.target, "--host", known.host_supplied)
    return Finding(
        "undefined-symbol",
        "note",
        requester.path,
        wording.symbol_name(symbols[0]),
        f"{requester.file_name} leaves {count(len(symbols), 'symbol')} for {known.what} to supply",
        (Evidence("such as", wording.symbol_list(symbols)),),
        (Remedy("check them against the program that will load it", scan),),
    )
