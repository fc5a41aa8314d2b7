"""Why the loader passes over a file, or gives up at it."""

import enum

from torchdoctor.core.values import frozen


class Effect(enum.Enum):
    SKIP = enum.auto()  # the search goes on
    END_LIST = enum.auto()  # the rest of this path list is abandoned
    FATAL = enum.auto()  # the load fails, although a good copy may lie further on
    RISK = enum.auto()  # the file is loaded all the same


class Kind(enum.Enum):
    ABSENT = enum.auto()
    DANGLING = enum.auto()
    UNREADABLE = enum.auto()
    FOREIGN = enum.auto()  # a good file, for another architecture or kernel
    NOT_ELF = enum.auto()
    NOT_A_LIBRARY = enum.auto()
    TRUNCATED = enum.auto()
    MISALIGNED = enum.auto()
    DAMAGED = enum.auto()
    NOEXEC = enum.auto()
    EXCLUDED = enum.auto()  # by NODEFLIB or secure mode


@frozen
class Defect:
    kind: Kind
    effect: Effect
    reason: str  # completes "the file ..."
    loader_says: str = ""


ABSENT = Defect(Kind.ABSENT, Effect.SKIP, "does not exist")


def fatal(kind: Kind, reason: str, loader_says: str = "") -> Defect:
    return Defect(kind, Effect.FATAL, reason, loader_says)
