"""What the command line and the environment ask of every file."""

import os
from collections.abc import Mapping, Sequence

from torchdoctor.core.filesystem import FileView
from torchdoctor.core.values import frozen
from torchdoctor.repair.folders import check_added_folder

FIRST_LIB64_STACK = 2023


@frozen
class Prefix:
    """A software stack with a glibc of its own."""

    variable: str
    root: str
    loader_folders: tuple[str, ...]  # the likelier first


@frozen
class Request:
    folders: tuple[str, ...] = ()
    add_origin: bool = False
    prefix: Prefix | None = None
    any_interpreter: bool = False
    force: bool = False


def make_request(
    env: Mapping[str, str],
    *,
    add_paths: Sequence[str] = (),
    add_origin: bool = False,
    any_interpreter: bool = False,
    force: bool = False,
) -> Request:
    view = FileView()
    folders = [folder for value in add_paths for folder in value.split(":")]
    if not force:
        for folder in folders:
            check_added_folder(view, folder, env)
    # The loader would read a relative entry from the working directory of each job.
    entries = [
        folder if folder[0] in "/$" else view.absolute(folder) for folder in folders if folder
    ]
    return Request(tuple(entries), add_origin, _prefix(env, view), any_interpreter, force)


def _prefix(env: Mapping[str, str], view: FileView) -> Prefix | None:
    for variable in ("NIXUSER_PROFILE", "EPREFIX", "EESSI_EPREFIX"):
        if root := env.get(variable):
            year = env.get("EBVERSIONGENTOO", "").strip()
            is_old = year.isdecimal() and int(year[:9]) < FIRST_LIB64_STACK
            lib_first = is_old or variable == "NIXUSER_PROFILE"
            folders = ("lib", "lib64") if lib_first else ("lib64", "lib")
            return Prefix(variable, root if os.path.isabs(root) else view.absolute(root), folders)
    return None
