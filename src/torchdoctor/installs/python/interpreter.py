"""Works out a Python interpreter's version and module search path, without running it."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.core import limits
from torchdoctor.core.paths import ancestors
from torchdoctor.fs.view import FileView
from torchdoctor.installs.model import Host
from torchdoctor.installs.python.base_python import (
    LIB_FOLDERS,
    BasePython,
    base_python,
    extension_suffixes,
    version_in,
    virtual_environment,
)
from torchdoctor.installs.python.broken_python import defect_of, lost_settings, made_for
from torchdoctor.installs.python.site_files import import_system
from torchdoctor.installs.world import World, on_path

_NAME = re.compile(r"python(\d(\.\d+t?d?m?)?)?")


def is_python(path: str) -> bool:
    """Tells whether a file is named like an interpreter, such as python or python3.13t."""
    return _NAME.fullmatch(os.path.basename(path)) is not None


def active_python(world: World) -> Host | None:
    """Finds the interpreter that `python` starts in this shell."""
    roots = filter(None, [world.env.get("VIRTUAL_ENV")])
    paths = [f"{root}/bin/python" for root in roots]
    paths += [*on_path(world, "python"), *on_path(world, "python3")]
    paths += [f"{root}/bin/python" for root in filter(None, [world.env.get("CONDA_PREFIX")])]
    return next(filter(None, (named_python(world, path) for path in paths)), None)


def python_of(world: World, prefix: str) -> Host | None:
    """Finds the interpreter of an environment or installation, even one that no longer starts."""
    view = world.view
    paths = [f"{prefix}/bin/{name}" for name in ("python", "python3")]
    host = named_python(world, next(filter(view.has_name, paths), paths[0]))
    if host is None or _is_environment(view, prefix) or view.same(host.home or "", prefix):
        return host
    return None  # A folder such as ~/.local may hold a link to any Python.


def python_for(world: World, package: str, built_for: str | None) -> Host | None:
    """Finds the interpreter that imports the package in the folder `package`."""
    view, site = world.view, os.path.dirname(package)
    version = built_for or version_in(site)
    names = ["python3", "python"]
    if version:
        names.insert(0, f"python{version}")
    prefix = os.path.dirname(os.path.dirname(os.path.dirname(site)))
    own = python_of(world, prefix)
    if own and _finds(view, own, package):
        return own
    # No other Python may stand in for that of the environment that holds the package.
    is_bound = own and site in site_folders(view, prefix) and _is_environment(view, prefix)
    hosts = []
    for host in filter(None, _pythons(world, prefix, names, not is_bound)):
        if _finds(view, host, package):
            return host
        if not host.defect:
            hosts.append(host)
    if own and is_bound and version not in (None, own.version):
        return own
    fitting = [host for host in hosts if version in (None, host.version)]
    if not fitting:  # A Python of another version says nothing about this package.
        return None
    host = fitting[0]
    if site in site_folders(view, prefix) and (lost := lost_settings(world, prefix, host.version)):
        return replace(host, path=f"{prefix}/bin/python", defect=lost)
    doubt = f"{site} is not on the module search path of {host.path}"
    if view.is_link(f"{prefix}/bin/python") and not view.find(f"{prefix}/bin/python"):
        doubt = f"its interpreter, {view.link_target(f'{prefix}/bin/python')}, does not exist"
    return replace(host, doubt=doubt)


def named_python(world: World, path: str) -> Host | None:
    """Describes the interpreter at a path as a host, or gives None if there is none.

    An environment's interpreter that is gone is a host all the same, with a `defect`.
    """
    view, path = world.view, _behind_shim(world, path)
    environment = virtual_environment(view, path)
    if world.store.find(path) is None:
        is_in_conda = view.is_link(path) and view.is_folder(
            f"{os.path.dirname(path)}/../conda-meta"
        )
        if not ((environment or is_in_conda) and _is_gone(view, path)):
            return None
    base = base_python(world, path, environment)
    label = f"Python {base.version}" if base.version else "Python"
    defect = defect_of(world, path, environment, base)
    if environment and (wanted := made_for(world, environment, base)) != base.version:
        base = BasePython(wanted, environment.root)  # Its packages are still what is checked.
    imports = import_system(world, base, environment, extension_suffixes(world, path, base))
    if base.library is None:  # What it would import cannot be told.
        imports = replace(imports, unknown_hooks=(*imports.unknown_hooks, path))
    folders = (entry for entry in imports.path if entry not in imports.standard)
    return Host(
        path=path,
        kind="python",
        label=label,
        env=world.env,
        version=base.version,
        home=base.prefix,
        search_path=tuple(view.distinct(filter(view.is_folder, folders))),
        imports=imports,
        defect=defect,
    )


def shared_python(view: FileView, host: Host) -> str | None:
    """Finds the libpython that a program would load to embed this interpreter."""
    patterns = [f"{lib}/libpython{host.version}.so*" for lib in ("lib*", "lib/*-linux-gnu")]
    return next((path for text in patterns for path in view.glob(host.home or "/", text)), None)


def site_folders(view: FileView, prefix: str, version: str = "*") -> list[str]:
    """Lists the site-packages and dist-packages folders below a prefix."""
    patterns = [f"{lib}/python{version}/site-packages" for lib in LIB_FOLDERS]
    patterns += [f"local/lib/python{version}/dist-packages", "lib/python3/dist-packages"]
    folders = [folder for pattern in patterns for folder in view.glob(prefix, pattern)]
    # conda links lib/python3.1 to lib/python3.11.
    return [folder for folder in folders if not view.is_link(os.path.dirname(folder))] or folders


def built_for(path: str) -> str | None:
    """Reads the Python version from an extension module's name."""
    match = re.search(r"\.cpython-3(\d+t?)", os.path.basename(path))
    return f"3.{match[1]}" if match else None


def _pythons(world: World, prefix: str, names: list[str], widely: bool) -> Iterator[Host | None]:
    """Yields interpreters, likeliest first, since each costs a file server some thirty requests."""
    paths = (f"{prefix}/bin/{name}" for name in reversed(names))
    yield from (named_python(world, path) for path in paths if world.view.has_name(path))
    if widely:
        yield active_python(world)
        yield from (named_python(world, path) for name in names for path in on_path(world, name))


def _finds(view: FileView, host: Host, package: str) -> bool:
    site, name = os.path.split(package)
    redirected = host.imports.redirects.get(name, ()) if host.imports else ()
    return any(view.same(folder, site) for folder in host.search_path) or any(
        view.same(folder, package) for folder in redirected
    )


def _is_environment(view: FileView, prefix: str) -> bool:
    return view.is_file(f"{prefix}/pyvenv.cfg") or view.is_folder(f"{prefix}/conda-meta")


def _is_gone(view: FileView, path: str) -> bool:
    """Tells an interpreter that was lost from one that never was, or that this user may not see."""
    try:
        view.stat(path)
    except OSError as error:
        is_expected = view.is_link(path) or path.endswith("/bin/python")
        return is_expected and not isinstance(error, PermissionError)
    return False


def _behind_shim(world: World, path: str) -> str:
    """Finds the interpreter that pyenv's script on PATH would pick from variables and files."""
    folder, name = os.path.split(path)
    root = os.path.dirname(folder)
    if os.path.basename(folder) != "shims":
        return path
    files = [f"{above}/.python-version" for above in ancestors(world.view.cwd)]
    texts = map(world.view.text, [*files, f"{root}/version"])
    chosen = world.env.get("PYENV_VERSION") or next(filter(None, texts), "")
    versions = re.split(r"[:\s]+", chosen)[: limits.LIST_ENTRIES]
    paths = (f"{root}/versions/{version}/bin/{name}" for version in versions)
    return next((candidate for candidate in paths if world.view.is_file(candidate)), path)
