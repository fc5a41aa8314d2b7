"""A name is found through the file's hash table, or not at all."""

import struct
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures import mutate
from torchdoctor.elf.gnu_hash import gnu_hash

DT_GNU_HASH = 0x6FFFFEF5


def user_of(lab, names):
    return lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN", calls=names)


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary(max_size=40), st.sampled_from([1, 20, 200]))
def test_hash_is_the_loaders(piece, repeats):
    name = piece * repeats
    assert gnu_hash(name) == reduce(lambda code, byte: (code * 33 + byte) % 2**32, name, 5381)


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_long_names(lab, style):
    names = ["brief", "x" * 600, "y" * 5000]
    lab.lib("libx.so", defines=names, flags=[f"--hash-style={style}"])
    assert lab.check(user_of(lab, names)).ok


def test_name_with_the_same_hash_is_another_name(lab):
    assert gnu_hash(b"f_az") == gnu_hash(b"f_bY")
    lab.lib("libx.so", defines=["f_az"])
    assert lab.check(user_of(lab, ["f_bY"])).fails_with("f_bY")


def test_chain_of_any_length_is_followed(lab):
    pairs = [f"{n:07b}".replace("0", "az").replace("1", "bY") for n in range(128)]
    lab.lib("libx.so", defines=pairs[1:])
    assert lab.check(user_of(lab, pairs[1:])).ok
    assert lab.check(user_of(lab, pairs[:1])).fails_with(pairs[0])


def test_symbol_renamed_in_place_is_not_found(lab):
    mutate.rename_string(lab.lib("libx.so", defines=["old_name"]), "old_name", "new_name")
    assert lab.check(user_of(lab, ["new_name"])).fails_with("new_name")


def test_symbol_that_the_filter_omits_is_not_found(lab):
    library = lab.lib("libx.so", defines=["wanted"])
    _, table = mutate.dynamic_entry(library, DT_GNU_HASH)
    (words,) = struct.unpack_from("<I", library.read_bytes(), table + 8)
    mutate.poke(library, table + 16, bytes(8 * words))
    assert lab.check(user_of(lab, ["wanted"])).fails_with("wanted")
