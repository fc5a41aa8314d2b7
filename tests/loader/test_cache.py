"""ld.so.cache, as the real ldconfig writes it and as it could have been written."""

import struct
from pathlib import Path

import pytest

HWCAPS = 1 << 62


@pytest.fixture
def lab(root_lab):
    return root_lab


@pytest.fixture
def top(lab):
    return lab.lib("libtop.so", needs=["libx.so.1"])


def write_cache(lab, entries, level_names=()):
    """A new-format cache for libx.so.1. An entry is (path, hwcap, flags, kernel), from the left."""
    own_flags = 0x0303 if lab.glibc.machine == "x86_64" else 0x0A03
    strings_at = 48 + 24 * len(entries)
    strings = bytearray()

    def string(text):
        strings.extend(f"{text}\0".encode())
        return strings_at + len(strings) - len(str(text)) - 1

    table = b""
    for entry in entries:
        path, hwcap, flags, kernel = (*entry, *(None, 0, own_flags, 0)[len(entry) :])
        table += struct.pack("<iIIIQ", flags, string("libx.so.1"), string(path), kernel, hwcap)
    names = b"".join(struct.pack("<I", string(name)) for name in level_names)
    strings.extend(bytes(-len(strings) % 4))
    end = strings_at + len(strings)
    extension = struct.pack("<6I", 0xEAA42174, 1, 1, 0, end + 24, len(names)) + names
    header = struct.pack(
        "<20sIIB3xI12x", b"glibc-ld.so.cache1.1", len(entries), len(strings), 2, end
    )
    lab.file(lab.root / "etc/ld.so.cache", header + table + strings + extension)


@pytest.mark.parametrize("cache_format", ["old", "compat", "new"])
def test_each_format(lab, top, cache_format):
    found = lab.lib("cached/libx.so.1")
    lab.ldconfig(lab / "cached", options=["-c", cache_format])
    assert lab.check(top).chose(found)


def test_entries_of_other_architectures_are_passed_over(lab, top):
    other, own = lab.lib("a/libx.so.1"), lab.lib("b/libx.so.1")
    write_cache(lab, [(other, 0, 0x0003), (other, 0, 0x0503), (own,)])
    assert lab.check(top).chose(own)


def test_digit_runs_compare_as_numbers_and_the_first_entry_wins(lab):
    first = lab.lib("a/libx.so.1")
    lab.lib("b/libx.so.1")
    lab.ldconfig(lab / "a", lab / "b")
    assert lab.check(lab.lib("libtop.so", needs=["libx.so.01"])).chose(first)


def test_subfolders_as_ldconfig_records_them(lab, top):
    for subfolder in ("glibc-hwcaps/x86-64-v2", "glibc-hwcaps/x86-64-v3", "tls", "haswell", "."):
        lab.lib(f"cached/{subfolder}/libx.so.1")
    while True:
        lab.ldconfig(lab / "cached", options=["-c", "new"])
        result = lab.check(top)
        if result.chose(lab / "cached/libx.so.1"):
            break
        Path(result.objects[-1]).unlink()


def test_best_supported_level_wins_whatever_the_order(lab, top):
    names = ["x86-64-v2", "x86-64-v9", "x86-64-v3"]
    paths = [lab.lib(f"{name}/libx.so.1") for name in [*names, "plain"]]
    order = sorted(names)
    entries = [(path, HWCAPS | order.index(name)) for path, name in zip(paths, names, strict=False)]
    write_cache(lab, [*entries, (paths[-1],)], order)
    result = lab.check(top)
    assert result.ok and not result.chose(paths[1])


@pytest.mark.parametrize("bits", [[63], [1], [50], [51], [2], [8], [63, 1], [30]])
def test_legacy_bits_are_honoured_up_to_2_39(lab, top, bits):
    special, plain = lab.lib("special/libx.so.1"), lab.lib("plain/libx.so.1")
    write_cache(lab, [(special, sum(1 << bit for bit in bits)), (plain,)])
    result = lab.check(top)
    assert result.chose(special if bits == [63] and lab.glibc.release < (2, 40) else plain) or (
        result.chose(special) and lab.glibc.release < (2, 40)
    )


def test_cache_gives_one_path_and_a_bad_file_there_is_fatal(lab, top):
    first = lab.lib("a/libx.so.1")
    lab.lib("b/libx.so.1")
    lab.ldconfig(lab / "a", lab / "b")
    default = f"{lab.glibc.system_folder}/libx.so.1"
    lab.lib(lab.on_disk(default))
    lab.file(first, "text" * 40)
    assert lab.check(top).fails_with("invalid ELF header")
    first.unlink()
    assert lab.check(top).chose(default)


def test_keys_are_sonames_and_only_of_names_that_ldconfig_takes(lab, top):
    lab.link("cached/libx.so.1", lab.lib("cached/libx.so.1.2", soname="libx.so.1").name)
    lab.lib("cached/plugin.so")
    lab.ldconfig(lab / "cached")
    others = [lab.lib(f"top-{name}", needs=[name]) for name in ("libx.so.1.2", "plugin.so")]
    assert lab.check(*others, top).verdicts == [True, False, False, True]


@pytest.mark.parametrize("content", [b"", b"not a cache" * 20, b"glibc-ld.so.cache1.1"])
def test_unrecognised_cache_is_ignored(lab, top, content):
    lab.file(lab.root / "etc/ld.so.cache", content)
    default = f"{lab.glibc.system_folder}/libx.so.1"
    lab.lib(lab.on_disk(default))
    assert lab.check(top).chose(default)


def test_entry_for_a_newer_kernel_is_passed_over_up_to_2_35(lab, top):
    future, present = lab.lib("a/libx.so.1"), lab.lib("b/libx.so.1")
    own_flags = 0x0303 if lab.glibc.machine == "x86_64" else 0x0A03
    write_cache(lab, [(future, 0, own_flags, 99 << 16), (present,)])
    assert lab.check(top).chose(present if lab.glibc.release < (2, 36) else future)


def test_levels_in_a_combined_cache_never_match(lab, top):
    # Written here, because ldconfig can crash writing levels in this format.
    special, plain = lab.lib("v2/libx.so.1"), lab.lib("plain/libx.so.1")
    write_cache(lab, [(special, HWCAPS), (plain,)], ["x86-64-v2"])
    cache = lab.root / "etc/ld.so.cache"
    old_table = struct.pack("<12sI", b"ld.so-1.7.0", 0)
    data = bytearray(cache.read_bytes())
    (extension,) = struct.unpack_from("<I", data, 32)
    for at in (32, extension + 16):  # these two offsets count from the start of the file
        struct.pack_into("<I", data, at, struct.unpack_from("<I", data, at)[0] + len(old_table))
    cache.write_bytes(old_table + data)
    assert lab.check(top).chose(plain)
