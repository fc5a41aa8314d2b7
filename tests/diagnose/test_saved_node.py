"""What only a saved node lacks counts for as much as the import that needs it."""

import json

import pytest

from fixtures import founding
from tests.job_support import node_file
from tests.python_jobs import compiled_module, real_error

GUARDED = "try:\n    import extra\nexcept ImportError:\n    pass\n"


@pytest.mark.parametrize("rule", ["missing-library", "missing-version"])
@pytest.mark.parametrize(
    ("source", "severity"),
    [
        (GUARDED, "note"),
        (GUARDED + "import extra", "error"),
        (GUARDED + "import other", "error"),
        ("import extra", "error"),
    ],
    ids=["guarded", "again", "shared", "certain"],
)
def test_a_guarded_import_does_not_stop_a_job(shell, build, rule, source, severity):
    env, document = founding.python_torch(build), node_file()
    needs, calls = ["libanl.so.1", "libc.so.6"], ["libc.so.6:reallocarray@GLIBC_2.26"]
    common = build.lib(env.site / "libcommon.so", needs=needs, calls=calls)
    for name in ("extra", "other"):
        compiled_module(build, env.site / name, needs=[common.name], runpath="$ORIGIN")
    script = build.file("job/train.py", source)
    assert real_error(shell, env.python, script) == ""
    if rule == "missing-library":
        document["node"]["libraries"].remove("libanl.so.1")
    else:
        document["node"]["glibc"] = "2.25"
    node = build.file("node.json", json.dumps(document))
    findings = shell.scan(env.root, script, node=node)["findings"]
    own = [(f["severity"], f["rule"]) for f in findings if f["object"] == str(common)]
    assert own == [(severity, rule)]

    common.unlink()
    assert bool(real_error(shell, env.python, script)) == (severity == "error")
