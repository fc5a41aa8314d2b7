"""Models the processes that an install is loaded in."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.findings import Skipped
from torchdoctor.core.values import frozen
from torchdoctor.installs.hosts import NO_HOST, choose_host, plain_program
from torchdoctor.installs.late import load_late
from torchdoctor.installs.model import Absence, Host, Install, Session, World
from torchdoctor.installs.plain import elf_files
from torchdoctor.installs.python import loading as python_loading
from torchdoctor.installs.python.extensions import load_extensions
from torchdoctor.installs.python.interpreter import shared_python
from torchdoctor.installs.r import loading as r_loading
from torchdoctor.installs.replay import Replay
from torchdoctor.loader.faults import Fault, GlibcBuildOnMusl
from torchdoctor.loader.process import Mode
from torchdoctor.loader.start import NotModelled, start


@frozen
class Earlier:
    """A file or an install that the host opened before."""

    what: str | Install
    is_global: bool = False


@frozen
class Hosting:
    host: str | None = None
    earlier: tuple[Earlier, ...] = ()


def sessions(world: World, install: Install, hosting: Hosting) -> Iterator[Session]:
    host = choose_host(world, install, hosting.host)
    if host is None and hosting.earlier:  # something has to have opened them
        host = plain_program(world)
    targets = _targets(world, install, host, hosting.host == NO_HOST)
    for target in targets:
        elf = world.store.find(target)
        # Among a folder's files, a program is its own host: it cannot be loaded into another.
        is_own_host = len(targets) > 1 and elf is not None and elf.is_program
        yield _session(world, install, None if is_own_host else host, target, hosting)


def _targets(world: World, install: Install, host: Host | None, one_by_one: bool) -> Sequence[str]:
    view = world.view
    if install.kind == "plain":  # a repair may have moved some aside
        return [path for path in install.files if view.find(path) or view.is_link(path)]
    if one_by_one and not install.is_program:
        files = install.named + install.files or elf_files(world, [install.lib_folder])
        return files or [install.main]
    if install.kind == "python-torch" and _is_python(host):
        return [python_loading.core_module(view, install, host) or install.main]
    return [install.main]


def _is_python(host: Host | None) -> bool:
    return host is not None and host.kind == "python"


def _session(
    world: World, install: Install, host: Host | None, target: str, hosting: Hosting
) -> Session:
    absences = tuple(_absences(world, install, host))
    session = Session(
        install, host, target, absences=absences, skipped=host.skipped if host else ()
    )
    if host is None and any(absence.path == target for absence in absences):
        return session
    program = host.path if host else target
    process = start(world.system, program, host.env if host else world.env)
    if isinstance(process, Fault):
        return replace(session, start_fault=process)
    if isinstance(process, NotModelled):
        return _not_modelled(world, session, program, process)
    replay = Replay(world, host, process, role="earlier")
    replay.record(process.startup, "host" if program != target else "torch")
    if host and host.kind == "r":
        r_loading.start_r(replay, host)
    for earlier in hosting.earlier:
        _load_earlier(replay, earlier)
    replay.role = "torch"
    if program != target:
        _load(replay, install, target)
    objects = dict.fromkeys(process.objects)
    load_late(replay)
    return replace(
        session,
        process=process,
        steps=replay.steps(),
        objects=tuple(objects),
        late_objects=tuple(loaded for loaded in process.objects if loaded not in objects),
        skipped=(*session.skipped, *replay.skipped),
    )


def _absences(world: World, install: Install, host: Host | None) -> list[Absence]:
    view = world.view
    if install.kind == "r-torch":
        return r_loading.absences(view, install)
    if install.kind == "python-torch":
        return python_loading.absences(view, install, host) if _is_python(host) else []
    is_absent = install.kind == "libtorch" and not view.find(install.main)
    return [Absence(install.main)] if is_absent else []


def _load(replay: Replay, install: Install, target: str) -> None:
    host, view = replay.host, replay.world.view
    if host and (install.kind, host.kind) == ("r-torch", "r"):
        r_loading.load_torch(replay, install, host)
    elif host and (install.kind, host.kind) == ("python-torch", "python"):
        python_loading.import_torch(replay, install, host.search_path)
        if replay.role == "torch":
            load_extensions(replay, install, package_folders(install, host))
    elif install.kind in ("plain", "python-torch") or view.find(target) or view.is_link(target):
        replay.open(target)


def package_folders(install: Install, host: Host | None) -> list[str]:
    """Where the Python packages are that share a process with this torch."""
    known = host.search_path if host and host.kind == "python" and not host.doubt else ()
    return list(dict.fromkeys([*known, os.path.dirname(install.root)]))


def _load_earlier(replay: Replay, earlier: Earlier) -> None:
    install, world = earlier.what, replay.world
    if isinstance(install, str):
        replay.open(install, Mode.GLOBAL if earlier.is_global else Mode.NOW)
        return
    is_foreign = install.kind == "python-torch" and not _is_python(replay.host)
    python = choose_host(world, install, None) if is_foreign else None
    if python and (shared := shared_python(world.view, python)):  # as reticulate embeds it
        replay.open(shared, Mode.GLOBAL)
        python_loading.import_torch(replay, install, python.search_path)
    else:
        _load(replay, install, install.main)
    if earlier.is_global:
        replay.open(install.main, Mode.GLOBAL)


def _not_modelled(world: World, session: Session, program: str, why: NotModelled) -> Session:
    if why.musl_loader and _is_glibc_build(world, session.target):
        return replace(session, start_fault=GlibcBuildOnMusl(session.target, why.musl_loader))
    skipped = Skipped("loading", f"{program} was not modelled: {why.reason}")
    return replace(session, skipped=(*session.skipped, skipped))


def _is_glibc_build(world: World, path: str) -> bool:
    """By its own needs, or by those of the libraries beside it that it needs."""
    elf = world.store.find(path)
    needed = elf.linkage.needed if elf else ()
    beside = (world.store.find(os.path.join(os.path.dirname(path), name)) for name in needed)
    return any("libc.so.6" in file.linkage.needed for file in (elf, *beside) if file)
