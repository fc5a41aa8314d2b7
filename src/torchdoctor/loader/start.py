"""Starts a process as the kernel does: finds the program's loader and hands over to it."""

import os
import stat
from collections.abc import Mapping

from torchdoctor.core.resolver import File
from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.file import ElfFile
from torchdoctor.elf.identify import describe_content
from torchdoctor.elf.image import ElfError
from torchdoctor.loader.build import LoaderBuild
from torchdoctor.loader.candidates import judge_alignment, judge_content, judge_opening
from torchdoctor.loader.defects import Defect, Effect, Kind, fatal
from torchdoctor.loader.faults import BadFile, BadInterpreter, Fault
from torchdoctor.loader.objects import LoadedObject, Place
from torchdoctor.loader.process import Process
from torchdoctor.loader.search import origin_of
from torchdoctor.loader.settings import Settings, System

_STANDARD_LOADERS = {
    "x86_64": ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"),
    "aarch64": ("/lib/ld-linux-aarch64.so.1", "/lib/ld-musl-aarch64.so.1"),
    "i386": ("/lib/ld-linux.so.2",),
    "ppc64": ("/lib64/ld64.so.2", "/lib64/ld64.so.1"),
    "s390": ("/lib/ld64.so.1",),
    "riscv": ("/lib/ld-linux-riscv64-lp64d.so.1",),
    "arm": ("/lib/ld-linux-armhf.so.3",),
}


@frozen
class NotModelled:
    """A program that is sound, but that glibc's loader has no part in."""

    reason: str
    musl_loader: str | None = None


def start(
    system: System, path: str, env: Mapping[str, str], *, binds: bool = True
) -> Process | NotModelled | Fault:
    """A library is started as `ldd` starts it, by the system's loader, with every symbol bound.

    Without `binds`, it only shows which files are mapped.
    """
    store, view = system.store, system.store.view
    elf = store.find(path)
    is_program = elf is not None and elf.is_program
    if elf and is_program and elf.linkage.interpreter is None:
        return NotModelled("it is statically linked")
    loader_path = elf.linkage.interpreter if elf and is_program else None
    loader_path = loader_path or system_loader(system, env, elf.machine if elf else None)
    if loader_path is None:
        return _without_loader(system, path, elf)
    build = _read_loader(system, path, loader_path)
    if not isinstance(build, LoaderBuild):
        return build
    if elf and is_program and elf.machine != build.machine:
        return BadInterpreter(path, loader_path, f"is for {build.machine}, not {elf.machine}")
    settings = Settings(system, build, env, is_program and _is_secure(system, view.stat(path)))
    if defect := _judge(path, settings, is_program):
        return BadFile(path, defect)
    # The kernel tells the loader a program's real path. A library keeps the one it was given.
    resolved = is_program or build.resolves_program_symlinks
    origin = origin_of(view.real(path) if resolved else path, view.cwd)
    program = LoadedObject(path, path, Place("program"), view.stat(path), store.open(path), origin)
    name = settings.loader.linkage.soname or loader_path
    loader = LoadedObject(
        loader_path,
        name,
        Place("interpreter"),
        view.stat(loader_path),
        settings.loader,
        origin_of(loader_path, view.cwd),
        names={loader_path, name},
    )
    return Process(settings, program, loader, lazy=is_program, binds=binds)


def system_loader(system: System, env: Mapping[str, str], machine: str | None) -> str | None:
    """The loader that this shell's programs use: a Gentoo Prefix's where one is active."""
    store = system.store
    roots = [env["EPREFIX"], ""] if env.get("EPREFIX") else [""]
    for wanted in filter(None, [machine, system.node.cpu.machine]):
        for root in roots:
            shell = store.find(f"{root}/bin/sh")
            own = [shell.linkage.interpreter] if shell and shell.linkage.interpreter else []
            standard = _STANDARD_LOADERS.get(wanted, ())
            moved = [f"{root}/lib/{os.path.basename(path)}" for path in standard if root]
            for path in [*own, *(root + path for path in standard), *moved]:
                if (loader := store.find(path)) and loader.machine == wanted:
                    return path
    return None


def _without_loader(system: System, path: str, elf: ElfFile | None) -> NotModelled | Fault:
    if elf is not None:
        return NotModelled(f"there is no dynamic loader for {elf.machine} here")
    try:
        reason = f"is {describe_content(system.store.open(path).image.head)}"
    except (OSError, ElfError):
        reason = "cannot be read"
    return BadFile(path, fatal(Kind.NOT_ELF, reason))


def _read_loader(system: System, program: str, path: str) -> LoaderBuild | NotModelled | Fault:
    try:
        build = system.build(path)
    except FileNotFoundError:
        return BadInterpreter(program, path, "does not exist")
    except OSError as error:
        return BadInterpreter(program, path, f"cannot be opened: {error.strerror}")
    except ElfError as error:
        return BadInterpreter(program, path, str(error))
    if build.is_glibc:
        return build
    if build.is_musl:
        return NotModelled(f"its loader, {path}, is musl's", musl_loader=path)
    return NotModelled(f"its loader, {path}, is not glibc's")


def _judge(path: str, settings: Settings, is_program: bool) -> Defect | None:
    store = settings.system.store
    defect = judge_opening(path, settings)
    if defect and not (is_program and defect.effect is not Effect.SKIP):
        return defect  # the kernel is less strict about a program's header than the loader is
    elf = store.open(path)
    if store.view.disk.forbids_execution(os.path.dirname(store.view.real(path))):
        return fatal(Kind.NOEXEC, "is on a file system mounted noexec")
    if not is_program and (defect := judge_alignment(elf.image, settings)):
        return defect
    if not is_program and elf.image.segment(c.PT_DYNAMIC) is None:
        return fatal(Kind.NOT_A_LIBRARY, "has no dynamic section")
    defect = judge_content(elf, settings)
    return defect if defect and defect.effect is Effect.FATAL else None


def _is_secure(system: System, program: File) -> bool:
    entry, node, disk = program.entry, system.node, system.store.view.disk
    gains_rights = (
        (entry.mode & stat.S_ISUID and entry.owner != node.user)
        or (entry.mode & stat.S_ISGID and entry.group != node.group)
        or (node.user != 0 and disk.has_capabilities(program.real_path))
    )
    return bool(gains_rights) and disk.honours_setuid(os.path.dirname(program.real_path))
