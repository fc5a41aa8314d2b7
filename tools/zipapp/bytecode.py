"""Run by each Python that is to have bytecode in the zipapp. Arguments: sources, destination."""

import marshal
import sys
import zlib
from collections import defaultdict
from importlib.util import MAGIC_NUMBER
from pathlib import Path


def main(sources: Path, destination: Path) -> None:
    folder = destination / MAGIC_NUMBER.hex()
    if folder.exists():  # the same Python under another name
        return
    packages: dict[str, dict[str, bytes]] = defaultdict(dict)
    for path in sorted(sources.rglob("*.py")):
        member = path.relative_to(sources)
        name = ".".join(member.with_suffix("").parts).removesuffix(".__init__")
        code = compile(path.read_bytes(), f"torchdoctor.pyz/{member}", "exec", dont_inherit=True)
        packages[name.partition(".")[0]][name] = zlib.compress(marshal.dumps(code), 9)
    folder.mkdir(parents=True)
    for package, modules in packages.items():
        (folder / package).write_bytes(marshal.dumps(modules))
    print("{}.{}".format(*sys.version_info))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
