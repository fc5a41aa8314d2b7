"""`torchdoctor tree`."""

from typing import Annotated, Literal

from torchdoctor.cli.declarations import Option
from torchdoctor.cli.options import Modelling, Paths
from torchdoctor.cli.status import ERRORS_FOUND
from torchdoctor.core import memory


@memory.watched()
def tree(
    options: Modelling,
    paths: Paths = (),
    tree_format: Annotated[
        Literal["text", "ldd", "dot"], Option("--format", "A drawn tree, ldd's lines, or Graphviz.")
    ] = "text",
) -> int:
    """Show what gets loaded, and how each library is found.

    Example: torchdoctor tree --format dot | dot -Tsvg > loads.svg
    """
    from torchdoctor import api
    from torchdoctor.report import tree as trees

    sessions = api.model(paths, options, "tree")
    if tree_format == "text":
        trees.print_trees(sessions)
    else:
        lines = trees.ldd_lines if tree_format == "ldd" else trees.dot_lines
        print(*lines(sessions), sep="\n")
    return 0 if all(map(trees.is_resolved, sessions)) else ERRORS_FOUND
