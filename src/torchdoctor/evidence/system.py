"""The loader, the system libraries and the GPU driver of this machine."""

import re

from torchdoctor.core import limits
from torchdoctor.core.names import looks_like_library
from torchdoctor.evidence.gpu import library
from torchdoctor.evidence.gpu.driver import ask_driver
from torchdoctor.installs.model import World
from torchdoctor.node.saved import SavedNode


def describe_node(world: World, seconds: float) -> SavedNode:
    gpus, process, view = ask_driver(world, None, seconds), library.shell_process(world), world.view
    if process is None:
        return SavedNode(world.system.node, gpus)
    build = process.settings.build
    names = re.findall(
        "/([^/\0]{1,255})\0", view.raw_text(build.cache_file or "", limits.CACHE_BYTES)
    )
    names += (name for folder in build.default_folders for name in view.names(folder))
    libraries = frozenset(n for n in names if n.isprintable() and looks_like_library(n))
    return SavedNode(world.system.node, gpus, build.path, build.release_text, libraries)
