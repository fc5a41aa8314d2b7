"""Works out which CUDA build install_torch() would download, and which one it should."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from torchdoctor.core.versions import dotted, numbers
from torchdoctor.installs.model import Install
from torchdoctor.installs.r.jobs.acts import Session
from torchdoctor.installs.r.lantern import (
    chosen_toolkit,
    newest_release,
    release_of,
    toolkit_versions,
)
from torchdoctor.installs.r.loading import torch_package
from torchdoctor.installs.world import World, on_path

_UNKNOWN_TOOLKIT = "?"


class CudaChoice:
    """The choice for one install, in the session of an Rscript that is started from this shell."""

    def __init__(self, world: World, install: Install | None, plain: Session) -> None:
        self._world, self._view = world, world.view
        self._install, self._plain = install, plain

    def value(self, supported: Sequence[str], wants_gpu: bool) -> str | None:
        """Gives the value of CUDA for install_torch(), or None where it would choose that itself.

        The build stays the kind that it was. A first download goes by the toolkit that is found.
        """
        install, detected = self._install, self._detected
        wanted = (install.cuda if install else None) or detected
        if install and not wants_gpu and not install.cuda and self._is_cpu_build(install):
            wanted = "cpu" if detected else None
        elif wants_gpu and wanted in (None, "cpu"):
            wanted = _UNKNOWN_TOOLKIT
        if wanted not in (None, "cpu", *supported) and supported:
            assert wanted is not None
            limit = (*numbers(wanted)[:2], 99, 99)[:2]
            wanted = [supported[0], *(each for each in supported if numbers(each) <= limit)][-1]
        return None if wanted in (detected, _UNKNOWN_TOOLKIT) else wanted

    def _is_cpu_build(self, install: Install) -> bool:
        names = self._view.names(install.lib_folder)
        is_stated = "+cpu" in (self._view.text(f"{install.root}/build-version") or "")
        return is_stated or {"libtorch_cpu.so", "liblantern.so"} <= set(names)

    @cached_property
    def _detected(self) -> str | None:
        """What install_torch() would find. It stops at a version that it has no build for."""
        variables, world = self._plain.variables, self._world
        if stated := variables.get("CUDA") or self.toolkit_package:
            return stated
        if module := self.module:
            return dotted(numbers(module.partition("/")[2])[:2]) or _UNKNOWN_TOOLKIT
        compilers = [f"{root}/bin/nvcc" for root in (variables.get("CUDA_HOME"),) if root]
        for nvcc in (*compilers, "/usr/local/cuda/bin/nvcc", *on_path(world, "nvcc")):
            root = os.path.dirname(os.path.dirname(self._view.real(nvcc)))
            if self._view.exists(nvcc) or self._view.exists(f"{root}/version.txt"):
                header = self._view.text(f"{root}/include/cuda.h") or ""
                found = re.search(r"#define CUDA_VERSION (\d{1,3})0(\d)0\b", header)
                return f"{found[1]}.{found[2]}" if found else _UNKNOWN_TOOLKIT
        return None

    @cached_property
    def toolkit_package(self) -> str | None:
        """The version of CUDA whose R package torch would load."""
        if self._install is None:
            return None
        package = torch_package(self._view, self._install)
        offered = toolkit_versions(self._world, self._install, package)
        chosen = chosen_toolkit(self._world, package, replace(self._plain, variables={}), offered)
        return chosen[0] if chosen else None

    @property
    def supported(self) -> tuple[str, ...]:
        """The versions of CUDA that the installed release has a build for."""
        if self._install is None:
            return self.of_newest
        if release := release_of(self._world, self._install.version):
            return release.cuda
        code = torch_package(self._view, self._install).code
        return (code and code.variables.get("supported_cuda_versions_linux")) or self.of_newest

    @property
    def of_newest(self) -> tuple[str, ...]:
        """The versions of CUDA that the newest release has a build for."""
        return newest_release(self._world).cuda

    @property
    def module(self) -> str | None:
        """The module that makes the installer pick a CUDA build, on a machine with modules."""
        modules = self._world.modules
        for module in modules.loaded:
            if module.name.lower().startswith("cuda"):
                return modules.name_to_load(module)
        return "cuda" if modules.are_in_use else None
