"""Finds the files below the paths that were named, and the roots that they belong to."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import command
from torchdoctor.repair.store import STORE_NAME
from torchdoctor.repair.store.layout import Store, real_path


@dataclass
class Found:
    files: list[str] = field(default_factory=list)
    named: set[str] = field(default_factory=set)  # those of them that were on the command line
    roots: set[str] = field(default_factory=set)


def walk(paths: Sequence[str]) -> Found:
    found = Found()
    for path in paths:
        real = _checked(path)
        if os.path.isdir(real):
            found.roots.add(real)
            _descend(real, found)
        else:
            found.roots.add(os.path.dirname(real))
            found.files.append(real)
            found.named.add(real)
    found.files = sorted(set(found.files))
    return found


def _checked(path: str) -> str:
    if not path:
        raise TorchDoctorError("a --path is empty", "Check for a variable that is not set.")
    try:
        mode = os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise TorchDoctorError(f"{path} does not exist") from None
    if not os.path.exists(path):
        raise TorchDoctorError(f"{path} is a symlink that leads nowhere")
    real = real_path(path)
    if stat.S_ISLNK(mode):
        raise TorchDoctorError(
            f"{path} is a symlink, and what it leads to may be shared with others",
            f"To patch that, name it: {command('--path', real)}",
        )
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise TorchDoctorError(f"{path} is neither a file nor a folder")
    if STORE_NAME in real.split("/"):
        raise TorchDoctorError(
            f"{path} is among torchdoctor's backups, which must stay as they are"
        )
    return real


def _descend(top: str, found: Found) -> None:
    pending = [top]
    while pending:
        folder = pending.pop()
        try:
            device = os.lstat(folder).st_dev
            with os.scandir(folder) as listing:
                entries = list(listing)
        except FileNotFoundError:  # removed as we walked
            continue
        for entry in entries:
            if entry.name == STORE_NAME:
                if Store(folder).is_busy():
                    found.roots.add(folder)
            elif entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
                if entry.stat(follow_symlinks=False).st_dev != device:
                    found.roots.add(entry.path)  # a rename cannot cross into another mount
            elif entry.is_file(follow_symlinks=False):
                found.files.append(entry.path)
