"""Which definition a reference gets, and when an unresolved one fails."""

import pytest

from fixtures import mutate
from tests.loader.lab import address_of, opening

WEAK_V = "__attribute__((weak)) int v = 1;"
UNIQUE_V = '__asm__(".data; .globl v; .type v, %gnu_unique_object; v: .long 1; .size v, 4; .text");'


def test_underlinked_library_uses_a_siblings_symbols(lab):
    alone = lab.lib("libunder.so", calls=["f"])
    lab.lib("libsibling.so", defines=["f"])
    top = lab.lib("libtop.so", needs=["libunder.so", "libsibling.so"], rpath="$ORIGIN")
    assert lab.check(alone, top).verdicts == [True, False, True]


def test_program_supplies_symbols_and_comes_first(lab):
    host = lab.host(code="int v = 1;", flags=["-rdynamic"])
    top = lab.lib("libtop.so", code=address_of("v"), needs=["libx.so"], rpath="$ORIGIN")
    lab.lib("libx.so", variables=["v"])
    assert lab.check(top, "where", symbol="v", host=host).where == [str(host)]


def test_global_publishes_dependencies_and_reopening_promotes(lab):
    lab.lib("libdeep.so", defines=["f"])
    owner = lab.lib("libowner.so", needs=["libdeep.so"], rpath="$ORIGIN")
    user = lab.lib("libuser.so", calls=["f"])
    result = lab.check(owner, user, opening(owner, "g"), user)
    assert result.verdicts == [True, True, False, True, True]


def test_first_definition_wins_even_if_weak_and_over_the_objects_own(lab):
    first = lab.lib("libfirst.so", code=WEAK_V)
    top = lab.lib("libtop.so", code="int v = 2; void *address(void) { return &v; }")
    assert lab.check(opening(first, "g"), top, "where", symbol="v").where == [str(first)]


def test_deepbind_puts_the_local_list_first(lab):
    first, own = lab.lib("libfirst.so", variables=["v"]), lab.lib("libown.so", variables=["v"])
    top = lab.lib("libtop.so", needs=["libown.so"], rpath="$ORIGIN", code=address_of("v"))
    result = lab.check(opening(first, "g"), opening(top, "d"), "where", symbol="v")
    assert result.where == [str(own)]


def test_symbolic_binds_to_the_object_itself(lab):
    first = lab.lib("libfirst.so", variables=["v"])
    code = "int v = 2; void *address(void) { return &v; }"
    top = lab.lib("libtop.so", code=code, flags=["-z", "origin"])
    at, flags = mutate.dynamic_entry(top, 30)
    mutate.poke(top, at + 8, bytes([flags | 2]))  # ld's own -Bsymbolic leaves nothing to look up
    assert lab.check(opening(first, "g"), top, "where", symbol="v").where == [str(top)]


def test_unique_symbols_are_shared_between_local_loads(lab):
    first, second = (lab.lib(f"lib{n}.so", code=UNIQUE_V + address_of("v")) for n in "ab")
    assert lab.check(first, second, "where", symbol="v").where == [str(first)]


@pytest.mark.parametrize(("offset", "value"), [(4, 0x02), (4, 0x14)], ids=["local", "file type"])
def test_entry_that_is_not_a_definition_is_passed_over(lab, offset, value):
    provider = lab.lib("libx.so", defines=["f"], flags=["--version-script", only(lab, "f")])
    mutate.poke(provider, mutate.last_symbol(provider) + offset, bytes([value]))
    top = lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN", calls=["f"])
    assert lab.check(top).fails_with("undefined symbol: f")


def only(lab, name):
    return lab.file("only.map", f"{{ global: {name}; local: *; }};")


def test_copy_relocation_skips_the_program(lab):
    provider = lab.lib("libx.so", variables=["v"])
    source = lab.compile("extern int v; int get(void) { return v; }", "-fno-pic")
    host = lab.host(rpath=lab.folder, flags=["-no-pie", source, provider])
    assert lab.check(host=host).ok
    lab.lib("libx.so")
    assert lab.check(host=host).fails_with("undefined symbol: v")


@pytest.mark.parametrize(
    ("defined", "ok"), [("f@@V2", True), ("f@V2", True), ("f", True), ("f@@V1", False)]
)
def test_versioned_reference_takes_that_version_or_an_unversioned_one(lab, defined, ok):
    lab.lib("libx.so", defines=[defined], versions=["V1", "V2"])
    top = lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN", calls=["libx.so:f@V2"])
    assert lab.check(top).ok == ok


def test_versioned_definition_may_come_from_another_object(lab):
    lab.lib("libnamed.so", versions=["V1"])
    lab.lib("libmoved.so", defines=["f@@V1"])
    options = {"rpath": "$ORIGIN", "calls": ["libnamed.so:f@V1"]}
    assert lab.check(lab.lib("libtop.so", needs=["libmoved.so", "libnamed.so"], **options)).ok
    top = lab.lib("libtop.so", needs=["libnamed.so", "libmoved.so"], **options)
    assert lab.check(top).fails_with("with link time reference") == (lab.glibc.release < (2, 28))


@pytest.mark.parametrize(
    ("defined", "ok"), [(["f@V1"], True), (["f@V2"], False), (["f@V2", "f@@V3"], True)]
)
def test_unversioned_reference_takes_the_first_or_the_sole_visible_version(lab, defined, ok):
    lab.lib("libx.so", defines=defined, versions=["V1", "V2", "V3"])
    assert lab.check(lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN", calls=["f"])).ok == ok


def test_unused_and_weak_references_are_harmless(lab):
    top = lab.lib("libtop.so", weak=["maybe"], code='__asm__(".globl unused");', flags=["-uunused"])
    assert b"unused" in top.read_bytes()[:2000]
    assert lab.check(top).ok


def test_library_that_exports_nothing_still_has_its_imports_checked(lab):
    top = lab.lib("libtop.so", calls=["f"], flags=["--version-script", only(lab, "nothing")])
    assert lab.check(top).fails_with("undefined symbol: f")


def test_sysv_hash_table(lab):
    options = {"flags": ["--hash-style=sysv"]}
    lab.lib("libx.so", defines=["f"], **options)
    tops = [
        lab.lib(f"{n}.so", needs=["libx.so"], rpath="$ORIGIN", calls=[n], **options) for n in "fg"
    ]
    assert lab.check(*tops).verdicts == [True, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"reads": ["f"]},
        {"calls": ["f"], "cflags": ["-fno-plt"]},
        {"calls": ["f"], "flags": ["-z", "now"]},
    ],
    ids=["data", "no plt", "z now"],
)
def test_reference_that_fails_even_in_a_lazy_load(lab, options):
    assert lab.check(opening(lab.lib("libtop.so", **options), "l")).fails_with("undefined symbol")


@pytest.mark.parametrize(("value", "ok"), [("0", False), ("", True)])
def test_any_text_in_bind_now_makes_loads_immediate(lab, value, ok):
    top = lab.lib("libtop.so", calls=["f"])
    assert lab.check(opening(top, "l"), env={"LD_BIND_NOW": value}).ok == ok


def test_z_now_is_not_inherited(lab):
    lab.lib("libx.so", calls=["f"])
    top = lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN", flags=["-z", "now"])
    assert lab.check(top, opening(top, "l")).verdicts == [True, False, True]


def test_lazy_call_fails_when_it_is_made_and_a_later_now_does_not_rebind(lab):
    top = lab.lib("libtop.so", calls=["f"])
    result = lab.check(opening(top, "l"), top, "call")
    assert result.ok and result.called == [False] and "symbol lookup error" in result.errors


@pytest.mark.parametrize("through", ["global", "new parent"])
def test_lazy_call_sees_scopes_that_were_added_later(lab, through):
    top, provider = lab.lib("libtop.so", calls=["f"]), lab.lib("libx.so", defines=["f"])
    parent = lab.lib("libparent.so", needs=["libtop.so", "libx.so"], rpath="$ORIGIN")
    later = opening(provider, "g") if through == "global" else parent
    assert lab.check(opening(top, "l"), later, top, "call").called == [True]


def test_tls_descriptor_is_lazy_only_on_old_loaders(lab):
    dialect = "-mtls-dialect=" + ("gnu2" if lab.glibc.machine == "x86_64" else "desc")
    code = "extern __thread int t; int get(void) { return t; }"
    top = lab.lib("libtop.so", code=code, cflags=[dialect])
    assert lab.check(opening(top, "l")).ok == (lab.glibc.release < (2, 28))


def test_vector_call_on_aarch64_is_never_lazy(lab):
    is_arm = lab.glibc.machine == "aarch64"
    attribute = "__attribute__((aarch64_vector_pcs))" if is_arm else ""
    top = lab.lib("libtop.so", code=f"{attribute} void f(void); void g(void) {{ f(); }}")
    assert lab.check(opening(top, "l")).ok != is_arm
