"""The libraries of other packages that are loaded after torch, and rely on it."""

import os
from collections.abc import Iterable

from torchdoctor.core.names import matches, natural_order
from torchdoctor.core.rule_formats import Plugin
from torchdoctor.installs.libtorch import links_to_torch
from torchdoctor.installs.model import Install, World
from torchdoctor.installs.plain import is_code
from torchdoctor.installs.python.distributions import distributions
from torchdoctor.installs.python.package import built_for
from torchdoctor.installs.replay import Replay


def load_extensions(replay: Replay, install: Install, folders: Iterable[str]) -> None:
    world = replay.world
    named = {path: _package_of(path, install) for path in install.files}
    packages: dict[str, list[str]] = {}
    for distribution in distributions(world.view, folders):
        name = distribution.name
        if name != "torch" and ("torch" in name or distribution.requires("torch")):
            paths = [p for p in distribution.libraries if _is_extension(replay, p)]
            packages[name] = paths
            named = {path: label for path, label in named.items() if path not in paths}
    for path, label in named.items():
        packages.setdefault(label, []).append(path)
    for label, paths in packages.items():
        plugins: dict[Plugin | None, list[str]] = {}
        for path in paths:
            plugins.setdefault(plugin_entry(world, path, install), []).append(path)
        _load_package(replay, label, plugins.pop(None, []))
        for plugin, builds in plugins.items():
            if plugin and plugin.one_of:
                _load_one_of(replay, label, builds, plugin.one_of)


def plugin_entry(world: World, path: str, install: Install) -> Plugin | None:
    """The table's entry, if the file is one that need not load."""
    cuda = (install.cuda or "").replace(".", "")
    for plugin in world.rules.entries(Plugin):
        if any(matches(path, f"*/{pattern}") for pattern in plugin.paths):
            is_wanted = cuda and os.path.basename(path) == plugin.wanted.replace("{cuda}", cuda)
            return None if is_wanted else plugin
    return None


def _is_extension(replay: Replay, path: str) -> bool:
    world, version = replay.world, replay.host.version if replay.host else None
    is_vendored = os.path.dirname(path).endswith(".libs")  # loaded only as a dependency
    if is_vendored or built_for(path) not in (None, version) or not world.view.find(path):
        return False
    variants = (p for plugin in world.rules.entries(Plugin) if plugin.wanted for p in plugin.paths)
    elf = world.store.find(path)
    is_variant = any(matches(path, f"*/{pattern}") for pattern in variants)
    return is_variant or (links_to_torch(elf) if elf else is_code(world, path))


def _package_of(path: str, install: Install) -> str:
    below = os.path.relpath(path, os.path.dirname(install.root))
    top = os.path.basename(path) if below.startswith("..") else below.partition("/")[0]
    return top.partition(".")[0]


def _load_package(replay: Replay, label: str, paths: list[str]) -> None:
    """A package's own code decides the order, so a library is tried again after the others."""
    while paths:
        failed = []
        for path in paths:
            load = replay.process.dlopen(path)
            if load.ok:
                replay.record(load, "extension", label)
            else:
                failed.append(path)
        if failed == paths:
            break
        paths = failed
    for path in sorted(paths, key=lambda path: not os.path.basename(path).startswith("lib")):
        replay.open(path, role="extension", label=label)


def _load_one_of(replay: Replay, label: str, builds: list[str], lacking: str) -> None:
    newest_first = sorted(builds, key=natural_order, reverse=True)
    if not any(replay.open(path, role="optional").ok for path in newest_first):
        replay.skip(label, f"none of its builds loads, so it will lack {lacking}")
