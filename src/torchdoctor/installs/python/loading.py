"""The load sequence of a Python host: `import torch`, or all that a job imports."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.findings import IMPORTS_CHECK, Skipped
from torchdoctor.installs.job import Job
from torchdoctor.installs.model import Host, Install
from torchdoctor.installs.python.extensions import (
    extension_steps,
    module_steps,
    package_steps,
    unimported_modules,
)
from torchdoctor.installs.python.importing import import_torch
from torchdoctor.installs.python.imports.guards import least
from torchdoctor.installs.python.imports.program import follow, is_impostor
from torchdoctor.installs.python.imports.walk import Event, Imported, Opened
from torchdoctor.installs.sequence import (
    CERTAIN,
    FailedImport,
    LoadSequence,
    Occasion,
    Open,
    OpenInAnyOrder,
    Step,
)
from torchdoctor.installs.world import World
from torchdoctor.loader.process import DlopenMode
from torchdoctor.packages.environment import Packages
from torchdoctor.packages.records import Records


def python_sequence(
    world: World, install: Install, host: Host, folders: Sequence[str]
) -> LoadSequence:
    """Lists what a Python opens. `folders` hold the packages that share its process."""
    job, writer = install.job, _Writer(world, install, host)
    if host.defect and not install.is_torch:
        return ()
    if host.defect or host.imports is None:
        return tuple(writer.torch(CERTAIN))
    steps = [step for e in follow(world, host, job, install.root).events for step in writer.of(e)]
    if world.arrival:
        from torchdoctor.installs.python.wheels.loading import with_wheels

        return with_wheels(world, install, host, folders, steps)
    if job is None or not (job.has_program or job.package):
        return (*steps, *extension_steps(world, install, host, folders))
    if job.package and job.has_program:
        if install.is_torch:
            steps += extension_steps(world, install, host, folders, job.package)
        steps += _rest_of_package(world, host, job, steps)
    if not install.is_torch and not job.package and "torch" not in job.imports:
        steps += _torch_unseen(world, host, steps)
    searched = folders if job.is_gated and install.is_torch else ()
    return (*steps, *extension_steps(world, install, host, searched))


class _Writer:
    """Turns what a walk met into steps, with those that torch and its extensions add by ctypes."""

    def __init__(self, world: World, install: Install, host: Host) -> None:
        self._world, self._install, self._host = world, install, host
        self._has_program = bool(install.job and install.job.has_program)
        self._torch_ran = False
        self._waiting: dict[str, Imported] = {}  # Packages whose own libraries are yet to come.

    def of(self, event: Event) -> Iterable[Step]:
        if isinstance(event, Opened):
            return self._opened(event)
        if isinstance(event, Imported):
            return self._imported(event)
        return self._failed(event) if isinstance(event, FailedImport) else [event]

    def torch(self, occasion: Occasion) -> Iterator[Step]:
        self._torch_ran = True
        for step in import_torch(self._world, self._install, self._host, self._host.search_path):
            is_plain = isinstance(step, Skipped) or not self._has_program
            yield step if is_plain else _within(step, occasion)

    def _opened(self, event: Opened) -> Iterator[Step]:
        package = event.name.partition(".")[0]
        if event.name == "torch._C" and self._install.is_torch:
            yield from self.torch(event.occasion)
            return
        if self._torch_ran:
            yield from self._own_libraries(package)
        mode = DlopenMode.GLOBAL if event.is_global else DlopenMode.NOW
        yield Open(event.path, mode, "module", package, event.occasion)

    def _imported(self, event: Imported) -> Iterator[Step]:
        if event.name != "torch":
            if event.has_finished:
                yield from self._own_libraries(event.name)
            elif event.module.folders and self._has_program:
                self._waiting[event.name] = event
        elif is_impostor(self._world.view, event.module) and self._has_program:
            if not event.has_finished:
                yield FailedImport("shadowed", "torch", event.module.path, occasion=event.occasion)
        elif not event.has_finished:
            self._torch_ran = False
        elif self._install.is_torch and not self._torch_ran:
            yield from self.torch(event.occasion)

    def _failed(self, failure: FailedImport) -> Iterable[Step]:
        if failure.module == "torch._C" and self._install.is_torch:
            return self.torch(failure.occasion)  # The install's own check says what is absent.
        for folder in failure.folders if "." in failure.module else ():
            module = f"{folder}/{failure.module.rpartition('.')[2]}"
            if builds := list(module_steps(self._world, self._install, self._host, module)):
                return [_within(step, failure.occasion) for step in builds]
        if self._host.doubt:
            return [Skipped(IMPORTS_CHECK, f"{failure.module} was not found for {self._host.path}")]
        return [failure]

    def _own_libraries(self, package: str) -> Iterator[Step]:
        if event := self._waiting.pop(package, None):
            folder = event.module.folders[0]
            for step in package_steps(self._world, self._install, self._host, folder):
                yield _within(step, event.occasion)


def _within(step: Step, occasion: Occasion) -> Step:
    if isinstance(step, Skipped):
        return step
    return replace(step, occasion=least(occasion, step.occasion))


def _rest_of_package(world: World, host: Host, job: Job, steps: Sequence[Step]) -> Iterator[Step]:
    """Yields the compiled modules of a named package that its own import does not load."""
    assert job.package is not None
    packages = Packages(world.view, host.search_path, host.version, None)
    owner = Records(world.view, packages).owner(f"{job.package}/__init__.py")
    opened = {step.path for step in steps if isinstance(step, Open)}
    opened.update(p for step in steps if isinstance(step, OpenInAnyOrder) for p in step.paths)
    left = (path for path in (owner.libraries if owner else ()) if path not in opened)
    return unimported_modules(host, job.package, left, f"{job.title}.")


def _torch_unseen(world: World, host: Host, steps: Sequence[Step]) -> Iterator[Skipped]:
    is_said = any(isinstance(step, FailedImport) and step.module == "torch" for step in steps)
    if not is_said and any(world.view.is_folder(f"{f}/torch") for f in host.search_path):
        reason = "no import of it was seen; if a package imports it as it runs, add --import torch"
        yield Skipped("torch", reason)
