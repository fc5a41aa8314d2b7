"""Looks at installs, and changes nothing."""

from torchdoctor.api.options import Options, Paths
from torchdoctor.api.reports import Report
from torchdoctor.api.surveys import advised, saved_node, take_survey
from torchdoctor.installs.model import Session
from torchdoctor.installs.sessions import sessions


def scan(paths: Paths = (), options: Options | None = None) -> Report:
    """Diagnoses installs. Changes nothing, and runs none of the code that it reads."""
    options = options or Options()
    saved = saved_node(options)
    look = take_survey(paths, options, "scan", saved)
    diagnoses = advised(look.diagnoses(), look)
    if saved:
        from torchdoctor.checks.elsewhere import on_saved_node

        diagnoses = tuple(on_saved_node(d, saved, look.inquiry.ignored) for d in diagnoses)
    return Report(diagnoses, options.strict, gpus=saved.gpus if saved else None, saved=saved)


def model(paths: Paths, options: Options, verb: str) -> list[Session]:
    """The modelled processes alone, with no checks."""
    look = take_survey(paths, options, verb)
    return [s for i in look.installs for s in sessions(look.world, i, look.inquiry.hosting)]
