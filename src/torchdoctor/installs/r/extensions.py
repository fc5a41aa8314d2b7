"""Finds the R packages that build on torch, and the libraries that they open after it.

Such a library links to LibTorch with no path to it, since torch has loaded it by then.
"""

import os
from collections.abc import Sequence

from torchdoctor.core import limits
from torchdoctor.fs.view import FileView
from torchdoctor.installs.build_info import needs_first
from torchdoctor.installs.model import Install
from torchdoctor.installs.r.jobs.acts import Session
from torchdoctor.installs.sequence import CERTAIN, Occasion, Open, Step
from torchdoctor.installs.world import World
from torchdoctor.loader.process import DlopenMode
from torchdoctor.packages.r import imports, package_holding
from torchdoctor.packages.r_installed import RPackage, read_package

_CODE_FOLDERS = ("lib64", "lib", "libs")
_MOST_LIBRARIES = 64


def spare_steps(
    world: World, install: Install, session: Session, taken: Sequence[Step]
) -> list[Step]:
    """Lists what the installed or named extensions would open, apart from what is `taken`."""
    opened = {step.path for step in taken if isinstance(step, Open)}
    return [
        step
        for folder in _installed(world.view, install, session.libraries)
        for step in extension_opens(world, install, read_package(world.view, folder), session)
        if step.path not in opened
    ]


def extension_opens(
    world: World,
    install: Install | None,
    package: RPackage,
    session: Session,
    occasion: Occasion = CERTAIN,
) -> list[Open]:
    """Lists what loading an extension opens. Its .onLoad does nothing unless torch is installed."""
    view, name = world.view, package.name
    is_installed = install is not None and view.exists(install.main)
    own = _own_libraries(world, package, session) if is_installed else []
    # Without a useDynLib, .onLoad opens the package's compiled code after what that links to.
    compiled = view.glob(f"{view.real(package.folder)}/libs", f"{name}.so") if own else ()
    last = [path for path in compiled if package.is_bare or path not in package.libraries]
    first = [path for path in package.libraries if path not in last]
    return [
        Open(
            path, DlopenMode.GLOBAL if path in own else DlopenMode.NOW, "extension", name, occasion
        )
        for path in (*first, *own, *last)
    ]


def _installed(view: FileView, install: Install, libraries: Sequence[str]) -> list[str]:
    """A package can be built only where it finds torch, so later libraries are not searched."""
    own = os.path.dirname(install.package or "")
    searched = [*libraries[: libraries.index(own)], own] if own in libraries else [own]
    found: dict[str, str] = {}
    for path in install.files:
        if folder := package_holding(view, path):
            found.setdefault(os.path.basename(folder), folder)
    seen = {"torch"}
    for library in filter(None, searched):
        for name in view.names(library)[: limits.LIST_ENTRIES * 4]:
            folder = f"{library}/{name}"
            has_code = name not in seen and any(
                view.is_folder(f"{folder}/{each}") for each in _CODE_FOLDERS
            )
            if has_code and "torch" in imports(view, folder):
                found.setdefault(name, folder)
            seen.add(name)
    return list(found.values())


def _own_libraries(world: World, package: RPackage, session: Session) -> list[str]:
    """Goes by the names in the package's code, or else takes all of its folder of libraries."""
    view, code = world.view, package.code
    if not (package.is_bare or (code and {"dyn.load", "library.dynam"} & code.names)):
        return []
    strings = code.strings if code else ()
    variable = f"{package.name.upper()}_HOME"
    home = session.variables.get(variable) if variable in strings else None
    root = view.real(os.path.join(session.folder, home) if home else package.folder)
    compiled = {*package.libraries, f"{root}/libs/{package.name}.so"}
    paths = [p for f in _CODE_FOLDERS for p in view.glob(root, f"{f}/*.so") if p not in compiled]
    by_name = {name: path for path in reversed(paths) for name in _spellings(path)}
    texts = (os.path.basename(text).removesuffix(".so") for text in strings)
    named = [by_name[text] for text in texts if text in by_name]
    takes_all = not code or "list.files" in code.names or len(paths) == 1
    unnamed = [path for path in paths if takes_all and not path.startswith(f"{root}/libs/")]
    # The code opens them in an order that works, which its strings need not show.
    return list(needs_first(world.store, list(dict.fromkeys(named or unnamed))[:_MOST_LIBRARIES]))


def _spellings(path: str) -> tuple[str, str]:
    name = os.path.basename(path).removesuffix(".so")
    return name, name.removeprefix("lib")
