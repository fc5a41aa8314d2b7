"""Finds programs as a shell does."""

import os
from collections.abc import Iterator

from torchdoctor.installs.model import World


def on_path(world: World, name: str) -> Iterator[str]:
    for folder in world.env.get("PATH", "").split(":"):
        path = os.path.join(folder or ".", name)
        file = world.view.find(path)
        if file and file.is_regular and file.entry.mode & 0o111:
            yield world.view.absolute(path)


def expand_home(world: World, path: str) -> str:
    home = world.env.get("HOME")
    return home + path[1:] if home and (path == "~" or path.startswith("~/")) else path
