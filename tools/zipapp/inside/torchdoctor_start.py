"""Runs torchdoctor from the zipapp: apart from the user's packages, and from stored bytecode."""

import marshal
import os
import sys
import zlib
from functools import cache
from importlib.util import MAGIC_NUMBER
from types import CodeType
from zipimport import zipimporter


class Importer(zipimporter):
    """zipimport holds bytecode for one Python only, and for others compiles each module twice."""

    def get_filename(self, fullname: str) -> str:
        ending = "/__init__.py" if self.is_package(fullname) else ".py"
        return f"{self.archive}/{self.prefix}{fullname.rpartition('.')[2]}{ending}"

    def get_code(self, fullname: str) -> CodeType:
        if packed := _bytecode(self.archive, fullname.partition(".")[0]).get(fullname):
            code: CodeType = marshal.loads(zlib.decompress(packed))
            return code
        path = self.get_filename(fullname)
        return compile(self.get_data(path), path, "exec", dont_inherit=True)


def start(archive: str, standard: list[str]) -> None:
    _isolate(archive, standard)
    sys.path_hooks.insert(0, Importer)
    sys.path_importer_cache[archive] = Importer(archive)

    from torchdoctor.cli.main import main

    main()


def _isolate(archive: str, standard: list[str]) -> None:
    """Puts the archive and the standard library first. Installed packages only supply LIEF."""
    installed = [f for f in sys.path if os.path.isabs(f) and f.endswith("-packages")]
    sys.path[:] = [archive, *standard, *installed]
    # A .pth file or sitecustomize may have imported another release of one of ours, or a module of
    # the job's that is named like one of the standard library.
    ours = {name.partition("/")[0].removesuffix(".py") for name in _members(archive)}
    ours -= {"__main__", __name__}
    for name in sys.stdlib_module_names & sys.modules.keys():
        file = getattr(sys.modules[name], "__file__", None)
        if file and not file.startswith(tuple(standard)):
            ours.add(name)
    for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
        del sys.modules[name]


@cache
def _members(archive: str) -> list[str]:
    return zipimporter(archive).get_data("members").decode().splitlines()


@cache
def _bytecode(archive: str, package: str) -> dict[str, bytes]:
    """All of a package's modules in one read, since each read opens the archive again."""
    try:
        data = zipimporter(archive).get_data(f"bytecode/{MAGIC_NUMBER.hex()}/{package}")
    except OSError:
        return {}
    modules: dict[str, bytes] = marshal.loads(data)
    return modules
