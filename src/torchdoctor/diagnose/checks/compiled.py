"""Checks code that is compiled at run time (stale-lock, unmappable, driver-not-linkable)."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.core.actions import Assign
from torchdoctor.core.findings import Evidence, Finding, Remedy, Severity
from torchdoctor.core.names import DRIVER
from torchdoctor.core.text import command, quote
from torchdoctor.diagnose.build_caches import BuildCache, build_caches
from torchdoctor.diagnose.case import Case
from torchdoctor.installs.world import World, expand_home

_LINKER_NAME = "libcuda.so"
# Triton's search for the driver is in the first of these from 3.0 on, and in the second before.
_TRITON_SEARCHES = ("backends/nvidia/driver.py", "common/build.py")
_TRITON_INSISTS = re.compile(r"assert any\(os\.path\.exists\(os\.path\.join\(path, '([\w.]+)'")
_CURED_BY_BUILDING = (
    *("missing-version", "undefined-symbol", "extension-mismatch"),
    *("missing-library", "invalid-object", "cpu-unsupported"),
)


def stale_locks(case: Case, locks: Sequence[str]) -> Iterator[Finding]:
    """Reports each lock that torch would wait for. A newer torch's lock ends with its process."""
    source = case.view.text(f"{case.install.root}/utils/cpp_extension.py") if locks else None
    for lock in locks if source and "FileBaton(" in source else ():
        name = os.path.basename(os.path.dirname(lock))
        level, condition = _rating(case, ("cpp_extension",), f"a job loads the extension {name}")
        yield Finding(
            "stale-lock",
            level,
            lock,
            name,
            f"the build of the extension {name} is locked, and torch waits for that without end",
            (*condition, Evidence("file", lock), Evidence("likely", "a build was killed")),
            (
                Remedy(
                    "unless another job is building it now, remove the lock", command("rm", lock)
                ),
            ),
        )


def noexec_caches(case: Case, caches: Sequence[BuildCache]) -> Iterator[Finding]:
    """Reports each cache from which the code that is compiled into it could not be loaded."""
    failed = [lookup.name for _, lookup in case.simulation.lookups() if not lookup.found]
    for cache in caches:
        if any(case.view.contains(cache.folder, path) for path in failed if "/" in path):
            continue  # The load itself is reported.
        level, condition = _rating(case, cache.users, f"a job uses {cache.builder}")
        yield Finding(
            "unmappable",
            level,
            cache.folder,
            cache.variable,
            f"{cache.builder} keeps its code in {cache.folder}, which is mounted noexec",
            (*condition, Evidence("seen as", "failed to map segment from shared object")),
            (_move(case.world, cache),),
        )


def unlinkable_drivers(case: Case, triton: str, driver: str) -> Iterator[Finding]:
    """Reports a driver that the loader finds, and that Triton's own search or its linker misses."""
    view, env, process = case.view, case.world.env, case.simulation.process
    path = next(filter(view.is_file, (f"{triton}/{name}" for name in _TRITON_SEARCHES)), None)
    source = (view.text(path) or "") if path else ""
    insisted = _TRITON_INSISTS.search(source)
    if not (path and insisted and process):
        return
    settings, driver = process.settings, view.absolute(driver)
    cache, kernel = settings.system.cache(settings.build), settings.system.node.kernel_version
    cached = (cache.lookup(name, settings.cpu, kernel) for name in (DRIVER, _LINKER_NAME))
    folders = [os.path.dirname(each) for each in cached if each]
    if not folders and "LD_LIBRARY_PATH" in source:
        listed = env.get("LD_LIBRARY_PATH", "").split(":")
        folders = [folder for folder in listed if folder and view.exists(f"{folder}/{DRIVER}")]
    can_be_told = "libcuda_path" in source
    told = env.get("TRITON_LIBCUDA_PATH") if can_be_told else None
    needed = DRIVER if f"['{DRIVER}']" in source else _LINKER_NAME
    linked = [*([told] if told else folders), *env.get("LIBRARY_PATH", "").split(":")]
    linked += settings.build.default_folders
    if not told and not any(view.exists(f"{folder}/{insisted[1]}") for folder in folders):
        message = f"Triton does not find the GPU driver, since `ldconfig -p` lists no {insisted[1]}"
        seen_as = "libcuda.so cannot found"
    elif not any(view.exists(f"{folder}/{needed}") for folder in linked if folder):
        message = f"Triton links against {needed}, and none is where its linker looks"
        seen_as = "cannot find -lcuda" if needed == _LINKER_NAME else f"cannot find -l:{DRIVER}"
    else:
        return
    level, condition = _rating(case, ("triton", "torch.compile"), "a job compiles a GPU kernel")
    yield Finding(
        "driver-not-linkable",
        level,
        path,
        needed,
        message,
        (*condition, Evidence("driver", driver), Evidence("seen as", seen_as)),
        (_link_driver(driver, can_be_told),),
    )


def _link_driver(driver: str, can_be_told: bool) -> Remedy:
    """The links go into a new folder, since the driver differs from node to node."""
    links = " && ".join(f'ln -s {quote(driver)} "$d/{name}"' for name in (_LINKER_NAME, DRIVER))
    start = f"d=$(mktemp -d) && {links}"
    text = "in the job script, give Triton a folder with both of the driver's names"
    if can_be_told:
        return Remedy(text, f'{start} && export TRITON_LIBCUDA_PATH="$d"')
    # This Triton can be told nothing, and runs whichever ldconfig is first on PATH.
    script = f"""printf '#!/bin/sh\\necho "{_LINKER_NAME} => %s/{_LINKER_NAME}"\\n' "$d" """
    stand_in = f'{script}> "$d/ldconfig" && chmod +x "$d/ldconfig" && export PATH="$d:$PATH"'
    return Remedy(f"{text}, through an ldconfig that lists only that", f"{start} && {stand_in}")


def with_origin(case: Case, finding: Finding) -> Finding:
    """Where the file at fault was compiled at run time, says so, and how to build it again."""
    path = case.view.absolute(finding.object)
    cache = _cache_of(case.world, path) if case.view.is_file(path) else None
    if cache is None or not (finding.subject == "noexec" or finding.rule in _CURED_BY_BUILDING):
        return finding
    evidence = (*finding.evidence, Evidence("built", f"{path}, by {cache.builder} in some run"))
    if finding.subject == "noexec":
        # The job will compile a new file there, which no trial on this one could show.
        moving = replace(_move(case.world, cache), action=None)
        return replace(finding, evidence=evidence, remedies=(moving,))
    folder = os.path.dirname(path)
    # An extension's folder may hold its sources too, and ninja removes only what it has made.
    is_ninjas = case.view.is_file(f"{folder}/build.ninja")
    line = command("ninja", "-C", folder, "-t", "clean") if is_ninjas else command("rm", path)
    again = Remedy("remove the old build, so that the job compiles it for this environment", line)
    others = () if finding.rule in ("extension-mismatch", "invalid-object") else finding.remedies
    kept = (remedy for remedy in others if not remedy.is_last_resort)
    return replace(finding, evidence=evidence, remedies=(again, *kept))


def _cache_of(world: World, path: str) -> BuildCache | None:
    caches, folder = build_caches(world), os.path.dirname(path)
    if "-DTORCH_EXTENSION_NAME=" in (world.view.text(f"{folder}/build.ninja") or ""):
        return caches[0]
    for cache in caches[1:]:
        is_moved = world.env.get(cache.variable) and world.view.contains(cache.folder, path)
        # A variable may name a folder that holds much else, such as the environment itself.
        if f"/{cache.name}" in folder or (is_moved and "-packages/" not in path):
            return cache
    return None


def _move(world: World, cache: BuildCache) -> Remedy:
    name = cache.name.strip("._")
    home = world.view.real(expand_home(world, "~"))
    places = {
        f"{home}/.cache": home,
        **{f: f for f in (world.env.get("SCRATCH"), world.view.cwd) if f},
    }
    for place, folder in places.items():
        disk = world.view.disk
        if disk.is_writable(folder) and not disk.forbids_execution(folder):
            text = "keep that code on a file system that allows execution"
            return Remedy(text, action=Assign(cache.variable, f"{place}/{name}"))
    text = f"set {cache.variable} to a folder on a file system that allows execution. To list those"
    return Remedy(text, "findmnt --options nonoexec")


def _rating(case: Case, words: Sequence[str], trigger: str) -> tuple[Severity, list[Evidence]]:
    """A job that shows its use of a builder gets a warning, and anything else a note."""
    job = case.install.job
    source = "".join([case.view.text(job.script or "") or "", *job.cells]) if job else ""
    if any(word in source for word in words):
        return "warning", []
    return "note", [Evidence("only if", trigger)]
