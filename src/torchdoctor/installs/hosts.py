"""Chooses the program that an install is loaded in."""

import os
from dataclasses import replace

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.installs.model import Host, Install, World
from torchdoctor.installs.programs import on_path
from torchdoctor.installs.python.interpreter import is_python, named_python, python_for
from torchdoctor.installs.python.package import built_for, core_modules
from torchdoctor.installs.r.host import default_r, named_r

NO_HOST = "none"


def choose_host(world: World, install: Install, named: str | None) -> Host | None:
    """None where each file is a program of its own."""
    if named == NO_HOST:
        return None
    if install.is_program:
        return Host(install.main, "other", os.path.basename(install.main), world.env)
    if named is not None:
        return named_host(world, named)
    if install.kind == "r-torch":
        return default_r(world, install.package) or _stand_in(world, "R")
    if install.kind == "python-torch":
        version = next(filter(None, map(built_for, core_modules(world.view, install))), None)
        return python_for(world, install.root, version) or _stand_in(
            world, f"Python {version or ''}".strip()
        )
    return None


def named_host(world: World, name: str) -> Host:
    view = world.view
    spelled = view.disk.inside(name) if view.disk.sysroot and name else None
    path = spelled if spelled and view.find(spelled) else name
    if "/" not in name:
        path = next(on_path(world, name), path)
    if not view.is_file(path):
        raise TorchDoctorError(
            f"the host {name} was not found",
            "Give the program that loads the library, or `--host none` to check it by itself.",
        )
    path = view.absolute(path)
    if host := named_r(world, path) or (named_python(world, path) if is_python(path) else None):
        return host
    elf = world.store.find(path)
    if elf is None or not (elf.is_program or elf.linkage.interpreter):
        raise TorchDoctorError(
            f"the host {path} is not an ELF program",
            "If it is a script, give the program that it starts.",
        )
    return Host(path, "other", os.path.basename(path), world.env)


def plain_program(world: World) -> Host | None:
    """A small program of this system, with little but libc loaded."""
    for path in (*on_path(world, "sh"), "/bin/sh"):
        if (elf := world.store.find(path)) and elf.linkage.interpreter:
            return Host(path, "other", "a plain program", world.env)
    return None


def _stand_in(world: World, missing: str) -> Host | None:
    # Nearer to the truth than the library by itself, which would load a bundled libc.
    host = plain_program(world)
    return host and replace(host, doubt=f"{missing} was not found")
