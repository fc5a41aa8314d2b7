"""What R opens for `library(torch)`, in order."""

import os

from torchdoctor.core.filesystem import FileView
from torchdoctor.core.names import natural_order
from torchdoctor.core.text import listing
from torchdoctor.installs.model import Absence, Host, Install, World
from torchdoctor.installs.r.description import compiled_code, imports
from torchdoctor.installs.r.libraries import r_variables
from torchdoctor.installs.r.package import is_package, lantern_folder
from torchdoctor.installs.replay import Replay
from torchdoctor.loader.process import Mode

# Attached in every session, so what they need is loaded before torch asks for anything.
_DEFAULT_PACKAGES = ("methods", "utils", "grDevices", "graphics", "stats")


def start_r(replay: Replay, host: Host) -> None:
    for name in _DEFAULT_PACKAGES if host.home else ():
        for path in compiled_code(replay.world.view, f"{host.home}/library/{name}", name):
            replay.open(path, role="optional")


def load_torch(replay: Replay, install: Install, host: Host) -> None:
    view = replay.world.view
    own_library = [os.path.dirname(install.package)] if install.package else []
    libraries = list(dict.fromkeys([*host.search_path, *own_library]))
    if install.package:
        _load_imports(replay, install.package, libraries)
        package = view.real(install.package)
        for path in compiled_code(view, package, "torchpkg"):
            replay.open(path)
    if _is_from(install, "0.17"):
        for path in toolkit_libraries(replay.world, libraries, host.home):
            replay.open(path, Mode.GLOBAL | Mode.LAZY, role="optional")
    if view.find(install.main) or view.is_link(install.main):
        replay.open(install.main, Mode.DEEPBIND if _is_from(install, "0.14") else Mode.GLOBAL)


def absences(view: FileView, install: Install) -> list[Absence]:
    """R calls torch installed only when both of its downloads are there."""
    is_real_package = bool(install.package and is_package(view, install.package))
    paths = [install.main, *([f"{install.lib_folder}/libtorch.so"] if is_real_package else [])]
    found = [Absence(path) for path in paths if not view.find(path) and not view.is_link(path)]
    if install.shadowed_by and is_real_package and not lantern_folder(view, install.shadowed_by):
        found.append(Absence(install.shadowed_by, "home"))
    return found


def toolkit_libraries(world: World, libraries: list[str], home: str | None) -> list[str]:
    """The CUDA libraries of a `cuda12.x` package, which torch loads ahead of its own."""
    view, variables = world.view, r_variables(world, home)
    choice = variables.get("TORCH_CUDATOOLKIT") or variables.get("CUDA", "")
    if choice.upper() == "FALSE":
        return []
    installed = {
        os.path.basename(package): package
        for library in reversed(libraries)
        for package in view.glob(library, "cuda[0-9]*.[0-9]*")
    }
    newest = max(installed, key=natural_order, default="")
    name = f"cuda{choice}" if choice[:1].isdigit() else newest
    if name not in installed:
        return []
    paths = view.glob(view.real(installed[name]), "lib/*.so*")
    return [path for path in paths if not view.is_link(path)]


def _is_from(install: Install, release: str) -> bool:
    return install.version is None or natural_order(install.version) >= natural_order(release)


def _load_imports(replay: Replay, package: str, libraries: list[str]) -> None:
    view = replay.world.view
    seen, missing = {"torch", *_DEFAULT_PACKAGES}, []
    stack = [("", "", iter(imports(view, package)))]
    while stack:
        name = next((name for name in stack[-1][2] if name not in seen), None)
        if name is None:  # everything that it imports is loaded
            name, folder, _ = stack.pop()
            for path in compiled_code(view, folder, name) if folder else ():
                role = "extension" if replay.role == "torch" else replay.role
                replay.open(path, role=role, label=name)
            continue
        seen.add(name)
        folders = (f"{library}/{name}" for library in libraries)
        if found := next((f for f in folders if view.is_file(f"{f}/DESCRIPTION")), None):
            stack.append((name, view.real(found), iter(imports(view, found))))
        else:
            missing.append(name)
    if missing:
        replay.skip("imported R packages", f"not in this R's libraries: {listing(missing)}")
