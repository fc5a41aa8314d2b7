"""Environment modules: which are loaded, and which one a path belongs to."""

import os
from collections.abc import Iterable, Mapping

from torchdoctor.core.filesystem import FileView
from torchdoctor.core.paths import is_inside
from torchdoctor.core.rule_formats import Site
from torchdoctor.core.values import frozen
from torchdoctor.node.sites import match_folder


@frozen
class Module:
    name: str
    version: str
    root: str
    variable: str | None = None  # the EBROOT variable that names it, if it is loaded

    @property
    def full_name(self) -> str:
        return f"{self.name}/{self.version}" if self.version else self.name


def loaded_modules(env: Mapping[str, str]) -> list[Module]:
    """Those that EasyBuild made, since only they say where their files are."""
    listed = [entry.partition("/") for entry in env.get("LOADEDMODULES", "").split(":")]
    spellings = {_variable_part(name): (name, version) for name, _, version in listed}
    modules = []
    for variable, root in sorted(env.items()):
        if variable.startswith("EBROOT") and root:
            key = variable.removeprefix("EBROOT")
            name, version = spellings.get(key, (key.lower(), env.get(f"EBVERSION{key}", "")))
            modules.append(Module(name, version.lstrip("."), root.rstrip("/"), variable))
    return modules


def module_of(
    view: FileView, path: str, loaded: Iterable[Module], sites: Iterable[Site]
) -> Module | None:
    spellings = [view.absolute(path), view.real(path)]
    holders = [m for m in loaded if any(is_inside(spelling, m.root) for spelling in spellings)]
    if holders:
        return max(holders, key=lambda module: len(module.root))
    for pattern in (pattern for site in sites for pattern in site.software):
        for spelling in spellings:
            match = match_folder(pattern, os.path.dirname(spelling))
            if match and match.groupdict().keys() == {"name", "version"}:
                return Module(match["name"], match["version"], match.group())
    return None


def name_to_load(module: Module, site: Site | None) -> str:
    """What to give `module load`, where a site hides a module behind another."""
    for alias in site.module_aliases if site else ():
        hidden, _, shown = alias.partition("=")
        if module.name.lower() == hidden:
            return "/".join(filter(None, [shown, ".".join(module.version.split(".")[:2])]))
    return module.full_name


def _variable_part(name: str) -> str:
    return name.upper().replace("+", "PLUS").replace("-", "MIN").replace(".", "")
