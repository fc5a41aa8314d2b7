"""Runs preflight in this process, which is many times faster than the command line."""

import os

import torchdoctor
from tests.support import PLAIN_ENV
from torchdoctor import api
from torchdoctor.report.json import node_to_json


def options(env=None, **others):
    variables = PLAIN_ENV | {name: str(value) for name, value in (env or {}).items()}
    return torchdoctor.Options(env=variables, unset=tuple(os.environ), **others)


def preflight(*paths, env=None, node=None, ignore=(), strict=False, **job):
    chosen = options(env, node=node, ignore=ignore, strict=strict)
    return torchdoctor.to_json(torchdoctor.preflight(paths, chosen, **job))


def node_file(env=None):
    return node_to_json(*api.describe_node(options(env), 30))


def problems(report):
    return [f"{f['severity']} {f['rule']}" for f in report["findings"] if f["severity"] != "note"]
