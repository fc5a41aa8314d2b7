"""Support tickets in Markdown, made from the JSON documents."""

from torchdoctor.report.markdown.diffs import diff_ticket
from torchdoctor.report.markdown.reports import ticket

__all__ = ["diff_ticket", "ticket"]
