"""`torchdoctor scan`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torchdoctor.cli.options import (
    Format,
    NodeFile,
    Paths,
    ReportFormat,
    finish,
    with_modelling_options,
)

if TYPE_CHECKING:
    from torchdoctor.api import Options


@with_modelling_options
def scan(
    options: "Options",
    paths: Paths = None,
    node: NodeFile = None,
    report_format: ReportFormat = Format.text,
) -> None:
    """Say whether torch will load, and if not, why. Changes nothing and runs nothing.

    Example: torchdoctor scan $R_LIBS/torch/lib
    """
    from torchdoctor import api

    finish(api.scan(paths or (), replace(options, node=node)), report_format)
