"""Works out the variables that `conda run` and `micromamba run` give their command."""

import json
import os
import re
from collections.abc import Iterator

from torchdoctor.installs.launch.model import NotFollowed
from torchdoctor.installs.launch.options import Invocation
from torchdoctor.installs.r.shell import evaluate
from torchdoctor.installs.world import World, expand_home

_MAMBA_ROOTS = ("micromamba", ".local/share/mamba")


def conda_run(world: World, program: str, call: Invocation) -> tuple[dict[str, str], str | None]:
    """Gives the variables after activation, and why they may be others."""
    view, active = world.view, world.env.get("CONDA_PREFIX")
    name = call.value("-n", "--name")
    prefix = call.value("-p", "--prefix") or (None if name else active)
    prefix = (
        view.absolute(prefix) if prefix else _named_prefix(world, program, name or "base", call)
    )
    if not view.is_folder(f"{prefix}/conda-meta"):
        raise NotFollowed(f"{prefix} is not a conda environment")
    path = ":".join(filter(None, [f"{prefix}/bin", world.env.get("PATH")]))
    env = {**world.env, "PATH": path, "CONDA_PREFIX": prefix, **_stored_variables(world, prefix)}
    is_leaving = active and not view.same(active, prefix)
    scripts = [*view.glob(active, "etc/conda/deactivate.d/*.sh")] if active and is_leaving else []
    doubt = None
    for script in (*scripts, *sorted(view.glob(prefix, "etc/conda/activate.d/*.sh"))):
        env, unknown = evaluate(view.text(script) or "", env, world.system.node.cpu.machine)
        if unknown:
            doubt = doubt or f"the activation script {script} is not understood"
    return dict(env), doubt


def _named_prefix(world: World, program: str, name: str, call: Invocation) -> str:
    """Finds the environment of a name, which has to be the only one in all the usual places."""
    view = world.view
    root = call.value("-r", "--root-prefix") or world.env.get("MAMBA_ROOT_PREFIX")
    own = os.path.dirname(os.path.dirname(view.real(program)))
    roots = [root] if root else [own, *(expand_home(world, f"~/{f}") for f in _MAMBA_ROOTS)]
    places = roots if name == "base" else [f"{f}/{name}" for f in _folders(world, roots)]
    found = view.distinct(p for p in places if view.is_folder(f"{p}/conda-meta"))
    if len(found) != 1:
        raise NotFollowed(f"it is not clear which conda environment is called {name}")
    return view.absolute(found[0])


def _folders(world: World, roots: list[str]) -> Iterator[str]:
    """Yields the folders that may hold named environments."""
    yield from (f"{root}/envs" for root in (*roots, expand_home(world, "~/.conda")))
    for variable in ("CONDA_ENVS_PATH", "CONDA_ENVS_DIRS"):
        yield from filter(None, world.env.get(variable, "").split(":"))
    for file in ("~/.condarc", "~/.mambarc"):
        text = world.view.text(expand_home(world, file)) or ""
        listed = re.search(r"(?m)^envs_dirs:\s*\n((?:[ \t]*-.*\n?)+)", text)
        entries = re.findall(r"- +(\S+)", listed[1]) if listed else []
        yield from (expand_home(world, entry.strip("'\"")) for entry in entries)


def _stored_variables(world: World, prefix: str) -> dict[str, str]:
    """Reads the variables that packages, and `conda env config vars`, set in an environment."""
    view, found = world.view, dict[str, str]()
    state = f"{prefix}/conda-meta/state"
    for path in (*sorted(view.glob(prefix, "etc/conda/env_vars.d/*")), state):
        try:
            stored = json.loads(view.text(path) or "{}")
            stored = stored.get("env_vars", {}) if path == state else stored
            found |= {name: str(value) for name, value in stored.items()}
        except (ValueError, AttributeError, RecursionError):
            raise NotFollowed(f"{path} is not understood") from None
    return found
