"""Finds a library in a module that is not loaded, by name and never by crawling."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from torchdoctor.core import limits
from torchdoctor.core.filesystem import FileView
from torchdoctor.core.names import natural_order
from torchdoctor.core.rule_formats import Site
from torchdoctor.node.modules import Module
from torchdoctor.node.sites import match_folder

MAX_VERSIONS = 40
_ABSOLUTE_PATH = re.compile(r"""(?:^|[\s"'{(=,])(/[^\s"'(){}:,;]+)""", re.M)
_QUOTED_PATH = re.compile(r'"(/[^"\n:]+)"')


def available_modules(
    view: FileView, names: Sequence[str], module_path: str, sites: Iterable[Site]
) -> Iterator[Module]:
    """Newest first. A module appears once for each folder that its modulefile mentions."""
    wanted = {name.lower() for name in names}
    for folder in filter(None, module_path.split(":")):
        for name in view.names(folder):
            if name.lower() in wanted:
                yield from _from_modulefiles(view, name, f"{folder}/{name}")
    for pattern in (pattern for site in sites for pattern in site.software):
        yield from _from_layout(view, names, pattern)


def _from_modulefiles(view: FileView, name: str, folder: str) -> Iterator[Module]:
    for file in sorted(view.names(folder), key=natural_order, reverse=True)[:MAX_VERSIONS]:
        if not file.startswith((".version", ".modulerc")) and file != "default":
            text = view.text(f"{folder}/{file}") or ""
            roots = dict.fromkeys(_QUOTED_PATH.findall(text) + _ABSOLUTE_PATH.findall(text))
            for root in list(roots)[: limits.LIST_ENTRIES]:
                yield Module(name, file.removesuffix(".lua"), os.path.normpath(root))


def _from_layout(view: FileView, names: Sequence[str], pattern: str) -> Iterator[Module]:
    fixed = re.split(r"/[^/]*[*?[{]", pattern, maxsplit=1)[0]
    if "**" in pattern or not fixed or not view.is_folder(fixed):  # ** would mean crawling
        return
    for name in dict.fromkeys([*names, *map(str.lower, names)]):
        below = pattern[len(fixed) + 1 :].replace("{name}", name).replace("{version}", "*")
        roots = sorted(view.glob(fixed, below), key=natural_order, reverse=True)
        for root in roots[:MAX_VERSIONS]:
            if (match := match_folder(pattern, root)) and match.groupdict().get("version"):
                yield Module(name, match["version"], root)
