"""Runs a trial load under the watcher, and records how far it got."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchdoctor.core.values import frozen
from torchdoctor.evidence.children import Ending, own_python, run_child, script

PACKAGE = "torchdoctor.evidence.probe"
_LOADER_LOG = re.compile(r"^ *\d+:\t(.*)\n?", re.M)


@frozen
class Trial:
    host: str  # in words
    again: str = ""  # a command that does much the same
    untried: str | None = None  # why nothing was learnt
    is_stand_in: bool = False  # our own Python took the place of the real host
    timed_out: bool = False
    loaded: bool = False
    loading: str | None = None  # what it last began to load
    value: float | None = None  # of the tensor
    unable: str | None = None  # why no tensor was tried
    error: str | None = None
    status: int | None = None  # of a process that ended before it had finished
    culprit: str | None = None  # the file that a signal came from
    is_culprit_sure: bool = False
    output: str = ""

    @property
    def failed(self) -> bool:
        return self.error is not None or self.status is not None


def watching(argv: Sequence[str], added: Mapping[str, str]) -> list[str]:
    return own_python(script(PACKAGE, "watcher.py"), json.dumps(added), *argv)


def watched(
    trial: Trial,
    argv: Sequence[str],
    env: Mapping[str, str],
    added: dict[str, str],
    deadline: float,
) -> Trial:
    # Nothing is to be written: no bytecode by a child's child, and no cache of compiled PTX.
    added = added | {"PYTHONDONTWRITEBYTECODE": "1", "CUDA_CACHE_DISABLE": "1"}
    return read_ending(trial, run_child(watching(argv, added), env, deadline), has_script=True)


def read_ending(trial: Trial, ending: Ending, has_script: bool) -> Trial:
    said = ending.said
    for key in [key for key in said if key.endswith("_hex")]:
        said[key.removesuffix("_hex")] = os.fsdecode(bytes.fromhex(said[key]))
    trial = replace(
        trial,
        loaded=said.get("loaded", False),
        loading=said.get("loading", trial.loading),
        value=said.get("value"),
        unable=said.get("unable"),
        error=said.get("error"),
        output=_LOADER_LOG.sub("", ending.stderr).strip(),
    )
    if said.get("finished"):
        return trial
    if ending.status is None:
        return replace(trial, timed_out=True)
    status = said.get("status")
    if status is None or (has_script and status >= 0 and not said.get("started")):
        last_words = trial.output.splitlines()[-1:]
        return replace(trial, untried=": ".join([f"{trial.host} did not start", *last_words]))
    source = said.get(f"signal {-status}", {})
    return replace(
        trial,
        status=status,
        culprit=source.get("file") or (_last_begun(ending.stderr) if status < 0 else None),
        is_culprit_sure=source.get("is_exact", False),
    )


def _last_begun(log: str) -> str | None:
    """The library that the loader was mapping or starting, where it was told to log that."""
    pattern = r"calling init: (.+)|file=(.+) \[\d+\];  generating link map"
    matches = filter(None, (re.fullmatch(pattern, line) for line in _LOADER_LOG.findall(log)))
    return next((match[1] or match[2] for match in reversed(list(matches))), None)
