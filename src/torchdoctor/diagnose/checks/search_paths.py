"""Checks for entries that should not be on a search path (unsafe-search-path and driver-stub)."""

import stat
from collections.abc import Iterator

from torchdoctor.core.actions import Drop
from torchdoctor.core.findings import DropEntries, Evidence, Finding, Remedy
from torchdoctor.core.names import DRIVER, names_stubs
from torchdoctor.core.text import listing
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case
from torchdoctor.loader.objects import LoadedObject, Place


def search_path_entries(case: Case) -> Iterator[Finding]:
    """Reports entries that are relative, open to everyone, or lead to the driver's stubs."""
    process = case.simulation.process
    if process is None:
        return
    for loaded in case.simulation.all_objects:
        if not loaded.elf.linkage.search_path.entries:
            continue
        if loaded.path == case.simulation.target or case.simulation.is_own(loaded.path):
            places = process.search.own_places(loaded)
            if unsafe := {p.entry: why for p in places if (why := _hazard(case, p))}:
                yield _unsafe(case, loaded, unsafe)
            if stubs := [place for place in places if _is_stubs(case, place)]:
                yield _stub(case, loaded, stubs)
    stubs = [place for place in process.search.library_path if _is_stubs(case, place)]
    with_driver = [place for place in stubs if case.view.exists(place.folder + DRIVER)]
    if case.install.cuda and with_driver:
        yield _stub(case, process.program, with_driver)


def _hazard(case: Case, place: Place) -> str | None:
    if not place.entry:
        return "an empty entry, which means the working directory"
    if not place.entry.startswith(("/", "$ORIGIN", "${ORIGIN}")):
        return f"{place.entry}, which is relative to the working directory"
    is_outside = "ORIGIN" not in place.entry and not case.simulation.is_own(place.folder)
    folder = case.view.find(place.folder) if is_outside else None
    is_open = folder and folder.is_folder and folder.entry.mode & stat.S_IWOTH
    return f"{place.entry}, where anyone can put files" if is_open else None


def _is_stubs(case: Case, place: Place) -> bool:
    real = case.view.real(place.folder or ".")
    return names_stubs(place.folder, real) and case.view.exists(place.folder)


def _unsafe(case: Case, loaded: LoadedObject, entries: dict[str, str]) -> Finding:
    path = loaded.elf.linkage.search_path
    # NVIDIA ships some of its libraries like this, so it says nothing about this install.
    is_stock = case.rules.library(loaded.path).vendor and set(entries) == {""}
    removals = [word for entry in entries for word in ("--remove-path", entry)]
    line = case.command_for(case.view.absolute(loaded.path), "fix", *removals)
    evidence = [Evidence(path.tag.upper(), path.text)]
    if is_stock:
        evidence.append(Evidence("stock", "NVIDIA ships it so, and it seldom matters"))
    return Finding(
        "unsafe-search-path",
        "note" if is_stock else "warning",
        loaded.path,
        next(iter(entries)),
        f"{loaded.file_name} searches {listing(list(entries.values()))}",
        tuple(evidence),
        (Remedy("remove it", line, is_last_resort=True),),
        cures=(DropEntries(loaded.path, tuple(entries)),),
    )


def _stub(case: Case, loaded: LoadedObject, places: list[Place]) -> Finding:
    first = places[0]
    source = wording.place_name(first)
    if first.owner:
        path = case.view.absolute(loaded.path)
        line = case.command_for(path, "fix", "--remove-path", first.entry)
        remedy = Remedy("remove that entry", line, is_last_resort=True)
    else:
        change = Drop("LD_LIBRARY_PATH", tuple(place.entry for place in places))
        remedy = Remedy("remove that entry", action=change, is_last_resort=True)
    return Finding(
        "driver-stub",
        "warning",
        loaded.path,
        first.entry,
        f"{source} has a folder of stubs, which would be loaded in place of the GPU driver",
        (Evidence("entry", first.entry), Evidence("seen as", "CUDA driver is a stub library")),
        (remedy,),
        cures=(DropEntries(loaded.path, tuple(p.entry for p in places)),) if first.owner else (),
    )
