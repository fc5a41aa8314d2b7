"""Which distribution installed a Python module, by RECORD files and by conda's own lists."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container
from functools import cached_property

from torchdoctor.core import limits
from torchdoctor.fs.view import FileView
from torchdoctor.packages.conda import CondaEnvironment
from torchdoctor.packages.environment import Packages, UnmetPin
from torchdoctor.packages.wheels import Distribution, canonical

_ENDING = r"(?:\.py|\.(?:[\w-]+\.)?so)"


class Records:
    """Looks up modules in the records of one environment, and reads no more than it must."""

    def __init__(self, view: FileView, packages: Packages) -> None:
        self._view = view
        self._packages = packages
        self._sites = sorted({f"{each.site}/" for each in packages.all}, key=len, reverse=True)
        self._owners: dict[tuple[str, str], list[Distribution]] = {}
        self._owner_of_file: dict[str, Distribution | None] = {}
        self._modules: dict[Distribution, dict[str, str]] = {}
        self._sources: dict[Distribution, list[str]] = {}
        self._pins: dict[tuple[Distribution, str], UnmetPin | None] = {}

    def modules_of(self, distribution: Distribution) -> dict[str, str]:
        """Maps each module's path from site-packages, without its ending, to that ending."""
        if distribution not in self._modules:
            modules = dict.fromkeys(self._sources_of(distribution), ".py")
            for path in distribution.libraries:
                stem, dot, ending = path.removeprefix(f"{distribution.site}/").partition(".")
                modules[stem] = dot + ending
            self._modules[distribution] = modules
        return self._modules[distribution]

    def import_name(self, distribution: Distribution) -> str | None:
        """Names the package that holds most of a distribution's modules, as PIL does for pillow."""
        modules = self.modules_of(distribution)
        tops = Counter(_outermost_package(stem, modules) for stem in modules)
        return next((top for top, _ in tops.most_common() if top), None)

    def is_sound(self, name: str) -> bool:
        """Tells whether a package has all its modules and requirements."""
        package = self._packages.named(name)
        if package is None or not self._sources_of(package):
            return False
        return not (self._packages.unmet_pins_of(package) or self.lost_modules(package))

    def lost_modules(self, package: Distribution) -> list[str]:
        """Lists the Python files of a RECORD that their folders no longer list."""
        below: defaultdict[str, set[str]] = defaultdict(set)
        for stem in self._sources_of(package):
            folder, _, last = stem.rpartition("/")
            below[folder].add(f"{last}.py")
        folders = {f"{package.site}/{folder}": names for folder, names in below.items()}
        gone = ((f, self._view.absent_from(f, own)) for f, own in folders.items())
        return [os.path.join(folder, name) for folder, names in gone for name in sorted(names)]

    def owner(self, path: str) -> Distribution | None:
        """Finds the distribution whose RECORD lists a module's file."""
        if path not in self._owner_of_file:
            site, below = self._split(path)
            owners = self._owners_of(site, below)
            if len(owners) > 1:
                stem = below.partition(".")[0]
                owners = [each for each in owners if stem in self.modules_of(each)]
            self._owner_of_file[path] = owners[0] if owners else None
        return self._owner_of_file[path]

    def module_in(self, folder: str, name: str) -> str | None:
        """Gives the file that a RECORD lists for a module or package of this name in a folder."""
        site, below = self._split(f"{folder}/{name}")
        for owner in self._owners_of(site, below):
            modules = self.modules_of(owner)
            for stem in (below, f"{below}/__init__"):
                if stem in modules:
                    return f"{site}{stem}{modules[stem]}"
        return None

    def lost_init(self, folder: str) -> str | None:
        """Gives the __init__.py that a folder without one had, even if its RECORD has gone too."""
        site, top = os.path.split(folder)
        own = self._packages.named(canonical(top))
        if own and own.site == site and own.has_lost_record:
            # A system's packages come without a RECORD, and one of those may be a true namespace.
            is_purged = top == "torch" or not self._view.exists(f"{own.folder}/METADATA")
            return f"{folder}/__init__.py" if is_purged else None
        return self.module_in(folder, "__init__")

    def module_at(self, place: str) -> str | None:
        """Gives the file of the module at a path that has no ending, by any record at all."""
        return self.module_in(*os.path.split(place)) or self._by_conda(place, None)[1]

    def conda_owner(self, path: str) -> str | None:
        """Names the conda package that installed a file."""
        return self._by_conda(path, "")[0]

    def unmet_pin(self, importer: str, imported: str) -> UnmetPin | None:
        """Finds what the owner of one file asks of the owner of another, and does not get."""
        if (holder := self.owner(importer)) and (needed := self.owner(imported)):
            return self._unmet_pin(holder, needed.name)
        return None

    def pin_for(self, importer: str, module: str) -> UnmetPin | None:
        """Finds the unmet requirement of a file's owner that would supply a module."""
        holder, top = self.owner(importer), module.partition(".")[0]
        if holder is None:
            return None
        owners = (each for site in self._sites for each in self._owners_of(site, top))
        names = [each.name for each in owners] or [canonical(top)]
        return next(filter(None, (self._unmet_pin(holder, name) for name in names)), None)

    def _sources_of(self, distribution: Distribution) -> list[str]:
        """Lists the paths of its Python files from site-packages, without their ending."""
        if distribution not in self._sources:
            # Each row starts with a path. Most of torch's are headers, which this passes quickly.
            pieces = distribution.record.split(".py,", limits.MODULES)[:-1]
            self._sources[distribution] = [piece[piece.rfind("\n") + 1 :] for piece in pieces]
        return self._sources[distribution]

    def _unmet_pin(self, holder: Distribution, name: str) -> UnmetPin | None:
        if (holder, name) not in self._pins:
            pins = self._packages.unmet_pins_of(holder, name)
            self._pins[holder, name] = pins[-1] if pins else None
        return self._pins[holder, name]

    def _split(self, path: str) -> tuple[str, str]:
        for site in self._sites:
            if path.startswith(site):
                return site, path[len(site) :]
        return "", ""

    def _owners_of(self, site: str, below: str) -> list[Distribution]:
        """Finds the owners of a top-level name. A namesake spares the reading of every RECORD."""
        top = below.partition("/")[0].partition(".")[0]
        if top and (site, top) not in self._owners:
            namesake = self._packages.named(canonical(top))
            is_here = namesake is not None and f"{namesake.site}/" == site
            found = [namesake] if namesake and is_here else self._by_top.get((site, top), [])
            self._owners[site, top] = found
        return self._owners.get((site, top), [])

    @cached_property
    def _by_top(self) -> dict[tuple[str, str], list[Distribution]]:
        found: dict[tuple[str, str], list[Distribution]] = {}
        for each in self._packages.all:
            tops = (self._view.text(f"{each.folder}/top_level.txt") or "").split()
            for top in tops or dict.fromkeys(re.findall(r"\n(\w+)[/.]", f"\n{each.record}")):
                found.setdefault((f"{each.site}/", top), []).append(each)
        return found

    def _by_conda(self, path: str, ending: str | None) -> tuple[str | None, str | None]:
        """Searches conda-meta for a path, with that ending or any of a module's."""
        prefix, lib, below = path.rpartition("/lib/python")
        endings = rf"(?:/__init__\.py|{_ENDING})" if ending is None else ending
        listed = CondaEnvironment(self._view, prefix).search(
            f"{re.escape(lib[1:] + below)}({endings})"
        )
        for package, found in listed if lib else ():
            return package.name, path + found[1]
        return None, None


def _outermost_package(stem: str, modules: Container[str]) -> str | None:
    """Passes over namespace packages, whose import runs nothing."""
    parts = stem.split("/")[: limits.OWN_CODE_DEPTH]
    regular = (n for n in range(1, len(parts)) if "/".join([*parts[:n], "__init__"]) in modules)
    parts = parts[: next(regular, 1)]
    return ".".join(parts) if all(map(str.isidentifier, parts)) else None
