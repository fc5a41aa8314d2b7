"""`torchdoctor node`."""

import json

from torchdoctor.cli.options import Format, ReportFormat, Timeout
from torchdoctor.report.terminal import show


def node(report_format: ReportFormat = Format.text, timeout: Timeout = 30) -> None:
    """Print this machine's facts: CPU, glibc, modules, GPUs and driver.

    Saved as JSON, they let `preflight --node` check an install from the login node.

    Example: srun --gpus=1 torchdoctor node --format json > gpu-node.json
    """
    from torchdoctor import api
    from torchdoctor.report.json import node_to_json
    from torchdoctor.report.node import node_lines

    world, saved = api.describe_node(api.Options(), timeout)
    document = node_to_json(world, saved)
    if report_format is Format.json:
        print(json.dumps(document, indent=2))
    else:
        show(node_lines(saved, document["node"]["site"], world.env.get("LOADEDMODULES", "")))
