"""What `import torch` opens, in order."""

import os
from collections.abc import Iterable

from torchdoctor.core.filesystem import FileView
from torchdoctor.installs.model import Absence, Host, Install
from torchdoctor.installs.python.package import built_for, core_modules
from torchdoctor.installs.python.preloading import Preload, Preloading, read_preloading
from torchdoctor.installs.python.rocm import sdk_libraries
from torchdoctor.installs.replay import Replay
from torchdoctor.loader.faults import BadFile, MissingVersion, NotFound, UnboundSymbol
from torchdoctor.loader.process import Load, Mode

_GLOBAL_DEPS = "libtorch_global_deps.so"


def core_module(view: FileView, install: Install, host: Host | None) -> str | None:
    """torch._C, for this interpreter if there is one for it."""
    modules = core_modules(view, install)
    fitting = (path for path in modules if host and built_for(path) == host.version)
    return next(fitting, modules[0] if modules else None)


def absences(view: FileView, install: Install, host: Host | None) -> list[Absence]:
    module, manager = core_module(view, install, host), f"{install.root}/bin/torch_shm_manager"
    found = [] if module else [Absence(f"{install.root}/_C.so")]
    if "torch_shm_manager" in _source(view, install) and not view.find(manager):
        found.append(Absence(manager, "support"))
    wanted = built_for(module) if module else None
    if module and wanted and host and host.kind == "python" and host.version not in (wanted, None):
        found.append(Absence(module, "interpreter"))
    return found


def import_torch(replay: Replay, install: Install, search_path: Iterable[str]) -> None:
    view = replay.world.view
    module = core_module(view, install, replay.host)
    is_global = bool(replay.world.env.get("TORCH_USE_RTLD_GLOBAL"))
    source, path = _source(view, install), f"{install.lib_folder}/{_GLOBAL_DEPS}"
    folders = list(dict.fromkeys([*search_path, os.path.dirname(install.root)]))
    for library in sdk_libraries(view, install.root, folders):
        replay.open(library, Mode.GLOBAL)
    if not is_global and ("libtorch_global_deps" in source or view.find(path)):
        plan = read_preloading(source)
        if plan is None:
            replay.skip("CUDA preloading", f"{install.root}/__init__.py could not be read")
        _GlobalDeps(replay, install, plan or Preloading(), folders).load(path)
    if module:
        replay.open(module, Mode.GLOBAL | Mode.LAZY if is_global else Mode.NOW)


def _source(view: FileView, install: Install) -> str:
    return view.text(f"{install.root}/__init__.py") or ""


class _GlobalDeps:
    def __init__(self, replay: Replay, install: Install, plan: Preloading, folders: list[str]):
        self._replay = replay
        self._install = install
        self._plan = plan
        self._folders = folders

    def load(self, path: str) -> None:
        replay, plan = self._replay, self._plan
        first = replay.process.dlopen(path, Mode.GLOBAL)
        if first.ok:
            replay.record(first, replay.role)
            mapped = (loaded.file.real_path for loaded in replay.process.objects)
            if any(plan.only_if_mapped in real_path for real_path in mapped):
                self._preload_quietly()
            return
        message = _error_text(first)
        if any(preload.pattern.partition(".")[0] in message for preload in plan.after_failure):
            paths = [(preload, self._find(preload)) for preload in plan.after_failure]
            # A required library that is not installed raises an error, so nothing is cured.
            if all(found or not preload.required for preload, found in paths):
                for found in filter(None, (found for _, found in paths)):
                    replay.open(found)
        replay.open(path, Mode.GLOBAL)

    def _preload_quietly(self) -> None:
        for preload in self._plan.after_success:
            path = self._find(preload)
            if not (self._replay.open(path, role="optional").ok if path else not preload.required):
                return

    def _find(self, preload: Preload) -> str | None:
        below = [f"nvidia/{preload.folder}"]
        if self._plan.tries_cuda_folder and self._install.cuda:
            below.append(f"nvidia/cu{self._install.cuda.partition('.')[0]}")
        below += [preload.folder] if self._plan.tries_bare_folder else []
        view = self._replay.world.view
        places = (f"{folder}/{name}/lib" for folder in self._folders for name in below)
        return next((path for place in places for path in view.glob(place, preload.pattern)), None)


def _error_text(load: Load) -> str:
    """The names that dlerror would mention."""
    match next(fault for fault in load.faults if fault.fatal):
        case NotFound(lookup=lookup):
            return lookup.name
        case BadFile(path=path):
            return path
        case MissingVersion(requester=requester, provider=provider):
            return f"{provider.path} {requester.path}"
        case UnboundSymbol(requester=requester, symbol=symbol):
            return f"{requester.path} {symbol.version.name if symbol.version else ''}"
    return ""
