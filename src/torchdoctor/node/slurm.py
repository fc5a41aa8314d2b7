"""Slurm's host lists, and what a job was given on each node."""

import itertools
import re
from collections.abc import Iterable

from torchdoctor.core.errors import TorchDoctorError

MAX_HOSTS = 1 << 17
_HOST = r"(?:[^\s,\[\]]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+"


def expand_hosts(text: str) -> list[str]:
    """`gpu[01-02],big` is gpu01, gpu02 and big."""
    if not re.fullmatch(f"{_HOST}(?:,{_HOST})*", text):
        raise _bad_list(text)
    hosts: list[str] = []
    for pattern in re.findall(_HOST, text):
        pieces = re.split(r"\[(.*?)\]", pattern)
        choices = [_numbers(piece, text) if n % 2 else [piece] for n, piece in enumerate(pieces)]
        hosts += map("".join, itertools.islice(itertools.product(*choices), MAX_HOSTS + 1))
        if len(hosts) > MAX_HOSTS:
            raise _bad_list(text)
    return list(dict.fromkeys(hosts))


def compress_hosts(hosts: Iterable[str]) -> str:
    by_prefix: dict[str, list[str]] = {}
    plain = []
    for host in set(hosts):
        if match := re.fullmatch(r"(.*?)([0-9]{1,9})", host):
            by_prefix.setdefault(match[1], []).append(match[2])
        else:
            plain.append(host)
    for prefix, numbers in by_prefix.items():
        plain.append(prefix + (f"[{_ranges(numbers)}]" if len(numbers) > 1 else numbers[0]))
    return ",".join(sorted(plain))


def gpus_by_node(job_record: str) -> dict[str, str]:
    """From `scontrol --details show job`, in the spelling of --gres: gpu:a100:2."""
    shares: dict[str, str] = {}
    for hosts, resources in re.findall(r"(?m)^\s+Nodes=(\S+) .*\bGRES=(\S*)", job_record):
        entries = re.sub(r"\([^)]*\)", "", resources).split(",")
        gpus = [entry for entry in entries if re.fullmatch(r"gpu(:[\w.+-]+)?:[1-9]\d*", entry)]
        shares |= dict.fromkeys(expand_hosts(hosts), ",".join(gpus))
    return shares


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for first, _, last in (part.partition("-") for part in ranges.split(",")):
        span = range(int(first), int(last or first) + 1)
        if not span or len(numbers) + len(span) > MAX_HOSTS:
            raise _bad_list(text)
        numbers += (str(number).zfill(len(first)) for number in span)
    return numbers


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
        # A range has the padding of its first number.
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def _bad_list(text: str) -> TorchDoctorError:
    return TorchDoctorError(f"{text[:80]!r} is not a Slurm host list")
