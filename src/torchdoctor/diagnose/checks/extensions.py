"""Checks for packages that were built for another torch (extension-mismatch)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.findings import Evidence, Finding
from torchdoctor.core.names import is_torch_library, major, matches_any, stem
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case, Problem, grouped, severity
from torchdoctor.elf.mangling import has_other_string_abi, uses_new_string
from torchdoctor.loader.faults import Fault, Mismatch, NotFound, UnboundSymbol
from torchdoctor.packages.environment import UnmetPin
from torchdoctor.rulebook.formats import Library


def extension_mismatches(case: Case) -> Iterator[Finding]:
    """Reports each extension whose libraries, symbols or pin do not fit this torch."""
    # Extensions that torch itself needs are parts of it, and are not built against it.
    if case.install.kind.needs_its_extensions:
        return
    case.claim(NotFound, lambda p: p.role == "extension" and _was_not_reached(case, p.fault))
    problems = case.claim(Fault, lambda p: p.role == "extension" and _is_mismatch(case, p.fault))
    labels = {problem.label for problem in problems}
    # A build for another torch also lacks what it expected that torch to bring.
    problems += case.claim(Mismatch, lambda p: p.role == "extension" and p.label in labels)
    broken = grouped(problems, lambda problem: problem.label)
    extensions = {s.label: s for s in reversed(case.simulation.calls) if s.role == "extension"}
    unmatched = {c.label for c in case.simulation.calls if c.builds and c.builds.releases}
    findings = []
    for package, call in reversed(extensions.items()):
        pin = case.simulation.packages.unmet_torch_pin(package)
        # A package with no build for this torch has been reported, and its pin says no more.
        if package in broken or (pin and package not in unmatched):
            path = call.load.requests[0].name
            findings.append((_finding(case, package, path, broken.get(package, []), pin), pin))
    if not findings:
        return
    from torchdoctor.diagnose.checks.matching_builds import MatchingBuilds

    serious = [finding.subject for finding, _ in findings if finding.severity != "note"]
    advice = MatchingBuilds(case.simulation, serious)
    for finding, pin in findings:
        remedies = advice.for_mismatch(finding.subject, pin, _runtime_major(finding.wanted))
        yield replace(finding, remedies=tuple(remedies))


def _is_mismatch(case: Case, fault: Fault) -> bool:
    if isinstance(fault, UnboundSymbol):
        patterns = (
            p for e in case.rules.entries(Library) if e.family == "torch" for p in e.symbols
        )
        return matches_any(wording.symbol_name(fault.symbol), patterns)
    if not isinstance(fault, NotFound) or fault.lookup.kind != "needed":
        return False
    name, cuda = fault.lookup.name, case.install.cuda_major
    if name in _missed_by_torch(case):  # Torch misses it too, so the extension is not to blame.
        return False
    if is_torch_library(name):
        return not case.view.exists(f"{case.install.lib_folder}/{name}")
    if stem(name) == "libcudart":
        return major(name) != cuda
    known = case.rules.library(name)
    has_other_major = any(stem(o.file_name) == stem(name) for o in case.simulation.objects)
    return known.vendor and not known.driver and (has_other_major or not cuda)


def _missed_by_torch(case: Case) -> set[str]:
    calls = (call for call in case.simulation.calls if call.role == "torch")
    return {lookup.name for call in calls for lookup in call.load.lookups if not lookup.found}


def _was_not_reached(case: Case, fault: NotFound) -> bool:
    """Tells whether a part of torch stayed unloaded only because another part is missing."""
    name, missed = fault.lookup.name, _missed_by_torch(case)
    is_there = is_torch_library(name) and case.view.exists(f"{case.install.lib_folder}/{name}")
    return is_there and name not in missed and any(map(is_torch_library, missed))


def _finding(
    case: Case, package: str, path: str, problems: list[Problem[Fault]], pin: UnmetPin | None
) -> Finding:
    install = case.install
    faults = [problem.fault for problem in problems]
    missing = list(dict.fromkeys(f.lookup.name for f in faults if isinstance(f, NotFound)))
    unbound = [fault for fault in faults if isinstance(fault, UnboundSymbol)]
    flavour = f"CUDA {install.cuda}" if install.cuda else "ROCm" if install.rocm else "the CPU only"
    evidence = [Evidence("torch", f"{install.version or 'of unknown version'}, for {flavour}")]
    evidence += [Evidence("needs", name) for name in missing]
    evidence += wording.failure_evidence(problems)
    evidence += [Evidence("asks for", pin.wanted)] if pin else []
    other_abi = next((fault for fault in unbound if _has_other_abi(case, fault)), None)
    if cuda := _runtime_major(missing):
        cause = f"CUDA {cuda}"
    elif missing:
        cause = "another CUDA build of torch" if install.cuda else "a CUDA build of torch"
    elif other_abi:
        value = int(uses_new_string(other_abi.symbol.name))
        cause = f"the other C++ string ABI (_GLIBCXX_USE_CXX11_ABI={value})"
    else:
        cause = pin.wanted if pin else "another release of torch"
    if faults and isinstance(faults[0], Mismatch):
        path = faults[0].requester.path
    return Finding(
        "extension-mismatch",
        severity(problems),
        path,
        package,
        f"{package} was built for {cause}, and does not match this torch",
        tuple(evidence),
        wanted=tuple(missing),
    )


def _runtime_major(names: Sequence[str]) -> str | None:
    return next((major(name) for name in names if stem(name) == "libcudart"), None)


def _has_other_abi(case: Case, fault: UnboundSymbol) -> bool:
    libraries = [o.elf for o in case.simulation.objects if is_torch_library(o.file_name)]
    return any(has_other_string_abi(elf, fault.symbol.name) for elf in libraries)
