"""`torchdoctor node`."""

from torchdoctor.cli.options import DEFAULT_SECONDS, ReportFormat, Timeout
from torchdoctor.cli.output import rendered
from torchdoctor.report.terminal import show


def node(report_format: ReportFormat = "text", timeout: Timeout = DEFAULT_SECONDS) -> int:
    """Print this machine's CPU, glibc, modules, GPUs and driver.

    Saved as JSON, they let `preflight --node` check an install from the login node.

    Example: srun --gpus=1 torchdoctor node --format json > gpu-node.json
    """
    from torchdoctor import api
    from torchdoctor.report.json import node_to_json
    from torchdoctor.report.node import node_lines

    world, saved = api.describe_node(api.Options(), timeout)
    document = node_to_json(world, saved)
    if report_format != "text":
        print(rendered(document, report_format), end="")
    else:
        show(node_lines(saved, document["node"]["site"], world.env.get("LOADEDMODULES", "")))
    return 0
