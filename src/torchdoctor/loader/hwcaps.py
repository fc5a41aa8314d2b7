"""The CPU-specific subfolders that a loader tries inside every folder that it searches."""

from dataclasses import replace
from itertools import compress, product

from torchdoctor.core.values import frozen
from torchdoctor.loader.build import LoaderBuild
from torchdoctor.node.cpu import Cpu

_HASWELL = {"abm", "avx2", "bmi1", "bmi2", "fma", "movbe", "popcnt"}
_XEON_PHI = {"avx512cd", "avx512er", "avx512pf"}
_AVX512_1 = {"avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_KERNEL_FLAG_NAMES = {"lzcnt": "abm", "osxsave": "xsave"}


@frozen
class Capabilities:
    platform: str  # $PLATFORM
    levels: tuple[str, ...]  # glibc-hwcaps names, best first
    legacy: tuple[str, ...]
    x86_level: int
    subfolders: tuple[str, ...]  # each ends in a slash; the last is the folder itself


def capabilities(build: LoaderBuild, cpu: Cpu, masked_features: str) -> Capabilities:
    """`masked_features` is the glibc.cpu.hwcaps tunable, such as `-AVX2,-FMA`."""
    usable = cpu
    if build.masks_cpu_features:
        names = [word[1:].lower() for word in masked_features.split(",") if word.startswith("-")]
        usable = replace(cpu, flags=cpu.flags - {_KERNEL_FLAG_NAMES.get(n, n) for n in names})
    platform, legacy = _legacy_names(build, usable)
    levels = tuple(f"x86-64-v{level}" for level in range(usable.x86_level, 1, -1))
    levels = levels if build.has_hwcaps_folders else ()
    subfolders = [f"glibc-hwcaps/{level}/" for level in levels]
    parts = [f"{name}/" for name in ("tls", platform, *legacy) if build.has_legacy_folders]
    subfolders += ("".join(compress(parts, bits)) for bits in product((1, 0), repeat=len(parts)))
    return Capabilities(platform, levels, legacy, cpu.x86_level, tuple(subfolders))


def _legacy_names(build: LoaderBuild, cpu: Cpu) -> tuple[str, tuple[str, ...]]:
    if cpu.machine == "aarch64":
        return cpu.machine, ("atomics",) if "atomics" in cpu.flags else ()
    if cpu.machine != "x86_64" or not build.names_x86_platforms:
        return cpu.machine, ()
    flags = cpu.flags if cpu.vendor == "GenuineIntel" else frozenset()
    if flags >= _XEON_PHI:
        return "xeon_phi", ("x86_64",)
    platform = "haswell" if flags >= _HASWELL else cpu.machine
    return platform, ("avx512_1", "x86_64") if flags >= _AVX512_1 else ("x86_64",)
