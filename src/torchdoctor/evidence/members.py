"""The files that a job is sure to map, and on whose behalf."""

from collections.abc import Iterable

from torchdoctor.core.values import frozen
from torchdoctor.installs.model import Role, Session
from torchdoctor.loader.objects import LoadedObject


@frozen
class Member:
    loaded: LoadedObject
    role: Role
    package: str = ""  # the extension that brought it in


def members(sessions: Iterable[Session]) -> list[Member]:
    """Each file once. Those opened at first use are left out, as that use may never come."""
    found: dict[object, Member] = {}
    for session in sessions:
        for step in session.steps:
            if step.role == "late" or (step.role == "optional" and not step.load.ok):
                continue
            package = step.label if step.role == "extension" else ""
            for loaded in step.load.objects:
                found.setdefault(loaded.file.identity, Member(loaded, step.role, package))
    return list(found.values())
