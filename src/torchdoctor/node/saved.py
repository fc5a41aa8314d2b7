"""A node as `torchdoctor node` describes it, so that checks can be run far from it."""

import os
from typing import cast, get_args

from torchdoctor.core import limits
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen
from torchdoctor.core.versions import Version, dotted, parse_version
from torchdoctor.node.cpu import Cpu
from torchdoctor.node.documents import Json, Record, read_document
from torchdoctor.node.facts import Node
from torchdoctor.node.gpus import DriverFile, Gpu, GpuFacts, Source

_PAGE_SIZES = [1 << bits for bits in range(12, 21)]


@frozen
class SavedNode:
    node: Node
    gpus: GpuFacts
    loader: str | None = None  # the one that its shell's programs use
    glibc: str | None = None
    libraries: frozenset[str] = frozenset()  # the names in that loader's cache and default folders


def read_saved_node(path: str) -> SavedNode:
    document = read_document(path)
    if document.values.get("kind") != "node":
        raise TorchDoctorError(
            f"cannot use {path}: it is a report, not a node file",
            "Save one on the node: srun --gpus=1 torchdoctor node --format json > node.json",
        )
    facts = document.record("node")
    facts.required("libraries", list)
    facts.required("gpu", dict)
    return SavedNode(
        _node(facts),
        recorded_gpus(facts),
        facts.optional("loader", str),
        facts.optional("glibc", str),
        frozenset(facts.texts("libraries")),
    )


def recorded_cpu(facts: Record) -> Cpu:
    flags = frozenset(facts.texts("cpu_flags"))
    return Cpu(facts.required("machine", str), facts.text("cpu_vendor"), facts.text("cpu"), flags)


def recorded_gpus(facts: Record) -> GpuFacts:
    gpu = facts.record("gpu")
    source = gpu.text("source") or "none"
    if source not in get_args(Source):
        raise gpu.bad("source", f"must be one of {', '.join(get_args(Source))}")
    files = gpu.records("files")
    return GpuFacts(
        source=cast(Source, source),
        library=gpu.optional("library", str),
        version=gpu.optional("version", str),
        cuda=_version(gpu, "cuda"),
        kernel_module=gpu.optional("kernel_module", str),
        stub=gpu.flag("stub"),
        error=gpu.optional("error", int),
        crash=gpu.optional("crash", str),
        timed_out=gpu.flag("timed_out"),
        unasked=gpu.optional("unasked", str),
        visible=gpu.optional("visible", str),
        devices=_cards(gpu, "devices"),
        installed=_cards(gpu, "installed"),
        files=tuple(DriverFile(f.required("name", str), f.required("path", str)) for f in files),
    )


def _cards(gpu: Record, key: str) -> tuple[Gpu, ...]:
    cards = gpu.records(key)
    if len(cards) > limits.LIST_ENTRIES:
        raise gpu.bad(key, "lists more GPUs than a node can have")
    return tuple(
        Gpu(
            card.required("index", int),
            card.required("name", str),
            card.text("uuid"),
            _version(card, "capability"),
            card.flag("prohibited"),
            tuple(card.texts("slices")),
        )
        for card in cards
    )


def _version(holder: Record, key: str) -> Version | None:
    value = holder.values.get(key)
    version = parse_version(value) if isinstance(value, str) else None
    if value is not None and version is None:
        raise holder.bad(key, 'must be a version such as "8.0"')
    return version


def _node(facts: Record) -> Node:
    facts.required("cpu_flags", list)
    page_size, limit = facts.required("page_size", int), facts.optional("address_space_limit", int)
    if page_size not in _PAGE_SIZES:
        raise facts.bad("page_size", "must be a power of two, such as 4096")
    if limit is not None and limit <= 0:
        raise facts.bad("address_space_limit", "must be a number of bytes, or null")
    name, kernel = facts.required("name", str), facts.required("kernel", str)
    if len(kernel) > 64:
        raise facts.bad("kernel", "is longer than a kernel's release can be")
    return Node(name, kernel, recorded_cpu(facts), page_size, limit, os.getuid(), os.getgid())


def gpu_facts_to_json(facts: GpuFacts) -> Json:
    return {
        **vars(facts),
        "cuda": facts.cuda and dotted(facts.cuda),
        "devices": list(map(_gpu_to_json, facts.devices)),
        "installed": list(map(_gpu_to_json, facts.installed)),
        "files": [{"name": file.name, "path": file.path} for file in facts.files],
    }


def gpu_facts_from_json(value: object) -> GpuFacts:
    return recorded_gpus(Record({"gpu": value}, "the report"))


def _gpu_to_json(gpu: Gpu) -> Json:
    capability = gpu.capability and dotted(gpu.capability)
    return {**vars(gpu), "capability": capability, "slices": list(gpu.slices)}
