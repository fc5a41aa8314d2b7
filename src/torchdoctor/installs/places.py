"""Tells from a folder's listing whether installs may lie in it, for a walk through many folders.

Asking each kind of install about every folder would cost a file server a dozen requests for each.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import filter as matching
from typing import NamedTuple

from torchdoctor.core.findings import Finding, Remedy
from torchdoctor.core.text import command
from torchdoctor.core.values import frozen
from torchdoctor.fs.view import FileView
from torchdoctor.installs.kinds import KINDS
from torchdoctor.installs.model import Install
from torchdoctor.installs.python.interpreter import site_folders
from torchdoctor.installs.python.package import PYTORCH
from torchdoctor.installs.r.package import R_TORCH
from torchdoctor.installs.world import World
from torchdoctor.packages.r import built_with

# Where a listing is cut short, these are asked after by name.
TELLING_NAMES = (
    *("pyvenv.cfg", "conda-meta", "envs", "torch", "lib", "DESCRIPTION"),
    *(".venv", "venv", "env", ".conda", ".local", "R", "renv", "libtorch"),
)
_SITES = ("site-packages", "dist-packages")
_DOWNLOADED = ("liblantern.so", "libtorch.so", "libtorch_cpu.so")
_SIBLINGS_ASKED = 3

# These hold copies of packages that nothing loads from there, or copies of whole folders.
_SKIPPED_NAMES = {".git", "__pycache__", "node_modules", ".torchdoctor", ".snapshot", ".snapshots"}
_SKIPPED_PATHS = re.compile(
    r"/(\.cache/(pip|uv|pdm|rattler|huggingface|pypoetry/(artifacts|cache)|R/pkgcache)"
    r"|\.(conda|mamba)/pkgs|renv/cache|\.local/share/(Trash|containers))\Z"
)
_UV_BUCKET = re.compile(r"(archive|wheels|sdists)-v[0-9]+")
_IN_RENV_CACHE = re.compile(r"/torch/[^/]+/[0-9a-f]{32}/torch\Z")
_IN_A_HOME = re.compile(r"(/.+?)/(\.local/(lib(64)?/python|R/)|R/[^/]+-library/)")


@frozen
class Listing:
    """The names in a folder. A symlink is never among its `folders`."""

    path: str
    names: frozenset[str]
    folders: frozenset[str]
    links: frozenset[str]

    def __contains__(self, name: str) -> bool:
        return name in self.names


class Sighting(NamedTuple):
    """What a walk is to do about a folder."""

    place: str | None = None  # This folder may hold installs.
    below: frozenset[str] = frozenset()  # The subfolders that are worth entering.
    is_image: bool = False  # It is the root of another system, whose own files decide what loads.


def is_skipped(path: str) -> bool:
    """Tells by its path alone that a folder is a cache, or holds nothing that is in use."""
    return os.path.basename(path) in _SKIPPED_NAMES or bool(_SKIPPED_PATHS.search(path))


def sighted(view: FileView, listing: Listing) -> Sighting:
    """Looks at a listing, and asks about a few more names where it is promising. It opens none."""
    path, name = listing.path, os.path.basename(listing.path)
    # uv marks its environments as caches too, so environments come first.
    if "pyvenv.cfg" in listing:
        return Sighting(path)
    if "conda-meta" in listing:
        return Sighting(path, listing.folders & {"envs"})
    if _is_cache(view, listing):
        return Sighting()
    if path != "/" and _is_image(view, listing):
        return Sighting(is_image=True)
    if name in _SITES or matching(listing.folders, "*.dist-info"):
        has_torch = "torch" in listing or matching(listing.folders, "torch-*.dist-info")
        is_plain_folder = name not in _SITES  # `pip install --target` can write anywhere.
        packages = {each.partition("-")[0] for each in matching(listing.folders, "*.dist-info")}
        others = {each for each in listing.folders if each.partition("-")[0] not in packages}
        below = frozenset(others - {"torch"} if is_plain_folder else ())
        return Sighting(path if has_torch else None, below)
    has_download = "lib" in listing and any(view.has_name(f"{path}/lib/{n}") for n in _DOWNLOADED)
    is_r_package = "Meta" in listing.folders and ("DESCRIPTION" in listing or "R" in listing)
    if is_r_package or (name == "torch" and "DESCRIPTION" in listing):
        return Sighting(path if name == "torch" or has_download else None)
    if has_download:
        is_only_torch = "build-version" in listing or "torch" in name.lower()
        return Sighting(path, frozenset() if is_only_torch else listing.folders)
    if "torch" in listing.links and _is_r_library(view, listing):
        return Sighting(f"{path}/torch", listing.folders)
    return Sighting(None, listing.folders)


def torches_in(world: World, place: str) -> list[Install]:
    """Finds the installs that a place stands for. Unlike a scan, it looks in no folder above."""
    view = world.view
    patterns = (pattern for kind in KINDS for pattern in kind.folder_patterns)
    is_environment = any(view.exists(f"{place}/{name}") for name in ("pyvenv.cfg", "conda-meta"))
    if is_environment:
        held = (path for each in patterns if "/" in each for path in view.glob(place, each))
        found = [install for kind in KINDS for install in kind.in_environment(world, place)]
        found += filter(None, (_recognised(world, path) for path in held))
        if found:
            return [_with_version(view, each) for each in found]
    own = _recognised(world, place)
    if own is None and not is_environment:
        own = _recognised(world, f"{place}/torch")
    return [_with_version(view, own)] if own and not _is_r_source(view, own) else []


def purged_installs(world: World, place: str) -> Iterator[Install]:
    """Yields what was once an install, for a place where none is recognised. Folders are enough."""
    view, lib = world.view, f"{place}/lib"
    if os.path.basename(place) == "torch" and (
        view.is_folder(f"{place}/Meta") or _dangles(view, place)
    ):
        yield Install(R_TORCH, place, f"{lib}/liblantern.so", lib, homes=(place,), package=place)
    for site in (place, *site_folders(view, place)):
        if version := _recorded_version(view, site):
            root = f"{site}/torch"
            main, own = f"{root}/lib/libtorch.so", (site,)
            yield Install(PYTORCH, root, main, f"{root}/lib", version, homes=own, editable=own)


def lost_package(view: FileView, place: str) -> Finding | None:
    """Explains an R package that is only a link to nothing, which no check of a load would see."""
    if not _dangles(view, place):
        return None
    project = project_around(place)
    if project and view.is_file(f"{project}/renv/activate.R"):
        line = f"{command('cd', project)} && Rscript -e 'renv::repair()'"
        remedy = Remedy("have renv install again what its cache has lost", line)
    else:
        remedy = Remedy("remove the link, and then install torch again", command("rm", place))
    message = f"the package is a link to {view.link_target(place)}, which is gone"
    return Finding(
        "incomplete-install", "error", place, "torch", message, (), (remedy,), install=place
    )


def home_around(place: str) -> str | None:
    """Finds the home that a user's own Python packages or R library lie in, by their path."""
    match = _IN_A_HOME.match(place + "/")
    return match[1] if match else None


def looks_like_a_home(view: FileView, folder: str) -> bool:
    """Tells whether a folder has any of what Python or R would look for in a HOME."""
    return any(view.has_name(f"{folder}/{name}") for name in (".local", ".Renviron", ".Rprofile"))


def project_around(place: str) -> str | None:
    """Finds the project of a renv library, since R uses that only if it is started there."""
    return place.rpartition("/renv/library/")[0] or None


def _recognised(world: World, folder: str) -> Install | None:
    return next(filter(None, (kind.recognise(world, folder, folder) for kind in KINDS)), None)


def _with_version(view: FileView, install: Install) -> Install:
    """Names the release of a PyTorch that has lost its version.py."""
    if install.kind is not PYTORCH or install.version:
        return install
    return replace(install, version=_recorded_version(view, os.path.dirname(install.root)))


def _recorded_version(view: FileView, site: str) -> str | None:
    record = next(view.glob(site, "torch-*.dist-info"), None)
    return record and os.path.basename(record).removeprefix("torch-").removesuffix(".dist-info")


def _is_r_source(view: FileView, install: Install) -> bool:
    """Recognises a checkout of the R package, which R has not installed and cannot load."""
    package = install.package
    return bool(package and not (built_with(view, package) or view.has_name(install.main)))


def _dangles(view: FileView, path: str) -> bool:
    """Tells a link whose target is gone, as with renv's cache, from one that leads out of reach."""
    try:
        view.stat(path)
    except OSError as error:
        return view.is_link(path) and isinstance(error, FileNotFoundError)
    return False


def _is_cache(view: FileView, listing: Listing) -> bool:
    """Recognises a cache that has been moved, as they often are to save a home's quota."""
    path = listing.path
    return bool(
        ("CACHEDIR.TAG" in listing and any(map(_UV_BUCKET.fullmatch, listing.folders)))
        or ("http-v2" in listing.folders and "selfcheck" in listing.folders)
        or ("urls.txt" in listing and "pkgs" in os.path.basename(path))
        or ("info" in listing.folders and view.is_file(f"{path}/info/index.json"))
        or _IN_RENV_CACHE.search(path)
    )


def _is_image(view: FileView, listing: Listing) -> bool:
    is_like_root = {"etc", "usr"} <= listing.folders
    has_release = is_like_root and view.has_name(f"{listing.path}/etc/os-release")
    return has_release or ".singularity.d" in listing.folders


def _is_r_library(view: FileView, listing: Listing) -> bool:
    """renv makes each package a link into its cache, and R follows such a link in any library."""
    siblings = sorted(listing.folders)[:_SIBLINGS_ASKED]
    return "/renv/" in listing.path or any(
        view.is_folder(f"{listing.path}/{name}/Meta") for name in siblings
    )
