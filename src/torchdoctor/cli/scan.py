"""`torchdoctor scan`."""

from dataclasses import replace

from torchdoctor.cli.options import Modelling, NodeFile, Paths, ReportFormat
from torchdoctor.cli.output import print_report
from torchdoctor.core import memory


@memory.watched()
def scan(
    options: Modelling,
    paths: Paths = (),
    node: NodeFile = None,
    report_format: ReportFormat = "text",
) -> int:
    """Say whether torch will load, and if not, why.

    It changes nothing, and runs none of the code that it reads.

    Example: torchdoctor scan $R_LIBS/torch/lib
    """
    from torchdoctor import api

    return print_report(api.scan(paths, replace(options, node=node)), report_format)
