"""The libraries that torch/_rocm_init.py preloads from the ROCm SDK's wheels."""

import os
import re
from collections.abc import Iterator, Sequence

from torchdoctor.core.filesystem import FileView
from torchdoctor.core.names import stem

_NAMES = re.compile(r"preload_shortnames\s*=\s*\[([^\]]{0,4096})\]")
_FOLDERS = ("_rocm_sdk_*/lib", "_rocm_sdk_*/lib/*/lib")


def sdk_libraries(view: FileView, root: str, folders: Sequence[str]) -> Iterator[str]:
    listed = _NAMES.search(view.text(f"{root}/_rocm_init.py") or "")
    if listed is None:
        return
    installed: dict[str, str] = {}
    for folder, below in ((folder, below) for folder in folders for below in _FOLDERS):
        for path in view.glob(folder, f"{below}/lib*.so*"):
            installed.setdefault(stem(os.path.basename(path)).lower(), path)
    for name in re.findall(r"[\w-]+", listed[1]):
        if found := installed.get(f"lib{name.lower()}"):
            yield found
