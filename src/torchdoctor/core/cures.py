"""What would cure a finding. The repair layer turns a cure into changes, and tries them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Provide:
    """Make the library `name` resolve to the file `copy`."""

    name: str
    copy: str


@dataclass(frozen=True)
class Relink:
    """Turn the file at `path` back into the symlink that it was meant to be."""

    path: str
    target: str


@dataclass(frozen=True)
class SetAside:
    paths: tuple[str, ...]


@dataclass(frozen=True)
class DropEntries:
    path: str
    entries: tuple[str, ...]


@dataclass(frozen=True)
class SetInterpreter:
    path: str
    interpreter: str


@dataclass(frozen=True)
class ClearStack:
    path: str


Cure = Provide | Relink | SetAside | DropEntries | SetInterpreter | ClearStack
