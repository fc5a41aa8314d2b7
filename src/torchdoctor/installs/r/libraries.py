"""R's variables and library folders, worked out as R does at start-up."""

import contextlib
import os
import re
from collections.abc import Iterator

from torchdoctor.core import limits
from torchdoctor.core.names import natural_order
from torchdoctor.installs.model import World
from torchdoctor.installs.programs import expand_home
from torchdoctor.installs.r.variables import NotUnderstood, Variables

_LONGEST_PLATFORM = 100


def r_variables(world: World, home: str | None) -> dict[str, str]:
    """The environment after R has read its Renviron files. The loader has not seen these."""
    variables = Variables(dict(world.env) | ({"R_HOME": home} if home else {}))
    site = [f"{home}/etc/Renviron", world.env.get("R_ENVIRON") or f"{home}/etc/Renviron.site"]
    own = [world.env.get("R_ENVIRON_USER") or ".Renviron", "~/.Renviron"]
    own = [path for path in (expand_home(world, p) for p in own) if world.view.is_file(path)]
    for path in [*(site if home else []), *own[:1]]:
        lines = (line.partition("=") for line in (world.view.text(path) or "").splitlines())
        assignments = [(name.strip(), value.strip()) for name, equals, value in lines if equals]
        for name, value in assignments[: limits.LIST_ENTRIES]:
            if re.fullmatch(r"[A-Za-z_][\w.]*", name):
                # Only the braced form is a variable here.
                text = re.sub(r"\$(?!\{)", "\0", value)
                with contextlib.suppress(NotUnderstood):
                    variables[name] = variables.expand(text).replace("\0", "$")
    return variables


def library_folders(world: World, home: str | None, version: str | None) -> list[str]:
    """What .libPaths() gives. With no R to ask, percent codes match any version."""
    view, variables = world.view, r_variables(world, home)
    platform = variables.get("R_PLATFORM", "*")[:_LONGEST_PLATFORM]
    short = ".".join(version.split(".")[:2]) if version else "*"
    own = [f"{home}/library"] if home else []
    if project := list(_renv_libraries(world, variables, short, platform)):
        return project + own
    architecture, _, rest = platform.partition("-")
    codes = {"V": version or "*", "v": short, "p": platform, "a": architecture, "%": "%"}
    codes |= {"o": rest.partition("-")[2] or "*", "U": f"~/R/{platform}-library/{short}"}
    codes |= {"S": f"{home}/site-library" if home else ""}
    patterns = _entries(variables.get("R_LIBS", ""))
    for name, default in (("R_LIBS_USER", "%U"), ("R_LIBS_SITE", "%S")):
        value = variables.get(name) or default
        if value != "NULL":
            patterns += (
                re.sub("%(.)", lambda m: codes.get(m[1], m[0]), e) for e in _entries(value)
            )
    folders = [folder for pattern in patterns if pattern for folder in _glob(world, pattern)]
    return list(dict.fromkeys(view.absolute(f) for f in [*folders, *own] if view.is_folder(f)))


def _entries(value: str) -> list[str]:
    entries = (entry for entry in value.split(":") if len(entry) < limits.PATH_BYTES)
    return list(dict.fromkeys(entries))[: limits.LIST_ENTRIES]


def _renv_libraries(
    world: World, variables: dict[str, str], version: str, platform: str
) -> Iterator[str]:
    view = world.view
    profile = re.sub("#.*", "", view.text(".Rprofile") or "")
    is_off = variables.get("RENV_CONFIG_AUTOLOADER_ENABLED", "").lower() in ("false", "0")
    if "renv/activate.R" in profile and not is_off:
        root = view.absolute(variables.get("RENV_PATHS_LIBRARY") or "renv/library")
        for prefix in ("*/", ""):  # newer releases put the name of the system first
            yield from view.glob(root, f"{prefix}R-{version}/{platform}")


def _glob(world: World, pattern: str) -> list[str]:
    path = os.path.join(world.view.cwd, expand_home(world, pattern))
    if world.view.is_folder(path):
        return [path]
    return sorted(world.view.glob("/", path.strip("/")), key=natural_order)
