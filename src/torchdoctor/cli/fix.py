"""`torchdoctor fix`."""

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from torchdoctor.cli.options import (
    Format,
    Paths,
    ReportFormat,
    finish,
    repeatable,
    with_modelling_options,
)

if TYPE_CHECKING:
    from torchdoctor.api import Options


class Engine(str, enum.Enum):
    builtin = "builtin"
    lief = "lief"


@with_modelling_options
def fix(
    options: "Options",
    paths: Paths = None,
    add_path: Annotated[
        list[str] | None,
        repeatable("--add-path", "DIR", "Add DIR to named files, and to others that need it."),
    ] = None,
    remove_path: Annotated[
        list[str] | None, repeatable("--remove-path", "DIR", "Remove DIR from search paths.")
    ] = None,
    add_origin: Annotated[
        bool, typer.Option("--add-origin", help="Like --add-path, for each file's own folder.")
    ] = False,
    set_interpreter: Annotated[
        str | None,
        typer.Option("--set-interpreter", metavar="FILE", help="Give programs this loader."),
    ] = None,
    clear_execstack: Annotated[
        bool, typer.Option("--clear-execstack", help="Clear requests for an executable stack.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, and write nothing.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Skip the checks on DIR, FILE and the host.")
    ] = False,
    engine: Annotated[Engine, typer.Option("--engine", help="The ELF editor.")] = Engine.builtin,
    report_format: ReportFormat = Format.text,
) -> None:
    """Repair an install, in a way that `undo` can take back.

    With no edit named, it plans the smallest repairs itself.

    Example: torchdoctor fix --add-path $EBROOTCUDACORE/lib
    """
    from torchdoctor import api
    from torchdoctor.report.progress import copy_progress

    with copy_progress() as progress:
        report = api.fix(
            paths or (),
            options,
            add_path=add_path or (),
            remove_path=remove_path or (),
            add_origin=add_origin,
            set_interpreter=set_interpreter,
            clear_execstack=clear_execstack,
            dry_run=dry_run,
            force=force,
            engine=engine.value,
            progress=progress,
        )
    finish(report, report_format)
