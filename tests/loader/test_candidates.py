"""Bad files on the search path, each with a good copy further along."""

import os
import struct

import pytest

from fixtures import mutate
from fixtures.mutate import PT_DYNAMIC, PT_LOAD, cut, poke

BIG_DATA = "char big[200000] = {1}; char zeroed[64];"


@pytest.fixture
def good(lab):
    return lab.lib("good/libx.so")


@pytest.fixture
def top(lab, good):
    return lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN/bad:$ORIGIN/good")


@pytest.fixture
def bad(lab):
    return lab.lib("bad/libx.so")


def note(note_type, *words, alignment=4, section=".note.test"):
    body = ", ".join(map(str, [4, 4 * len(words), note_type, 0x554E47, *words]))
    return f'__asm__(".section {section},\\"a\\",%note; .balign {alignment}; .long {body}; .text");'


def test_dangling_link_is_skipped(lab, top, good):
    lab.link("bad/libx.so", "nowhere")
    assert lab.check(top).chose(good)


def test_symlink_loop_abandons_its_list_only(lab, top):
    lab.link("bad/libx.so", "libx.so")
    assert not lab.check(top).ok
    other = lab.lib("other/libx.so")
    assert lab.check(top, env={"LD_LIBRARY_PATH": lab / "other"}).chose(other)


def test_symlink_loop_in_a_subfolder_is_skipped(lab, top, good):
    for subfolder in ("tls", "glibc-hwcaps/x86-64-v2"):
        lab.link(f"bad/{subfolder}/libx.so", "libx.so")
    assert lab.check(top).chose(good)


def test_absolute_entry_that_is_a_file_is_skipped(lab, top, good):
    lab.file("bad")
    assert lab.check(top).chose(good)


def test_relative_entry_that_is_a_file_abandons_the_list_before_2_39(lab, good):
    lab.file("plain")
    top = lab.lib("libtop.so", needs=["libx.so"], rpath="plain:good")
    assert lab.check(top).ok == (lab.glibc.release >= (2, 39))


def test_folder_with_the_name_is_fatal(lab, top):
    lab.file("bad/libx.so/inside")
    assert lab.check(top).fails_with("cannot read file data")


@pytest.mark.parametrize("size", [0, 63])
def test_short_file_is_fatal(lab, top, bad, size):
    cut(bad, size)
    assert lab.check(top).fails_with("file too short")


def test_text_is_fatal(lab, top):
    lab.file("bad/libx.so", "/* GNU ld script */ GROUP ( libx.so.1 )" * 3)
    assert lab.check(top).fails_with("invalid ELF header")


def test_other_class_is_skipped_and_named_if_nothing_is_found(lab, top, good, bad):
    poke(bad, 4, b"\1")
    assert lab.check(top).chose(good)
    good.unlink()
    assert lab.check(top).fails_with("wrong ELF class")


@pytest.mark.parametrize(
    ("offset", "value", "error"),
    [
        (5, b"\2", "data encoding"),
        (6, b"\2", "version ident"),
        (7, b"\x09", "OS ABI"),
        (8, b"\1", "ABI version"),
        (12, b"\1", "padding"),
        (16, b"\1", "only ET_DYN and ET_EXEC"),
        (16, b"\2", "cannot dynamically load executable"),
        (20, b"\2", "version does not match"),
        (54, b"\x40", "phentsize"),
    ],
)
def test_bad_header_field_is_fatal(lab, top, bad, offset, value, error):
    poke(bad, offset, value)
    assert lab.check(top).fails_with(error)


def test_highest_gnu_abi_version(lab, top, bad):
    verdicts = [lab.check(top).ok for n in range(6) if poke(bad, 7, bytes([3, n]))]
    assert verdicts[:3] == [True] * 3 and verdicts[4:] == [False] * 2


def test_other_machine_is_skipped_without_trace(lab, top, good, bad):
    poke(bad, 18, b"\x15")
    assert lab.check(top).chose(good)
    good.unlink()
    assert lab.check(top).fails_with("No such file")


@pytest.mark.parametrize(("offset", "value"), [(5, b"\2"), (7, b"\x09"), (12, b"\1"), (20, b"\2")])
def test_bad_header_of_another_machine(lab, top, bad, offset, value):
    poke(poke(bad, 18, b"\x15"), offset, value)
    result = lab.check(top)
    assert str(bad) not in result.objects


def test_cut_program_headers_are_fatal(lab, top, bad):
    cut(bad, 100)
    assert lab.check(top).fails_with("cannot read file data")


def test_abi_tag_for_a_newer_kernel_is_skipped_up_to_2_35(lab, top, good):
    tagged = lab.lib("bad/libx.so", code=note(1, 0, 99, 0, 0))
    assert lab.check(top).chose(good if lab.glibc.release < (2, 36) else tagged)


def test_offset_and_address_must_agree_within_a_page(lab, top, bad):
    at, fields = list(mutate.segments(bad, PT_LOAD))[-1]
    poke(bad, at + 8, struct.pack("<Q", fields[2] - 8))
    assert lab.check(top).fails_with("aligned")


def test_p_align_is_checked_before_2_35(lab, top):
    bad = lab.lib("bad/libx.so", flags=["-z", "max-page-size=4096"])
    at, fields = list(mutate.segments(bad, PT_LOAD))[-1]
    assert fields[2] != fields[3]
    poke(bad, at + 48, struct.pack("<Q", 1 << 21))
    assert lab.check(top).ok == (lab.glibc.release >= (2, 35))


def test_no_dynamic_section_is_fatal(lab, top, bad):
    mutate.drop_segment(bad, PT_DYNAMIC)
    assert lab.check(top).fails_with("no dynamic section")


def test_pie_program_is_fatal_except_on_the_oldest(lab, top):
    lab.host("bad/libx.so")
    assert lab.check(top).ok == (lab.glibc.release < (2, 28))


def test_noopen_is_fatal_below_a_dlopen_and_fine_at_start_up(lab, top):
    lab.lib("bad/libx.so", flags=["-z", "nodlopen"])
    assert lab.check(top).fails_with("cannot be dlopen()ed")
    assert lab.check(top, host=lab.host(needs=["libx.so"], rpath=lab / "bad")).ok


def test_file_cut_by_whole_pages_dies(lab, top):
    bad = lab.lib("bad/libx.so", code=BIG_DATA)
    cut(bad, os.path.getsize(bad) - 100000)
    result = lab.check(top)
    assert result.fails_with("exit status -7") or result.fails_with("past end of file")


def test_file_cut_inside_its_last_page_loads_unless_the_size_is_checked(lab, top):
    bad = lab.lib("bad/libx.so", code=BIG_DATA)
    _, (_, _, offset, _, _, size, _, _) = list(mutate.segments(bad, PT_LOAD))[-1]
    cut(bad, offset + size - 4)
    result = lab.check(top)
    assert result.chose(bad) or result.fails_with("past end of file")
    assert len(result.loads[1].faults) == 1


def test_section_headers_and_the_execute_bit_are_not_needed(lab, top, bad):
    cut(bad, struct.unpack_from("<Q", bad.read_bytes(), 40)[0]).chmod(0o644)
    assert lab.check(top).chose(bad)


def test_isa_level_above_the_cpus_is_fatal_from_2_33(lab, top):
    is_checked = lab.glibc.machine == "x86_64" and lab.glibc.release >= (2, 33)
    bad = lab.lib("bad/libx.so", flags=["-z", "x86-64-baseline"])
    property_header = struct.pack("<II", 0xC0008002, 4)
    assert lab.check(top).chose(bad)
    if lab.glibc.machine == "x86_64":
        poke(bad, bad.read_bytes().index(property_header) + 8, b"\x10")  # a level past v4
    assert lab.check(top).fails_with("ISA level") == is_checked
