"""`torchdoctor scan`."""

from typing import TYPE_CHECKING

from torchdoctor.cli.options import Format, Paths, ReportFormat, finish, with_modelling_options

if TYPE_CHECKING:
    from torchdoctor.api import Options


@with_modelling_options
def scan(
    options: "Options", paths: Paths = None, report_format: ReportFormat = Format.text
) -> None:
    """Say whether torch will load, and if not, why. Changes nothing and runs nothing.

    Example: torchdoctor scan $R_LIBS/torch/lib
    """
    from torchdoctor import api

    finish(api.scan(paths or (), options), report_format)
