"""Everything that is fixed when a process starts: the loader, the CPU and the environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import field
from functools import cached_property

from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.file import ElfFile, ElfStore
from torchdoctor.loader.build import LoaderBuild, read_build
from torchdoctor.loader.cache import LoaderCache
from torchdoctor.loader.hwcaps import Capabilities, capabilities
from torchdoctor.node.cpu import typical_cpu
from torchdoctor.node.facts import Node

_TOKEN = r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)%s)"
_TOKENS = re.compile(_TOKEN % "(?![A-Za-z0-9_])")
_OLD_TOKENS = re.compile(_TOKEN % r"(?=/|\Z)")


@frozen
class System:
    """The files and the machine that processes run on. They share what it has read."""

    store: ElfStore
    node: Node
    _builds: dict[str, LoaderBuild] = field(default_factory=dict)
    _caches: dict[str, LoaderCache] = field(default_factory=dict)

    def build(self, loader_path: str) -> LoaderBuild:
        if loader_path not in self._builds:
            self._builds[loader_path] = read_build(self.store, loader_path)
        return self._builds[loader_path]

    def cache(self, build: LoaderBuild) -> LoaderCache:
        if build.path not in self._caches:
            layout = self.store.open(build.path).image.layout
            self._caches[build.path] = LoaderCache(self.store.view, build, layout)
        return self._caches[build.path]


@frozen
class Settings:
    system: System
    build: LoaderBuild
    env: Mapping[str, str]
    secure: bool  # a setuid, setgid or capable program

    @cached_property
    def loader(self) -> ElfFile:
        return self.system.store.open(self.build.path)

    @property
    def is_native(self) -> bool:
        return self.build.machine == self.system.node.cpu.machine

    @property
    def page_size(self) -> int:
        return self.system.node.page_size if self.is_native else c.SMALLEST_PAGE

    @property
    def binds_now(self) -> bool:
        return bool(self.env.get("LD_BIND_NOW"))

    @cached_property
    def cpu(self) -> Capabilities:
        cpu = self.system.node.cpu if self.is_native else typical_cpu(self.build.machine)
        return capabilities(self.build, cpu, self._tunables.get("glibc.cpu.hwcaps", ""))

    def tunable(self, name: str, default: int) -> int:
        text = self._tunables.get(name, "")
        try:
            return int(text, 8 if re.fullmatch(r"0\d+", text) else 0)
        except ValueError:
            return default

    def has_token(self, text: str) -> bool:
        return self._tokens.search(text) is not None

    def expand(self, text: str, origin: str) -> str:
        values = {"ORIGIN": origin, "LIB": self.build.lib_token, "PLATFORM": self.cpu.platform}
        return self._tokens.sub(lambda match: values[match.group(1) or match.group(2)], text)

    def is_in_default_folder(self, path: str) -> bool:
        return (os.path.normpath(path) + "/").startswith(self.build.default_folders)

    @property
    def _tokens(self) -> re.Pattern[str]:
        return _OLD_TOKENS if self.build.ends_tokens_at_slash_only else _TOKENS

    @cached_property
    def _tunables(self) -> dict[str, str]:
        text = "" if self.secure else self.env.get("GLIBC_TUNABLES", "")
        return {name: value for name, _, value in (i.partition("=") for i in text.split(":"))}
