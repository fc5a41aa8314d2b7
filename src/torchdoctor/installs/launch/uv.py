"""Works out the environment that `uv run` uses, and whether it will change that first."""

import os
import re
import sys
from typing import Any

from torchdoctor.core import limits
from torchdoctor.core.paths import ancestors
from torchdoctor.installs.launch.model import NotFollowed
from torchdoctor.installs.launch.options import Invocation
from torchdoctor.installs.python.interpreter import python_of
from torchdoctor.installs.world import World
from torchdoctor.packages.environment import Packages

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_OTHER_CHOICES = ("UV_PYTHON", "UV_ENV_FILE", "UV_ISOLATED", "UV_WORKING_DIR", "UV_PROJECT")


def uv_run(world: World, call: Invocation) -> tuple[dict[str, str], list[str], str | None]:
    """Gives the variables and the command that uv starts, and why the job may meet others."""
    view, env, words = world.view, world.env, call.command
    folders = list(ancestors(view.absolute(call.value("--project") or ".")))
    files = [] if call.value("--no-project") == "" else [f"{f}/pyproject.toml" for f in folders]
    project = next(filter(view.is_file, files), None)
    settings = _settings(world, project) if project else {}
    if project and "project" in settings:
        own = env.get("UV_PROJECT_ENVIRONMENT") or ".venv"
        active = env.get("VIRTUAL_ENV") if call.value("--active") == "" else None
        prefix = active or os.path.join(os.path.dirname(project), own)
    else:
        venvs = (f"{f}/.venv" for f in folders if view.is_folder(f"{f}/.venv"))
        prefix, project = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX") or next(venvs, ""), None
    python = python_of(world, prefix) if prefix else None
    if python is None:
        raise NotFollowed("uv has yet to make or choose the job's environment")
    doubts = [f"{name} changes what uv runs" for name in _OTHER_CHOICES if env.get(name)]
    if words and re.search(r"(?m)^# /// script", view.text(words[0], 1 << 14) or ""):
        doubts.append(f"uv makes an environment of its own for {words[0]}")
    wanted = next(filter(None, (view.text(f"{f}/.python-version") for f in folders)), "").strip()
    if python.defect or (wanted and not f"{wanted}.".startswith(f"{python.version}.")):
        doubts.append(f"uv may use another Python than {python.path}")
    is_unsynced = call.value("--no-sync") == "" or env.get("UV_NO_SYNC") in ("1", "true")
    if project and not is_unsynced:
        packages = Packages(view, python.search_path, python.version, None)
        if name := _to_be_installed(world, project, settings, packages):
            doubts.append(f"uv may first install {name}")
    if call.value("-m", "--module") == "":
        words = [python.path, "-m", *words]
    elif words and (words[0].endswith(".py") or words[0] == "-"):
        words = [python.path, *words]
    path = ":".join(filter(None, [f"{prefix}/bin", env.get("PATH")]))
    return {**env, "PATH": path, "VIRTUAL_ENV": prefix}, words, next(iter(doubts), None)


def _settings(world: World, project: str) -> dict[str, Any]:
    try:
        return tomllib.loads(world.view.text(project, limits.RULE_FILE_BYTES) or "")
    except (ValueError, RecursionError):
        raise NotFollowed(f"{project} is not understood") from None


def _to_be_installed(
    world: World, project: str, settings: dict[str, Any], packages: Packages
) -> str | None:
    """Names a package that the project lacks, or has in another release than its lock says."""
    try:
        own = settings["project"]
        groups = settings.get("dependency-groups", {})
        wanted = [*own.get("dependencies", []), *groups.get("dev", [])]
        of_uv = settings.get("tool", {}).get("uv", {})
        is_built = "build-system" in settings or of_uv.get("package")
        wanted += [own["name"]] if is_built else []
    except (AttributeError, KeyError, TypeError):
        return "the project's dependencies"
    lock = world.view.raw_text(f"{os.path.dirname(project)}/uv.lock", limits.RECORD_BYTES)
    locked: dict[str, list[str]] = {}
    for name, version in re.findall(r'\[\[package\]\]\s+name = "(.+)"\s+version = "(.+)"', lock):
        locked.setdefault(name, []).append(version)
    stale = (d.name for d in packages.all if d.version not in locked.get(d.name, [d.version]))
    if wanted and not locked:  # It resolves them anew, perhaps to later releases.
        return "the project's dependencies"
    return next(stale, None) or packages.first_unmet([str(each) for each in wanted])
