"""A change in words."""

import os
from collections.abc import Iterator

from torchdoctor.core.changes import Change, ElfEdit, Link, MoveAside, SearchPath
from torchdoctor.elf.linkage import Linkage
from torchdoctor.installs.model import World


def describe(world: World, change: Change) -> str:
    """Empty for an edit that changes nothing."""
    name = os.path.basename(change.path)
    if isinstance(change, Link):
        return f"link {name} to {change.target}"
    if isinstance(change, MoveAside):
        return f"move {name} aside"
    return ", and ".join(_edit_parts(name, world.store.open(change.path).linkage, change.edit))


def _edit_parts(name: str, old: Linkage, edit: ElfEdit) -> Iterator[str]:
    if edit.search_path and edit.search_path != old.search_path:
        yield from _path_parts(name, old.search_path, edit.search_path)
    for needed in edit.add_needed:
        if needed not in old.needed:
            yield f"have {name} load {needed}"
    if edit.interpreter:
        yield f"make {edit.interpreter} the loader of {name}"
    if edit.clear_executable_stack:
        yield f"clear the executable-stack flag of {name}"


def _path_parts(name: str, old: SearchPath, new: SearchPath) -> list[str]:
    tag, parts = new.tag.upper(), []
    if old.entries and new.tag != old.tag:
        parts.append(f"turn the {old.tag.upper()} of {name} into an {tag}")
    added = [entry for entry in new.entries if entry not in old.entries]
    parts += [f"add {entry} to the {tag} of {name}" for entry in added]
    gone = [entry or "an empty entry" for entry in old.entries if entry not in new.entries]
    parts += [f"remove {entry} from the {tag} of {name}" for entry in dict.fromkeys(gone)]
    return parts or [f"put {new.entries[0]} first in the {tag} of {name}"]
