"""Notices an --add-path that stops one level short of the libraries."""

from collections.abc import Iterable, Iterator
from itertools import product

from torchdoctor.checks.examine import Diagnosis
from torchdoctor.checks.survey import Survey
from torchdoctor.core.findings import Remedy
from torchdoctor.core.text import command, listing


def near_misses(
    survey: Survey, diagnoses: Iterable[Diagnosis], folders: Iterable[str]
) -> Iterator[Remedy]:
    missing = sorted({name for d in diagnoses for error in d.errors for name in error.wanted})
    view = survey.world.view
    for folder, below in product(folders, ("lib", "lib64")):
        better = f"{folder}/{below}"
        found = [n for n in missing if view.is_file(f"{better}/{n}")]
        if names := [name for name in found if not view.find(f"{folder}/{name}")]:
            words = (*survey.paths, *survey.inquiry.options, "--add-path", better)
            text = f"look for {listing(names)} in {better}, not in {folder}"
            yield Remedy(text, command("torchdoctor", "fix", *words), is_additional=True)
