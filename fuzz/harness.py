"""What a target is, and the limits within which it has to deal with one input."""

import contextlib
import importlib
import pkgutil
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fixtures.builder import Builder
from fuzz import targets

CPU_SECONDS = 5
WALL_SECONDS = 120  # for a read that blocks
MEMORY_BYTES = 128 << 20


@dataclass(frozen=True)
class Parser:
    """`feed` accepts each seed. Given anything else, it may raise only TorchDoctorError."""

    name: str
    seeds: Sequence[bytes]
    feed: Callable[[bytes], object]
    examples: int = 40  # how many inputs `make test` tries


class Hang(BaseException):
    """Not an Exception, so that no handler in the product can swallow it."""


def target_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(targets.__path__))


def parsers_of(target: str, build: Builder) -> list[Parser]:
    return list(importlib.import_module(f"fuzz.targets.{target}").parsers(build))


def try_input(parser: Parser, data: bytes) -> None:
    """Raises whatever the parser should not have."""
    from torchdoctor import TorchDoctorError  # late, so that atheris can instrument the package

    with within_limits(), contextlib.suppress(TorchDoctorError):
        parser.feed(data)


@contextlib.contextmanager
def within_limits() -> Iterator[None]:
    with _limited_time(), _limited_memory():
        yield


@contextlib.contextmanager
def _limited_time() -> Iterator[None]:
    def give_up(number: int, frame: object) -> None:
        raise Hang(f"one input took {CPU_SECONDS} s of CPU, or {WALL_SECONDS} s in all")

    handlers = {n: signal.signal(n, give_up) for n in (signal.SIGPROF, signal.SIGALRM)}
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    signal.setitimer(signal.ITIMER_REAL, WALL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def _limited_memory() -> Iterator[None]:
    """A larger allocation raises MemoryError, even if its pages are never touched."""
    in_use = int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + MEMORY_BYTES, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
