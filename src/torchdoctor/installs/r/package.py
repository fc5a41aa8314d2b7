"""Describes R torch as a kind of install, and works out which folder holds its libraries."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchdoctor.core.actions import VariableChange
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.paths import is_inside
from torchdoctor.fs.view import FileView
from torchdoctor.installs.build_info import build_version, cuda_major
from torchdoctor.installs.job import Job
from torchdoctor.installs.model import Absence, Explanation, Host, Install, InstallKind, Simulation
from torchdoctor.installs.plain import stand_in_host
from torchdoctor.installs.r.host import default_r, named_r
from torchdoctor.installs.rehearsal import Rehearsal
from torchdoctor.installs.sequence import LoadSequence, Open
from torchdoctor.installs.world import World, expand_home
from torchdoctor.packages.r import built_with, compiled_code, description, imports, version_of
from torchdoctor.rulebook.formats import TorchBuild

# A scan of PyTorch comes through this module too, so what reads R code is imported on first use.
if TYPE_CHECKING:
    from torchdoctor.installs.r.advice.installing import Advice
    from torchdoctor.installs.r.jobs.acts import Run, Session

# R attaches these as it starts, so what they need is loaded before torch asks for anything.
DEFAULT_PACKAGES = ("methods", "utils", "grDevices", "graphics", "stats")
_LANTERN = "liblantern.so"
_OLD_LAYOUTS = ("deps", "")  # The folders before 0.7, in the package and in TORCH_HOME.


class _RTorch(InstallKind):
    """The R package torch, with the LibTorch and lantern that `install_torch()` downloads."""

    name = "r-torch"
    label = "R torch"
    host_program = "R"
    folder_patterns = ("torch", "lib*/R/library/torch")
    needs_its_extensions = False
    after_a_change = "restart R if it is running, since torch is started only once in a session"

    def recognise(self, world: World, folder: str, named: str) -> Install | None:
        """Takes the package, one that builds on it, or a folder such as TORCH_HOME with lantern."""
        view = world.view
        lib_folder, name = _lantern_folder(view, folder), description(view, folder).get("Package")
        if name == "torch" or _is_purged(view, folder):
            is_named = bool(lib_folder and is_inside(named, lib_folder))
            return _install(world, folder, _session(world, folder), own_libraries=is_named)
        if name and built_with(view, folder) and "torch" in imports(view, folder):
            return _with_extension(world, folder)
        is_subfolder = lib_folder == folder and os.path.basename(folder) in ("lib", "deps")
        if lib_folder is None or is_subfolder:
            return None
        session = _session(world, None)
        is_home = view.same(folder, _torch_home(world, session) or "")
        packages = _packages(view, session.libraries) if is_home else []
        return _describe(world, folder, next(iter(packages), None))

    def from_variables(self, world: World) -> Install | None:
        """Finds the torch that `library(torch)` would load."""
        torch = torch_in(world, _session(world, None))
        return torch and replace(torch, is_default=True)

    def with_library(self, world: World, install: Install, path: str) -> Install:
        """Takes a library of another package as an extension."""
        if not install.files:
            return super().with_library(world, install, path)
        return replace(install, files=(path,))

    def with_variables(self, world: World, install: Install) -> Install:
        """Follows a change of TORCH_HOME."""
        if install.package is None:
            return install
        session = _run(world, install, self.host(world, install)).session
        now = _install(world, install.package, session, own_libraries=bool(install.shadowed_by))
        if now.root == install.root:
            return replace(install, shadowed_by=now.shadowed_by)
        kept = ("files", "shadowed", "job", "importer", "reached_by", "live", "is_default")
        return replace(now, **{name: getattr(install, name) for name in kept})

    def host(self, world: World, install: Install) -> Host | None:
        """Chooses the R of its job, the one that holds the package, or else the one on PATH."""
        if install.importer:
            return named_r(world, install.importer.path) or install.importer
        return default_r(world, install.package) or stand_in_host(world, "R")

    def is_imported_by(self, host: Host | None) -> bool:
        """Holds for R, and for a program that embeds it."""
        return host is not None and host.kind == "r"

    def load_sequence(
        self, world: World, install: Install, host: Host, target: str
    ) -> LoadSequence:
        """Follows its job. With none, it follows `library(torch)` and then opens each extension."""
        if not self.is_imported_by(host):
            return super().load_sequence(world, install, host, target)
        from torchdoctor.installs.r.extensions import spare_steps
        from torchdoctor.installs.r.loading import job_steps

        run = _run(world, install, host)
        steps = job_steps(world, install, host, run)
        if not (install.job and install.job.has_program):
            steps += spare_steps(world, install, run.session, steps)
        return tuple(steps)

    def earlier_sequence(self, world: World, install: Install, host: Host) -> LoadSequence:
        """Leaves out the extensions."""
        steps = self.load_sequence(world, install, host, install.main)
        return tuple(s for s in steps if not (isinstance(s, Open) and s.role == "extension"))

    def reconsidered(
        self,
        simulation: Simulation,
        sequence: LoadSequence,
        try_out: Callable[[LoadSequence], Simulation],
    ) -> Simulation:
        """Adds what torch's check of itself in a second R would find."""
        if not self.is_imported_by(simulation.host):
            return simulation
        from torchdoctor.installs.r.own_check import with_own_check

        run = _run(simulation.world, simulation.install, simulation.host)
        return with_own_check(simulation, run, sequence, try_out)

    def library_folders(self, simulation: Simulation) -> list[str]:
        """Lists the folders of the CUDA toolkit packages."""
        view, libraries = simulation.world.view, _libraries(simulation)
        return [folder for each in libraries for folder in view.glob(each, "cuda[0-9]*/lib")]

    def has_package(self, simulation: Simulation, name: str) -> bool | None:
        """Looks in R's libraries, and in the one that holds torch."""
        if not self.is_imported_by(simulation.host):
            return None
        view = simulation.world.view
        return any(view.is_file(f"{each}/{name}/DESCRIPTION") for each in _libraries(simulation))

    def doubt_about_import(self, simulation: Simulation, name: str) -> str | None:
        """Takes the model's word only for a package whose code it has seen load with torch."""
        if any(call.label == name for call in simulation.calls if call.role == "module"):
            return None
        return super().doubt_about_import(simulation, name)

    def requiring(self, world: World, install: Install, names: Sequence[str]) -> Install:
        """Has the job load them last. With no job, they come after torch."""
        if _is_bare(world, install):
            return install
        job = install.job or Job("", tuple(install.arguments))
        return replace(install, job=replace(job, required=tuple(names)))

    def rehearsal(self, simulation: Simulation) -> Rehearsal | None:
        """Gives that of its job, where R has installed the package."""
        world, install = simulation.world, simulation.install
        if not self.is_imported_by(simulation.host) or _is_bare(world, install):
            return None
        from torchdoctor.installs.r.lantern import checks_itself
        from torchdoctor.installs.r.loading import torch_package
        from torchdoctor.installs.r.rehearsing import rehearsal_of

        run = _run(world, install, simulation.host)
        has_own_check = checks_itself(torch_package(world.view, install), run.session)
        return rehearsal_of(simulation, run)._replace(has_own_check=has_own_check)

    def absences(self, world: World, install: Install, host: Host | None) -> list[Absence]:
        """Looks for both downloads, since R calls torch installed only when it has both."""
        view, home = world.view, install.shadowed_by
        is_real_package = bool(install.package and _is_package(view, install.package))
        paths = [install.main, *([f"{install.lib_folder}/libtorch.so"] if is_real_package else [])]
        found = [Absence(path) for path in paths if not view.has_name(path)]
        if home and is_real_package and not _lantern_folder(view, home):
            found.append(Absence(home, "home"))
        return found

    def missing_download(self, simulation: Simulation) -> str | None:
        """Looks for LibTorch, which is downloaded apart from lantern."""
        libtorch = f"{simulation.install.lib_folder}/libtorch.so"
        return None if simulation.world.view.exists(libtorch) else libtorch

    def explain_absence(self, simulation: Simulation, names: Sequence[str]) -> Explanation:
        """Tells a failed download from one that was never made, or was put in the wrong folder."""
        root, view = simulation.install.root, simulation.world.view
        has_part = _has(simulation, _LANTERN) or _has(simulation, "libtorch.so")
        places = (f"{root}/{folder}/{name}" for folder in ("lib64", "bin") for name in names)
        misplaced = tuple(Evidence("found", path) for path in places if view.exists(path))
        if misplaced:
            cause = "R loads from lib only"
        elif has_part:
            cause = "one of install_torch()'s two downloads failed"
        elif _is_purged(view, root):
            cause = "the package has lost its files, as in a purge of scratch space"
        else:
            cause = "install_torch() has not been run"
        text = (
            "run this where there is internet access; unless it finds CUDA, it gets the CPU build"
        )
        return Explanation(_advice(simulation).download(text, is_again=has_part), cause, misplaced)

    def remarks(self, simulation: Simulation) -> list[Finding]:
        """Points out another release's LibTorch, and a CPU build on a cluster."""
        return [*self._other_libtorch(simulation), *self._cpu_build(simulation)]

    def _other_libtorch(self, simulation: Simulation) -> list[Finding]:
        """A later lantern can have every function of an earlier one, with other arguments."""
        from torchdoctor.installs.r.lantern import has_other_libtorch

        install, world = simulation.install, simulation.world
        if simulation.failing_roles or not has_other_libtorch(world, install):
            return []
        if _is_bare(world, install):
            return []
        advice = _advice(simulation)
        message = f"these downloads load, but they look like those of {advice.other_release}"
        evidence, remedies = tuple(advice.both_releases()), tuple(advice.own_downloads())
        return [
            Finding(
                "release-mismatch", "note", install.main, "LibTorch", message, evidence, remedies
            )
        ]

    def _cpu_build(self, simulation: Simulation) -> list[Finding]:
        """On a cluster, a CPU build mostly means that a module was forgotten."""
        install, world, backend = simulation.install, simulation.world, "libtorch_cuda.so"
        if not world.modules.are_in_use or install.cuda or _has(simulation, backend):
            return []
        text = "if you want to use a GPU, download the CUDA build"
        return [
            Finding(
                "incomplete-install",
                "note",
                install.root,
                backend,
                "this is the CPU build, which install_torch() picks when no cuda module is loaded",
                (Evidence("missing", f"{install.lib_folder}/{backend}"),),
                (_advice(simulation).download(text, is_again=True, wants_gpu=True),),
            )
        ]

    def reinstall(self, simulation: Simulation, path: str) -> Remedy | None:
        """Installs again the package that a file is of, or repeats both downloads."""
        from torchdoctor.installs.r.advice.rewording import reinstalling

        return reinstalling(simulation, _advice(simulation), path)

    def other_build(
        self, simulation: Simulation, build: TorchBuild | None, newest_cuda: str
    ) -> Remedy | None:
        """Downloads the table's build, after changing the package's release if it has to."""
        return _advice(simulation).other_build(build) if build else None

    def compile_again(
        self, simulation: Simulation, packages: Sequence[str], march: str | None
    ) -> Remedy | None:
        """Installs the packages again, with other options for the compiler."""
        return _advice(simulation).rebuild(packages, march)

    def advised(self, simulation: Simulation, finding: Finding) -> Finding:
        """Puts R's own way first: install.packages, or a line in a start-up file."""
        if not self.is_imported_by(simulation.host):
            return finding
        from torchdoctor.installs.r.advice.rewording import in_r_terms, with_vain_attempts

        session = _run(simulation.world, simulation.install, simulation.host).session
        return in_r_terms(simulation, _advice(simulation), with_vain_attempts(finding, session))

    def from_within(self, simulation: Simulation, change: VariableChange) -> Remedy | None:
        """Gives the line for .Rprofile that does the same, if one does on the model."""
        from torchdoctor.installs.r.advice.rewording import by_profile

        return by_profile(simulation, _advice(simulation), change)

    def hints_if_unseen(self, world: World, install: Install) -> list[str]:
        """Says how to get torch for this R, where the one that lies about is another R's."""
        from torchdoctor.installs.r.advice.rewording import after_an_upgrade

        return after_an_upgrade(world, install)


class _WithoutTorch(_RTorch):
    """An R, for a job that is not seen to load a torch."""

    name = "r"
    label = ""

    def targets(self, world: World, install: Install, host: Host | None) -> list[str]:
        """Gives the job's own file, or else R's first library."""
        return [(install.job and install.job.script) or install.root]

    def reconsidered(
        self,
        simulation: Simulation,
        sequence: LoadSequence,
        try_out: Callable[[LoadSequence], Simulation],
    ) -> Simulation:
        """Has no torch that would check itself."""
        return simulation

    def rehearsal(self, simulation: Simulation) -> Rehearsal | None:
        """Gives that of its job."""
        from torchdoctor.installs.r.rehearsing import rehearsal_of

        return rehearsal_of(simulation, _run(simulation.world, simulation.install, simulation.host))

    def absences(self, world: World, install: Install, host: Host | None) -> list[Absence]:
        """Needs no download."""
        return []

    def missing_download(self, simulation: Simulation) -> str | None:
        """Needs no download."""
        return None

    def remarks(self, simulation: Simulation) -> list[Finding]:
        """Has no build to remark on."""
        return []


R_TORCH = _RTorch()
WITHOUT_TORCH = _WithoutTorch()


def torch_in(
    world: World, session: "Session", lib_loc: Sequence[str] | None = None
) -> Install | None:
    """Finds the torch that a session would load, and notes the copies that it hides."""
    if found := _packages(world.view, session.libraries if lib_loc is None else lib_loc):
        first = _install(world, found[0], session, own_libraries=False)
        return replace(first, shadowed=tuple(found[1:]))
    home = _torch_home(world, session)
    return _describe(world, home, None) if home and _lantern_folder(world.view, home) else None


def default_packages(view: FileView, host: Host) -> LoadSequence:
    """Lists what R opens as it starts."""
    return tuple(
        Open(path, role="optional")
        for name in (DEFAULT_PACKAGES if host.home else ())
        for path in compiled_code(view, f"{host.home}/library/{name}", name)
    )


def _run(world: World, install: Install | None, host: Host | None) -> "Run":
    from torchdoctor.installs.r.jobs.acts import LoadPackage
    from torchdoctor.installs.r.jobs.run import as_named, follow

    job = install.job if install else None
    run = follow(world, host if R_TORCH.is_imported_by(host) else None, job)
    if install and not (install.is_default or install.live or (job and job.has_program)):
        run = as_named(run)
    required = (LoadPackage(name, run.session, False) for name in (job.required if job else ()))
    return replace(run, acts=(*run.acts, *required))


def _is_bare(world: World, install: Install) -> bool:
    from torchdoctor.installs.r.loading import torch_package

    return torch_package(world.view, install).is_bare


def _session(world: World, package: str | None) -> "Session":
    return _run(world, None, default_r(world, package)).session


def _libraries(simulation: Simulation) -> list[str]:
    install = simulation.install
    own = [os.path.dirname(install.package)] if install.package else []
    session = _run(simulation.world, install, simulation.host).session
    return list(dict.fromkeys([*own, *session.libraries]))


def _advice(simulation: Simulation) -> "Advice":
    from torchdoctor.installs.r.advice.installing import Advice

    world, install, host = simulation.world, simulation.install, simulation.host
    return Advice(world, install, host, _run(world, install, host).session)


def _packages(view: FileView, libraries: Sequence[str]) -> list[str]:
    """R passes over a folder that has lost its DESCRIPTION, so such a one comes last."""
    folders = [os.path.join(library, "torch") for library in libraries]
    whole = [folder for folder in folders if _is_package(view, folder)]
    return view.distinct([*whole, *(f for f in folders if _lantern_folder(view, f))])


def _with_extension(world: World, folder: str) -> Install | None:
    """Gives the torch that a package would be loaded after, with that package to be checked."""
    view, session = world.view, _session(world, folder)
    files = [
        path for below in ("libs", "lib", "lib64") for path in view.glob(folder, f"{below}/*.so")
    ]
    torch = torch_in(world, session, [os.path.dirname(folder), *session.libraries])
    if torch is None:
        return None
    torch = replace(torch, files=tuple(files), editable=(*torch.editable, folder))
    is_found = os.path.dirname(folder) in session.libraries and not files
    return R_TORCH.requiring(world, torch, [os.path.basename(folder)]) if is_found else torch


def _is_package(view: FileView, folder: str) -> bool:
    return description(view, folder).get("Package") == "torch"


def _is_purged(view: FileView, folder: str) -> bool:
    """Recognises the package by its folders, which are all that a purge may leave."""
    is_installed = os.path.basename(folder) == "torch" and view.is_folder(f"{folder}/Meta")
    return is_installed and not view.exists(f"{folder}/DESCRIPTION")


def _lantern_folder(view: FileView, root: str) -> str | None:
    for layout in ("lib", *_OLD_LAYOUTS):
        path = os.path.join(root, layout, _LANTERN)
        if view.has_name(path):
            return os.path.dirname(path)
    return None


def _torch_home(world: World, session: "Session") -> str | None:
    value = session.variables.get("TORCH_HOME")
    path = os.path.join(session.folder, expand_home(world, value)) if value else None
    return world.view.absolute(path) if path else None


def _install(world: World, package: str, session: "Session", own_libraries: bool) -> Install:
    home, view = _torch_home(world, session), world.view
    if home is None or view.same(home, package):
        return _describe(world, package, package)
    if _lantern_folder(view, home) and not own_libraries:
        return _describe(world, home, package)
    if _lantern_folder(view, package):
        return replace(_describe(world, package, package), shadowed_by=home)
    return _describe(world, home, package)


def _describe(world: World, root: str, package: str | None) -> Install:
    view = world.view
    root = view.real(root)  # R resolves symlinks here, and renv makes every package one.
    lib_folder = _lantern_folder(view, root) or f"{root}/lib"
    libtorch, cuda = build_version(view, root)
    return Install(
        kind=R_TORCH,
        root=root,
        main=f"{lib_folder}/{_LANTERN}",
        lib_folder=lib_folder,
        version=version_of(view, package) if package else None,
        libtorch=libtorch,
        cuda=cuda or cuda_major(world.store, lib_folder),
        homes=(root, lib_folder),  # The lib folder may be a link to a roomier disk.
        editable=(root, lib_folder),
        package=package,
    )


def _has(simulation: Simulation, name: str) -> bool:
    return simulation.world.view.exists(f"{simulation.install.lib_folder}/{name}")
