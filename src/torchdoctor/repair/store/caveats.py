"""Says each of the editor's caveats once, however many files it holds for."""

import os
from collections.abc import Mapping, Sequence

from torchdoctor.core.text import listing


def merged(by_file: Mapping[str, Sequence[str]]) -> list[str]:
    names: dict[str, list[str]] = {}
    for path, caveats in by_file.items():
        for caveat in caveats:
            names.setdefault(caveat, []).append(os.path.basename(path))
    return [f"{listing(files)}: {caveat}" for caveat, files in names.items()]
