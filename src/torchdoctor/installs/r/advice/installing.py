"""Writes the remedies that install R packages, and that download LibTorch and lantern."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from torchdoctor.core.actions import Action, InTurn, Prepend
from torchdoctor.core.findings import Evidence, Remedy
from torchdoctor.core.text import command, listing, quote
from torchdoctor.core.versions import dotted, numbers
from torchdoctor.installs.model import Host, Install
from torchdoctor.installs.r.advice.actions import RESTART, Download, InR, InShell, InstallPackages
from torchdoctor.installs.r.advice.cuda import CudaChoice
from torchdoctor.installs.r.advice.start_up import StartUp
from torchdoctor.installs.r.host import named_r
from torchdoctor.installs.r.jobs.acts import Session
from torchdoctor.installs.r.jobs.run import follow
from torchdoctor.installs.r.lantern import (
    chosen_toolkit,
    release_of,
    toolkit_versions,
)
from torchdoctor.installs.r.loading import torch_package
from torchdoctor.installs.world import World, expand_home, on_path
from torchdoctor.packages.conda import environment_of
from torchdoctor.packages.environment import Packages
from torchdoctor.packages.installers import Installers
from torchdoctor.packages.r import r_string, version_of
from torchdoctor.packages.r_installed import find_package
from torchdoctor.rulebook.formats import RTorchRelease, TorchBuild

# Rscript cannot ask for a mirror, and fails where none has been chosen.
_REPOSITORIES = 'repos = sub("@CRAN@", "https://cloud.r-project.org", getOption("repos"))'
_FLAG_VARIABLES = "CFLAGS CXXFLAGS CXX11FLAGS CXX14FLAGS CXX17FLAGS CXX20FLAGS"
# install_torch() calls these, although torch loads without them.
_USED_BY_INSTALLER = ("cli", "desc", "glue", "withr")


class Advice:
    """Writes the remedies for one session, whose torch is `install` if it has one."""

    def __init__(
        self, world: World, install: Install | None, host: Host | None, session: Session
    ) -> None:
        self._world, self._view = world, world.view
        self._install, self._session = install if install and install.is_torch else None, session
        self._host = host if host and host.kind == "r" and host.home else None
        self.start_up = StartUp(world, session, has_job=bool(install and install.job))

    # Packages.

    def install_packages(
        self,
        text: str,
        name: str,
        folder: str | None = None,
        libraries: Sequence[str] = (),
        is_damaged: bool = False,
    ) -> Remedy:
        """Installs a package where it comes before the copy in `folder`, or takes its place."""
        if folder and is_damaged and (by_conda := self._with_conda(folder)):
            return Remedy(f"{text}, {RESTART}", action=by_conda)
        action, library = self._installing([name], folder, libraries or self._session.libraries)
        if name == "torch":  # The package's downloads go with the old copy.
            action = replace(action, then=(self._downloading(library=library),))
        return Remedy(f"{text}, {RESTART}", action=action)

    def install_extension(self, name: str, folder: str, downloads: bool) -> Remedy:
        """Installs a package that builds on torch. With `downloads`, it fetches a library too."""
        action, library = self._installing([name], folder, self._session.libraries)
        if downloads:
            calls = ("Sys.setenv(TORCH_INSTALL = 1)", f"loadNamespace({r_string(name)})")
            action = replace(
                action, then=(InR(self._rscript, (*self._reaching([library]), *calls)),)
            )
        return Remedy(f"install it again for this torch, {RESTART}", action=action)

    def update_library(self, library: str) -> Remedy:
        """Builds again all that an older R has installed in a library."""
        call = f"update.packages({r_string(library)}, checkBuilt = TRUE, ask = FALSE"
        action = InR(self._rscript, (f"{call}, {_REPOSITORIES})",))
        return Remedy("build all of that library again for this R", action=action)

    def rebuild(self, packages: Sequence[str], march: str | None) -> Remedy:
        """Installs packages again, with a Makevars file that serves for that one time."""
        action, library = self._installing(packages, None, self._session.libraries)
        flags = quote(f"%s = -O2 {march}\\n" if march else "%s = -O2\\n")
        settings = InShell(f'm=$(mktemp) && printf {flags} {_FLAG_VARIABLES} >"$m"')
        action = replace(
            action,
            first=(*action.first, settings),
            r=replace(action.r, variables=('R_MAKEVARS_USER="$m"',)),
            then=(self._downloading(library=library),) if "torch" in packages else (),
        )
        text = f"build {listing(packages)} again, for any CPU of this age or newer"
        return Remedy(text, action=action)

    def _installing(
        self, names: Sequence[str], folder: str | None, libraries: Sequence[str]
    ) -> tuple[InstallPackages, str]:
        """Gives the action, and the library that it installs to."""
        own = os.path.dirname(folder or "")
        # Only a library that R looks in no later than the old copy's will do.
        early = libraries[: libraries.index(own) + 1] if own in libraries else libraries
        library = next(filter(self._is_for_the_user, [*filter(None, [own]), *early]), None)
        first: list[Action] = []
        if library is None:
            library = self._personal_library
            first.append(InShell(command("mkdir", "-p", library)))
            if self._host is None or (own in libraries and not self._comes_before(library, own)):
                first.append(Prepend("R_LIBS", library))
        options = []
        if library not in self._plain.libraries[:1]:
            options.append(f"lib = {r_string(library)}")
        if any(name.startswith("00LOCK") for name in self._view.names(library)):
            options.append('INSTALL_opts = "--no-lock"')  # An install was cut short.
        r = InR(self._rscript, tuple(self._reaching(libraries)))
        return InstallPackages(tuple(names), (*options, _REPOSITORIES), r, tuple(first)), library

    def _is_for_the_user(self, library: str) -> bool:
        """What the system's own packages have put under /usr/lib is not to be written over."""
        return self._view.disk.is_writable(library) and not library.startswith("/usr/lib")

    @property
    def _personal_library(self) -> str:
        """The first of R_LIBS_USER, which R leaves out of its libraries until it exists."""
        variables, host = self._session.variables, self._host
        if host is None:  # That folder is named after R's release, so R_LIBS has to name another.
            return self._view.absolute(expand_home(self._world, "~/R/library"))
        platform = variables.get("R_PLATFORM", "unknown")
        minor = dotted(numbers(host.version or "")[:2])
        stated = variables.get("R_LIBS_USER", "").partition(":")[0]
        is_usual = stated in ("", "NULL") or "%" in stated
        path = f"~/R/{platform}-library/{minor}" if is_usual else stated
        return self._view.absolute(expand_home(self._world, path))

    def _comes_before(self, personal: str, library: str) -> bool:
        listed = self._session.variables.get("R_LIBS", "").split(":")
        is_listed = any(self._view.same(expand_home(self._world, e), library) for e in listed if e)
        return not is_listed and library in self._plain.libraries and personal != library

    def _with_conda(self, folder: str) -> Action | None:
        """conda's record of a package stays when install.packages has put another in its place."""
        view = self._view
        is_in_r = self._host and os.path.dirname(folder) == f"{self._host.home}/library"
        conda = environment_of(view, folder) if is_in_r else None
        record = conda.named(f"r-{os.path.basename(folder).lower()}") if conda else None
        version = (version_of(view, folder) or "").replace("-", "_")
        if record is None or version not in ("", record.version):
            return None
        installers = Installers(view, self._world.env, Packages(view, [], None, None), None)
        owner = installers.reinstall_file(f"{folder}/DESCRIPTION")
        return owner[1] if owner else None

    # LibTorch and lantern.

    def download(self, text: str, *, is_again: bool, wants_gpu: bool = False) -> Remedy:
        """Runs install_torch(), into a folder of the user's own if the install is read-only."""
        assert self._install is not None
        root, home = self._install.root, None
        if self._view.exists(root) and not self._view.disk.is_writable(root):
            home = self._new_home()
        action = self._downloading(is_again=is_again, home=home, wants_gpu=wants_gpu)
        return self._with_home(text, action, home)

    def own_downloads(self) -> Iterator[Remedy]:
        """Gets a package its own lantern, and leaves TORCH_HOME to the release that uses it."""
        assert self._install is not None
        root, package = self._install.root, self._install.package
        text = "download this release's LibTorch and lantern"
        if package is None or self._view.same(root, package):
            yield self.download(text, is_again=True)
            return
        if self._view.exists(f"{package}/lib/liblantern.so"):
            yield self.start_up.unset_variable("TORCH_HOME", "use the libraries in the package")
        has_room_beside = self._view.disk.is_writable(os.path.dirname(root))
        home = self._new_home(
            root if has_room_beside and not version_of(self._view, root) else None
        )
        action = self._downloading(is_again=True, home=home)
        yield self._with_home(f"{text} into a folder of their own", action, home)

    def other_build(self, build: TorchBuild) -> Remedy:
        """Downloads a build, after changing the package's release if it has to."""
        assert self._install is not None
        actions: list[Action] = []
        if numbers(self._install.version or "")[:2] != numbers(build.version)[:2]:
            reaching = self._reaching(self._session.libraries)
            remotes = (
                f'if (!requireNamespace("remotes")) install.packages("remotes", {_REPOSITORIES})'
            )
            call = f'remotes::install_version("torch", {r_string(build.version)}, {_REPOSITORIES})'
            actions.append(InR(self._rscript, (*reaching, remotes, call)))
        actions.append(self._downloading(is_again=True, cuda=build.cuda))
        text = f"install torch {build.version} for CUDA {build.cuda}"
        return Remedy(text, action=InTurn(tuple(actions)))

    def both_releases(self) -> Iterator[Evidence]:
        """Says which LibTorch the package was made for, and which one lies with its lantern."""
        assert self._install is not None
        install, own = self._install, release_of(self._world, self._install.version)
        made_for = f", for LibTorch {own.libtorch}" if own else ""
        yield Evidence("package", f"torch {install.version}{made_for}, in {install.package}")
        found = f"LibTorch {install.libtorch}" if install.libtorch else "a LibTorch of no version"
        yield Evidence("found", f"{found}, in {install.root}")

    @property
    def other_release(self) -> str:
        """Names the release that the downloads are for, as far as they show it."""
        assert self._install is not None
        install = self._install
        stated = version_of(self._view, install.root)
        if stated and stated != install.version:
            return f"torch {stated}"
        rows = self._world.rules.entries(RTorchRelease)
        row = next((row for row in rows if row.libtorch == install.libtorch), None)
        if row is None or row == release_of(self._world, install.version):
            return "another release"
        return f"torch {' or '.join(dict.fromkeys([row.first, row.last]))}"

    def _new_home(self, stem: str | None = None) -> str:
        assert self._install is not None
        stem = stem or expand_home(self._world, "~/.local/share/r-torch")
        return f"{stem}-{self._install.version or 'downloads'}"

    def _with_home(self, text: str, action: Action, home: str | None) -> Remedy:
        """Completes a download with what its installer lacks, and with its new TORCH_HOME."""
        assert self._install is not None
        own = os.path.dirname(self._install.package or "")
        package, libraries = torch_package(self._view, self._install), self._session.libraries
        used = [name for name in _USED_BY_INSTALLER if name in package.declared]
        lacked = [name for name in used if not find_package(self._view, name, [own, *libraries])]
        actions = [self._installing(lacked, None, libraries)[0], action] if lacked else [action]
        if home is None:
            return Remedy(f"{text}, {RESTART}", action=Download(tuple(actions)))
        setting = self.start_up.set_variable(text, "TORCH_HOME", home)[0]
        if setting.action is None:
            return Remedy(setting.text, action=Download(tuple(actions)))
        return Remedy(f"{text}, {RESTART}", action=Download((*actions, setting.action)))

    def _downloading(
        self,
        *,
        is_again: bool = False,
        home: str | None = None,
        library: str | None = None,
        cuda: str | None = None,
        wants_gpu: bool = False,
    ) -> Action:
        """`library` is where the package is about to be installed, in some release or other."""
        install, variables = self._install, self._plain.variables
        is_in_package = bool(install and self._view.same(install.root, install.package or ""))
        if home is None and install and not (is_in_package and not variables.get("TORCH_HOME")):
            home = f"{library}/torch" if library and is_in_package else install.root
        module = self._cuda.module if cuda is None else None
        cuda = cuda or self._cuda.value(self._cuda.supported, wants_gpu)
        # torch loads its libraries before install_torch() can replace them, and may die of them.
        settings = {"TORCH_LOAD": "0", "TORCH_VERIFY_LOAD": "FALSE"}
        if home and home != variables.get("TORCH_HOME"):
            settings["TORCH_HOME"] = r_string(home)
        if cuda and "CUDA" in self._plain.origins:  # A start-up file wins over the shell.
            settings["CUDA"] = r_string(cuda)
        if variables.get("TORCH_CUDATOOLKIT") or (cuda == "cpu" and self._cuda.toolkit_package):
            settings["TORCH_CUDATOOLKIT"] = "FALSE"
        again = "reinstall = TRUE" if is_again else ""
        if library and install and install.version:
            is_newer = f'packageVersion("torch") != {r_string(install.version)}'
            again = "" if is_in_package else f"reinstall = {is_newer}"
            if (newer := self._cuda.value(self._cuda.of_newest, wants_gpu)) != cuda:
                old, new = (r_string(each or "") for each in (cuda, newer))
                settings["CUDA"], cuda = f"if ({is_newer}) {new} else {old}", None
        own = library or (os.path.dirname(install.package or "") if install else None)
        calls = self._reaching([*filter(None, [own]), *self._session.libraries])
        calls.append(f"Sys.setenv({', '.join(f'{n} = {value}' for n, value in settings.items())})")
        calls.append(f"torch::install_torch({again})")
        actions: list[Action] = [InShell(command("module", "load", module))] if module else []
        if home and not self._view.exists(home):
            actions.append(InShell(command("mkdir", "-p", home)))
        prefix = (f"CUDA={quote(cuda)}",) if cuda else ()
        return InTurn((*actions, InR(self._rscript, tuple(calls), prefix)))

    def unchosen_toolkit(self, name: str) -> Remedy | None:
        """Unsets a variable that keeps torch from the toolkit package which has a library."""
        assert self._install is not None
        world, package = self._world, torch_package(self._view, self._install)
        offered, variables = (
            toolkit_versions(world, self._install, package),
            self._session.variables,
        )
        for variable in filter(variables.get, ("TORCH_CUDATOOLKIT", "CUDA")):
            without = {key: value for key, value in variables.items() if key != variable}
            chosen = chosen_toolkit(
                world, package, replace(self._session, variables=without), offered
            )
            if chosen and self._view.exists(f"{chosen[1]}/lib/{name}"):
                why = (
                    f"{variable}={variables[variable]} keeps torch from the package cuda{chosen[0]}"
                )
                return self.start_up.unset_variable(variable, why)
        return None

    # The R that runs the lines.

    @cached_property
    def _rscript(self) -> str:
        """It is spelled in full unless the one on PATH starts the same R."""
        host = self._host
        if host is None or not self._view.exists(own := f"{host.home}/bin/Rscript"):
            return "Rscript"
        first = next(on_path(self._world, "Rscript"), None)
        other = named_r(self._world, first) if first else None
        is_same = other and other.home and self._view.same(other.home, host.home or "")
        return "Rscript" if is_same else own

    @cached_property
    def _plain(self) -> Session:
        """The session of an Rscript that is started from this shell."""
        return follow(self._world, self._host).session

    @cached_property
    def _cuda(self) -> CudaChoice:
        return CudaChoice(self._world, self._install, self._plain)

    def _reaching(self, libraries: Sequence[str]) -> list[str]:
        """Gives the call that lets such an Rscript find what is in some libraries, if it cannot."""
        more = [each for each in dict.fromkeys(libraries) if each not in self._plain.libraries]
        return [f".libPaths(c({', '.join(map(r_string, more))}, .libPaths()))"] if more else []
