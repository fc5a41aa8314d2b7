"""Works out what R opens for the packages that a job asks for, as its loadNamespace does."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal

from torchdoctor.core import limits
from torchdoctor.core.findings import IMPORTS_CHECK, Skipped
from torchdoctor.core.text import listing
from torchdoctor.core.values import frozen
from torchdoctor.core.versions import numbers
from torchdoctor.fs.view import FileView
from torchdoctor.installs.model import Host, Install
from torchdoctor.installs.r.extensions import extension_opens
from torchdoctor.installs.r.jobs.acts import ImportModule, LoadLibrary, LoadPackage, Run
from torchdoctor.installs.r.lantern import is_in_process, lantern_steps
from torchdoctor.installs.r.package import DEFAULT_PACKAGES
from torchdoctor.installs.sequence import Certainty, Occasion, Open, Step
from torchdoctor.installs.world import World
from torchdoctor.loader.process import DlopenMode
from torchdoctor.packages.r import compiled_code
from torchdoctor.packages.r_installed import (
    Requirement,
    RPackage,
    find_package,
    internals_of,
)

# R takes these from its own library, whatever the others hold.
_BASE_PACKAGES = (
    *DEFAULT_PACKAGES,
    *("base", "compiler", "datasets", "grid", "parallel", "splines", "stats4", "tcltk", "tools"),
)
# The ways in which R refuses a package.
Refusal = Literal["absent", "damaged", "not-installed", "other-r", "newer-r", "version", "exports"]
_SUREST_FIRST: tuple[Certainty, ...] = ("certain", "unknown", "likely", "possible")


def job_steps(world: World, install: Install | None, host: Host, run: Run) -> list[Step]:
    """Lists what a run opens, and where R refuses a package. "torch" is the one of `install`."""
    walk = _Walk(world, install if install and install.is_torch else None, host)
    for act in run.acts:
        match act:
            case LoadPackage():
                walk.request(act)
            case LoadLibrary():
                mode = DlopenMode.NOW if act.is_now else DlopenMode.LAZY
                if not act.is_local:
                    mode |= DlopenMode.GLOBAL
                walk.steps.append(Open(act.path, mode, "module", occasion=act.occasion))
            case ImportModule():
                from torchdoctor.installs.r.reticulate import import_steps

                walk.steps += import_steps(world, host, act)
            case Skipped():
                walk.steps.append(act)
    return walk.finished()


def reaches_torch(world: World, act: LoadPackage) -> bool:
    """Tells whether a request loads torch, as itself or through other packages."""
    libraries = (*(act.lib_loc or ()), *act.session.libraries)
    wanted = [(act.name, act.attaches)]
    seen = set(wanted)
    for name, attaches in wanted:
        if name == "torch":
            return True
        package = None if name in _BASE_PACKAGES else find_package(world.view, name, libraries)
        if package and len(wanted) < limits.LIST_ENTRIES:
            names = (*(each.name for each in package.imports), *package.used_at_start)
            more = {(each, False) for each in names}
            more |= {(each.name, True) for each in package.depends if attaches}
            wanted += more - seen
            seen |= more
    return False


def torch_package(view: FileView, install: Install) -> RPackage:
    """Describes an install's package. R would not take one in a folder of another name."""
    folder = install.package or install.root
    if install.package and os.path.basename(folder) == "torch":
        found = find_package(view, "torch", [os.path.dirname(folder)])
        if found and (view.exists(f"{folder}/Meta") or not found.damage):
            return found
    libraries = compiled_code(view, view.real(folder), "torchpkg") if install.package else []
    return RPackage("torch", folder, install.version, is_bare=True, libraries=tuple(libraries))


@frozen
class _Request:
    """One package as R comes to want it."""

    wanted: Requirement
    act: LoadPackage
    libraries: tuple[str, ...]
    attaches: bool
    chain: tuple[RPackage, ...] = ()  # The packages that lead to it, the outermost first.

    @property
    def occasion(self) -> Occasion:
        """That of the act. A job's own chain goes on through the packages."""
        occasion = self.act.occasion
        names = [*(each.name for each in self.chain), self.wanted.name]
        if not occasion.chain:
            return occasion
        return replace(occasion, chain=tuple(dict.fromkeys([*occasion.chain, *names])))


class _Walk:
    """Keeps what one R has loaded so far, and the steps that this took."""

    def __init__(self, world: World, install: Install | None, host: Host) -> None:
        self._world, self._view, self._install, self._host = world, world.view, install, host
        self._loaded: dict[str, tuple[RPackage, int]] = {}
        self._attached: dict[str, int] = {}
        self._unknown: dict[str, None] = {}
        self._refused: set[tuple[Refusal, str, str, int]] = set()
        self.steps: list[Step] = []

    def request(self, act: LoadPackage) -> None:
        libraries = act.session.libraries if act.lib_loc is None else act.lib_loc
        self._load(_Request(Requirement(act.name), act, libraries, act.attaches))

    def finished(self) -> list[Step]:
        if not self._unknown:
            return self.steps
        reason = f"not in this R's libraries: {listing(list(self._unknown))}"
        return [*self.steps, Skipped("imported R packages", reason)]

    def _load(self, request: _Request) -> None:
        name, rank = request.wanted.name, _SUREST_FIRST.index(request.act.occasion.certainty)
        if name in _BASE_PACKAGES:
            return self._load_base(request, rank)
        if len(request.chain) > limits.IMPORT_DEPTH:
            return self.steps.append(Skipped(IMPORTS_CHECK, f"{name} is imported too deeply"))
        known, known_rank = self._loaded.get(name, (None, len(_SUREST_FIRST)))
        package = known if known_rank <= rank else self._find(request)
        refusal = self._refusal(request, package)
        if refusal:
            self._refuse(refusal, request, package, rank)
        # What else is wrong with torch is worth knowing, whatever is wrong with its package.
        if package is None or (refusal and name != "torch"):
            return None
        if request.attaches and rank < self._attached.get(name, len(_SUREST_FIRST)):
            self._attached[name] = rank
            for each in (each for each in package.depends if each.name != "R"):
                self._load(_Request(each, request.act, request.libraries, True, (package,)))
        if rank < known_rank:
            self._loaded[name] = package, rank
            self._load_namespace(request, package)
        return None

    def _load_base(self, request: _Request, rank: int) -> None:
        name, home = request.wanted.name, self._host.home
        if home and name not in DEFAULT_PACKAGES and rank < self._attached.get(name, rank + 1):
            self._attached[name] = rank
            paths = self._view.glob(f"{home}/library/{name}/libs", f"{name}.so")
            self.steps += (Open(p, role="module", occasion=request.occasion) for p in paths)

    def _load_namespace(self, request: _Request, package: RPackage) -> None:
        act, chain, occasion = request.act, (*request.chain, package), request.occasion
        session, is_torch = act.session, package.name == "torch"
        # A torch that the user names is checked as if its library came first.
        is_unlisted = is_torch and os.path.dirname(package.folder) not in request.libraries
        first = [os.path.dirname(package.folder)] if is_unlisted else []
        libraries = tuple(dict.fromkeys([*first, *request.libraries, *session.libraries]))
        for each in package.imports:
            self._load(_Request(each, act, libraries, False, chain))
        # An extension need not import torch, if its .onLoad calls it before it opens anything.
        has_torch = "torch" in self._loaded or "torch" in package.used_at_start
        builds_on_torch = has_torch and not is_torch and "torch" in package.declared
        if is_torch:
            self.steps += (Open(path, occasion=occasion) for path in self._present(package))
        elif not builds_on_torch:
            paths, name = package.libraries, package.name
            self.steps += (Open(path, DlopenMode.NOW, "module", name, occasion) for path in paths)
        for used in package.used_at_start:
            self._load(_Request(Requirement(used), act, libraries, False, chain))
        if builds_on_torch:
            self.steps += extension_opens(self._world, self._install, package, session, occasion)
        if is_torch and not package.is_bare:
            self._note_absent_helpers(_Request(request.wanted, act, libraries, False, chain))
        if is_torch and self._install:
            world, session = self._world, replace(session, libraries=libraries)
            self.steps += lantern_steps(
                world, self._install, self._host, package, session, occasion
            )

    def _note_absent_helpers(self, request: _Request) -> None:
        """DESCRIPTION also lists packages that only some of torch's functions load."""
        torch, occasion = request.chain[-1], request.act.occasion
        imported = {*_BASE_PACKAGES, *self._loaded, *(each.name for each in torch.imports)}
        for name in (name for name in torch.declared if name not in imported):
            if not any(self._view.has_name(f"{each}/{name}") for each in request.libraries):
                trigger = f"the job calls one of torch's functions that use {name}"
                act = replace(request.act, occasion=Occasion("possible", occasion.chain, trigger))
                self._load(replace(request, wanted=Requirement(name), act=act))

    def _present(self, package: RPackage) -> Iterator[str]:
        """A file that is lost has been reported as the package's damage."""
        return (path for path in package.libraries if package.is_bare or self._view.has_name(path))

    def _find(self, request: _Request) -> RPackage | None:
        if request.wanted.name == "torch" and self._install:
            return torch_package(self._view, self._install)
        return find_package(self._view, request.wanted.name, request.libraries)

    def _refusal(self, request: _Request, package: RPackage | None) -> Refusal | None:
        """Applies R's own tests, in its order."""
        wanted, host = request.wanted, self._host
        if package is None:
            return "absent"
        if package.damage:
            return "damaged"
        if package.is_bare:
            is_needed = bool(request.chain and not request.chain[-1].is_bare)
            return "not-installed" if is_needed else None
        if not package.has_meta and (request.attaches or wanted.version):
            return "not-installed"
        if self._is_for_another_r(package):
            return "other-r"
        of_r = (each for each in package.depends if each.name == "R" and request.attaches)
        if not all(each.allows(host.version) for each in of_r):
            return "newer-r"
        if not wanted.allows(package.version):
            return "version"
        if package.exports is not None and not package.exports.issuperset(wanted.objects):
            return "exports"
        return None

    def _is_for_another_r(self, package: RPackage) -> bool:
        host = self._host
        if package.built and numbers(package.built) < (4,) <= numbers(host.version or ""):
            return True
        if not (package.internals and host.home):
            return False
        return self._internals not in (None, package.internals)

    @cached_property
    def _internals(self) -> str | None:
        return internals_of(self._view, f"{self._host.home}/library/stats")

    def _refuse(
        self, refusal: Refusal, request: _Request, package: RPackage | None, rank: int
    ) -> None:
        name, importer = request.wanted.name, request.chain[-1] if request.chain else None
        is_of_torch = any(each.name == "torch" for each in request.chain)
        if (is_of_torch or name == "torch") and is_in_process(self._install, "torchpkg.so"):
            return  # The process has got past this, perhaps with libraries that are not known.
        if refusal == "absent" and (self._host.doubt or (importer and importer.is_bare)):
            self._unknown[name] = None
            return
        key = (refusal, name, package.folder if package else "", rank)
        if key not in self._refused:
            self._refused.add(key)
            from torchdoctor.installs.r.refusals import Refusals

            refusals = Refusals(self._world, self._install, self._host, request.act.session)
            step = refusals.of_package(
                refusal, request.wanted, package, importer, request.libraries
            )
            self.steps.append(replace(step, occasion=request.occasion))
