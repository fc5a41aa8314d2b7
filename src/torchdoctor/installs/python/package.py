"""Recognises PyTorch, and reads what it says of itself."""

import os
import re
from dataclasses import replace

from torchdoctor.core.filesystem import FileView
from torchdoctor.installs.model import Host, Install, World
from torchdoctor.installs.python.interpreter import active_python, named_python, site_folders

# Plain or annotated: `cuda = '12.6'`, `cuda: Optional[str] = '12.6'`.
_SETTING = re.compile(r"^(\w+)\s*(?::[^=\n]+)?=\s*[\"']([^\"'\n]{0,200})[\"']", re.M)


def is_package(view: FileView, folder: str) -> bool:
    if os.path.basename(folder) != "torch" or not view.is_file(f"{folder}/__init__.py"):
        return False
    return view.is_file(f"{folder}/version.py") or view.is_folder(f"{folder}/lib")


def describe(world: World, folder: str) -> Install:
    view, site = world.view, os.path.dirname(folder)
    settings = dict(_SETTING.findall(view.text(f"{folder}/version.py") or ""))
    cuda = settings.get("cuda", "")
    prefix = os.path.dirname(os.path.dirname(os.path.dirname(site)))
    # conda keeps the libraries in the prefix, and uv can keep them in its cache.
    elsewhere = [prefix] if view.is_folder(f"{prefix}/conda-meta") else []
    elsewhere += [os.path.dirname(view.real(f"{folder}/__init__.py"))]
    return Install(
        kind="python-torch",
        root=folder,
        main=f"{folder}/lib/libtorch.so",
        lib_folder=f"{folder}/lib",
        version=settings.get("__version__"),
        cuda=cuda if re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,6}){0,3}", cuda) else None,
        rocm=settings.get("rocm") or settings.get("hip"),
        homes=(site, *elsewhere),
        editable=(site,),
    )


def in_environment(world: World, prefix: str) -> Install | None:
    """The torch of a virtual or conda environment, or of a module's folder."""
    view = world.view
    for site in site_folders(view, prefix):
        if is_package(view, f"{site}/torch"):
            return describe(world, f"{site}/torch")
    if view.is_file(f"{prefix}/pyvenv.cfg"):  # it may inherit one
        return on_search_path(world, named_python(world, f"{prefix}/bin/python"))
    return None


def from_environment(world: World) -> Install | None:
    # `uv run` uses a project's .venv without its being activated.
    project = (
        None
        if world.env.get("VIRTUAL_ENV")
        else in_environment(world, world.view.absolute(".venv"))
    )
    return project or on_search_path(world, active_python(world))


def on_search_path(world: World, host: Host | None) -> Install | None:
    folders = [f"{folder}/torch" for folder in host.search_path] if host else []
    copies = [folder for folder in folders if is_package(world.view, folder)]
    return replace(describe(world, copies[0]), shadowed=tuple(copies[1:])) if copies else None


def core_modules(view: FileView, install: Install) -> list[str]:
    return list(view.glob(install.root, "_C.*so"))


def built_for(path: str) -> str | None:
    """The Python version in an extension module's name."""
    match = re.search(r"\.cpython-3(\d+t?)", os.path.basename(path))
    return f"3.{match[1]}" if match else None
