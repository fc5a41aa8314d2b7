"""The processor, as far as it decides what the loader picks and accepts."""

import os

from torchdoctor.core.values import frozen

# What each x86-64 level adds, in /proc/cpuinfo's spelling.
_X86_LEVELS = {
    2: {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"},
    3: {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    4: {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}
_FIRST_PROCESSOR_BYTES = 16384


@frozen
class Cpu:
    machine: str
    vendor: str = ""
    model: str = ""
    flags: frozenset[str] = frozenset()

    @property
    def x86_level(self) -> int:
        """N in x86-64-vN; 0 on other architectures."""
        if self.machine != "x86_64":
            return 0
        return next((level - 1 for level, adds in _X86_LEVELS.items() if adds - self.flags), 4)


def read_cpu() -> Cpu:
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            return parse_cpuinfo(file.readlines(_FIRST_PROCESSOR_BYTES))
    except OSError:
        return parse_cpuinfo([])


def parse_cpuinfo(lines: list[str]) -> Cpu:
    fields: dict[str, str] = {}
    for name, _, value in (line.partition(":") for line in lines):
        fields.setdefault(name.strip(), value.strip())
    flags = frozenset(fields.get("flags", fields.get("Features", "")).split())
    return Cpu(os.uname().machine, fields.get("vendor_id", ""), fields.get("model name", ""), flags)


def typical_cpu(machine: str) -> Cpu:
    """Stands in for a processor of another architecture than this machine's."""
    return Cpu(machine, flags=frozenset({"atomics"} if machine == "aarch64" else ()))
