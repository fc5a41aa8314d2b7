"""Carries out an audit: the walk, the checks, and the report of both."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count as counter

from torchdoctor.core import memory
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.options import Options
from torchdoctor.core.paths import is_inside
from torchdoctor.core.text import count, listing
from torchdoctor.features.audit.checking import Found, check_all, in_order
from torchdoctor.features.audit.owners import SYSTEM_PATH
from torchdoctor.features.audit.result import AuditedInstall, AuditReport
from torchdoctor.features.audit.site import Terms, read_terms
from torchdoctor.features.audit.walk import Walked, walk

# It is told what is being counted, how many are done, and how many there are if that is known.
Progress = Callable[[str, int, int | None], None]


def audit(
    folders: Sequence[str],
    options: Options,
    depth: int,
    jobs: int | None,
    seconds: float,
    all_nodes: bool,
    progress: Progress | None,
) -> AuditReport:
    """Finds and checks the installs below some folders, or those of an image."""
    _check_numbers(depth, jobs, seconds)
    progress = progress or (lambda *_: None)
    terms = read_terms(options, seconds, jobs)
    tops = _named_folders(folders, os.fspath(options.sysroot or ""))
    if all_nodes:
        from torchdoctor.features.audit.all_nodes import check_on_nodes, job_nodes

        nodes = job_nodes()
    hung_mounts: list[str] = []
    walked = walk(tops, depth, terms, hung_mounts, lambda n: progress("folders listed", n, None))
    found, done = in_order(walked.found), counter(1)

    def tick() -> None:
        progress("installs checked", next(done), len(found))

    progress("installs checked", 0, len(found))
    outcomes: dict[int, AuditedInstall] = {}
    if all_nodes:
        outcomes.update(check_on_nodes(found, terms, nodes, tick))
    else:
        for number, install in check_all(found, terms, hung_mounts):
            outcomes[number] = install
            tick()
    return AuditReport(
        folders=tuple(tops),
        installs=_merged([(each, outcomes[number]) for number, each in enumerate(found)]),
        gaps=tuple(walked.gaps),
        assumed=tuple(_assumptions(terms, depth, walked)),
        folders_listed=walked.folders,
        strict=options.strict,
        for_node=terms.saved.node.name if terms.saved else None,
    )


def _check_numbers(depth: int, jobs: int | None, seconds: float) -> None:
    if type(depth) is not int or depth < 0:
        raise TorchDoctorError(f"the depth is a number of levels from 0 up, not {depth!r}")
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise TorchDoctorError(f"the number of jobs is 1 or more, not {jobs!r}")
    if not seconds > 0:
        raise TorchDoctorError(f"the time limit is more than 0 seconds, not {seconds!r}")
    with memory.limited():  # This refuses a bad limit once, where each worker would for each task.
        pass


def _named_folders(folders: Sequence[str], sysroot: str) -> list[str]:
    """Makes the folders absolute without asking about them, since any of them may hang."""
    if not (folders or sysroot):
        raise TorchDoctorError("name the folders to audit", "Example: torchdoctor audit /home")
    if not all(folders):
        raise TorchDoctorError("a path is empty; is a variable not set?")
    paths = (_in_image(name, sysroot) if sysroot else os.path.abspath(name) for name in folders)
    return list(dict.fromkeys(paths)) or ["/"]


def _in_image(folder: str, sysroot: str) -> str:
    """Takes a folder as the image spells it, or as this machine does."""
    for root in (os.path.abspath(sysroot), os.path.realpath(sysroot)):
        if is_inside(os.path.abspath(folder), root):
            return os.path.normpath("/" + os.path.relpath(folder, root))
    return os.path.normpath("/" + folder.lstrip("/"))


def _merged(outcomes: list[tuple[Found, AuditedInstall]]) -> tuple[AuditedInstall, ...]:
    """Environments that borrow one torch count once, unless they fare differently with it."""
    groups: dict[object, list[AuditedInstall]] = {}
    sure: dict[str, object] = {}
    # A folder such as ~/.local is in doubt by itself, but not if some environment imports from it.
    for found, install in sorted(outcomes, key=lambda each: each[1].status == "in doubt"):
        problems = {(f.rule, f.subject) for f in install.findings if f.severity != "note"}
        key: object = found.real_root, install.status, install.works_here, frozenset(problems)
        if install.status == "in doubt":
            key = sure.get(found.real_root, key)
        elif install.ok is not None:
            sure.setdefault(found.real_root, key)
        groups.setdefault(key, []).append(install)
    installs = []
    for group in groups.values():
        first, *others = sorted(group, key=_precedence)
        # Another owner has to be told too, and in terms of their own files.
        strangers = [
            i for i in others if i.status in ("fails", "needs module") and i.owner != first.owner
        ]
        also_in = tuple(other.path for other in others if other not in strangers)
        installs += [replace(first, also_in=also_in), *strangers]
    return tuple(sorted(installs, key=lambda install: (install.path, install.root)))


def _precedence(install: AuditedInstall) -> tuple[bool, bool, str]:
    """Prefers a sure verdict, and then the place that holds the files."""
    return install.status == "in doubt", not is_inside(install.root, install.path), install.path


def _assumptions(terms: Terms, depth: int, walked: Walked) -> Iterator[str]:
    yield (
        "Each install is loaded from its owner's HOME, with the Python packages and the R "
        "libraries and start-up files there. No shell start-up file or job script was read."
    )
    given = listing([f"{name}={value}" for name, value in terms.env.items()], len(terms.env))
    yield (
        f"PATH is {SYSTEM_PATH} and the owner's own bin folders. Your LD_LIBRARY_PATH, LD_PRELOAD, "
        "PYTHONPATH, R_LIBS and the like were ignored"
        + (f", and every shell was given {given}." if given else ".")
    )
    if module_path := (terms.of_the_site | terms.env).get("MODULEPATH"):
        yield f"A module from {module_path} is loaded where it alone has what is missing."
    else:
        yield "MODULEPATH is not set, so a library that only a module has may count as missing."
    if terms.sysroot:
        yield f"Paths are those inside {terms.sysroot}, and no variable of the image is set."
    elif os.geteuid() == 0:
        yield "An install was read with its owner's rights, or with yours if those do not reach it."
    else:
        yield "Files were read with your rights, which may not be the owners'."
    if terms.saved:
        yield f"A CUDA build is meant to use a GPU of {terms.saved.node.name}, if that has one."
    else:
        yield "No GPU, driver or CPU was held against the builds; --node does that."
    yield (
        f"The walk went {count(depth, 'level')} down. It entered no package cache and no "
        f"environment, and left {count(walked.links, 'link')} unfollowed."
    )
