"""Repairs in conda environments keep conda-meta true. The real conda is the judge."""

import errno
import hashlib
import json
import os
import shutil
import tarfile

import pytest

from tests.store import faults
from tests.store.cases import Case, apply, loads, rpath, visible, wheel_install
from tests.support import bed, execute, snapshot
from torchdoctor.core.changes import Link, MoveAside
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.features.undo.run import undo

SITE = "lib/python3.11/site-packages"


def row_of(top, path, key="sha256_in_prefix"):
    data, kind = path.read_bytes(), "softlink" if path.is_symlink() else "hardlink"
    digest = {key: hashlib.sha256(data).hexdigest(), "size_in_bytes": len(data)}
    return {"_path": str(path.relative_to(top)), "path_type": kind, **digest}


def write_listing(prefix, name, paths):
    rows = [row_of(prefix, path) for path in paths]
    document = {
        "files": [row["_path"] for row in rows],
        "name": name,
        "paths_data": {"paths": rows, "paths_version": 1},
    }
    (prefix / "conda-meta").mkdir(exist_ok=True)
    (prefix / f"conda-meta/{name}-1-0.json").write_text(json.dumps(document, indent=4))


def assert_true(prefix):
    """Holds the listings to the files, and the files to the listings."""
    listed = set()
    for listing in prefix.glob("conda-meta/*.json"):
        document = json.loads(listing.read_text())
        assert document["files"] == [row["_path"] for row in document["paths_data"]["paths"]]
        for row in document["paths_data"]["paths"]:
            assert row.items() <= row_of(prefix, prefix / row["_path"]).items()
        listed.update(document["files"])
    names = (name for name in visible(prefix) if not (prefix / name).is_dir())
    assert listed == {str(name) for name in names if name.parts[0] != "conda-meta"}


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "env"


@pytest.fixture
def case(build, prefix):
    """An edit, a link and a move in a conda package, and an edit behind its link to another."""
    wheel = wheel_install(build, f"env/{SITE}")
    link = build.link(wheel.roots[0] / "lib/libc10.so", "../../../../libc10.so")
    real = build.lib(prefix / "lib/libc10.so")
    write_listing(prefix, "pytorch", [p for p in (prefix / SITE).rglob("*") if not p.is_dir()])
    write_listing(prefix, "libtorch", [real])
    assert link.samefile(real)
    return Case([*wheel.roots, real.parent], [*wheel.changes, rpath(real, "/x")])


@pytest.mark.parametrize("path", ["", f"{SITE}/torch", "lib/libc10.so"])
def test_listings_stay_true_and_come_back_byte_for_byte(build, prefix, case, path):
    cache = shutil.copytree(prefix, build.folder / "cache", True, copy_function=os.link)
    before = snapshot(prefix)
    assert case.apply().caveats == ()
    assert_true(prefix)
    assert loads(build, case.changes[0].path) and snapshot(cache) == before
    undo([str(prefix / path)])
    assert snapshot(prefix) == before
    assert (prefix / "lib/libc10.so").samefile(cache / "lib/libc10.so")


def test_runs_that_changed_one_listing_are_undone_together(prefix, case):
    before = snapshot(prefix)
    for change in reversed(case.changes):
        apply([os.path.dirname(change.path)], [change])
        assert_true(prefix)
    undo([str(prefix / "lib/libc10.so")])
    assert snapshot(prefix) == before


def test_a_kill_at_any_write_leaves_true_listings_once_it_is_settled(build, prefix, case):
    before, saved = snapshot(prefix), shutil.copytree(prefix, build.folder / "saved", True)
    for step in range(0, len(faults.writes_of(case.apply)), 3):
        shutil.rmtree(prefix), shutil.copytree(saved, prefix, True)
        assert faults.with_fault(case.apply, step, "kill").killed
        apply(case.roots[:1], [])
        assert_true(prefix)
        undo([str(prefix)])
        assert snapshot(prefix) == before, step


def test_a_listing_that_conda_wrote_anew_is_corrected_and_not_replaced(prefix, case):
    case.apply()
    listing = prefix / "conda-meta/pytorch-1-0.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"requested_spec": "pytorch"}))
    undo([str(prefix)])
    assert_true(prefix)
    assert "requested_spec" in listing.read_text() and not (prefix / ".torchdoctor").exists()


def test_what_pip_installed_is_none_of_condas_business(build, prefix):
    case = wheel_install(build, f"env/{SITE}")
    write_listing(prefix, "python", [build.file(prefix / SITE / "README.txt")])
    before = snapshot(prefix / "conda-meta")
    case.apply()
    assert snapshot(prefix / "conda-meta") == before and (prefix / SITE / ".torchdoctor").exists()


def test_listings_out_of_reach_are_mentioned(build, prefix, case):
    (prefix / "conda-meta").symlink_to((prefix / "conda-meta").rename(build.folder / "meta"))
    before = snapshot(build.folder / "meta")
    assert "cannot be updated" in case.apply().caveats[0]
    assert snapshot(build.folder / "meta") == before


@pytest.mark.parametrize("text", ["{", "[]", '{"files": [7]}', '{"files": [], "paths_data": 7}'])
def test_a_damaged_listing_is_left_as_it_is(build, prefix, case, text):
    damaged = build.file(prefix / "conda-meta/other-1-0.json", text)
    case.apply()
    assert damaged.read_text() == text


def test_a_link_into_the_cache_of_a_base_environment_is_not_followed(shell, build, prefix):
    cached = build.lib(prefix / "pkgs/a-1-0/lib/liba.so", needs=["libb.so"])
    link, before = build.link(prefix / "lib/liba.so", cached), cached.read_bytes()
    write_listing(prefix, "a", [link])
    shell.fix(link, add_path=[build.lib("libb.so").parent])
    assert shell.load_error(link) == "" and cached.read_bytes() == before
    shutil.rmtree(prefix / "pkgs")
    assert_true(prefix)


def conda(home, *words, program="conda"):
    path = bed("conda") / "bin/conda" if program == "conda" else shutil.which(program)
    env = {"HOME": home, "CONDA_PKGS_DIRS": home / "pkgs", "MAMBA_ROOT_PREFIX": home}
    result = execute(path, *words, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def complaints(home, prefix):
    """Lists the files that `conda doctor` finds altered or missing."""
    output = conda(home, "doctor", "-v", "-p", prefix, "altered-files", "missing-files")
    assert "altered files" in output.lower() and "missing files" in output.lower()
    return {line.strip() for line in output.splitlines() if line.startswith("  ")}


@pytest.mark.real
@pytest.mark.parametrize("program", ["conda", "micromamba"])
def test_a_package_that_conda_installed(build, tmp_path, prefix, program):
    top, home = tmp_path / "package", build.file("home/.condarc").parent
    files = [build.lib(top / f"lib/lib{name}.so") for name in ("a", "b-0952", "old")]
    rows = [row_of(top, path, "sha256") for path in files]
    build.file(top / "info/paths.json", json.dumps({"paths": rows, "paths_version": 1}))
    index = {"name": "demo", "version": "1", "build": "0", "build_number": 0, "depends": []}
    build.file(top / "info/index.json", json.dumps(index | {"subdir": "linux-64"}))
    archive = build.file("channel/linux-64/demo-1-0.tar.bz2")
    with tarfile.open(archive, "w:bz2") as tar:
        tar.add(top / "info", "info"), tar.add(top / "lib", "lib")
    explicit = build.file("explicit.txt", f"@EXPLICIT\n{archive.as_uri()}\n")
    conda(home, "create", "-y", "-p", prefix, "--file", explicit, program=program)
    lib, before, cached = prefix / "lib", snapshot(prefix), snapshot(home / "pkgs")
    assert (lib / "liba.so").stat().st_nlink == 2
    link, move = Link(f"{lib}/libb.so", "libb-0952.so"), MoveAside(f"{lib}/libold.so")
    repair = Case([lib], [rpath(lib / "liba.so", "/x"), link, move])

    repair.apply()
    assert snapshot(home / "pkgs") == cached and complaints(home, prefix) == set()
    undo([str(prefix)])
    assert snapshot(prefix) == before
    repair.apply()
    conda(home, "remove", "-y", "--force", "--offline", "-p", prefix, "demo", program=program)
    assert not list(lib.glob("*"))
    undo([str(prefix)], forget=True)
    assert not (prefix / ".torchdoctor").exists()


@pytest.mark.real
@pytest.mark.parametrize("named", [f"{SITE}/torch/lib/libtorch_cpu.so", f"{SITE}/torch"])
def test_condas_own_torch_is_repaired_behind_its_link_and_can_move(shell, build, prefix, named):
    assert execute("cp", "-al", bed("torch-2.8"), prefix).returncode == 0
    home, folder = build.file("home/.condarc").parent, prefix / "opt/sleef"
    folder.mkdir(parents=True)
    for library in prefix.glob("lib/libsleef.so*"):
        library.rename(folder / library.name)

    def import_error(root):
        return shell.run(root / "bin/python", "-B", "-c", "import torch").stderr

    assert "libsleef" in import_error(prefix)
    known, listings = complaints(home, prefix), snapshot(prefix / "conda-meta")
    assert shell.fix(prefix / named, add_path=[folder])["ok"]
    assert (prefix / SITE / "torch/lib/libtorch_cpu.so").is_symlink()
    moved = prefix.rename(build.folder / "moved")
    assert import_error(moved) == "" and complaints(home, moved) == known
    assert snapshot(moved / "conda-meta") != listings
    assert shell.cli("undo", moved / SITE / "torch").returncode == 0
    assert snapshot(moved / "conda-meta") == listings and "libsleef" in import_error(moved)
    assert (moved / "lib/libtorch_cpu.so").samefile(bed("torch-2.8") / "lib/libtorch_cpu.so")


@pytest.mark.parametrize("name", ["conda-meta", "RECORD", "libm.so.6", "torch/lib/libc10.so"])
def test_a_disk_that_fails_once_leaves_no_part_of_a_run_out(build, prefix, case, monkeypatch, name):
    saved, before = shutil.copytree(prefix, build.folder / "saved", True), visible(prefix)
    case.apply()
    after, looks, refusals = visible(prefix), [], 0

    def failing(real, number):
        def call(path, **options):
            if str(path).endswith(f"/{name}"):
                looks.append(path)
                if len(looks) == number:
                    raise OSError(errno.EIO, os.strerror(errno.EIO), path)
            return real(path, **options)

        return call

    for number in range(1, 7):
        shutil.rmtree(prefix), shutil.copytree(saved, prefix, True), looks.clear()
        try:
            with monkeypatch.context() as patch:
                for call in ("stat", "lstat"):
                    patch.setattr(os, call, failing(getattr(os, call), number))
                case.apply()
        except TorchDoctorError as error:
            refusals += "Input/output" in error.message
            assert visible(prefix) == before
        else:
            assert visible(prefix) == after
    assert refusals
