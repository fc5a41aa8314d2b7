"""Declares the arguments that several commands share, and parses the values of options."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Literal

from torchdoctor.cli.declarations import Argument, Option, SharedOptions, Unparsed
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.options import Options, job_options

DEFAULT_SECONDS = 30
_LONGEST_WAIT = 86400
PathsArgument = Annotated[
    Sequence[str],
    Argument(
        "[PATH]...",
        "A library, a program, a folder of libraries, an R library or package, an environment or "
        "a LibTorch tree. By default, the torch that this shell would load.",
    ),
]
PathsOrJobs = Annotated[
    Sequence[str],
    Argument(
        "[PATH]...",
        "A Python or R script, a notebook, a kernel.json, an environment, a wheel, a package, an R "
        "library, a LibTorch tree, a program or libraries. By default, the torch that this shell "
        "would load.",
    ),
]
FormatOption = Annotated[
    Literal["text", "json", "markdown"],
    Option("--format", "How to print it. Markdown is for a help desk."),
]
RuleFolders = Annotated[
    Sequence[str], Option("--rules", "A folder of your own rule files, or one such file.", "PATH")
]
NodeFile = Annotated[
    str | None, Option("--node", "Check for the node that this file describes.", "FILE")
]
# --all-nodes starts the same command on each node, with this option.
AsTask = Annotated[bool, Option("--as-task", "Answer for one node.", is_hidden=True)]


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= _LONGEST_WAIT:
            return float(text)
    except ValueError:
        pass
    raise TorchDoctorError(
        f"--timeout takes more than 0 seconds and at most {_LONGEST_WAIT}, not {text!r}"
    )


Timeout = Annotated[
    float,
    Option("--timeout", f"The time limit; {DEFAULT_SECONDS} by default.", "SECONDS", _seconds),
]
TimeoutForEach = Annotated[
    float,
    Option(
        "--timeout", "The limit for each folder or install; 60 by default.", "SECONDS", _seconds
    ),
]
_Settings = Annotated[Sequence[str], Option("--env", "As if this variable were set.", "NAME=VALUE")]
_Unset = Annotated[Sequence[str], Option("--unset", "As if this variable were not set.", "NAME")]
_Sysroot = Annotated[
    str | None, Option("--sysroot", "Take DIR, an unpacked image, as the root.", "DIR")
]
_Ignored = Annotated[Sequence[str], Option("--ignore", "Leave a rule out.", "RULE")]


def _build_options(
    words: Annotated[Sequence[str], Unparsed()],
    host: Annotated[
        str | None,
        Option(
            "--host",
            "The program that loads it, or `none` for each file as its own program.",
            "EXE",
        ),
    ] = None,
    after: Annotated[
        Sequence[str],
        Option("--after", "A library or an install that the host opened earlier.", "FILE"),
    ] = (),
    after_global: Annotated[
        Sequence[str], Option("--after-global", "The same, with RTLD_GLOBAL.", "FILE")
    ] = (),
    env: _Settings = (),
    unset: _Unset = (),
    env_from: Annotated[
        str | None, Option("--env-from", "Use the variables that a JSON report recorded.", "REPORT")
    ] = None,
    sysroot: _Sysroot = None,
    rules: RuleFolders = (),
    ignore: _Ignored = (),
    strict: Annotated[bool, Option("--strict", "Let warnings fail too.")] = False,
) -> Options:
    settings = {}
    for setting in env:
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise TorchDoctorError(f"--env takes NAME=VALUE, not {setting}")
        settings[name] = value
    earlier = sorted([*after, *after_global], key=lambda value: _place_among_after(words, value))
    return Options(
        host, earlier, after_global, settings, unset, sysroot, rules, ignore, strict, env_from
    )


def _place_among_after(typed: Sequence[str], value: str) -> int:
    # A reader keeps the order within one option, but not between two.
    words = [word for text in typed for word in re.split(r"(?<=^--after)=|(?<=-global)=", text)]
    values = [word for flag, word in pairwise(words) if flag in ("--after", "--after-global")]
    return values.index(value) if value in values else 0


Modelling = Annotated[Options, SharedOptions(_build_options)]


def _site_options(
    env: _Settings = (),
    unset: _Unset = (),
    sysroot: _Sysroot = None,
    rules: RuleFolders = (),
    ignore: _Ignored = (),
    strict: Annotated[bool, Option("--strict", "Let warnings and gaps fail too.")] = False,
) -> Options:
    return _build_options(
        (), env=env, unset=unset, sysroot=sysroot, rules=rules, ignore=ignore, strict=strict
    )


ModellingASite = Annotated[Options, SharedOptions(_site_options)]


def _process_id(text: str) -> int:
    if not re.fullmatch(r" *[1-9][0-9]{0,8} *", text):
        raise TorchDoctorError(f"--pid takes the number of a process, not {text!r}")
    return int(text)


def _with_job(
    imports: Annotated[
        Sequence[str],
        Option("--import", "As if a script imported this module or R package.", "MODULE"),
    ] = (),
    module: Annotated[str | None, Option("-m", "The job is `python -m MODULE`.", "MODULE")] = None,
    code: Annotated[str | None, Option("-c", "The job is `python -c CODE`.", "CODE")] = None,
    pid: Annotated[
        int | None,
        Option("--pid", "Check in this running process, with what it holds.", "PID", _process_id),
    ] = None,
    *,
    options: Modelling,
) -> Options:
    return replace(options, imports=imports, module=module, code=code, pid=pid)


ModellingAJob = Annotated[Options, SharedOptions(_with_job)]


def in_session(options: Options, paths: Sequence[str]) -> Options:
    """Makes a command that names no target mean the R or Jupyter session that started it.

    A named target is checked for a new process, with the loader's variables that the session
    started with.
    """
    elsewhere = (options.pid, options.env_from, options.sysroot, options.node)
    if any(value is not None for value in elsewhere):
        return options
    from torchdoctor.machine.session import first_loader_variables, surrounding_session

    pid = surrounding_session()
    if pid is None or not (paths or job_options(options) or options.host is not None):
        return replace(options, pid=pid)
    first = first_loader_variables(pid)
    first = {name: value for name, value in first.items() if name not in options.unset}
    env = {name: value for name, value in first.items() if value is not None}
    unset = (*options.unset, *(name for name in first if name not in env))
    return replace(options, env={**env, **options.env}, unset=unset)


def _number(flag: str, text: str) -> int:
    if not re.fullmatch(r" *[0-9]{1,6} *", text):
        raise TorchDoctorError(f"{flag} takes a number such as 2, not {text!r}")
    return int(text)


parse_gpu_count = partial(_number, "--gpus")
parse_depth = partial(_number, "--depth")
parse_jobs = partial(_number, "--jobs")


def parse_devices(text: str) -> tuple[int, ...]:
    """Parses the value of --devices into indices, without repeats."""
    if not re.fullmatch(r" *[0-9]{1,6} *(, *[0-9]{1,6} *)*", text):
        raise TorchDoctorError(f"--devices takes indices such as 0,1, not {text!r}")
    return tuple(dict.fromkeys(map(int, text.split(","))))


def parse_capability(text: str) -> tuple[int, int]:
    """Parses the value of --min-capability, in which 8 means 8.0."""
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9])|([0-9])", text)
    if not match:
        raise TorchDoctorError(
            f"--min-capability takes a version such as 8.0, not {text!r}",
            "sm_80 is 8.0, and sm_120 is 12.0.",
        )
    return int(match[1] or match[3]), int(match[2] or 0)
