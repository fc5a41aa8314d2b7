"""Works out what `import torch` opens, in order."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile

from torchdoctor.core.findings import Skipped
from torchdoctor.core.names import stem
from torchdoctor.fs.view import FileView
from torchdoctor.installs.model import Host, Install
from torchdoctor.installs.python.interpreter import built_for
from torchdoctor.installs.python.preloading import Preload, Preloading, read_preloading
from torchdoctor.installs.sequence import Open, OpenWithPreloads, Step
from torchdoctor.installs.world import World
from torchdoctor.loader.process import DlopenMode

_GLOBAL_DEPS = "libtorch_global_deps.so"

_ROCM_NAMES = re.compile(r"preload_shortnames\s*=\s*\[([^\]]{0,4096})\]")
_ROCM_ENTRY = re.compile(r'LibraryEntry\(\s*"([\w-]+)",\s*"\w+",\s*"([\w-]+)\.so')
_ROCM_FILES = {"hipdnn": "libhipdnn_backend"}  # The other files are named after their short names.
_ROCM_FOLDERS = ("_rocm_sdk_*/lib", "_rocm_sdk_*/lib/*/lib")


def core_module(view: FileView, install: Install, host: Host | None) -> str | None:
    """Finds torch._C, for the host's interpreter if there is one for it."""
    modules = core_modules(view, install)
    fitting = (path for path in modules if host and built_for(path) == host.version)
    return next(fitting, modules[0] if modules else None)


def core_modules(view: FileView, install: Install) -> list[str]:
    """Lists the builds of torch._C, of which there is one for each interpreter."""
    return list(view.glob(install.root, "_C.*so"))


def init_source(view: FileView, install: Install) -> str:
    """Reads torch/__init__.py, which is empty if it cannot be read."""
    return view.text(f"{install.sources or install.root}/__init__.py") or ""


def import_torch(
    world: World, install: Install, host: Host, search_path: Iterable[str]
) -> Iterator[Step]:
    """Yields the steps of `import torch`, for a Python with this search path."""
    view = world.view
    is_global = bool(world.env.get("TORCH_USE_RTLD_GLOBAL"))
    source, path = init_source(view, install), f"{install.lib_folder}/{_GLOBAL_DEPS}"
    folders = list(dict.fromkeys([*search_path, os.path.dirname(install.root)]))
    for library in _rocm_libraries(world, install.root, folders):
        yield Open(library, DlopenMode.GLOBAL)
    if not is_global and ("libtorch_global_deps" in source or view.find(path)):
        plan = read_preloading(source)
        if plan is None:
            yield Skipped("CUDA preloading", f"{install.root}/__init__.py could not be read")
        yield _global_deps(view, install, path, plan or Preloading(), folders)
    if module := core_module(view, install, host):
        yield Open(module, DlopenMode.GLOBAL | DlopenMode.LAZY if is_global else DlopenMode.NOW)


def _global_deps(
    view: FileView, install: Install, path: str, plan: Preloading, folders: Sequence[str]
) -> OpenWithPreloads:
    cuda = install.cuda_major
    cuda_major = int(cuda) if re.fullmatch("[0-9]{1,4}", cuda) else 0
    rescuers = [preload for preload in plan.after_failure if preload.since_cuda <= cuda_major]

    def find_in(entries: Iterable[str], preload: Preload) -> str | None:
        below = [f"nvidia/{preload.folder}"]
        if plan.tries_cuda_folder and cuda:
            below.append(f"nvidia/cu{cuda}")
        if plan.tries_top_level_folder:
            below.append(preload.folder)
        places = (f"{entry}/{name}/lib" for entry in entries for name in below)
        return next((path for place in places for path in view.glob(place, preload.pattern)), None)

    if plan.needs_nvidia_folder:
        folders = [folder for folder in folders if view.exists(f"{folder}/nvidia")]
    if plan.takes_one_entry:
        whole = [f for f in folders if all(find_in([f], preload) for preload in rescuers)]
        folders = whole[:1] or folders[-1:]

    @cache
    def find(preload: Preload) -> str | None:
        return find_in(folders, preload)

    def is_passable(preload: Preload) -> bool:
        """A required library that is not installed raises an error, which ends the preloading."""
        return find(preload) is not None or not preload.required

    return OpenWithPreloads(
        path,
        DlopenMode.GLOBAL,
        error_names=plan.error_names,
        after_failure=tuple(filter(None, map(find, rescuers))),
        absent=tuple(preload.pattern for preload in rescuers if not is_passable(preload)),
        mapped_name=plan.only_if_mapped,
        after_success=tuple(filter(None, map(find, takewhile(is_passable, plan.after_success)))),
    )


def _rocm_libraries(world: World, root: str, folders: Sequence[str]) -> Iterator[str]:
    """Yields what torch/_rocm_init.py preloads from the wheels of the ROCm SDK."""
    view = world.view
    listed = _ROCM_NAMES.search(view.text(f"{root}/_rocm_init.py") or "")
    if listed is None:
        return
    installed: dict[str, str] = {}
    for folder, below in ((folder, below) for folder in folders for below in _ROCM_FOLDERS):
        for path in view.glob(folder, f"{below}/lib*.so*"):
            installed.setdefault(stem(os.path.basename(path)).lower(), path)
    # The SDK's own table says which file each short name stands for.
    tables = (view.text(f"{folder}/rocm_sdk/_dist_info.py") for folder in folders)
    files = _ROCM_FILES | dict(_ROCM_ENTRY.findall(next(filter(None, tables), "")))
    names = f"{listed[1]},{world.env.get('ROCM_SDK_PRELOAD_LIBRARIES', '')}"
    for name in re.findall(r"[\w-]+", names):
        if found := installed.get(files.get(name, f"lib{name}").lower()):
            yield found
