"""Checks what the loader cannot see of a wheel: its tags, its pins, its label and its GPU code."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from torchdoctor.core import limits
from torchdoctor.core.findings import Evidence, Finding, Remedy, Skipped
from torchdoctor.core.names import major, stem
from torchdoctor.core.text import listing
from torchdoctor.core.versions import dotted, numbers
from torchdoctor.diagnose.examine import Diagnosis
from torchdoctor.diagnose.node.examine import check_node
from torchdoctor.diagnose.node.fit import Fit, fit
from torchdoctor.diagnose.node.job import Demand
from torchdoctor.elf.fatbin import GpuTarget, read_containers
from torchdoctor.elf.image import ElfError
from torchdoctor.installs.python.interpreter import built_for
from torchdoctor.installs.python.wheels.placing import PlacedWheel, Placement, links_wheel_to_torch
from torchdoctor.installs.python.wheels.request import WheelRequest
from torchdoctor.installs.world import World
from torchdoctor.machine.facts import Gpu, SavedNode
from torchdoctor.packages.wheel_files import WheelFile
from torchdoctor.packages.wheels import is_vendored

_MISMATCH, _GPU = "extension-mismatch", "gpu-unsupported"
_MOST_PATCHES = 40  # No release of Python has had this many.
# Builders spell torch 2.4 in a local version as torch2.4 or as pt24.
_TORCH_LABEL = re.compile(r"torch(\d)\.(\d{1,2})|(?<![a-z])(?:pt|torch)(\d)(\d{1,2})(?![\d.])")
# torchvision and torchaudio raise this as they are imported.
_INSISTS_ON_CUDA = "compiled with different CUDA"


def refusals(request: WheelRequest, wheel: WheelFile) -> Iterator[Finding]:
    """Reports why an installer would not take a wheel for this Python."""
    target, tags = request.target, wheel.stated.tags
    found = []
    if target.rank(tags) is None:
        shown = Evidence("tags", listing(sorted(map(str, tags))))
        found = [(text, shown) for text in target.objections(tags)]
    elif not _allows_python(request, wheel.requires_python):
        release = request.full_version or f"3.{target.minor}"
        text = f"requires Python {wheel.requires_python}, and this is {release}"
        found = [(text, Evidence("stated", "as Requires-Python, in its metadata"))]
    for text, evidence in found:
        yield Finding("unsupported-wheel", "error", wheel.path, text, f"it {text}", (evidence,))


def _allows_python(request: WheelRequest, specifiers: str) -> bool:
    """Where the third number of the release is not known, any that would do is enough."""
    possible = [f"3.{request.target.minor}.{patch}" for patch in range(_MOST_PATCHES)]
    try:
        allowed = SpecifierSet(specifiers)
        return any(
            map(allowed.contains, [request.full_version] if request.full_version else possible)
        )
    except ValueError:  # pip ignores one that it cannot read.
        return True


def wheel_findings(
    request: WheelRequest, placement: Placement, diagnosis: Diagnosis
) -> Iterator[Finding]:
    """Adds to the model's findings. One sign that a wheel is another build will do."""
    for wheel in placement.wheels:
        known = [f for f in diagnosis.findings if f.severity != "note"]
        if not any(finding.rule == "wrong-host" for finding in known):
            yield from _modules_for_another_python(request, wheel)
        own = [f for f in known if f.rule == _MISMATCH and f.subject == wheel.file.name]
        if all(finding.severity != "error" for finding in own):
            signs = [*_other_cuda(placement, wheel)]
            signs += [] if own else [*_torch_pins(placement, wheel), *_label(placement, wheel)]
            yield from signs[:1]
    for need in placement.needs.conflicts:
        if need.name != "torch":
            message = f"{need.wheel.name} asks for {need.wanted}, and {need.present} has to stay"
            why = Evidence("outcome", "torch or another of the wheels needs that release")
            yield Finding(
                "package-conflict", "warning", need.wheel.path, need.name, message, (why,)
            )
    for copy in placement.shadowing:
        message = f"the {copy.name} in {copy.site} comes first, and would still be imported instead"
        remedy = Remedy("remove that copy, or take its folder out of PYTHONPATH")
        yield Finding("shadowed-install", "warning", copy.folder, copy.name, message, (), (remedy,))


def _modules_for_another_python(request: WheelRequest, wheel: PlacedWheel) -> Iterator[Finding]:
    """Reports a wheel whose name fits although none of its modules does, as after a renaming."""
    suffixes = request.python.imports.suffixes[:-1] if request.python.imports else ()
    tagged = [path for path in wheel.libraries if built_for(path)]
    if tagged and not any(path.endswith(suffixes) for path in wheel.libraries):
        built = wheel.file.built_tags
        is_renamed = bool(built) and request.target.rank(built) is None
        yield Finding(
            "wrong-host",
            "error" if is_renamed else "warning",
            tagged[0],
            wheel.file.name,
            f"whatever its name says, {request.target.label} can import none of its compiled code",
            (Evidence("holds", listing([os.path.basename(path) for path in tagged])),),
        )


def _other_cuda(placement: Placement, wheel: PlacedWheel) -> Iterator[Finding]:
    """Reports an extension for another CUDA major, which finds its runtime all the same."""
    world, own = placement.world, placement.install.cuda_major
    if not (own and links_wheel_to_torch(world, wheel)):
        return
    files = ((p, world.store.find(p)) for p in wheel.libraries if not is_vendored(p))
    needs = {
        major(n): p for p, elf in files if elf for n in elf.linkage.needed if stem(n) == "libcudart"
    }
    if not needs or own in needs or "" in needs:
        return
    theirs, path = max(needs.items())
    source = _source_with(world, wheel, _INSISTS_ON_CUDA)
    outcome = (
        f"{source} refuses that" if source else "it loads, but two CUDAs may not work together"
    )
    yield Finding(
        _MISMATCH,
        "error" if source else "warning",
        path,
        wheel.file.name,
        f"{wheel.file.name} was built for CUDA {theirs}, and this torch for CUDA {own}",
        (Evidence("outcome", outcome),),
    )


def _source_with(world: World, wheel: PlacedWheel, phrase: str) -> str | None:
    room = limits.OWN_CODE_BYTES
    for path in sorted(wheel.record.sources, key=lambda path: path.count("/")):
        text = world.view.raw_text(path)
        if phrase in text:
            return path
        if (room := room - len(text)) < 0:
            break
    return None


def _torch_pins(placement: Placement, wheel: PlacedWheel) -> Iterator[Finding]:
    for need in placement.needs.conflicts:
        if need.wheel is wheel.file and need.name == "torch":
            message = f"{wheel.file.name} asks for {need.wanted}, and this torch is {need.present}"
            yield _other_build(wheel, message, "a plain `pip install` of it would replace torch")


def _label(placement: Placement, wheel: PlacedWheel) -> Iterator[Finding]:
    """Reports C++ code for another torch whose symbols all bind. Its types may still differ."""
    match = _TORCH_LABEL.search(wheel.file.stated.version.local or "")
    stated = tuple(int(part) for part in match.groups() if part) if match else ()
    own = numbers(placement.install.version or "")[:2]
    if stated and own and stated != own and _uses_torchs_classes(placement.world, wheel):
        message = f"by its name it was built for torch {dotted(stated)}, and this is {dotted(own)}"
        outcome = "it loads, but torch's C++ types change between releases"
        yield _other_build(wheel, message, outcome)


def _other_build(wheel: PlacedWheel, message: str, outcome: str) -> Finding:
    evidence = (Evidence("outcome", outcome),)
    return Finding(_MISMATCH, "warning", wheel.file.path, wheel.file.name, message, evidence)


def _uses_torchs_classes(world: World, wheel: PlacedWheel) -> bool:
    """Code for torch's stable ABI calls only C functions."""
    files = filter(None, map(world.store.find, wheel.libraries))
    try:
        return any(b"3c10" in symbol.name for elf in files for symbol in elf.symbols.undefined)
    except ElfError:
        return True


def gpus_of(saved: SavedNode | None) -> tuple[Gpu, ...]:
    """Lists a saved node's GPUs, even if the job that saved it was given none."""
    return (saved.gpus.devices or saved.gpus.installed) if saved else ()


def _gpu_targets(world: World, wheel: PlacedWheel) -> set[GpuTarget]:
    """Collects the GPUs that a wheel's own libraries have code for."""
    found = Counter[frozenset[GpuTarget]]()
    for path in wheel.libraries:
        elf = None if world.rules.library(path).vendor else world.store.find(path)
        try:
            found += read_containers(elf.image) if elf else Counter()
        except ElfError:  # The checks of a node say so, where it matters.
            continue
    return set().union(*found)


def gpu_checks(
    placement: Placement, diagnosis: Diagnosis, saved: SavedNode | None
) -> Iterator[Finding | Skipped]:
    """Holds wheels against a saved node. What is wrong with the rest is left to `preflight`."""
    world = placement.world
    has_torch = any(wheel.file.name == "torch" for wheel in placement.wheels)
    gpus = gpus_of(saved)
    results: list[Finding | Skipped] = []
    if saved:
        demand = Demand(1 if gpus and placement.install.cuda else None)
        findings, skipped = check_node(diagnosis, demand, saved.gpus, is_this_node=False)
        results += (f for f in findings if has_torch or world.is_arriving(f.object))
        results += skipped
    capabilities = {gpu.capability for gpu in gpus if gpu.capability}
    # NVIDIA's own libraries pick their kernels themselves.
    for wheel in (each for each in placement.wheels if not each.file.name.startswith("nvidia-")):
        targets = _gpu_targets(world, wheel)
        names = " ".join(map(str, sorted(targets, key=lambda t: (bool(t.ptx), *t[:2]))))
        if targets and not gpus:
            how = (
                f"{saved.node.name} has no GPU" if saved else "add --node to check that for a node"
            )
            results.append(Skipped(_GPU, f"{wheel.file.name} has GPU code for {names}; {how}"))
        fits = {fit(target, gpu) for target in targets for gpu in capabilities}
        if fits == {Fit.NONE} and wheel.file.name != "torch":
            results = _with_no_kernels(results, wheel, names, capabilities)
    yield from results


def _with_no_kernels(
    results: list[Finding | Skipped], wheel: PlacedWheel, names: str, gpus: set[tuple[int, int]]
) -> list[Finding | Skipped]:
    """Makes one error of the warnings about a wheel that has no kernel at all for a node."""
    own = [r for r in results if isinstance(r, Finding) and r.rule == _GPU]
    own = [finding for finding in own if finding.object in wheel.libraries]
    capability = listing([dotted(gpu) for gpu in sorted(gpus)])
    message = f"{wheel.file.name} has no code for compute capability {capability}"
    subject = "sm_" + dotted(min(gpus)).replace(".", "")
    finding = Finding(_GPU, "error", wheel.file.path, subject, message, (Evidence("has", names),))
    if own:
        rest = (evidence for evidence in own[0].evidence if evidence.label != "has")
        finding = replace(finding, object=own[0].object, evidence=(*finding.evidence, *rest))
    return [finding, *(result for result in results if result not in own)]
