"""The libraries that others open at first use, long after the import has succeeded."""

import os
import re

from torchdoctor.core.names import major, matches, stem, without_hash
from torchdoctor.core.rule_formats import LateLoad
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError
from torchdoctor.installs.replay import Replay
from torchdoctor.loader.objects import LoadedObject
from torchdoctor.loader.process import Mode

_CHUNK, _OVERLAP = 4 << 20, 256


def load_late(replay: Replay) -> None:
    edges, position = replay.world.rules.entries(LateLoad), 0
    while position < len(replay.process.objects):  # it grows as we go
        caller = replay.process.objects[position]
        position += 1
        name = without_hash(caller.elf.linkage.soname or caller.file_name)
        for edge in edges:
            if matches(name, edge.caller):
                for pattern in edge.opens:
                    _open(replay, caller, edge, pattern.replace("{major}", major(name)))


def _open(replay: Replay, caller: LoadedObject, edge: LateLoad, pattern: str) -> None:
    view = replay.world.view
    beside = {without_hash(name) for name in view.names(caller.origin)}
    bundled = sorted(name for name in beside if name.startswith(stem(pattern) + ".so"))
    if edge.if_bundled and not bundled:
        return
    name: str | None = pattern
    if edge.named_in_caller:
        # Searching the caller means reading many megabytes, so do it only when in doubt.
        fitting = [name for name in bundled if matches(name, pattern)]
        name = fitting[0] if len(fitting) == 1 else _name_in(caller, pattern)
    if name:
        replay.open(name, Mode.LAZY, role="late", label=edge.when, caller=caller)


def _name_in(caller: LoadedObject, pattern: str) -> str | None:
    image = caller.elf.image
    wanted = re.compile(re.escape(os.fsencode(stem(pattern))) + rb"\.so[.\d]*(?=\0)")
    constant = sorted((s for s in image.loads if not s.p_flags & c.PF_W), key=lambda s: s.p_flags)
    try:
        for load in constant:
            end = load.p_offset + load.p_filesz
            for at in range(load.p_offset, end, _CHUNK):
                data = image.read(at, min(_CHUNK + _OVERLAP, end - at), "segments")
                for name in map(os.fsdecode, wanted.findall(data)):
                    if matches(name, pattern):
                        return name
    except ElfError:
        pass
    return None
