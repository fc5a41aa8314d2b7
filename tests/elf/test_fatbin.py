import contextlib
import random

import pytest

from fixtures import gpu
from torchdoctor.elf.fatbin import read_containers
from torchdoctor.elf.image import ElfError, ElfImage


def read(data):
    image = ElfImage(lambda offset, length: data[offset : offset + length], len(data))
    return {" ".join(sorted(map(str, key))): n for key, n in read_containers(image).items()}


def library(build, section):
    return build.lib("liba.so", code=gpu.section_source(section)).read_bytes()


def test_containers_are_kept_apart_across_padding(build):
    section = gpu.fatbin("sm_80 compute_80/8.5", "sm_90a") + bytes(24) + gpu.fatbin("sm_90a", "")
    assert read(library(build, section + bytes(8))) == {"compute_80 sm_80": 1, "sm_90a": 2}
    assert read(build.lib("libb.so").read_bytes()) == {}


def test_an_entry_of_no_size_is_refused(build):
    section = bytearray(gpu.fatbin("sm_80"))
    section[20:32] = bytes(12)
    with pytest.raises(ElfError, match="damaged"):
        read(library(build, section))


def test_damage_raises_only_elf_errors(build):
    section = gpu.fatbin("sm_80 sm_90", "sm_100f")
    whole, chance, survived = library(build, section), random.Random(1), 0
    start = whole.index(section)
    places = [*range(40, 64), *range(start, start + len(section)), *range(-900, 0)]
    for _ in range(400):
        data = bytearray(whole)
        for place in chance.sample(places, 4):
            data[place] = chance.choice([0, 1, 0x7F, 0xFF])
        with contextlib.suppress(ElfError):
            survived += bool(read(bytes(data)))
    assert 0 < survived < 400
