"""What can go wrong in a load. A fault that is not `fatal` lets the load succeed."""

from dataclasses import dataclass, field

from torchdoctor.elf.symbols import Symbol
from torchdoctor.elf.versions import Version
from torchdoctor.loader.defects import Defect
from torchdoctor.loader.objects import LoadedObject, Lookup


@dataclass(frozen=True, eq=False)
class Fault:
    fatal: bool = field(default=True, kw_only=True)


@dataclass(frozen=True, eq=False)
class NotFound(Fault):
    lookup: Lookup


@dataclass(frozen=True, eq=False)
class BadFile(Fault):
    path: str
    defect: Defect
    lookup: Lookup | None = None


@dataclass(frozen=True, eq=False)
class BadInterpreter(Fault):
    program: str
    interpreter: str
    reason: str


@dataclass(frozen=True, eq=False)
class GlibcBuildOnMusl(Fault):
    path: str
    interpreter: str


@dataclass(frozen=True, eq=False)
class Mismatch(Fault):
    """A library was found, and lacks something that another needs."""

    requester: LoadedObject
    provider: LoadedObject | None  # unknown for an unversioned symbol


@dataclass(frozen=True, eq=False)
class MissingVersion(Mismatch):
    provider: LoadedObject
    version: Version


@dataclass(frozen=True, eq=False)
class UnsupportedRelr(Fault):
    """Packed relocations that the loader will refuse, or ignore and crash on."""

    requester: LoadedObject


@dataclass(frozen=True, eq=False)
class UnboundSymbol(Mismatch):
    """Not fatal where it is bound lazily: then the first call ends the process."""

    symbol: Symbol
    stopped_at: LoadedObject | None = None  # where an old loader gives up early


@dataclass(frozen=True, eq=False)
class ExecutableStack(Fault):
    requester: LoadedObject


@dataclass(frozen=True, eq=False)
class StaticTls(Fault):
    """Not fatal where the estimate is too close to the limit to be sure."""

    owner: LoadedObject
    size: int
    free: int
    over_aligned: bool = False


@dataclass(frozen=True, eq=False)
class AddressSpace(Fault):
    largest: LoadedObject
    size: int
    limit: int


@dataclass(frozen=True, eq=False)
class CpuLevel(Fault):
    requester: LoadedObject
    needed: int
    available: int
