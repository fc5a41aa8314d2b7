"""Which system and which job this is. No check depends on it, but a help desk asks."""

import re
from collections.abc import Mapping

from torchdoctor.core.filesystem import FileView

# Not the account, which is often named after a person.
_JOB = {
    "id": "SLURM_JOB_ID",
    "array_task": "SLURM_ARRAY_TASK_ID",
    "cluster": "SLURM_CLUSTER_NAME",
    "partition": "SLURM_JOB_PARTITION",
    "nodes": "SLURM_JOB_NODELIST",
    "gpus_on_node": "SLURM_GPUS_ON_NODE",
}


def operating_system(view: FileView) -> str | None:
    release = view.text("/etc/os-release") or view.text("/usr/lib/os-release") or ""
    match = re.search(r"(?m)^PRETTY_NAME=(.{1,200})", release)
    return match[1].strip().strip("\"'") if match else None


def slurm_job(env: Mapping[str, str]) -> dict[str, str | None] | None:
    job = {key: env.get(variable) or None for key, variable in _JOB.items()}
    return job if job["id"] else None
