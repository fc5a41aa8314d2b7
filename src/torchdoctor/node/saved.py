"""A node as `torchdoctor node` describes it, so that checks can be run far from it."""

import os
from dataclasses import dataclass

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.node.cpu import Cpu
from torchdoctor.node.documents import Record, read_document, unusable
from torchdoctor.node.facts import Node
from torchdoctor.node.gpus import GpuFacts, gpu_facts_from_json

_PAGE_SIZES = [1 << bits for bits in range(12, 21)]


@dataclass(frozen=True)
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
    values = facts.record("gpu").values
    try:
        return gpu_facts_from_json(values, "node.gpu")
    except TorchDoctorError as error:
        raise unusable(facts.file, error.message) from error


def _node(facts: Record) -> Node:
    facts.required("cpu_flags", list)
    page_size, limit = facts.required("page_size", int), facts.optional("address_space_limit", int)
    if page_size not in _PAGE_SIZES:
        raise facts.bad("page_size", "must be a power of two, such as 4096")
    if limit is not None and not 0 < limit < 1 << 64:
        raise facts.bad("address_space_limit", "must be a number of bytes, or null")
    name, kernel = facts.required("name", str), facts.required("kernel", str)
    if len(kernel) > 64:
        raise facts.bad("kernel", "is longer than a kernel's release can be")
    return Node(name, kernel, recorded_cpu(facts), page_size, limit, os.getuid(), os.getgid())
