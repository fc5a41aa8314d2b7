"""Turns what a command line says of a job into the job, its Python, and the torch that it gets."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.options import Options, job_options
from torchdoctor.core.text import quote
from torchdoctor.core.values import frozen
from torchdoctor.installs.arguments import installs_named
from torchdoctor.installs.build_info import links_to_torch
from torchdoctor.installs.job import Job
from torchdoctor.installs.launch.command import follow_command, shebang
from torchdoctor.installs.launch.model import Launch, UnknownLaunch
from torchdoctor.installs.model import Host, Install
from torchdoctor.installs.python.imports.program import follow, is_impostor
from torchdoctor.installs.python.interpreter import (
    active_python,
    is_python,
    named_python,
    python_for,
    python_of,
)
from torchdoctor.installs.python.job_files import is_job, package_name
from torchdoctor.installs.python.package import PYTORCH, WITHOUT_TORCH, on_search_path
from torchdoctor.installs.world import World
from torchdoctor.packages.wheels import owner_of

_NOTEBOOK_LAUNCHER = "ipykernel.kernelapp"
_SYSTEM_FOLDERS = ("/usr/bin", "/bin")


@frozen
class _Asked:
    """A job, and the Python that its own file names."""

    job: Job
    python: Host | None = None


@frozen
class _Environment:
    """Where the user says that a job runs. It has a torch only if that was named itself."""

    arguments: tuple[str, ...] = ()
    python: Host | None = None
    torch: Install | None = None


@frozen
class PlacedJob:
    """A job, the Python that runs it, and the torch that the user named for it, if any."""

    job: Job
    python: Host
    torch: Install | None
    environment: tuple[str, ...]  # The paths that name its environment, if any do.


def job_installs(
    world: World, paths: Sequence[str], options: Options, host: Host | None, verb: str
) -> list[Install]:
    """Gives an install for each job in each environment. `host` is the one that the user named."""
    placed = placed_jobs(world, paths, options, host, verb)
    return [i for each in placed for i in installs_for(world, each.python, each.job, each.torch)]


def placed_jobs(
    world: World, paths: Sequence[str], options: Options, host: Host | None, verb: str
) -> list[PlacedJob]:
    """Pairs each job with each environment. Where no job is named, there is one that is empty."""
    files = [path for path in paths if is_job(world, path)]
    places = [path for path in paths if path not in files]
    _check_usage(options, files, host)
    asked = [_from_file(world, path, options) for path in files] or [_from_options(world, options)]
    found = []
    for each, place in product(asked, _environments(world, places, verb) or [_Environment()]):
        python = host or place.python or each.python or _default_python(world, each.job)
        arguments = (*place.arguments, *each.job.arguments)
        job = replace(each.job, arguments=arguments, options=job_options(options))
        found.append(PlacedJob(job, python, place.torch, place.arguments))
    return found


def _check_usage(options: Options, files: Sequence[str], host: Host | None) -> None:
    programs = [options.module is not None, options.code is not None, bool(files)]
    if sum(programs) > 1:
        raise TorchDoctorError("a job is one of a script, -m MODULE and -c CODE, not several")
    for name in (*options.imports, *([] if options.module is None else [options.module])):
        if not all(part.isidentifier() for part in name.split(".")):
            raise TorchDoctorError(
                f"{name!r} is not the name of a module",
                "Give it as after `import`, one to an option: --import torch --import scipy.signal",
            )
    if options.host is not None and (host is None or host.kind != "python"):
        raise TorchDoctorError(
            f"only a Python's imports are followed, and the host is {options.host}"
        )


def _from_options(world: World, options: Options) -> _Asked:
    title = f"`import {', '.join(options.imports)}`"
    if options.module is not None or options.code is not None:
        title = "the code" if options.module is None else options.module
    job = Job(
        title,
        folder=None if world.env.get("PYTHONSAFEPATH") else world.view.cwd,
        imports=tuple(options.imports),
        module=options.module,
        cells=() if options.code is None else (options.code,),
    )
    return _Asked(job)


def _from_file(world: World, path: str, options: Options) -> _Asked:
    view, name = world.view, os.path.basename(path)
    job = Job(name, (path,), imports=tuple(options.imports))
    if package := package_name(view, path):
        return _from_package(world, replace(job, title=package), path)
    if view.is_folder(path) or name == "kernel.json":
        path = f"{path}/kernel.json" if view.is_folder(path) else path
        title = f"the kernel {os.path.basename(os.path.dirname(path))}"
        return _in_kernel(world, replace(job, title=title), path)
    if name.endswith(".ipynb"):
        return _from_notebook(world, job, path)
    try:
        view.read(path, 0, 1)
    except OSError as error:
        raise TorchDoctorError(f"{path} cannot be read: {error.strerror}") from None
    folder = None if world.env.get("PYTHONSAFEPATH") else os.path.dirname(view.real(path))
    job = replace(job, script=path, folder=folder)
    launch = follow_command(world, [path]) if shebang(world, path) else None
    if not isinstance(launch, Launch) or launch.host.kind != "python":
        if name.endswith(".py"):
            return _Asked(job)
        return _Asked(job, _lost_python(world, path))
    # People run `python train.py`, whatever Python of the system its first line names.
    if name.endswith(".py") and os.path.dirname(launch.host.path) in _SYSTEM_FOLDERS:
        return _Asked(job)
    return _Asked(replace(job, variables=_changes(world, launch)), launch.host)


def _lost_python(world: World, script: str) -> Host:
    named = next(word for word in shebang(world, script) if is_python(word))
    if python := named_python(world, named):
        return python
    raise TorchDoctorError(
        f"{script} is run by {named}, which was not found",
        f"To check it in another environment: torchdoctor scan ENV {quote(script)}",
    )


def _from_package(world: World, job: Job, folder: str) -> _Asked:
    top = folder.rsplit("/", job.title.count("."))[0]
    owner = owner_of(world.view, top)
    libraries = filter(None, map(world.store.find, owner.libraries if owner else ()))
    needed = ["torch"] if any(map(links_to_torch, libraries)) else []
    job = replace(job, imports=(*job.imports, *needed, job.title), package=folder)
    python = python_for(world, top, None)
    # One that its Python does not look for is taken to lie beside a script.
    folder_first = None if python and not python.doubt else os.path.dirname(top)
    return _Asked(replace(job, folder=folder_first), python and replace(python, doubt=None))


def _from_notebook(world: World, job: Job, path: str) -> _Asked:
    from torchdoctor.installs.python.notebooks import find_kernel, read_notebook

    notebook = read_notebook(world, path)
    folder = os.path.dirname(path)
    job = replace(job, cells=notebook.cells, folder=folder, launcher=_NOTEBOOK_LAUNCHER)
    kernel = find_kernel(world, notebook.kernel, active_python(world))
    return _in_kernel(world, job, kernel) if kernel else _Asked(job)


def _in_kernel(world: World, job: Job, path: str) -> _Asked:
    from torchdoctor.installs.python.notebooks import read_kernel

    kernel = read_kernel(world, path)
    launch = follow_command(replace(world, env={**world.env, **kernel.variables}), kernel.command)
    job = replace(job, launcher=_NOTEBOOK_LAUNCHER, variables=kernel.variables)
    if isinstance(launch, Launch) and launch.host.kind == "python":
        return _Asked(replace(job, variables=_changes(world, launch)), launch.host)
    if python := is_python(kernel.command[0]) and named_python(world, kernel.command[0]):
        return _Asked(job, python)
    if job.cells:
        return _Asked(job)
    reason = launch.reason if isinstance(launch, UnknownLaunch) else "it does not start Python"
    raise TorchDoctorError(
        f"the kernel in {path} cannot be checked: {reason}",
        "Name its environment instead: torchdoctor scan ENV",
    )


def _changes(world: World, launch: Launch) -> dict[str, str]:
    """Gives the variables that a launch sets. One that it takes away counts as empty."""
    env = launch.world.env
    return {n: env.get(n, "") for n in (*env, *world.env) if env.get(n) != world.env.get(n)}


def _environments(world: World, paths: Sequence[str], verb: str) -> list[_Environment]:
    found, others = [], []
    for path in paths:
        python = named_python(world, path) if is_python(path) else python_of(world, path)
        if python:
            found.append(_Environment((path,), python))
        else:
            others.append(path)
    for install in installs_named(world, others, verb) if others else ():
        python = install.kind.host(world, install) if install.kind is PYTORCH else None
        if python is None or python.kind != "python":
            raise TorchDoctorError(f"{install.root} is no Python environment, so no job runs in it")
        found.append(_Environment(tuple(install.arguments), python, install))
    return found


def _default_python(world: World, job: Job) -> Host:
    """Prefers a project's .venv, which `uv run` uses without its being activated."""
    projects = [] if world.env.get("VIRTUAL_ENV") else [job.folder, world.view.cwd]
    venvs = (f"{folder}/.venv" for folder in projects if folder)
    pythons = (python_of(world, venv) for venv in venvs if world.view.is_folder(venv))
    if python := next(filter(None, pythons), None) or active_python(world):
        return python
    raise TorchDoctorError(
        f"no Python was found to run {job.title}",
        "Activate its environment, or name that too: torchdoctor scan ENV SCRIPT",
    )


def installs_for(world: World, python: Host, job: Job, named: Install | None) -> Iterator[Install]:
    """Yields the torch that a job imports, or else its environment. `named` is preferred."""
    if job.variables:
        world = replace(world, env={**world.env, **job.variables})
        python = named_python(world, python.path) or python
    usual = named or on_search_path(world, python)
    if named and python.doubt:
        job = replace(job, folder=job.folder or os.path.dirname(named.root))
    torch = _imported_torch(world, python, job, usual) if job.has_program else usual
    if torch:
        yield replace(torch, job=job, importer=python, editable=_editable(torch.editable, job))
        return
    sites = [folder for folder in python.search_path if folder.endswith("-packages")][:1]
    root = job.package or (sites[0] if sites else job.folder or world.view.cwd)
    yield Install(
        WITHOUT_TORCH,
        root,
        python.path,
        root,
        homes=tuple(sites),
        editable=_editable(tuple(sites), job),
        job=job if job.has_program else replace(job, imports=("torch",)),
        importer=python,
    )
    if usual and job.package:  # Whether it loads after torch is a question of its own.
        yield replace(usual, job=replace(job, title="", imports=()), importer=python)


def _editable(folders: tuple[str, ...], job: Job) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*folders, *filter(None, [job.package])]))


def _imported_torch(world: World, python: Host, job: Job, usual: Install | None) -> Install | None:
    """Finds the torch that the job reaches, which its own code may have put first."""
    if python.defect:
        return usual
    reached = follow(world, python, job)
    module = reached.modules.get("torch")
    if module is None or is_impostor(world.view, module):
        return None
    if usual and any(world.view.same(usual.root, folder) for folder in module.folders):
        return usual  # One that a purge has left as folders is imported as a namespace package.
    if module.kind == "namespace":
        return None
    folders = (os.path.dirname(module.folders[0]), *python.search_path)
    return on_search_path(world, replace(python, search_path=folders))
