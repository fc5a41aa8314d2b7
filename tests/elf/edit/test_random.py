"""Random edits to random layouts, each followed by a real run.

TORCHDOCTOR_SEEDS=1000 tries more than the default. A failure names its seed, which repeats it.
"""

import os
import random
import shutil

import pytest

from fixtures.builder import run
from fixtures.editor_subjects import KINDS, LINKERS, Subject, remove_sections, remove_stack_header
from tests.elf.edit.bench import STRIPS, interpreter_of, patch, segments, warns_of_strip
from tests.support import execute
from torchdoctor.core.changes import ElfEdit, SearchPath

FLAGS = (
    "-Wl,-z,now",
    "-Wl,-z,norelro",
    "-Wl,-z,execstack",
    "-Wl,--hash-style=sysv",
    "-Wl,--hash-style=both",
    "-Wl,-z,max-page-size=0x10000",
    "-Wl,-z,max-page-size=0x200000",
    "-s",
)


def random_subject(rng):
    linker = rng.choice([name for name, tool in LINKERS.items() if shutil.which(tool)])
    flags = rng.sample(FLAGS, rng.randrange(3))
    if linker != "gold":
        flags += rng.choice([[], ["-Wl,-z,noseparate-code"], ["-Wl,-z,separate-code"]])
    return Subject(
        kind=rng.choice(KINDS),
        linker=linker,
        names=rng.choice([0, 150]),
        bss=rng.choice([100, 3 << 20]),
        path=rng.choice([None, "/old", "/old" * 30]),
        tag=rng.choice(["rpath", "runpath"]),
        notes=rng.random() < 0.6,
        spare_entries=rng.random() < 0.6,
        flags=tuple(flags),
    )


def random_history(rng, path):
    """What may have been done to the file before it reaches the editor."""
    if rng.random() < 0.2:
        remove_stack_header(path)
    if rng.random() < 0.25 and shutil.which("patchelf"):
        # It refuses some of mold's programs, which then stay as they are.
        execute("patchelf", "--set-rpath", "/patchelf" * rng.randrange(1, 30), path)
    if rng.random() < 0.2:
        remove_sections(path, cut=rng.random() < 0.5)
    if rng.random() < 0.1:
        path.write_bytes(path.read_bytes() + rng.randbytes(rng.randrange(1, 5000)))


def random_edit(rng, build, loader, step):
    entries = ["/none" * rng.choice([1, 5, 40, 900]) for _ in range(rng.randrange(3))]
    entries.append(f"/step{step}")
    entries.insert(rng.randrange(len(entries) + 1), "$ORIGIN/deps")
    needed = [f"lib{'x' * rng.randrange(1, 99)}{step}{n}.so" for n in range(rng.choice([0, 1, 6]))]
    for name in needed:
        shutil.copy(build.folder / "deps/libdep.so", build.folder / "deps" / name)
    interpreter = None
    if loader and rng.random() < 0.5:
        interpreter = rng.choice([loader, str(build.link("l" * rng.randrange(1, 200), loader))])
    path = SearchPath(rng.choice(["rpath", "runpath"]), tuple(entries))
    return ElfEdit(path, tuple(needed), interpreter, rng.random() < 0.4)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TORCHDOCTOR_SEEDS", "8"))))
def test_random_edits_leave_a_file_that_runs(build, load, seed):
    rng = random.Random(seed)
    subject = random_subject(rng)
    path = subject.build(build)
    loader = None if subject.kind == "library" else interpreter_of(path)
    random_history(rng, path)
    if "libdep.so: cannot open" not in load(path).stderr:
        pytest.skip(f"the linker or patchelf made a broken file from {subject}")
    loads = len(segments(path))

    for step in range(3):
        caveats = patch(path, random_edit(rng, build, loader, step))
        load.works(path)
        load.is_honest_about_strip(path, caveats)
        if STRIPS and not warns_of_strip(caveats) and rng.random() < 0.3:
            run(rng.choice(STRIPS), path)
    assert len(segments(path)) <= loads + 1
