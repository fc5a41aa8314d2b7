"""The one place that wires the layers together."""

from torchdoctor.api.fixing import default_roots, fix
from torchdoctor.api.jobs import check_usage, describe_node, preflight, preflight_stages
from torchdoctor.api.options import Options
from torchdoctor.api.reports import FixReport, PreflightReport, Report
from torchdoctor.api.scanning import model, scan

__all__ = [
    "FixReport",
    "Options",
    "PreflightReport",
    "Report",
    "check_usage",
    "default_roots",
    "describe_node",
    "fix",
    "model",
    "preflight",
    "preflight_stages",
    "scan",
]
