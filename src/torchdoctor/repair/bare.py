"""What a bare `fix` would do to an install, and whether it may."""

from collections.abc import Iterator

from torchdoctor.checks.case import spelling
from torchdoctor.checks.examine import Diagnosis, Inquiry
from torchdoctor.core.cures import ClearStack
from torchdoctor.core.findings import Finding
from torchdoctor.core.text import command
from torchdoctor.repair.plan import Plan, Proposal
from torchdoctor.repair.planner import Planner
from torchdoctor.repair.proposals import file_proposals


def plan_repairs(plan: Plan) -> Plan:
    def propose(diagnosis: Diagnosis, finding: Finding) -> Iterator[Proposal]:
        for cure in finding.cures:
            if not isinstance(cure, ClearStack):  # a library that means it would crash
                yield from file_proposals(diagnosis, cure)

    return Planner(propose).extend(plan)


def host_doubt(diagnosis: Diagnosis) -> str | None:
    """Why the process that was modelled may not be the one that the user will start."""
    for session in diagnosis.sessions:
        if session.host and session.host.doubt:
            return session.host.doubt
        if any(absence.role == "interpreter" for absence in session.absences):
            return "this torch was built for another Python"
    return None


def fix_command(diagnosis: Diagnosis, inquiry: Inquiry) -> str:
    return command("torchdoctor", "fix", *spelling(diagnosis.install), *inquiry.options)
