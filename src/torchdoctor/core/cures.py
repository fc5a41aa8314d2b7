"""What would cure a finding. The repair layer turns a cure into changes, and tries them."""

from torchdoctor.core.values import frozen


@frozen
class Provide:
    """Make the library `name` resolve to the file `copy`."""

    name: str
    copy: str


@frozen
class Relink:
    """Turn the file at `path` back into the symlink that it was meant to be."""

    path: str
    target: str


@frozen
class SetAside:
    paths: tuple[str, ...]


@frozen
class DropEntries:
    path: str
    entries: tuple[str, ...]


@frozen
class SetInterpreter:
    path: str
    interpreter: str


@frozen
class ClearStack:
    path: str


Cure = Provide | Relink | SetAside | DropEntries | SetInterpreter | ClearStack
