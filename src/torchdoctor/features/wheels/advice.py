"""Says how to install wheels without disturbing torch, or which build to look for instead."""

import re
from collections.abc import Sequence
from dataclasses import replace

from torchdoctor.core.actions import InTurn, VariableChange
from torchdoctor.core.findings import Finding, Remedy
from torchdoctor.core.text import command, listing
from torchdoctor.core.versions import dotted, numbers
from torchdoctor.features.wheels.checks import gpus_of
from torchdoctor.installs.python.wheels.request import WheelRequest
from torchdoctor.installs.python.wheels.requirements import needs_of
from torchdoctor.machine.facts import SavedNode
from torchdoctor.packages.actions import PackageAction
from torchdoctor.packages.wheel_files import WheelFile
from torchdoctor.packages.wheels import canonical
from torchdoctor.results import InstallReport

# Another build of the wheel cures what these rules find in it.
CURED_BY_ANOTHER_BUILD = (
    *("unsupported-wheel", "extension-mismatch", "missing-version", "undefined-symbol"),
    *("wrong-host", "invalid-object", "numpy-mismatch", "gpu-unsupported", "driver-too-old"),
    *("cpu-unsupported", "glibc-relr-conflict", "executable-stack"),
)
_FULL_LABEL = re.compile(r"cu\d+torch[\d.]+cxx11abi(?:true|false)")  # flash-attn spells it so.


def how_to_install(request: WheelRequest, wheels: Sequence[WheelFile]) -> Remedy:
    """Gives the command, in which torch is pinned wherever the installer resolves anything."""
    packages, needs = request.packages, needs_of(request, wheels)
    paths = [wheel.path for wheel in wheels]
    installed = [*filter(None, (packages.named(wheel.name) for wheel in wheels))]
    # Without `again`, pip takes another build of the same release to be installed already.
    alone = request.installers.install(*paths, beside=next(iter(installed), None), again=True)
    text = f"to install {listing([wheel.file_name for wheel in wheels])}"
    if request.target_folder:
        # With --target, pip would fetch every requirement again, and torch among them.
        destination = (*alone.installer.destination, "--target", request.target_folder)
        installer = replace(alone.installer, destination=destination)
        return Remedy(text, action=replace(alone, installer=installer, upgrade=True))
    is_torch_kept = request.torch is not None and all(wheel.name != "torch" for wheel in wheels)
    torch = packages.named("torch") if is_torch_kept else None
    if not needs.awaited:
        return Remedy(text, action=alone)
    wanted = tuple(dict.fromkeys(need.wanted for need in needs.awaited))
    if is_torch_kept and torch is None:  # No installer knows of this torch, so none would keep it.
        return Remedy(f"{text}, which also needs {listing(wanted, len(wanted))}", action=alone)
    pins = [f"torch=={torch.version}"] if torch else []
    is_reinstall = any(
        numbers(old.version.partition("+")[0]) == numbers(wheel.stated.version.public)
        for old in installed
        for wheel in wheels
        if old.name == wheel.name
    )
    text += f", with {'their' if wheels[1:] else 'its'} requirements"
    # A resolver would refuse to put a wheel beside a torch whose pins it breaks.
    is_torchs_own = torch and any(torch.requires(wheel.name) for wheel in wheels)
    if is_reinstall or is_torchs_own or needs.conflicts:
        requirements = replace(alone, requirements=(*wanted, *pins), again=False)
        return Remedy(text, action=InTurn((requirements, alone)))
    return Remedy(text, action=replace(alone, requirements=(*paths, *pins), again=False))


def build_to_seek(
    request: WheelRequest,
    name: str,
    torch: InstallReport | None,
    saved: SavedNode | None,
) -> str:
    """Describes the wheel that would fit, in the words that wheels' names use."""
    target, wheels, traits = request.target, request.by_package[name], []
    release = dotted(numbers(torch.version or "")[:2]) if torch else ""
    if torch and release:
        cuda = (torch.cuda or "").partition(".")[0]
        device = f"CUDA {cuda}" if cuda else f"ROCm {torch.rocm}" if torch.rocm else "the CPU only"
        traits += [f"torch {(torch.version or '').partition('+')[0]}", device]
        if torch.cxx11_abi is not None:
            traits.append(f"the {'' if torch.cxx11_abi else 'pre-'}C++11 ABI")
            if cuda and any(_FULL_LABEL.search(w.stated.version.local or "") for w in wheels):
                label = f"cu{cuda}torch{release}cxx11abi{str(torch.cxx11_abi).upper()}"
                traits[-1] += f" ({label})"
    capabilities = filter(None, (gpu.capability for gpu in gpus_of(saved)))
    traits += sorted({f"sm_{major}{minor}" for major, minor in capabilities})
    traits.append(f"{target.label} ({target.own_tag})")
    library = f"glibc {dotted(target.glibc)} or older" if target.glibc else "musl"
    tag = f" (linux_{target.machine}, not manylinux)" if target.manylinux_ban else ""
    traits.append(f"{target.machine} with {library}{tag}")
    return f"look for a wheel of {name} for {listing(traits, len(traits))}"


def without_repairs_in_place(finding: Finding, request: WheelRequest) -> Finding:
    """Drops the remedies that suit only a wheel which is installed, or that would replace torch."""
    remedies = (_before_installing(remedy, finding, request) for remedy in finding.remedies)
    return replace(finding, remedies=tuple(filter(None, remedies)))


def _before_installing(remedy: Remedy, finding: Finding, request: WheelRequest) -> Remedy | None:
    action = remedy.action
    if action is None or isinstance(action, VariableChange):
        return None if command("torchdoctor", "fix") in (remedy.command or "") else remedy
    if not isinstance(action, PackageAction) or action.form not in ("any", "binary"):
        return None
    first = canonical(re.split(r"[^\w.-]", action.requirements[0])[0])
    if first in ("torch", "pytorch") or action.replaces:
        return None
    if first not in request.by_package:
        return remedy
    # Another release of the wheel's package may do. It has to come with its requirements.
    torch = request.packages.named("torch")
    if finding.rule != "extension-mismatch" or torch is None or "torch" in request.by_package:
        return None
    if action.again and not request.packages.named(first):
        wanted = (*action.requirements, f"torch=={torch.version}")
        action = replace(action, requirements=wanted, again=False)
    return Remedy(remedy.text, action=action)
