"""Checks for a preloaded library that makes other libraries' calls of dlopen (missing-library).

The loader searches the path of the file that calls it. Behind a profiler's or a sanitizer's wrapper
that is the wrapper, and the real caller's RPATH or RUNPATH is lost.
"""

import os
from collections.abc import Iterator

from torchdoctor.core.actions import Prepend
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case, Problem, defines, severity
from torchdoctor.loader.faults import NotFound
from torchdoctor.loader.objects import Attempt


def wrapped_dlopens(case: Case) -> Iterator[Finding]:
    """Reports each library that a wrapper misses, and that a loaded file's own path leads to."""
    process = case.simulation.process
    assert process
    wrappers = {
        r.found for r in process.startup.requests if r.found and defines(r.found, b"dlopen")
    }

    def own_search(problem: Problem[NotFound]) -> Attempt | None:
        lookup = problem.fault.lookup
        if lookup.kind != "dlopen" or lookup.requester not in wrappers:
            return None
        callers = (
            o for o in reversed(case.simulation.objects) if o.elf.linkage.search_path.entries
        )
        ends = (process.search.find(caller, lookup.name)[-1] for caller in callers)
        return next((end for end in ends if end.defect is None and end.place.owner), None)

    for problem in case.claim(NotFound, own_search):
        lookup, found = problem.fault.lookup, own_search(problem)
        assert found and found.place.owner
        wrapper, path = lookup.requester, case.view.absolute(found.path)
        folder = Prepend("LD_LIBRARY_PATH", os.path.dirname(path))
        yield Finding(
            "missing-library",
            severity([problem]),
            wrapper.path,
            lookup.name,
            f"the preloaded {wrapper.file_name} wraps dlopen, so the search path of "
            f"{found.place.owner.file_name} is not used for {lookup.name}",
            (Evidence("found", f"{path} ({wording.place_name(found.place)})"),),
            (Remedy("name its folder", action=folder),),
        )
