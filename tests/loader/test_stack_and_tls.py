"""Two things that are fixed when a process starts: a stack's rights and the static TLS area."""

import pytest

from fixtures import mutate

EXECSTACK = ["-z", "execstack"]
NO_ROOM = "cannot allocate memory in static TLS block"


def refuses(lab):
    return lab.glibc.release >= (2, 41)


def tls(lab, name, size, model="initial-exec", alignment=16, cflags=()):
    code = (
        f'__thread char {name}[{size}] __attribute__((tls_model("{model}"), aligned({alignment})));'
        f"char *get_{name}(void) {{ return {name}; }}"
    )
    return lab.lib(f"lib{name}.so", code=code, cflags=cflags)


def test_dlopen_cannot_make_the_stack_executable_from_2_41(lab):
    result = lab.check(lab.lib("libx.so", flags=EXECSTACK))
    assert result.fails_with("cannot enable executable stack") == refuses(lab)


def test_absent_stack_header_asks_for_one_on_x86_only(lab):
    top = mutate.drop_segment(lab.lib("libx.so"), mutate.PT_GNU_STACK)
    assert lab.check(top).ok != (refuses(lab) and lab.glibc.machine == "x86_64")


def test_stack_that_was_executable_at_start_up_is_enough(lab):
    top, early = (lab.lib(name, flags=EXECSTACK) for name in ("libx.so", "libearly.so"))
    assert lab.check(top, env={"LD_PRELOAD": early}).ok
    assert lab.check(top, host=lab.host(flags=EXECSTACK)).ok


@pytest.mark.parametrize("value", [0, 1, 2])
def test_execstack_tunable(lab, value):
    top, env = (
        lab.lib("libx.so", flags=EXECSTACK),
        {"GLIBC_TUNABLES": f"glibc.rtld.execstack={value}"},
    )
    assert lab.check(top, env=env).ok == (value == 2 or not refuses(lab))
    host = lab.host(needs=["libx.so"], rpath=lab.folder)
    assert lab.check(env=env, host=host).ok == (value != 0 or not refuses(lab))


@pytest.mark.parametrize(("sizes", "ok"), [([1600], True), ([1800], False), ([1000, 1000], False)])
def test_dlopened_objects_share_the_surplus(lab, sizes, ok):
    result = lab.check(*(tls(lab, f"t{n}", size) for n, size in enumerate(sizes)))
    assert result.ok if ok else result.fails_with(NO_ROOM)


def test_dynamic_model_has_no_limit(lab):
    assert lab.check(tls(lab, "big", 100000, "global-dynamic")).ok


def test_initial_exec_reference_needs_the_whole_block_of_the_definer(lab):
    lab.lib("libx.so", code="__thread int small; __thread char big[5000];")
    code = 'extern __thread int small __attribute__((tls_model("initial-exec")));'
    code += "int get(void) { return small; }"
    top = lab.lib("libtop.so", needs=["libx.so"], rpath="$ORIGIN", code=code)
    assert lab.check(top).fails_with(NO_ROOM)


def test_alignment_above_the_areas_fails(lab):
    assert lab.check(tls(lab, "wide", 8, alignment=256)).fails_with(NO_ROOM)


def test_failed_load_gives_its_static_tls_back(lab):
    code = '__thread char t[1200] __attribute__((tls_model("initial-exec"))); char *g() {return t;}'
    lab.lib("libholder.so", code=code)
    broken = lab.lib("libbroken.so", needs=["libholder.so"], rpath="$ORIGIN", calls=["gone"])
    assert lab.check(broken, tls(lab, "next", 1200)).verdicts == [True, False, True]


def test_preloading_or_the_tunable_cures_it(lab):
    big = tls(lab, "big", 5000)
    assert lab.check(big, env={"LD_PRELOAD": big}).ok
    env = {"GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=8192"}
    assert lab.check(big, env=env).ok == (lab.glibc.release >= (2, 28))


def test_descriptors_take_static_space_when_they_fit(lab):
    dialect = "-mtls-dialect=" + ("gnu2" if lab.glibc.machine == "x86_64" else "desc")
    optional = tls(lab, "optional", 480, "global-dynamic", cflags=[dialect])
    required = tls(lab, "required", 1400)
    assert lab.check(required, optional).ok
    assert lab.check(optional, required).fails_with(NO_ROOM)
