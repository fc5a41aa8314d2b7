"""`torchdoctor fix`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from torchdoctor.cli.declarations import Option
from torchdoctor.cli.options import Modelling, Paths, ReportFormat
from torchdoctor.cli.output import print_report
from torchdoctor.core import memory


@memory.watched()
def fix(
    options: Modelling,
    paths: Paths = (),
    add_path: Annotated[
        Sequence[str],
        Option("--add-path", "Add DIR to named files, and to others that need it.", "DIR"),
    ] = (),
    remove_path: Annotated[
        Sequence[str], Option("--remove-path", "Remove DIR from search paths.", "DIR")
    ] = (),
    add_origin: Annotated[
        bool, Option("--add-origin", "Like --add-path, for each file's own folder.")
    ] = False,
    set_interpreter: Annotated[
        str | None, Option("--set-interpreter", "Give programs this loader.", "FILE")
    ] = None,
    clear_execstack: Annotated[
        bool, Option("--clear-execstack", "Clear requests for an executable stack.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", "Show the plan, and write nothing.")] = False,
    force: Annotated[bool, Option("--force", "Skip the checks on DIR, FILE and the host.")] = False,
    engine: Annotated[
        Literal["builtin", "lief"], Option("--engine", "The ELF editor.")
    ] = "builtin",
    report_format: ReportFormat = "text",
) -> int:
    """Repair an install, in a way that `undo` can take back.

    With no edit named, it plans the smallest repairs itself.

    Example: torchdoctor fix --add-path $EBROOTCUDACORE/lib
    """
    from torchdoctor import api
    from torchdoctor.report.progress import copy_progress

    with copy_progress() as progress:
        report = api.fix(
            paths,
            options,
            add_path=add_path,
            remove_path=remove_path,
            add_origin=add_origin,
            set_interpreter=set_interpreter,
            clear_execstack=clear_execstack,
            dry_run=dry_run,
            force=force,
            engine=engine,
            progress=progress,
        )
    return print_report(report, report_format)
