"""Follows the site module: its folders, their .pth and .start files, and sitecustomize."""

import os
import re
from collections.abc import Iterator

from torchdoctor.core import limits
from torchdoctor.installs.model import ImportSystem
from torchdoctor.installs.python.base_python import LIB_FOLDERS, BasePython, VirtualEnvironment
from torchdoctor.installs.python.editables import Finder, Redirects, read_finder
from torchdoctor.installs.world import World
from torchdoctor.machine.local import python_user_base

# These are compiled only in an environment that has such code.
_PLAIN_ADDITION = (
    r"(?m)(?:^|; ?)(?:(site\.addsitedir|sys\.path\.append)\(|sys\.path\.insert\(0, ?)"
    r"r?[\"']([^\"'\\\n\0]{1,4095})[\"']\)"
)
_IN_PACKAGE = (
    r"os\.path\.join\((?:(\w{1,200})\.__path__\[0\]|os\.path\.dirname\((\w{1,200})\.__file__\)), ?"
    r"[\"']([\w./-]{1,200})[\"']\)"
)
_CHANGES_IMPORTS = (
    r"meta_path|path_hooks|addsitedir|addpackage|runpy|from sys import|exec\((?!['\"])"
    r"|sys\.path(?:\.(?:insert|append|extend)| ?\+?=[^=])"
    r"|sys\.(?:path|modules)\[[^\]\n]{0,200}\] ?=[^=]"
)
_IMPORT = r"(?:from ([\w.]{1,200}) import|import ([\w., ]{1,200}))"
_IMPORT_BY_NAME = r"(?:__import__|import_module)\([\"']([\w.]{1,200})"
_EASYBUILD = "EBPYTHONPREFIXES"


def import_system(
    world: World,
    base: BasePython,
    environment: VirtualEnvironment | None,
    suffixes: tuple[str, ...],
) -> ImportSystem:
    """Works out where an interpreter looks for modules once it has started."""
    return _StartUp(world, base, suffixes).run(environment)


class _StartUp:
    """One start of an interpreter, in which `path` grows as sys.path does."""

    def __init__(self, world: World, base: BasePython, suffixes: tuple[str, ...]) -> None:
        self._view, self._env, self._base, self._suffixes = world.view, world.env, base, suffixes
        # Distributions patch site.py, so its text says which rules this Python has.
        self._site_code = self._view.raw_text(f"{base.library}/site.py") if base.library else ""
        given = self._env.get("PYTHONPATH")
        entries = given.split(":")[: limits.LIST_ENTRIES] if given else []
        first = [os.path.normpath(os.path.join(self._view.cwd, entry)) for entry in entries]
        self._path = dict.fromkeys([*first, *base.standard_path])
        self._finders: list[Finder] = []
        self._unknown: dict[str, None] = {}
        self._opening: dict[str, None] = {}
        self._sites: set[str] = set()
        self._modules: set[str] = set()
        self._postponed: list[tuple[str, str]] = []
        self._lines_left = limits.LIST_ENTRIES
        self._look_ups_left = limits.START_UP_LOOK_UPS
        self._code_left = limits.START_UP_BYTES

    def run(self, environment: VirtualEnvironment | None) -> ImportSystem:
        inherits = environment is None or environment.inherits
        has_user_site = inherits and self._env.get("PYTHONNOUSERSITE", "0") in ("", "0")
        sites = list(self._sites_of(environment.root, True)) if environment else []
        if has_user_site:
            user = python_user_base(self._env)
            sites.append(f"{user}/lib/python{self._base.version}/site-packages")
        prefixes = [self._base.prefix] if inherits else []
        if has_user_site and "RPM_BUILD_ROOT" not in self._env:
            # Fedora and RHEL put /usr/local first.
            prefixes[:0] = re.findall(r'PREFIXES\.insert\(0, "(/[^"]*)"\)', self._site_code)[:1]
        sites += (site for p in prefixes for site in self._sites_of(p, environment is not None))
        for site in filter(self._view.is_folder, sites):
            self._add_site(site, 0)
        for file, line in self._postponed:
            self._follow_line(file, line, 0)
        for name in ("sitecustomize", "usercustomize") if has_user_site else ("sitecustomize",):
            if hook := self._source_of(name):
                self._follow_module(hook, hook, 0)
        path, standard = tuple(self._path), self._base.standard_path
        redirects, hooks = self._redirects(), (tuple(self._unknown), tuple(self._opening))
        return ImportSystem(path, standard, self._suffixes, redirects, *hooks)

    def _sites_of(self, prefix: str, is_virtual: bool) -> Iterator[str]:
        name = f"python{self._base.version}"
        libs = dict.fromkeys([self._base.lib, "lib"]) if self._site_code else LIB_FOLDERS
        is_debian = "dist-packages" in self._site_code
        if is_virtual or not is_debian:
            yield from (f"{prefix}/{lib}/{name}/site-packages" for lib in libs)
        if is_debian or not self._site_code:
            below = (f"local/lib/{name}", "lib/python3", *(f"{lib}/{name}" for lib in libs))
            yield from (f"{prefix}/{folder}/dist-packages" for folder in below)

    def _add_site(self, folder: str, depth: int) -> None:
        site = os.path.normpath(os.path.join(self._view.cwd, folder))
        self._path.setdefault(site)
        if site in self._sites:
            return
        self._sites.add(site)
        names = [name for name in self._view.names(site) if name.endswith((".pth", ".start"))]
        if 'name.startswith(".")' in self._site_code:
            names = [name for name in names if not name.startswith(".")]
        # From 3.15, a .start file takes the place of the import lines of its .pth file.
        starts = {name for name in names if name.endswith(".start") and self._base.minor >= 15}
        for name in (name for name in names if name.endswith(".pth")):
            has_start = f"{name.removesuffix('.pth')}.start" in starts
            for line in self._lines(f"{site}/{name}"):
                if not line.startswith(("import ", "import\t")):
                    self._add_entry(site, name, line)
                elif not has_start:
                    self._meet_line(f"{site}/{name}", line, depth)
        for file in (f"{site}/{name}" for name in sorted(starts)):
            for line in self._lines(file):
                self._meet_line(file, f"import {line.partition(':')[0]}", depth)

    def _lines(self, file: str) -> Iterator[str]:
        trim = str.strip if self._base.minor >= 15 else str.rstrip
        for line in map(trim, self._read(file, file).split("\n", limits.LIST_ENTRIES)):
            if line and not line.startswith("#"):
                self._lines_left -= 1
                if self._lines_left < 0:
                    self._unknown[file] = None
                    return
                yield line

    def _read(self, file: str, hook: str) -> str:
        found = self._view.find(file)
        size = found.entry.size if found else 0
        if size > min(self._code_left, limits.TEXT_BYTES):
            self._unknown[hook] = None
        if size > self._code_left:
            return ""
        self._code_left -= min(size, limits.TEXT_BYTES)
        return self._view.text(file) or ""

    def _add_entry(self, site: str, name: str, line: str) -> None:
        if len(line) >= limits.PATH_BYTES or "\0" in line:
            return
        entry = os.path.normpath(os.path.join(site, line))
        # conda-forge's site.py keeps the entry of its own file, whether or not it exists.
        if self._view.exists(entry) or f'"{name}"' in self._site_code:
            self._path.setdefault(entry)

    def _meet_line(self, file: str, line: str, depth: int) -> None:
        if self._base.minor >= 15 and depth == 0:  # It adds all folders before it runs any code.
            self._postponed.append((file, line))
        else:
            self._follow_line(file, line, depth)

    def _follow_line(self, file: str, line: str, depth: int) -> None:
        if "_distutils_hack" in line and "add_shim" in line:
            self._shim_distutils(os.path.dirname(file), line)
        else:
            self._follow_code(file, line, _imported(line, r"\b"), depth)

    def _shim_distutils(self, site: str, line: str) -> None:
        """setuptools' finder supplies one package, which Python itself lacks from 3.12."""
        default = "stdlib" if "'stdlib'" in line else "local"
        folder = f"{site}/setuptools/_distutils"
        is_on = self._env.get("SETUPTOOLS_USE_DISTUTILS", default) == "local"
        if is_on and self._view.is_folder(folder):
            self._finders.append(Finder({"distutils": (folder,)}, is_first=True))

    def _follow_code(self, hook: str, code: str, imported: list[str], depth: int) -> None:
        """Makes the plain additions to the path. `hook` is the file that start-up began with."""
        if depth > limits.START_UP_DEPTH:
            self._unknown[hook] = None
            return
        if "CDLL(" in code or "LoadLibrary(" in code:
            self._opening[hook] = None
        if "sys" in code or "site" in code or "exec" in code or "runpy" in code:
            code = re.sub(_IN_PACKAGE, self._spelled_out, code, count=limits.START_UP_ADDITIONS)
            for call, entry in re.findall(_PLAIN_ADDITION, code)[: limits.START_UP_ADDITIONS]:
                self._add_plainly(call, entry, depth)
            rest = re.sub(_PLAIN_ADDITION, "", code, count=limits.START_UP_ADDITIONS)
            if re.search(_CHANGES_IMPORTS, rest):
                self._unknown[hook] = None
        for name in imported:
            if file := self._source_of(name):
                self._follow_module(hook, file, depth + 1)
            elif self._look_ups_left < 0:
                self._unknown[hook] = None

    def _spelled_out(self, join: re.Match[str]) -> str:
        """Turns the code for a folder inside a package into a literal."""
        name = join[1] or join[2]
        file = self._source_of(name)
        folders = [os.path.dirname(file)] if file else self._portions(name)
        return repr(os.path.join(folders[0], join[3])) if folders else join[0]

    def _add_plainly(self, call: str, entry: str, depth: int) -> None:
        folder = os.path.normpath(os.path.join(self._view.cwd, entry))
        if call == "site.addsitedir":
            self._add_site(folder, depth + 1)
        elif call:
            self._path.setdefault(folder)
        else:
            self._path = {folder: None, **self._path}

    def _follow_module(self, hook: str, file: str, depth: int) -> None:
        is_standard = os.path.dirname(file).startswith(self._base.standard_path[1:2])
        is_standard = is_standard and "-packages/" not in file
        if file in self._modules or (depth and is_standard):
            return
        self._modules.add(file)
        code = self._read(file, hook)
        if finder := read_finder(self._view, file, code, self._suffixes):
            self._finders.append(finder)
        elif _EASYBUILD in code and depth == 0:
            self._add_easybuild_prefixes(code)
        elif "_DISTUTILS_PATCH" not in code:  # virtualenv's finder only adjusts what others find.
            # A whole package, such as coverage, is judged by its __init__.py alone.
            is_package = depth and file.endswith("/__init__.py")
            imported = [] if is_package else _imported(code, "^" if depth else "^ {0,40}")
            self._follow_code(hook, code, imported, depth)

    def _add_easybuild_prefixes(self, code: str) -> None:
        prefixes = [prefix for prefix in self._env.get(_EASYBUILD, "").split(":") if prefix]
        own = [entry for entry in self._path if entry.startswith(self._base.prefix)]
        for prefix in prefixes[: limits.LIST_ENTRIES]:
            site = f"{prefix}/lib/python{self._base.version}/site-packages"
            if self._view.is_folder(site):
                self._add_site(site, 1)
        if prefixes and "base_paths" in code:  # Newer releases move Python's own folders last.
            for entry in own:
                self._path[entry] = self._path.pop(entry, None)

    def _source_of(self, name: str) -> str | None:
        stem = name.replace(".", "/")
        for folder in self._path:
            self._look_ups_left -= 1
            if self._look_ups_left < 0:
                break
            for file in (f"{folder}/{stem}/__init__.py", f"{folder}/{stem}.py"):
                if self._view.is_file(file):
                    return file
        return None

    def _redirects(self) -> Redirects:
        """Merges the finders. One that is asked after sys.path gets only what that lacks."""
        merged: Redirects = {}
        for finder in self._finders:
            if finder.is_first:
                merged |= finder.redirects
                continue
            for name, places in finder.redirects.items():
                if name not in merged and not self._source_of(name):
                    merged[name] = places
            for name, places in finder.namespaces.items():
                if not self._source_of(name):
                    known = merged.get(name) or self._portions(name)
                    merged[name] = tuple(dict.fromkeys([*known, *places]))
        return merged

    def _portions(self, name: str) -> tuple[str, ...]:
        folders = (f"{folder}/{name.replace('.', '/')}" for folder in self._path)
        return tuple(filter(self._view.is_folder, folders)) if self._look_ups_left >= 0 else ()


def _imported(code: str, start: str) -> list[str]:
    """Lists the modules that some code names, in statements that begin at the pattern `start`."""
    names = re.findall(_IMPORT_BY_NAME, code)
    for package, listed in re.findall(f"(?m){start}{_IMPORT}", code)[: limits.LIST_ENTRIES]:
        names += [package] if package else [p.strip().partition(" ")[0] for p in listed.split(",")]
    # These are loaded before any such code runs.
    wanted = (n for n in names if n and n[0] != "." and n not in ("sys", "os", "site"))
    return list(dict.fromkeys(wanted))[: limits.LIST_ENTRIES]
