"""What /proc and nvidia-smi say of the GPUs, and which of them CUDA_VISIBLE_DEVICES leaves."""

import re
from collections.abc import Sequence
from dataclasses import replace

from torchdoctor.core import limits
from torchdoctor.core.errors import CannotCheck
from torchdoctor.core.values import frozen
from torchdoctor.core.versions import parse_version
from torchdoctor.fs.view import FileView
from torchdoctor.machine.facts import Gpu

_PROC = "/proc/driver/nvidia"
_VERSION = re.compile(r"(?<!\S)\d{3,4}\.\d+(?:\.\d+)?(?!\S)")
# Older drivers do not know compute_cap.
QUERIES = ("compute_cap,uuid,driver_version,name", "uuid,driver_version,name")


@frozen
class GpuListing:
    """The GPUs that one source knows of."""

    version: str | None = None  # The kernel module's.
    gpus: tuple[Gpu, ...] = ()


def read_proc(view: FileView) -> GpuListing:
    """Reads the kernel module's own files, which a GPU in trouble can make unreadable."""
    try:
        return _listed_in_proc(view)
    except CannotCheck:
        return GpuListing()


def _listed_in_proc(view: FileView) -> GpuListing:
    first_line = (view.text(f"{_PROC}/version") or "").partition("\n")[0]
    version = _VERSION.search(first_line or view.text("/sys/module/nvidia/version") or "")
    gpus = []
    for index, path in enumerate(view.glob(f"{_PROC}/gpus", "*/information")):
        pairs = (line.partition(":") for line in (view.text(path) or "").splitlines())
        fields = {key.strip(): value.strip() for key, _, value in pairs}
        uuid = fields.get("GPU UUID", "")  # It is question marks until the GPU has been started.
        gpus.append(Gpu(index, fields.get("Model", "GPU"), "" if "?" in uuid else uuid))
    return GpuListing(version.group() if version else None, tuple(gpus))


def parse_nvidia_smi(fields: str, table: str, device_list: str) -> GpuListing | None:
    """Parses nvidia-smi's answer to a query for `fields`, with its list of MIG devices."""
    names = fields.split(",")
    cells = (line.split(",", len(names) - 1) for line in table.splitlines()[: limits.LIST_ENTRIES])
    rows = [
        dict(zip(names, map(str.strip, row), strict=True))
        for row in cells
        if len(row) == len(names)
    ]
    if not rows:
        return None
    slices = _mig_devices(device_list)
    gpus = [
        Gpu(
            index,
            row["name"],
            row["uuid"],
            parse_version(row.get("compute_cap", "")),
            slices=tuple(slices.get(row["uuid"], ())),
        )
        for index, row in enumerate(rows)
    ]
    version = _VERSION.search(rows[0]["driver_version"])
    return GpuListing(version.group() if version else None, tuple(gpus))


def visible_gpus(gpus: Sequence[Gpu], visible: str | None) -> tuple[Gpu, ...]:
    """Chooses as the driver does: a bad entry ends the list, and a repeated one empties it."""
    chosen = dict.fromkeys(gpus if visible is None else ())
    for entry in () if visible is None else visible.split(",")[: limits.LIST_ENTRIES]:
        gpu = _named_by(entry, gpus)
        if gpu is None:
            break
        if gpu in chosen:
            return ()
        chosen[gpu] = None
    return tuple(replace(gpu, index=index, slices=()) for index, gpu in enumerate(chosen))


def _named_by(entry: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """Finds the device that one entry of CUDA_VISIBLE_DEVICES names, if there is exactly one."""
    entry = entry.strip()
    # The driver takes "1gpu" for 1, as strtoul does.
    if index := re.match(r"\+?[0-9]{1,9}", entry):
        return gpus[int(index.group())] if int(index.group()) < len(gpus) else None
    if entry.startswith("MIG-GPU-"):  # The older form is MIG-GPU-<uuid>/<instance>/<instance>.
        parent = _named_by(entry.removeprefix("MIG-").partition("/")[0], gpus)
        return replace(parent, uuid=entry) if parent else None
    matches = [(g, uuid) for g in gpus for uuid in (g.uuid, *g.slices) if uuid.startswith(entry)]
    if len(matches) != 1 or not entry.startswith(("GPU-", "MIG-")):
        return None
    return replace(matches[0][0], uuid=matches[0][1])


def _mig_devices(text: str) -> dict[str, list[str]]:
    slices: dict[str, list[str]] = {}
    parent = ""
    for uuid in re.findall(r"\(UUID: ([^)\s]+)\)", text)[: limits.LIST_ENTRIES]:
        if uuid.startswith("MIG-"):
            slices.setdefault(parent, []).append(uuid)
        else:
            parent = uuid
    return slices
