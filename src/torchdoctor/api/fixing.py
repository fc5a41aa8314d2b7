"""Repairs installs."""

import os
from collections.abc import Callable
from functools import partial
from typing import Literal

from torchdoctor.api.options import Options, Path, Paths, texts
from torchdoctor.api.reports import FixReport
from torchdoctor.api.surveys import advised, make_world, take_survey
from torchdoctor.installs import discover


def fix(
    paths: Paths = (),
    options: Options | None = None,
    *,
    add_path: Paths = (),
    remove_path: Paths = (),
    add_origin: bool = False,
    set_interpreter: Path | None = None,
    clear_execstack: bool = False,
    dry_run: bool = False,
    force: bool = False,
    engine: Literal["builtin", "lief"] = "builtin",
    progress: Callable[[str, int, int], None] | None = None,
) -> FixReport:
    """Makes the edits that are named, or else plans the repairs. Writes all of them or none."""
    from torchdoctor.repair import requested, run

    options = options or Options()
    edits = requested.checked_edits(
        make_world(options),
        add=["$ORIGIN"] * add_origin + texts(add_path),
        remove=texts(remove_path),
        interpreter=None if set_interpreter is None else os.fspath(set_interpreter),
        clear_stack=clear_execstack,
        force=force,
    )
    look = partial(take_survey, paths, options, "fix")
    first = look()
    if dry_run:
        outcome = run.rehearse(first, edits, engine)
    else:
        outcome = run.carry_out(first, look, edits, engine, progress)
    return FixReport(advised(outcome.left, first), options.strict, outcome, dry_run)


def default_roots() -> list[str]:
    """Where `fix` with no PATH would keep its backups."""
    from torchdoctor.repair.writing import roots_of

    world = make_world(Options())
    return [root for install in discover.without_paths(world) for root in roots_of(world, install)]
