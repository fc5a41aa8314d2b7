"""The GPU code in the libraries that an install loads."""

from collections.abc import Iterable

from torchdoctor.core.findings import Skipped
from torchdoctor.core.rules import Rules
from torchdoctor.elf.fatbin import Containers, read_containers
from torchdoctor.elf.image import ElfError
from torchdoctor.evidence.members import Member


def gpu_code(
    members: Iterable[Member], rules: Rules
) -> tuple[list[tuple[Member, Containers]], list[Skipped]]:
    """NVIDIA's own libraries are not read: they are large, and pick their kernels themselves."""
    found, skipped = [], []
    for member in members:
        loaded = member.loaded
        if member.role not in ("torch", "extension") or rules.library(loaded.path).vendor:
            continue
        try:
            if containers := read_containers(loaded.elf.image):
                found.append((member, containers))
        except ElfError as error:
            if any(name.startswith("libcudart") for name in loaded.elf.linkage.needed):
                skipped.append(Skipped("gpu-unsupported", f"{loaded.path} {error}"))
    return found, skipped
