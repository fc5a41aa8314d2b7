"""Follows the command line of a Python, and of a launcher that is written in it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchdoctor.installs.job import Job
from torchdoctor.installs.launch.model import Launch, NotFollowed
from torchdoctor.installs.launch.options import launcher_named, read_options
from torchdoctor.installs.python.interpreter import named_python
from torchdoctor.installs.python.package import on_search_path
from torchdoctor.installs.world import World

FROM_PIPE = "Python reads the job's code from a pipe"


def python_launch(world: World, path: str, arguments: list[str]) -> Launch:
    """Gives the Python that runs the user's script, behind any tool that starts it."""
    launch, rest = _interpreter(world, path, arguments)
    job = launch.job
    if job is None or job.cells or (job.script or "").endswith(".py") or launch.doubt:
        return launch
    launcher = launcher_named(world, job.title)
    doubt = f"{job.title} runs the script in its own way"
    if launcher and launcher.acts_as == "torchrun" and not world.env.get("PYTHON_EXEC"):
        try:
            call = read_options(launcher, job.title, rest)
            form = [] if call.value("-m", "--module") is None else ["-m"]
            worker, _ = _interpreter(world, path, [*form, *call.command])
            return replace(worker, starter=launch) if call.command else launch
        except NotFollowed as error:
            doubt = str(error)
    # The user's own module may well be given a Python file as its configuration.
    is_own = job.module and world.view.names_starting(world.view.cwd, job.module.split(".")[0])
    script = next((word for word in rest if word.endswith(".py")), None)
    if is_own or script is None or not world.view.is_file(script):
        return replace(launch, gap=doubt) if launcher else launch
    return replace(_interpreter(world, path, [script])[0], doubt=doubt, starter=launch)


def heeded_variables(env: Mapping[str, str], arguments: Sequence[str]) -> dict[str, str]:
    """Gives the variables that stand for an interpreter's -E, -I and -s."""
    flags, heeded = _split(arguments)[0], dict(env)
    if flags & {"E", "I"}:
        heeded = {name: value for name, value in env.items() if not name.startswith("PYTHON")}
    if flags & {"s", "I"}:
        heeded["PYTHONNOUSERSITE"] = "1"
    return heeded


def _interpreter(world: World, path: str, arguments: list[str]) -> tuple[Launch, list[str]]:
    """Gives the launch, and the words that are left for its job."""
    flags, job, rest = _split(arguments)
    world = replace(world, env=heeded_variables(world.env, arguments))
    host, view = named_python(world, path), world.view
    if host is None or "S" in flags:
        raise NotFollowed(f"the module search path of {path} is not the usual one")
    script = job.script if job else None
    if script and view.is_folder(script):
        script = f"{script}/__main__.py"
    is_safe = flags & {"I", "P"} or world.env.get("PYTHONSAFEPATH")
    first = [] if is_safe else [os.path.dirname(view.real(script)) if script else view.cwd]
    install = on_search_path(world, replace(host, search_path=(*first, *host.search_path)))
    launch = Launch(world, host, install)
    if job is None or script == "-":
        return replace(launch, reads_input=True), rest
    if script and (script.startswith(("/dev/", "/proc/")) or _is_pipe(world, script)):
        return replace(launch, doubt=FROM_PIPE), rest
    if script and not view.is_file(script):
        return replace(launch, gap=f"{script} was not found"), rest
    script = script and view.absolute(script)
    named = (host.path, *filter(None, [script]))
    job = replace(job, arguments=named, script=script, folder=next(iter(first), None))
    return replace(launch, job=job), rest


def _is_pipe(world: World, path: str) -> bool:
    return world.view.find(path) is not None and not world.view.is_file(path)


def _split(arguments: Sequence[str]) -> tuple[set[str], Job | None, list[str]]:
    """Picks out the interpreter's own one-letter flags, what it runs, and the words for that."""
    flags: set[str] = set()
    words = iter(arguments)
    for word in words:
        if word == "-" or not word.startswith("-"):
            return flags, Job(os.path.basename(word), script=word), list(words)
        if word == "--check-hash-based-pycs":
            next(words, "")
        elif word.startswith(("--version", "--help")):
            flags.add("h")
        elif match := re.fullmatch(r"-([a-zA-Z]*?)(?:([cmWX])(.*))?", word, re.S):
            flags.update(match[1])
            value = match[3] or next(words, "") if match[2] else ""
            if match[2] == "c":
                return flags, Job("the code", options=("-c", value), cells=(value,)), list(words)
            if match[2] == "m":
                return flags, Job(value, options=("-m", value), module=value), list(words)
    nothing = Job("the code", options=("-c", ""), cells=("",))
    return flags, nothing if flags & {"h", "V"} else None, []
