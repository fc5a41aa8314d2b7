"""Installs, their hosts, the record of loading one in the other, and what a kind of install is."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from torchdoctor.core.actions import VariableChange
from torchdoctor.core.findings import Evidence, Finding, Remedy, Skipped
from torchdoctor.core.paths import is_inside
from torchdoctor.core.values import frozen, frozen_by_identity
from torchdoctor.installs.job import Job
from torchdoctor.installs.rehearsal import Rehearsal
from torchdoctor.installs.sequence import (
    CERTAIN,
    Builds,
    FailedImport,
    LoadSequence,
    Occasion,
    Open,
    Role,
)
from torchdoctor.installs.world import World
from torchdoctor.loader.faults import Fault, UnboundSymbol
from torchdoctor.loader.objects import LoadedObject, Lookup
from torchdoctor.loader.process import Load, Process
from torchdoctor.machine.facts import LiveProcess
from torchdoctor.machine.sites import active_sites
from torchdoctor.packages.environment import Packages
from torchdoctor.rulebook.formats import Site, TorchBuild

if TYPE_CHECKING:
    from torchdoctor.packages.installers import Installers
    from torchdoctor.packages.releases import Wanted

_HostKind = Literal["r", "python", "other"]


@frozen
class Install:
    """One torch on the disk, or some files that belong to none."""

    kind: "InstallKind"
    root: str
    main: str  # The library or program that stands for it.
    lib_folder: str
    version: str | None = None
    libtorch: str | None = None
    cuda: str | None = None
    rocm: str | None = None
    is_program: bool = False
    homes: tuple[str, ...] = ()  # The files in these folders count as its own.
    editable: tuple[str, ...] = ()  # A repair may change these files and folders.
    files: tuple[str, ...] = ()  # Plain files, or extensions that the user named.
    named: tuple[str, ...] = ()  # Files of its own that the user named.
    package: str | None = None  # The R package's folder, as its library spells it.
    shadowed: tuple[str, ...] = ()  # Its host would find these copies later.
    shadowed_by: str | None = None
    job: Job | None = None  # What its host runs, where the user has said.
    sources: str | None = None  # The folder of its __init__.py, where that is not the root.
    importer: "Host | None" = None  # The interpreter through which it was found.
    reached_by: tuple[str, ...] = ()  # What names it, where its root would lead to another host.
    is_default: bool = False  # Nothing named it, and it is the one that its host seems to choose.
    live: "LiveStart | None" = None  # The running process that it is checked in.

    @property
    def cuda_major(self) -> str:
        """The major version of its CUDA, which is empty if it has none."""
        return (self.cuda or "").partition(".")[0]

    @property
    def is_torch(self) -> bool:
        """Whether it is a torch, rather than loose files that the user named."""
        return bool(self.kind.label)

    @property
    def options(self) -> tuple[str, ...]:
        """The options that a command about its job has to repeat."""
        return self.job.options if self.job else ()

    @property
    def arguments(self) -> list[str]:
        """The paths that name this install on the command line."""
        if self.job:
            return list(self.job.arguments)
        if not self.is_torch:
            return list(self.editable)
        return [self.main] if self.is_program else [*(self.reached_by or [self.root]), *self.files]


@frozen
class Host:
    """The program that loads an install."""

    path: str
    kind: _HostKind
    label: str
    env: Mapping[str, str]  # The variables as its launcher leaves them.
    version: str | None = None
    home: str | None = None  # R_HOME, or Python's prefix.
    search_path: tuple[str, ...] = ()  # The folders of a Python's packages.
    doubt: str | None = None  # Why it may not be the program that the user will run.
    skipped: tuple[Skipped, ...] = ()
    imports: "ImportSystem | None" = None  # How a Python finds its modules.
    defect: "Explanation | None" = None  # Why it cannot start, or cannot see its own packages.

    @property
    def launcher(self) -> str:
        """What a user starts. R's own program runs only under its launcher."""
        is_r_itself = self.kind == "r" and self.path == f"{self.home}/bin/exec/R"
        return f"{self.home}/bin/R" if is_r_itself else self.path


@frozen
class LiveStart:
    """A running host, with the calls that give the model what that host has loaded."""

    process: LiveProcess
    host: Host
    before: LoadSequence
    after: LoadSequence  # These need the install's own libraries.


@frozen
class ImportSystem:
    """Where one Python interpreter looks for a module, once its site module has run."""

    path: tuple[str, ...]  # All of sys.path but the script's folder: also zip files and eggs.
    standard: tuple[str, ...]  # Those of its folders that hold the standard library.
    suffixes: tuple[str, ...]  # The endings of compiled modules, in the order they are tried.
    # Editable installs send a dotted name to a module's file, or to a package's folders, of which
    # the first has any __init__.py. These come before `path`.
    redirects: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    unknown_hooks: tuple[str, ...] = ()  # Start-up files whose code may supply further modules.
    opening_hooks: tuple[str, ...] = ()  # Those whose code opens libraries.


@frozen
class Absence:
    """A part of an install that is not there, or not for this host."""

    path: str
    role: Literal["main", "support", "home", "interpreter"] = "main"
    built_for: str | None = None  # The version of Python that an "interpreter" absence wants.


@frozen
class Explanation:
    """Why parts of an install or of its host are absent, and how to get them back."""

    remedy: Remedy
    cause: str = "the install is damaged or unfinished"
    evidence: tuple[Evidence, ...] = ()


@frozen_by_identity
class Call:
    """The host's start-up or one dlopen, as the model carried it out."""

    role: Role
    load: Load
    faults: tuple[Fault, ...]  # Those of `load` that no later call has cured.
    label: str = ""  # An extension's package, or when a late load happens.
    occasion: Occasion = CERTAIN
    builds: Builds | None = None  # It stands for all of these, of which none loads.

    @property
    def stops_the_host(self) -> bool:
        """Whether it fails, is sure to be made, and is one that the host cannot do without."""
        is_needed = self.role not in ("optional", "late") and self.occasion.certainty == "certain"
        return is_needed and not self.load.ok


@frozen_by_identity
class Simulation:
    """One modelled process: an install's load sequence, replayed in its host."""

    world: World
    install: Install
    host: Host | None
    target: str
    process: Process | None = None
    start_fault: Fault | None = None
    calls: tuple[Call, ...] = ()
    objects: tuple[LoadedObject, ...] = ()  # Those mapped once the host has finished loading.
    late_objects: tuple[LoadedObject, ...] = ()
    absences: tuple[Absence, ...] = ()
    failed_imports: tuple[FailedImport, ...] = ()
    skipped: tuple[Skipped, ...] = ()

    @property
    def all_objects(self) -> tuple[LoadedObject, ...]:
        """Every mapped file, with those that are opened at first use last."""
        return self.objects + self.late_objects

    @property
    def failing_roles(self) -> set[Role]:
        """The roles of the calls whose failure the host would not survive."""
        failed = {call.role for call in self.calls if call.stops_the_host}
        if any(each.occasion.certainty == "certain" for each in self.failed_imports):
            failed.add("module")
        return failed | ({"torch"} if self.start_fault or self._lacks_a_part else set())

    @property
    def may_fail(self) -> bool:
        """Whether a step of a job fails that is neither sure to be taken nor merely possible."""
        failed = [c.occasion for c in self.calls if c.role != "optional" and not c.load.ok]
        failed += (each.occasion for each in self.failed_imports)
        is_job = self.install.job is not None and self.install.job.has_program
        # With no job, R's profiles may still do something that is not understood.
        is_r = self.host is not None and self.host.kind == "r"
        doubtful = ("likely", "unknown") if is_job else ("unknown",) if is_r else ()
        return any(each.certainty in doubtful for each in failed)

    @property
    def unbound_calls(self) -> list[UnboundSymbol]:
        """The functions that nothing defines, and that stop the process only when it calls them."""
        return [
            fault
            for call in self.calls
            # What the host itself may never call is no concern of the install's.
            if call.role not in ("host", "optional") and call.occasion.certainty == "certain"
            for fault in call.faults
            if isinstance(fault, UnboundSymbol) and not fault.fatal and call.load.ok
        ]

    @property
    def _lacks_a_part(self) -> bool:
        """Whether something is absent, and the host is sure to want it."""
        torch = [call.occasion.certainty for call in self.calls if call.role == "torch"]
        return bool(self.absences) and (not torch or "certain" in torch)

    def lookups(self) -> Iterator[tuple[Call, Lookup]]:
        """Yields each request for a library, apart from those of optional calls that failed."""
        for call in self.calls:
            if call.role != "optional" or call.load.ok:
                yield from ((call, lookup) for lookup in call.load.lookups)

    def is_own(self, path: str) -> bool:
        """Tells whether a file is part of the install, either where it lies or where it leads."""
        view, homes = self.world.view, self.install.homes
        spellings = [view.real(os.path.dirname(path)), view.real(path)]
        return any(is_inside(spelling, view.real(home)) for spelling in spellings for home in homes)

    @cached_property
    def sites(self) -> list[Site]:
        """The software stacks that the process's loader, program or variables point to."""
        process = self.process
        paths = [process.settings.build.path, process.program.path] if process else []
        return active_sites(self.world.rules.sites.values(), self.world.env, paths)

    @cached_property
    def packages(self) -> Packages:
        """The Python packages around the install. It is empty where there are none."""
        python = self.host if self.host and self.host.kind == "python" else None
        return Packages(
            self.world.view,
            self.install.kind.package_folders(self.install, self.host),
            python_version=python.version if python else None,
            machine=self.process.settings.build.machine if self.process else None,
        )

    @cached_property
    def installers(self) -> "Installers":
        """What can change those packages."""
        from torchdoctor.packages.installers import Installers, Python

        host, python = self.host, None
        if host and host.kind == "python" and not host.doubt:
            python = Python(host.path, host.imports.standard if host.imports else ())
        return Installers(self.world.view, self.world.env, self.packages, python)


class InstallKind(ABC):
    """All that differs between kinds of install. `installs/kinds.py` lists them.

    The defaults suit a tree of libraries that a host opens by one path.
    """

    name: ClassVar[str]  # As the JSON report and the tables spell it.
    label: ClassVar[str]  # As people know it. Loose files have none.
    host_program: ClassVar[str] = "python"  # What to suggest after --host.
    folder_patterns: ClassVar[tuple[str, ...]] = ()  # Where a folder may directly hold one.
    needs_its_extensions: ClassVar[bool] = True  # Torch itself fails if one of them does.
    is_linked_by_user: ClassVar[bool] = False  # A CMake build tree may lie around it.
    states_its_cuda: ClassVar[bool] = False  # Given a version, no `cuda` means a CPU build.
    after_a_change: ClassVar[str | None] = None  # What its users have to do once `fix` has run.

    # Recognising it.

    @abstractmethod
    def recognise(self, world: World, folder: str, named: str) -> Install | None:
        """Finds the install whose root is `folder`, which was reached through the path `named`."""

    def in_environment(self, world: World, folder: str) -> list[Install]:
        """Finds the installs of an environment that `folder` is, or is a part of."""
        return []

    def from_variables(self, world: World) -> Install | None:
        """Finds the install that this shell would load."""
        return None

    def with_library(self, world: World, install: Install, path: str) -> Install:
        """Notes in an install that the user named one library in or beside it."""
        return replace(install, named=(path,))

    def hints_if_unseen(self, world: World, install: Install) -> list[str]:
        """Says what to do about an install that its host does not look for, if not the usual."""
        return []

    def with_variables(self, world: World, install: Install) -> Install:
        """Brings up to date what an install has kept of the variables, once those have changed."""
        return install

    # Its host, and what that loads.

    def host(self, world: World, install: Install) -> Host | None:
        """Chooses the host where the user names none. With None, each file is its own program."""
        return None

    def is_imported_by(self, host: Host | None) -> bool:
        """Tells whether a host loads it as a package of its own language."""
        return False

    def targets(self, world: World, install: Install, host: Host | None) -> list[str]:
        """Lists the files that each get a process of their own."""
        return [install.main]

    def load_sequence(
        self, world: World, install: Install, host: Host, target: str
    ) -> LoadSequence:
        """Lists what the host opens to load the install."""
        return (Open(target),) if world.view.has_name(target) else ()

    def earlier_sequence(self, world: World, install: Install, host: Host) -> LoadSequence:
        """Lists what the host has opened, where it loaded this install before another."""
        return self.load_sequence(world, install, host, install.main)

    def reconsidered(
        self,
        simulation: Simulation,
        sequence: LoadSequence,
        try_out: Callable[[LoadSequence], Simulation],
    ) -> Simulation:
        """Looks again at a process in which a call failed. `try_out` replays another sequence."""
        return simulation

    def package_folders(self, install: Install, host: Host | None) -> list[str]:
        """Lists the folders of the Python packages that share a process with it."""
        return []

    def library_folders(self, simulation: Simulation) -> list[str]:
        """Lists the folders in which other packages keep libraries for it."""
        return []

    def has_package(self, simulation: Simulation, name: str) -> bool | None:
        """Tells whether its host can find a package, or gives None if that is unknown."""
        return None

    def requiring(self, world: World, install: Install, names: Sequence[str]) -> Install:
        """Adds to the load sequence the import of some packages, where that can be modelled."""
        return install

    def doubt_about_import(self, simulation: Simulation, name: str) -> str | None:
        """Says why the model cannot tell whether a required package can be imported."""
        if any(call.role == "extension" and call.label == name for call in simulation.calls):
            return None
        return f"none of the compiled code of {name} is loaded with torch or linked to it"

    def rehearsal(self, simulation: Simulation) -> Rehearsal | None:
        """Gives what a trial has to do, where it can make the very imports of the job."""
        return None

    def helper_programs(self, install: Install) -> dict[str, str]:
        """Maps each program that it starts later to the work that needs that program."""
        return {}

    # What is absent.

    def absences(self, world: World, install: Install, host: Host | None) -> list[Absence]:
        """Lists the parts that it lacks, as far as that shows without loading it."""
        return [] if world.view.find(install.main) else [Absence(install.main)]

    def missing_download(self, simulation: Simulation) -> str | None:
        """Names the libtorch.so of a LibTorch that is a separate download, and is not there."""
        return None

    @abstractmethod
    def explain_absence(self, simulation: Simulation, names: Sequence[str]) -> Explanation:
        """Says why the files of these names are not there."""

    def remarks(self, simulation: Simulation) -> list[Finding]:
        """Lists what a user may not expect of an install that is complete."""
        return []

    # How to advise its users.

    def advised(self, simulation: Simulation, finding: Finding) -> Finding:
        """Puts a finding's remedies in the terms that its users know."""
        return finding

    def from_within(self, simulation: Simulation, change: VariableChange) -> Remedy | None:
        """Says how the host can do by itself what a change to the variables would do."""
        return None

    def compile_again(
        self, simulation: Simulation, packages: Sequence[str], march: str | None
    ) -> Remedy | None:
        """Says how to compile extensions again for an older CPU, where that is known."""
        return None

    def reinstall(self, simulation: Simulation, path: str) -> Remedy | None:
        """Says how to get a good copy of one file, where that is known."""
        return None

    @abstractmethod
    def other_build(
        self, simulation: Simulation, build: TorchBuild | None, newest_cuda: str
    ) -> Remedy | None:
        """Says how to get a build for a node. `build` is the table's best, if any would do."""

    def published_builds(self, simulation: Simulation, wanted: "Wanted") -> list[Remedy]:
        """Says which of PyTorch's published wheels to install for a node, or that none would do."""
        return []
