"""`torchdoctor why`."""

from typing import Annotated

from torchdoctor.cli.declarations import Argument
from torchdoctor.cli.options import Modelling, Paths
from torchdoctor.cli.status import ERRORS_FOUND
from torchdoctor.core import memory
from torchdoctor.core.text import command
from torchdoctor.report.terminal import show


@memory.watched()
def why(
    options: Modelling,
    name: Annotated[str, Argument("NAME", "A library, or a C or C++ symbol.")],
    paths: Paths = (),
) -> int:
    """Show who asks for a library or symbol, and what won.

    Every place that was tried is listed, with the copies that lost.

    Example: torchdoctor why libcudart.so.12
    """
    from torchdoctor import api
    from torchdoctor.evidence.why import tell
    from torchdoctor.report.why import story_lines

    sessions = api.model(paths, options, command("why", name))
    stories = list(filter(None, (tell(session, name) for session in sessions)))
    for number, story in enumerate(stories):
        show([*[""] * bool(number), *story_lines(story)])
    if not stories:
        hint = "`torchdoctor tree` lists what is loaded."
        show([f"Nothing asks for {name}, as a library or as a symbol.", hint])
    return 0 if stories and all(story.is_resolved for story in stories) else ERRORS_FOUND
