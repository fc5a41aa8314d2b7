"""Checks what Intel's MKL does after it has loaded (late-library-missing and mkl-threading)."""

import os
from collections.abc import Iterator

from torchdoctor.core import limits, memory
from torchdoctor.core.actions import Assign
from torchdoctor.core.findings import Evidence, Finding, Remedy
from torchdoctor.core.names import without_hash
from torchdoctor.core.text import listing
from torchdoctor.diagnose import wording
from torchdoctor.diagnose.case import Case, defines
from torchdoctor.loader.faults import NotFound
from torchdoctor.loader.objects import LoadedObject

# MKL picks one library of each kind for the CPU. It has a "def" one for any CPU.
_KERNELS = {"libmkl_": "the first matrix product", "libmkl_vml_": "the first exp or log"}
_TUNED = ("avx*", "mc*")
_LAYER, _FORCED = "MKL_THREADING_LAYER", "MKL_SERVICE_FORCE_INTEL"


def missing_kernels(case: Case) -> Iterator[Finding]:
    """Reports an MKL without the libraries that hold its arithmetic, which it opens itself."""
    objects, process = case.simulation.all_objects, case.simulation.process
    cores = (o for o in objects if o.file_name.startswith("libmkl_core.so"))
    others = (o for o in objects if (o.elf.linkage.soname or "").startswith("libmkl_rt.so"))
    core = next(cores, None) or next(others, None)
    soname = core.elf.linkage.soname if core else None
    if not (core and process and soname) or without_hash(soname) != soname:
        return
    ending = soname[soname.index(".so") :] if ".so" in soname else ".so"
    folders = [core.origin, os.path.dirname(core.file.real_path), process.program.origin]

    def is_there(name: str) -> bool:
        is_beside = any(any(case.view.glob(folder, name)) for folder in folders)
        return is_beside or process.search.find(core, name)[-1].defect is None

    lacking = {start: f"{start}def{ending}" for start in _KERNELS}
    lacking = {start: name for start, name in lacking.items() if not is_there(name)}
    if not lacking:
        return
    case.claim(
        NotFound, lambda p: p.fault.lookup.requester is core and "libmkl_" in p.fault.lookup.name
    )
    start, name = next(iter(lacking.items()))
    has_tuned = any(is_there(f"{start}{kind}{ending}") for kind in _TUNED)
    unless = ", unless it has a tuned one for the CPU" if has_tuned else ""
    yield Finding(
        "late-library-missing",
        "error" if start == "libmkl_" and not has_tuned and _has_numpy(case) else "warning",
        core.path,
        name,
        f"MKL lacks {listing(list(lacking.values()))}, "
        f"and ends the process by {_KERNELS[start]}{unless}",
        (Evidence("loaded", wording.origin_of(case, core)), Evidence("seen as", "MKL FATAL ERROR")),
        (_reinstall(case, core),),
    )


def _has_numpy(case: Case) -> bool:
    """NumPy computes a product as it is imported, so one that is built on MKL gets no further."""
    cores = (o for o in case.simulation.objects if o.file_name.startswith("_multiarray_umath."))
    return any("/libmkl_" in each.file.real_path for core in cores for each in core.closure())


def _reinstall(case: Case, core: LoadedObject) -> Remedy:
    if owner := case.simulation.installers.reinstall_file(case.view.real(core.path)):
        return Remedy("reinstall MKL", action=owner[1])
    text = "use a whole MKL; a copy of only the libraries that are linked is not enough"
    return Remedy(text, case.why(core.file_name))


def threading_layers(case: Case) -> Iterator[Finding]:
    """Reports mkl-service's exit where Intel's threads are asked for beside another OpenMP."""
    env = case.world.env
    if env.get(_LAYER, "").lower() != "intel" or _FORCED in env:
        return
    for module in (o for o in case.simulation.all_objects if o.file_name.startswith("_mklinit.")):
        runtime = next((o for o in module.bound_among if defines(o, b"omp_get_num_threads")), None)
        if runtime is None or "libiomp5.so" in runtime.file_name:
            continue
        setter = _file_that_sets_the_layer(case, module)
        doubt = [Evidence("only if", f"{setter} leaves the variable as it is")] if setter else []
        yield Finding(
            "mkl-threading",
            "note" if setter else "error",
            # No handler catches an exit, so this is as sure as the import of the whole package.
            [o.path for o in case.simulation.all_objects if o.origin == module.origin][-1],
            _LAYER,
            f"`import mkl` ends the process, since {_LAYER} is INTEL and {runtime.file_name} "
            "is already loaded",
            (*doubt, Evidence("loaded", wording.origin_of(case, runtime))),
            (
                Remedy("have MKL use the OpenMP that is loaded", action=Assign(_LAYER, "GNU")),
                Remedy("import mkl before torch"),
            ),
        )


def _file_that_sets_the_layer(case: Case, module: LoadedObject) -> str | None:
    """Finds Python code of the job's that names the variable, as the usual workaround does."""
    from torchdoctor.installs.python.imports.program import follow

    job, host = case.install.job, case.simulation.host
    if not (job and job.has_program and host and host.imports):
        return None
    if any(name in cell for cell in job.cells for name in (_LAYER, _FORCED)):
        return job.title
    paths = [each.path for each in follow(case.world, host, job).modules.values()]
    for path in filter(None, [job.script, *paths]):
        memory.check()
        if case.view.is_file(path) and not case.view.contains(module.origin, path):
            is_source = path == job.script or path.endswith(".py")
            text = case.view.raw_text(path, limits.SOURCE_BYTES) if is_source else ""
            if _LAYER in text or _FORCED in text:
                return path
    return None
