"""`torchdoctor tree` and `torchdoctor why`: a look inside the model."""

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from torchdoctor.cli.options import ERRORS_FOUND, Paths, with_modelling_options
from torchdoctor.report.terminal import show

if TYPE_CHECKING:
    from torchdoctor.api import Options


class TreeFormat(str, enum.Enum):
    text = "text"
    ldd = "ldd"
    dot = "dot"


@with_modelling_options
def tree(
    options: "Options",
    paths: Paths = None,
    tree_format: Annotated[
        TreeFormat, typer.Option("--format", help="A drawn tree, ldd's lines, or Graphviz.")
    ] = TreeFormat.text,
) -> None:
    """Show what gets loaded, and how each library is found.

    Example: torchdoctor tree --format dot | dot -Tsvg > loads.svg
    """
    from torchdoctor import api
    from torchdoctor.report import tree as trees

    sessions = api.model(paths or (), options, "tree")
    if tree_format is TreeFormat.text:
        trees.print_trees(sessions)
    else:
        lines = trees.ldd_lines if tree_format is TreeFormat.ldd else trees.dot_lines
        print(*lines(sessions), sep="\n")
    raise typer.Exit(0 if all(map(trees.is_resolved, sessions)) else ERRORS_FOUND)


@with_modelling_options
def why(
    options: "Options",
    name: Annotated[str, typer.Argument(metavar="NAME", help="A library, or a C or C++ symbol.")],
    paths: Paths = None,
) -> None:
    """Show who asks for a library or symbol, each place tried, and what won.

    Example: torchdoctor why libcudart.so.12
    """
    from torchdoctor import api
    from torchdoctor.evidence.why import tell
    from torchdoctor.report.why import story_lines

    sessions = api.model(paths or (), options, f"why {name}")
    stories = list(filter(None, (tell(session, name) for session in sessions)))
    for number, story in enumerate(stories):
        show([*[""] * bool(number), *story_lines(story)])
    if not stories:
        hint = "`torchdoctor tree` lists what is loaded."
        show([f"Nothing asks for {name}, as a library or as a symbol.", hint])
    raise typer.Exit(0 if stories and all(s.is_resolved for s in stories) else ERRORS_FOUND)
