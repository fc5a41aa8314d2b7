"""One target under atheris. The first byte of an input picks one of the target's parsers."""

import hashlib
import os
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random
from typing import NoReturn

from fixtures.builder import Builder
from fuzz import mutations
from fuzz.harness import Hang, Parser, parsers_of, try_input

KEPT = Path(__file__).parents[1] / ".fuzz_cache"


class Campaign:
    """Goes on after a failure, and keeps one input for each line of code that failed."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._scratch = Path(tempfile.mkdtemp(prefix="fuzz-"))
        self._parsers = parsers_of(target, Builder(self._scratch / "root", self._scratch))
        self._failures: set[tuple[object, ...]] = set()
        self._inputs = 0

    def run(self, seconds: float) -> NoReturn:
        import atheris

        corpus = KEPT / self._target / "corpus"
        corpus.mkdir(parents=True, exist_ok=True)
        for number, parser in enumerate(self._parsers):
            for seed in parser.seeds:
                parser.feed(seed)
                _keep(corpus, bytes([number]) + seed)
        start = time.process_time()

        def test_one(data: bytes) -> None:
            self._try(data)
            if (spent := time.process_time() - start) >= seconds:
                self._finish(spent)

        def mutate(data: bytes, max_size: int, seed: int) -> bytes:
            random, body = Random(seed), data[1:]
            if random.random() < 0.5:
                return (data[:1] + mutations.mutated(body, random))[:max_size]
            room = min(len(body) + 64, max_size - 1)
            return (data[:1] or b"\0") + atheris.Mutate(body, room)

        # The harness keeps the limits: libFuzzer's count wall time, and end the whole run.
        options = ["-timeout=0", "-rss_limit_mb=0", "-verbosity=0", "-print_funcs=0"]
        options += ["-entropic_scale_per_exec_time=1", f"-max_len={mutations.MAX_BYTES}"]
        atheris.Setup([sys.argv[0], *options, str(corpus)], test_one, custom_mutator=mutate)
        atheris.Fuzz()
        raise AssertionError("atheris does not return")

    def replay(self, data: bytes) -> None:
        try:
            try_input(self._parser_for(data), data[1:])
        finally:
            shutil.rmtree(self._scratch)

    def _parser_for(self, data: bytes) -> Parser:
        return self._parsers[data[0] % len(self._parsers) if data else 0]

    def _try(self, data: bytes) -> None:
        self._inputs += 1
        parser = self._parser_for(data)
        try:
            try_input(parser, data[1:])
        except (Exception, Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if "/torchdoctor/" in frame.filename] or frames
            place = f"{own[-1].filename.rpartition('/torchdoctor/')[2]}:{own[-1].lineno}"
            if (type(error), place) not in self._failures:
                self._failures.add((type(error), place))
                path = _keep(KEPT / self._target, data)
                print(f"{parser.name}: {place}: {type(error).__name__}: {ascii(str(error))[:200]}")
                print(f"  python -m fuzz {self._target} --replay {path}", flush=True)

    def _finish(self, spent: float) -> NoReturn:
        tally = f"{self._inputs:,} inputs in {spent:.0f} s of CPU, {len(self._failures)} failures"
        print(f"{self._target}: {tally}", flush=True)
        shutil.rmtree(self._scratch)
        os._exit(bool(self._failures))


def _keep(folder: Path, data: bytes) -> Path:
    path = folder / hashlib.sha1(data).hexdigest()
    path.write_bytes(data)
    return path
