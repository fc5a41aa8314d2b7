"""Reads srun's command line as its getopt_long does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen

# These are srun's options in src/common/slurm_opt.c of Slurm 22.05 and 24.11, with their letters.
# The table of launchers lists only those that preflight may follow a command past.
_WITH_NO_VALUE = """
contiguous debugger-test disable-status/X exact help/h hold/H interactive label/l multi-prog
no-allocate/Z overcommit/O oversubscribe/s preserve-env/E quiet/Q quit-on-interrupt reboot
spread-job stepmgr test-only unbuffered/u usage use-min-nodes verbose/v version/V whole
"""
_WITH_OPTIONAL_VALUE = """
bcast compress exclusive external-launcher immediate/I kill-on-bad-exit/K nice no-kill/k
oom-kill-step overlap propagate pty resv-ports send-libs x11
"""
_WITH_VALUE = """
accel-bind account/A acctg-freq autocomplete bb bbf bcast-exclude begin/b chdir/D cluster
cluster-constraint clusters/M comment constraint/C container container-id context core-spec/S
cores-per-socket cpu-bind cpu-freq cpu_bind cpus-per-gpu cpus-per-task/c deadline delay-boot
dependency/d distribution/m epilog error/e exclude/x export extra extra-node-info/B gid gpu-bind
gpu-freq gpus/G gpus-per-node gpus-per-socket gpus-per-task gres gres-flags het-group hint input/i
job-name/J jobid licenses/L mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu
mincpus mpi msg-timeout network nodefile/F nodelist/w nodes/N ntasks/n ntasks-per-core
ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode output/o pack-group
partition/p power prefer priority profile prolog qos/q relative/r reservation segment signal
slurmd-debug sockets-per-node switches task-epilog task-prolog tasks-per-node thread-spec threads/T
threads-per-core time/t time-min tmp treewidth tres-bind tres-per-task uid wait/W wckey
"""


@frozen
class SrunOption:
    """One option of srun. A value that it takes but does not need has to be attached to it."""

    name: str
    letter: str
    takes_value: bool
    needs_value: bool


OPTIONS = tuple(
    SrunOption(*entry.partition("/")[::2], table != _WITH_NO_VALUE, table == _WITH_VALUE)
    for table in (_WITH_NO_VALUE, _WITH_OPTIONAL_VALUE, _WITH_VALUE)
    for entry in table.split()
)


@frozen
class SrunPart:
    """A line has one part, or several with `:` between them for a heterogeneous step."""

    options: Mapping[str, str]  # The values, by the options' full names.
    command: tuple[str, ...]


def read_srun_line(words: Sequence[str]) -> list[SrunPart]:
    """Reads what follows `srun`. Raises where it cannot be told where the options end."""
    parts, rest = [], list(words)
    while True:
        options, start = _read_options(rest)
        end = rest.index(":", start) if ":" in rest[start:] else len(rest)
        parts.append(SrunPart(options, tuple(rest[start:end])))
        if end == len(rest):
            break
        rest = rest[end + 1 :]
    # A part with no command has that of the next part which has one.
    for at in reversed(range(len(parts) - 1)):
        parts[at] = replace(parts[at], command=parts[at].command or parts[at + 1].command)
    return parts


def _read_options(words: Sequence[str]) -> tuple[dict[str, str], int]:
    """Gives the options at the start of the words, and how many words they take."""
    options: dict[str, str] = {}
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        word, at = words[at], at + 1
        if word == "--":
            break
        for option, attached in [_long_option(word)] if word[1] == "-" else _letters(word):
            options[option.name] = attached or ""
            if attached is None and option.needs_value:
                options[option.name], at = "".join(words[at : at + 1]), at + 1
    return options, min(at, len(words))


def _long_option(word: str) -> tuple[SrunOption, str | None]:
    name, equals, value = word[2:].partition("=")
    fitting = [option for option in OPTIONS if option.name == name]
    fitting = fitting or [option for option in OPTIONS if option.name.startswith(name)]
    if len(fitting) == 1:
        return fitting[0], value if equals else None
    if equals and not fitting:  # A site's plugin has added it.
        return SrunOption(name, "", True, True), value
    raise _not_understood(f"--{name}")


def _letters(word: str) -> Iterator[tuple[SrunOption, str | None]]:
    """Reads a word such as `-luN2`, in which only the last option can have a value."""
    for after, letter in enumerate(word[1:], start=2):
        option = next((option for option in OPTIONS if option.letter == letter), None)
        if option is None:
            raise _not_understood(f"-{letter}")
        if option.takes_value:
            yield option, word[after:] or None
            return
        yield option, None


def _not_understood(option: str) -> TorchDoctorError:
    return TorchDoctorError(f"srun's option {option} is not understood")
