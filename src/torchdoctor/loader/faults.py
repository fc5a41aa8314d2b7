"""What can go wrong in a load. A fault that is not `fatal` lets the load succeed."""

from dataclasses import field

from torchdoctor.core.values import frozen_by_identity
from torchdoctor.elf.symbols import Symbol
from torchdoctor.elf.versions import Version
from torchdoctor.loader.defects import Defect
from torchdoctor.loader.objects import LoadedObject, Lookup


@frozen_by_identity
class Fault:
    fatal: bool = field(default=True, kw_only=True)


@frozen_by_identity
class NotFound(Fault):
    lookup: Lookup


@frozen_by_identity
class BadFile(Fault):
    path: str
    defect: Defect
    lookup: Lookup | None = None


@frozen_by_identity
class BadInterpreter(Fault):
    program: str
    interpreter: str
    reason: str


@frozen_by_identity
class GlibcBuildOnMusl(Fault):
    path: str
    interpreter: str


@frozen_by_identity
class Mismatch(Fault):
    """A library was found, and lacks something that another needs."""

    requester: LoadedObject
    provider: LoadedObject | None  # unknown for an unversioned symbol


@frozen_by_identity
class MissingVersion(Mismatch):
    provider: LoadedObject
    version: Version


@frozen_by_identity
class UnsupportedRelr(Fault):
    """Packed relocations that the loader will refuse, or ignore and crash on."""

    requester: LoadedObject


@frozen_by_identity
class UnboundSymbol(Mismatch):
    """Not fatal where it is bound lazily: then the first call ends the process."""

    symbol: Symbol
    stopped_at: LoadedObject | None = None  # where an old loader gives up early


@frozen_by_identity
class ExecutableStack(Fault):
    requester: LoadedObject


@frozen_by_identity
class StaticTls(Fault):
    """Not fatal where the estimate is too close to the limit to be sure."""

    owner: LoadedObject
    size: int
    free: int
    over_aligned: bool = False


@frozen_by_identity
class AddressSpace(Fault):
    largest: LoadedObject
    size: int
    limit: int


@frozen_by_identity
class CpuLevel(Fault):
    requester: LoadedObject
    needed: int
    available: int
