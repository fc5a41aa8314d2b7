"""`torchdoctor setrpaths`, which reads its arguments with argparse as the original does."""

import argparse
import os
from collections.abc import Sequence
from typing import Annotated

from torchdoctor.cli.declarations import Unparsed
from torchdoctor.report.terminal import show

_EXAMPLE = "torchdoctor setrpaths --path $R_LIBS/torch/lib --add_origin"


def setrpaths(words: Annotated[Sequence[str], Unparsed()]) -> int:
    """Do the job of setrpaths.sh, in a way that can be undone."""
    options = _parser().parse_args(words)

    from torchdoctor.repair.setrpaths.request import make_request
    from torchdoctor.repair.setrpaths.run import set_rpaths
    from torchdoctor.report.progress import copy_progress
    from torchdoctor.report.setrpaths import setrpaths_lines

    request = make_request(
        os.environ,
        add_paths=options.add_path,
        add_origin=options.add_origin,
        any_interpreter=options.any_interpreter,
        force=options.force,
    )
    with copy_progress() as progress:
        outcome = set_rpaths(options.path, request, options.engine, progress)
    show(setrpaths_lines(outcome, options.path, verbose=options.verbose))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchdoctor setrpaths",
        description="Point programs at the loader of the software stack in EPREFIX, and put\n"
        "folders at the front of the DT_RPATH of programs and libraries. All files\n"
        "change or none do. `torchdoctor undo PATH` takes it back.",
        epilog=f"Example: {_EXAMPLE}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--path", "-p", nargs="+", required=True, help="files, folders, .whl or .jar archives")
    add("--add_path", nargs="+", default=[], metavar="DIR", help="folders to search first")
    add("--add_origin", action="store_true", help="search each file's own folder next")
    add("--any_interpreter", action="store_true", help="replace a glibc loader at any path")
    add("--verbose", "-v", action="store_true", help="print each edit")
    add("--force", action="store_true", help="skip the checks on folders, loader and signatures")
    add("--engine", choices=["builtin", "lief"], default="builtin", help="the ELF editor to use")
    return parser
