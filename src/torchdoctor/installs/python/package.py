"""Finds PyTorch in its environments, and describes it as a kind of install."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchdoctor.core.findings import Remedy
from torchdoctor.core.paths import ancestors
from torchdoctor.fs.view import FileView
from torchdoctor.installs.model import Absence, Explanation, Host, Install, InstallKind, Simulation
from torchdoctor.installs.plain import stand_in_host
from torchdoctor.installs.python.editables import scikit_build_redirects
from torchdoctor.installs.python.importing import (
    core_module,
    core_modules,
    import_torch,
    init_source,
)
from torchdoctor.installs.python.imports.program import follow
from torchdoctor.installs.python.interpreter import (
    active_python,
    built_for,
    named_python,
    python_for,
    python_of,
    shared_python,
    site_folders,
)
from torchdoctor.installs.python.loading import python_sequence
from torchdoctor.installs.rehearsal import Rehearsal
from torchdoctor.installs.sequence import LoadSequence, Open
from torchdoctor.installs.world import World
from torchdoctor.loader.process import DlopenMode
from torchdoctor.packages.wheels import Distribution, canonical, wheel_folders
from torchdoctor.rulebook.formats import TorchBuild

if TYPE_CHECKING:
    from torchdoctor.packages.releases import Wanted

# A setting is plain or annotated: `cuda = '12.6'`, `cuda: Optional[str] = '12.6'`.
_SETTING = re.compile(r"^(\w+)\s*(?::[^=\n]+)?=\s*[\"']([^\"'\n]{0,200})[\"']", re.M)
_MANAGER = "bin/torch_shm_manager"


class _PyTorch(InstallKind):
    """The Python package torch, with the wheels and extensions around it."""

    name = "python-torch"
    label = "PyTorch"
    folder_patterns = ("torch",)
    needs_its_extensions = False
    states_its_cuda = True

    def recognise(self, world: World, folder: str, named: str) -> Install | None:
        """Takes the package's own folder, or the site-packages that holds it."""
        is_site = os.path.basename(folder) in ("site-packages", "dist-packages")
        package = f"{folder}/torch" if is_site else folder
        install = _in_folder(world, package)
        if install and _checkout(world.view, install) and not core_modules(world.view, install):
            return _built_from(world, package) or install
        return install

    def in_environment(self, world: World, folder: str) -> list[Install]:
        """Looks in a prefix, and from a virtual environment's bin or lib also above it."""
        is_part = os.path.basename(folder) in ("bin", "lib", "lib64") or "/lib/python" in folder
        prefixes = list(ancestors(folder))[: 3 if is_part else 1]
        environments = (p for p in prefixes if p == folder or world.view.is_file(f"{p}/pyvenv.cfg"))
        return list(filter(None, (in_prefix(world, prefix) for prefix in environments)))

    def from_variables(self, world: World) -> Install | None:
        """Prefers a project's .venv, which `uv run` uses without its being activated."""
        is_active = bool(world.env.get("VIRTUAL_ENV"))
        project = None if is_active else in_prefix(world, world.view.absolute(".venv"))
        return project or on_search_path(world, active_python(world))

    def with_library(self, world: World, install: Install, path: str) -> Install:
        """Takes a library of another package as an extension."""
        if world.view.contains(install.root, os.path.dirname(path)):
            return super().with_library(world, install, path)
        return replace(install, files=(path,))

    def with_variables(self, world: World, install: Install) -> Install:
        """Works out the interpreter's search path again, and with that, which torch it finds."""
        old = install.importer
        names = (name for name in {*world.env, *(old.env if old else ())} if "PYTHON" in name)
        if old and any(world.env.get(name) != old.env.get(name) for name in names):
            host = named_python(world, old.path) or old
            site = os.path.dirname(install.root)
            is_lost = site in old.search_path and site not in host.search_path
            found = on_search_path(world, host) if is_lost else None
            return replace(found or install, importer=host, job=install.job, files=install.files)
        return install

    def host(self, world: World, install: Install) -> Host | None:
        """Chooses the interpreter that has this torch on its search path."""
        if install.importer:
            return replace(install.importer, env=world.env)
        version = next(filter(None, map(built_for, core_modules(world.view, install))), None)
        python = python_for(world, install.root, version)
        return python or stand_in_host(world, f"Python {version or ''}".strip())

    def is_imported_by(self, host: Host | None) -> bool:
        """Holds for any Python."""
        return host is not None and host.kind == "python"

    def targets(self, world: World, install: Install, host: Host | None) -> list[str]:
        """Gives torch._C for a Python, and libtorch.so for any other host."""
        module = core_module(world.view, install, host) if self.is_imported_by(host) else None
        return [module or install.main]

    def load_sequence(
        self, world: World, install: Install, host: Host, target: str
    ) -> LoadSequence:
        """Follows `import torch`, and then opens each extension."""
        if not self.is_imported_by(host):
            is_embedded = host.kind == "r" and install.job is None
            return self.earlier_sequence(world, install, host) if is_embedded else (Open(target),)
        return python_sequence(world, install, host, self.package_folders(install, host))

    def reconsidered(
        self,
        simulation: Simulation,
        sequence: LoadSequence,
        try_out: Callable[[LoadSequence], Simulation],
    ) -> Simulation:
        """Allows for what the code of packages does before they import a module that failed."""
        if all(call.load.ok for call in simulation.calls if call.role == "module"):
            return simulation
        from torchdoctor.installs.python.second_thoughts import reconsidered

        return reconsidered(simulation, sequence, try_out)

    def earlier_sequence(self, world: World, install: Install, host: Host) -> LoadSequence:
        """Follows `import torch`, in a Python that another host embeds as reticulate does."""
        if self.is_imported_by(host):
            return tuple(import_torch(world, install, host, host.search_path))
        python = self.host(world, install)
        if python and (shared := shared_python(world.view, python)):
            embedding = Open(shared, DlopenMode.GLOBAL)
            return (embedding, *import_torch(world, install, host, python.search_path))
        return (Open(install.main),)

    def package_folders(self, install: Install, host: Host | None) -> list[str]:
        """Gives the host's search path, unless the host is in doubt, and torch's own folder."""
        known = host.search_path if host and self.is_imported_by(host) and not host.doubt else ()
        return list(dict.fromkeys([*known, os.path.dirname(install.root)]))

    def library_folders(self, simulation: Simulation) -> list[str]:
        """Lists the wheels' folders. Some systems split one environment over lib and lib64."""
        sites = self.package_folders(simulation.install, simulation.host)
        halves = (
            half
            for site in sites
            for half in (site, site.replace("/lib64/", "/lib/"), site.replace("/lib/", "/lib64/"))
        )
        view = simulation.world.view
        return [folder for half in dict.fromkeys(halves) for folder in wheel_folders(view, half)]

    def has_package(self, simulation: Simulation, name: str) -> bool | None:
        """Goes by the names of distributions, and of what can be imported."""
        if not self.is_imported_by(simulation.host):
            return None
        view, packages = simulation.world.view, simulation.packages
        entries = (
            entry for folder in (view.cwd, *packages.folders) for entry in view.names(folder)
        )
        importable = {canonical(entry.partition(".")[0]) for entry in entries}
        return canonical(name) in importable or packages.named(canonical(name)) is not None

    def requiring(self, world: World, install: Install, names: Sequence[str]) -> Install:
        """Has the job import them last. With no job, they come after torch."""
        from torchdoctor.installs.python.required import requiring

        host = self.host(world, install)
        return requiring(world, install, host, names) if host and host.imports else install

    def doubt_about_import(self, simulation: Simulation, name: str) -> str | None:
        """Looks at how its import has fared in the model, and at what its code does."""
        from torchdoctor.installs.python.required import doubt_about_import

        if self.rehearsal(simulation) is None:
            return super().doubt_about_import(simulation, name)
        return doubt_about_import(simulation, name)

    def rehearsal(self, simulation: Simulation) -> Rehearsal | None:
        """Gives that of the walk through the job's imports."""
        host, install = simulation.host, simulation.install
        if host is None or host.imports is None:
            return None
        return follow(simulation.world, host, install.job, install.root).rehearsal

    def helper_programs(self, install: Install) -> dict[str, str]:
        """Gives the manager of shared memory."""
        return {f"{install.root}/{_MANAGER}": "data loaders that share memory through files"}

    def absences(self, world: World, install: Install, host: Host | None) -> list[Absence]:
        """Looks for what `import torch` insists on: torch._C for this Python, and its helper."""
        if host is None or not self.is_imported_by(host):
            return []
        if host.defect:
            return [Absence(host.path, "interpreter")]
        view = world.view
        module, manager = core_module(view, install, host), f"{install.root}/{_MANAGER}"
        found = [] if module else [Absence(f"{install.root}/_C.so")]
        if os.path.basename(manager) in init_source(view, install) and not view.find(manager):
            found.append(Absence(manager, "support"))
        wanted = built_for(module) if module else None
        if module and wanted and host.version not in (wanted, None):
            found.append(Absence(module, "interpreter", built_for=wanted))
        return found

    def explain_absence(self, simulation: Simulation, names: Sequence[str]) -> Explanation:
        """Asks for the same release again, or for another build of the user's own sources."""
        if rebuild := _build_again(simulation):
            return Explanation(rebuild, "this source tree has not been built for this Python")
        torch = simulation.packages.named("torch")
        if torch is None:
            action = simulation.installers.install("torch", again=True)
        else:
            lost = next((each.path for each in simulation.absences), None)
            action = simulation.installers.reinstall(torch, lost)
        return Explanation(Remedy("reinstall it", action=action))

    def reinstall(self, simulation: Simulation, path: str) -> Remedy | None:
        """Builds the user's own sources again. Any other file goes back to its installer."""
        is_own = simulation.world.view.contains(simulation.install.root, path)
        return _build_again(simulation) if is_own else None

    def other_build(
        self, simulation: Simulation, build: TorchBuild | None, newest_cuda: str
    ) -> Remedy | None:
        """Installs a build that a site's own table names."""
        if build is None or _build_again(simulation):
            return None
        from torchdoctor.installs.python.other_builds import OtherBuilds

        return OtherBuilds(simulation).of_the_site(build)

    def published_builds(self, simulation: Simulation, wanted: "Wanted") -> list[Remedy]:
        """Chooses from the table of releases, unless the user builds this torch."""
        from torchdoctor.installs.python.other_builds import OtherBuilds

        builds = OtherBuilds(simulation, wanted.glibc)
        return (
            builds.for_own_sources(wanted) if _build_again(simulation) else builds.for_node(wanted)
        )


class _WithoutTorch(_PyTorch):
    """A Python environment, for a job that is not seen to import torch."""

    name = "python"
    label = ""

    def targets(self, world: World, install: Install, host: Host | None) -> list[str]:
        """Gives the job's own file, or else the environment."""
        return [(install.job and install.job.script) or install.root]

    def package_folders(self, install: Install, host: Host | None) -> list[str]:
        """Gives the host's search path."""
        return list(host.search_path if host else ())

    def helper_programs(self, install: Install) -> dict[str, str]:
        """Knows of none."""
        return {}

    def absences(self, world: World, install: Install, host: Host | None) -> list[Absence]:
        """Needs only an interpreter that starts."""
        return [Absence(host.path, "interpreter")] if host and host.defect else []


PYTORCH = _PyTorch()
WITHOUT_TORCH = _WithoutTorch()


def in_prefix(world: World, prefix: str) -> Install | None:
    """Finds the torch that an environment's Python imports, or else the one that a prefix holds."""
    view = world.view
    held = (_in_folder(world, f"{site}/torch") for site in site_folders(view, prefix))
    own = next(filter(None, held), None)
    host = python_of(world, prefix)
    imported = None if own and host and host.defect else on_search_path(world, host)
    if own and imported and not any(view.same(own.root, copy) for copy in _copies(imported)):
        return replace(imported, shadowed=(*imported.shadowed, own.root))
    return imported or own


def on_search_path(world: World, host: Host | None) -> Install | None:
    """Finds the torch that a Python would import, and notes the copies that it hides.

    That Python stays the install's host.
    """
    if host is None:
        return None
    view = world.view
    places = host.imports.redirects.get("torch", ()) if host.imports else ()
    folders = [f"{folder}/torch" for folder in host.search_path]
    # Python passes over a folder with no __init__.py, unless it finds no other.
    copies = view.distinct(folder for folder in folders if _is_package(view, folder))
    copies = copies or [folder for folder in folders if _is_purged(view, folder)][:1]
    install = _redirected(world, places) or (_describe(world, copies[0]) if copies else None)
    if install is None:
        return None
    parts = {view.real(place) for place in (install.root, *places)}
    return replace(
        install,
        shadowed=tuple(copy for copy in copies if view.real(copy) not in parts),
        importer=host,
        reached_by=_way_back(view, install, host, bool(places)),
    )


def _copies(install: Install) -> tuple[str, ...]:
    return (install.root, *install.shadowed)


def _way_back(view: FileView, install: Install, host: Host, is_redirected: bool) -> tuple[str, ...]:
    """Gives the arguments that lead to this install in this host, unless its root does."""
    site = os.path.dirname(install.root)
    prefix = os.path.dirname(os.path.dirname(os.path.dirname(site)))
    if view.same(f"{prefix}/bin", os.path.dirname(host.path)):
        return ()
    if is_redirected or (host.imports and site in host.imports.path):
        return (host.path,)
    return install.root, "--host", host.path  # It lies beside a script.


def _in_folder(world: World, folder: str) -> Install | None:
    """Takes a whole package, the built half of an editable one, or what a purge has left."""
    view = world.view
    if _is_package(view, folder):
        return _describe(world, folder)
    if os.path.basename(folder) != "torch" or not view.is_folder(folder):
        return None
    redirects = scikit_build_redirects(view, os.path.dirname(folder), "torch")
    editable = _redirected(world, redirects.get("torch", ()))
    return editable or (_describe(world, folder) if _is_purged(view, folder) else None)


def _redirected(world: World, places: Sequence[str]) -> Install | None:
    """Describes an editable torch. Its root is the folder with the compiled parts."""
    view = world.view
    if not places or not view.is_folder(places[0]):
        return None
    # The sources have a lib too, and may have what an earlier build in place left behind.
    built = next(filter(view.is_folder, places[1:]), places[0])
    return _describe(world, built, None if built == places[0] else places[0])


def _built_from(world: World, sources: str) -> Install | None:
    """Finds the editable install of a source tree, in the active environment or the tree's own."""
    for host in (active_python(world), python_of(world, f"{os.path.dirname(sources)}/.venv")):
        install = on_search_path(world, host)
        if install and install.sources and world.view.same(install.sources, sources):
            return install
    return None


def _checkout(view: FileView, install: Install) -> str | None:
    """Finds the project around a torch's sources. `pip install --target` leaves metadata there."""
    above = os.path.dirname(install.sources or install.root)
    if not any(view.is_file(f"{above}/{name}") for name in ("pyproject.toml", "setup.py")):
        return None
    return None if any(view.glob(above, "torch-*.dist-info")) else above


def _build_again(simulation: Simulation) -> Remedy | None:
    """Gives the remedy for a torch that the user builds, which no wheel may overwrite."""
    torch = simulation.packages.named("torch")
    tree = _checkout(simulation.world.view, simulation.install) or (torch and torch.source_tree)
    if not tree:
        return None
    return Remedy("build it again", action=simulation.installers.build(tree, "editable"))


def _is_package(view: FileView, folder: str) -> bool:
    if os.path.basename(folder) != "torch" or not view.is_file(f"{folder}/__init__.py"):
        return False
    return view.is_file(f"{folder}/version.py") or view.is_folder(f"{folder}/lib")


def _is_purged(view: FileView, folder: str) -> bool:
    """Tells whether a torch with no __init__.py had one, by a RECORD that lists it or is lost."""
    if not view.is_folder(f"{folder}/lib"):
        return False
    folders = view.glob(os.path.dirname(folder), "torch-*.dist-info")
    owners = (view.shared(Distribution, each) for each in folders)
    return any(own.has_lost_record or "\ntorch/__init__.py," in own.record for own in owners)


def _describe(world: World, folder: str, sources: str | None = None) -> Install:
    view, site = world.view, os.path.dirname(folder)
    texts = (view.text(f"{place}/version.py") for place in (folder, sources) if place)
    settings = dict(_SETTING.findall(next(filter(None, texts), "")))
    cuda = settings.get("cuda", "")
    prefix = os.path.dirname(os.path.dirname(os.path.dirname(site)))
    # conda keeps the libraries in the prefix, and uv can keep them in its cache.
    other_homes = [prefix] if view.is_folder(f"{prefix}/conda-meta") else []
    other_homes += [os.path.dirname(view.real(f"{folder}/__init__.py"))]
    return Install(
        kind=PYTORCH,
        root=folder,
        main=f"{folder}/lib/libtorch.so",
        lib_folder=f"{folder}/lib",
        version=settings.get("__version__"),
        cuda=cuda if re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,6}){0,3}", cuda) else None,
        rocm=settings.get("rocm") or settings.get("hip"),
        homes=(site, *other_homes),
        editable=(site,),
        sources=sources,
    )
