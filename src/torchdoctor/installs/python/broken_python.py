"""Tells why an interpreter cannot start, or cannot see its environment's packages."""

import os
from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.core.actions import Unset
from torchdoctor.core.findings import Evidence, Remedy
from torchdoctor.core.text import command
from torchdoctor.installs.model import Explanation
from torchdoctor.installs.python.base_python import (
    BasePython,
    VirtualEnvironment,
    base_python,
    versions_below,
)
from torchdoctor.installs.world import World, on_path
from torchdoctor.packages.conda import CondaEnvironment


def made_for(world: World, environment: VirtualEnvironment, base: BasePython) -> str | None:
    """Gives the version of Python whose packages an environment holds."""
    view = world.view
    if view.is_folder(f"{environment.root}/lib/python{base.version}/site-packages"):
        return base.version
    versions, settings = versions_below(view, environment.root), environment.settings
    stated = f"{settings.get('version') or settings.get('version_info')}."
    fitting = (version for version in versions if stated.startswith(f"{version.rstrip('t')}."))
    return next(fitting, versions[-1] if versions else base.version)


def defect_of(
    world: World, path: str, environment: VirtualEnvironment | None, base: BasePython
) -> Explanation | None:
    """Says what keeps the interpreter at a path from importing anything of its environment."""
    view = world.view
    wanted = made_for(world, environment, base) if environment else None
    if not view.find(path):
        end = view.link_end(path)
        state = "is missing" if end == path else f"leads to {end}, which does not exist"
        cause, evidence = f"the environment's Python {state}", Evidence("missing", end)
        if environment is None:
            return Explanation(_reinstall_in_conda(world, path, base), cause, (evidence,))
    elif environment and wanted != base.version:
        cause = f"the environment was made for Python {wanted}, and now starts {base.version}"
        evidence = Evidence("leads to", view.real(path))
    elif base.library or not base.version or _has_other_library(world, base):
        return None
    elif home := world.env.get("PYTHONHOME"):
        cause = f"PYTHONHOME leads to no standard library of Python {base.version}"
        remedy = Remedy("let Python find its own", action=Unset("PYTHONHOME"))
        return Explanation(remedy, f"{cause}, so it cannot start", (Evidence("set to", home),))
    elif environment and (home := environment.settings.get("home")):
        cause = "the Python that the environment was made from is gone, so it cannot start"
        evidence = Evidence("missing", f"{os.path.dirname(home)}/lib/python{base.version}/os.py")
    else:
        return None
    return Explanation(_attach_again(world, environment, wanted), cause, (evidence,))


def lost_settings(world: World, prefix: str, version: str | None) -> Explanation | None:
    """Recognises a virtual environment without its pyvenv.cfg, by the links that a purge leaves."""
    view, python, settings = world.view, f"{prefix}/bin/python", f"{prefix}/pyvenv.cfg"
    # conda's prefixes and a user's ~/.local may have the same links, and never had the file.
    if os.path.basename(prefix) == ".local" or view.is_folder(f"{prefix}/conda-meta"):
        return None
    has_lib64 = view.link_target(f"{prefix}/lib64") == "lib"
    leads_out = view.is_file(python) and not view.contains(prefix, python)
    is_like_one = leads_out and (has_lib64 or view.is_file(f"{prefix}/bin/activate"))
    if not is_like_one or view.has_name(settings):
        return None
    guessed = {"home": os.path.dirname(view.real(python)), "include-system-site-packages": "false"}
    cause = "the environment has lost its pyvenv.cfg, so its Python does not see its packages"
    remedy = _attach_again(world, VirtualEnvironment(prefix, guessed), version)
    return Explanation(remedy, cause, (Evidence("missing", settings),))


def _has_other_library(world: World, base: BasePython) -> bool:
    """Looks for a standard library in a zip file, or on PYTHONPATH."""
    archive = f"{base.prefix}/{base.lib}/python{(base.version or '').replace('.', '')}.zip"
    given = filter(None, world.env.get("PYTHONPATH", "").split(":"))
    return world.view.exists(archive) or any(world.view.exists(f"{f}/encodings") for f in given)


def _reinstall_in_conda(world: World, path: str, base: BasePython) -> Remedy:
    from torchdoctor.packages.actions import PackageAction
    from torchdoctor.packages.installers import conda_installer, relink

    conda = CondaEnvironment(world.view, os.path.dirname(os.path.dirname(path)))
    if python := conda.named("python"):
        return Remedy("reinstall it", action=relink(world.view, world.env, conda, python))
    wanted = f"python={base.version.rstrip('t')}" if base.version else "python"
    installer = conda_installer(world.view, world.env, conda)
    return Remedy("reinstall it", action=PackageAction(installer, (wanted,), again=True))


def _attach_again(world: World, environment: VirtualEnvironment, version: str | None) -> Remedy:
    """venv keeps the packages of a folder that it is run on again, but also any old links."""
    root, name = environment.root, f"python{version or 3}"
    links = [f"{root}/bin/{link}" for link in dict.fromkeys(["python", "python3", name])]
    if name.endswith("t"):
        links.append(f"{root}/bin/{name[:-1]}")
    options = ["--system-site-packages"] if environment.inherits else []
    found = next(_working_pythons(world, environment, version), None)
    python = found or name
    steps = [
        command("rm", "-f", *links),
        command(python, "-m", "venv", "--upgrade", "--without-pip", *options, root),
    ]
    if found:
        text = f"attach the environment to this Python {version}, which keeps its packages"
        return Remedy(text, " && ".join(steps))
    text = f"load or install Python {version or 3}, and then attach the environment to it"
    return Remedy(text, " && ".join([command(python, "-V"), *steps]))


def _working_pythons(
    world: World, environment: VirtualEnvironment, version: str | None
) -> Iterator[str]:
    view, home = world.view, environment.settings.get("home", "/usr/bin")
    name = f"python{version}"
    # pyenv, uv and module trees keep the releases side by side.
    releases = os.path.dirname(os.path.dirname(home))
    beside = view.glob(releases or "/", f"*{(version or '').rstrip('t')}*/bin/{name}")
    plain = replace(world, env={})
    for places in ([f"{home}/{name}"], beside, on_path(world, name), [f"/usr/bin/{name}"]):
        for path in map(view.real, places):
            if world.store.find(path) and not view.contains(environment.root, path):
                base = base_python(plain, path, None)
                if base.library and base.version == version:
                    yield path
