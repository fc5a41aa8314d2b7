"""python -m fuzz [TARGET...] [--seconds 300]"""

import argparse
import subprocess
import sys
from pathlib import Path

from fuzz.campaign import Campaign
from fuzz.harness import target_names


def main() -> None:
    known = target_names()
    parser = argparse.ArgumentParser("python -m fuzz", description="Fuzzes parsers with atheris.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(known)}")
    parser.add_argument("--seconds", type=float, default=300, help="of CPU, for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="try only this saved input")
    arguments = parser.parse_args()
    names = arguments.targets or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no target {unknown[0]}; choose from {', '.join(known)}")
    if arguments.replay:
        if len(names) > 1:
            parser.error("--replay needs the target that the input was saved by")
        Campaign(names[0]).replay(arguments.replay.read_bytes())
    elif len(names) > 1:  # libFuzzer can start only once in a process
        command = [sys.executable, "-m", "fuzz", f"--seconds={arguments.seconds}"]
        statuses = [subprocess.call([*command, name]) for name in names]
        sys.exit(any(statuses))
    else:
        try:
            import atheris
        except ImportError:
            parser.error("atheris is not installed: pip install -e '.[fuzz]'")
        with atheris.instrument_imports(include=["torchdoctor"]):  # lazy imports come mid-run
            Campaign(names[0]).run(arguments.seconds)


main()
