"""The folders where a copy of a missing library may lie. None is walked."""

import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torchdoctor.core.filesystem import FileView
from torchdoctor.evidence.cmake import build_tree
from torchdoctor.evidence.surroundings import Surroundings
from torchdoctor.installs.model import Session
from torchdoctor.installs.python.interpreter import site_folders
from torchdoctor.installs.sessions import package_folders
from torchdoctor.node.modules import Module

Source = Literal["twin", "install", "build", "module", "variable", "unloaded", "driver", "host"]
_BELOW_A_PREFIX = ("lib", "lib64", "targets/*/lib", "extras/CUPTI/lib64", "nvvm/lib64")
_PREFIX_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "ROCM_PATH", "CONDA_PREFIX")
_WHEEL_FOLDERS = ("nvidia/*/lib", "cusparselt/lib", "torch/lib", "../..")


class Folder(NamedTuple):
    path: str
    source: Source
    where: str
    module: Module | None = None


def likely_folders(around: Surroundings, session: Session) -> list[Folder]:
    """Nearest to the install first."""
    view = around.world.view
    own = [Folder(path, "install", "part of this install") for path in _own(view, session)]
    return [*own, *_of_the_build(view, session), *_of_the_environment(around)]


def library_folders(view: FileView, prefix: str) -> list[str]:
    return [folder for pattern in _BELOW_A_PREFIX for folder in view.glob(prefix, pattern)]


def _own(view: FileView, session: Session) -> Iterator[str]:
    install = session.install
    yield from (install.lib_folder, f"{install.root}/lib", f"{install.root}/lib64")
    if install.kind == "python-torch":
        for site in package_folders(install, session.host):
            # Some systems split one environment over lib and lib64.
            halves = [site, site.replace("/lib64/", "/lib/"), site.replace("/lib/", "/lib64/")]
            for half in dict.fromkeys(halves):
                yield from _wheels(view, half)
    if install.package:
        yield from view.glob(os.path.dirname(install.package), "cuda[0-9]*/lib")


def _of_the_build(view: FileView, session: Session) -> Iterator[Folder]:
    is_built_here = session.install.kind in ("libtorch", "plain")
    tree = build_tree(view, session.target) if is_built_here else None
    for prefix in tree.prefixes if tree else ():
        yield from (
            Folder(f, "build", "which the build used") for f in library_folders(view, prefix)
        )


def _of_the_environment(around: Surroundings) -> Iterator[Folder]:
    view = around.world.view
    env = {name: value for name, value in around.world.env.items() if value}
    for module in around.modules:
        where = f"module {module.full_name}, ${module.variable}"
        yield from (Folder(f, "module", where, module) for f in library_folders(view, module.root))
    for name in filter(env.__contains__, _PREFIX_VARIABLES):
        yield from (Folder(f, "variable", f"${name}") for f in library_folders(view, env[name]))
    for name in filter(env.__contains__, ("VIRTUAL_ENV", "CONDA_PREFIX")):
        for site in site_folders(view, env[name]):
            yield from (Folder(f, "variable", f"a wheel in ${name}") for f in _wheels(view, site))
    for folder in filter(None, env.get("LIBRARY_PATH", "").split(":")):
        yield Folder(folder, "variable", "$LIBRARY_PATH")


def _wheels(view: FileView, site: str) -> list[str]:
    return [folder for pattern in _WHEEL_FOLDERS for folder in view.glob(site, pattern)]
