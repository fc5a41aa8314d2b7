"""Keeps the acts of a run, and how sure each is to happen."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

from torchdoctor.core import limits
from torchdoctor.core.findings import IMPORTS_CHECK, Skipped
from torchdoctor.installs.r.jobs.acts import Act, LoadPackage
from torchdoctor.installs.r.jobs.state import State
from torchdoctor.installs.sequence import Certainty, Occasion

Exit = Literal["return", "break", "next", "error", "quit"]

_SUREST_FIRST: tuple[Certainty, ...] = ("certain", "likely", "possible")
_MOST_GAPS = 5


class Context(NamedTuple):
    """What surrounds the code that is being read."""

    files: tuple[str, ...] = ()  # These files are being run, the outermost first.
    certainty: Certainty = "certain"  # It says how sure a failure here is to end the job.
    trigger: str = ""
    is_undecided: bool = False  # The job may not come here at all.
    is_guarded: bool = False
    # What becomes of the answer of require(): the job dies without it, tests it, or ignores it.
    answer: Literal["needed", "tested", "ignored"] = "ignored"

    def at_most(self, certainty: Certainty, trigger: str) -> "Context":
        """Lowers the certainty, unless it is that low already."""
        if _SUREST_FIRST.index(certainty) <= _SUREST_FIRST.index(self.certainty):
            return self
        return self._replace(certainty=certainty, trigger=trigger)


class Record:
    """The acts so far, and the doubts that later ones will bear."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._acts: list[Act] = []
        self._seen: set[tuple[object, ...]] = set()
        self._sure: set[tuple[str, bool]] = set()  # Packages, with whether they are attached.
        self._gaps: set[str] = set()
        self._excuses: dict[str | None, str] = {}
        self.context = Context()
        self.line = 0
        self.doubt: str | None = None
        self.exits: set[Exit] = set()  # The ways in which the job may have left this code.
        self.folders: dict[str, str | None] = {}  # Where each package was first found.
        self.attached: set[str] = set()
        self.tests_for_torch = 0  # Such a test holds even where lantern does not load.
        self.is_past_the_end = False  # Functions are being read that nothing was seen to call.
        self.goes_on_after_errors = False

    @property
    def file(self) -> str:
        """The file that is being read."""
        return self.context.files[-1] if self.context.files else ""

    @property
    def place(self) -> str:
        """The file and the line, as messages name them."""
        return f"{self.file}:{self.line}" if self.file.startswith("/") else self.file

    @property
    def is_sure_to_run(self) -> bool:
        """Whether this code runs, if the job goes on at all."""
        return not self.context.is_undecided and self.exits <= {"quit"}

    @property
    def has_gaps(self) -> bool:
        """Whether some of the job was not understood."""
        return bool(self._gaps)

    @contextmanager
    def within(self, context: Context) -> Iterator[None]:
        """Reads some code in another context."""
        outer, self.context = self.context, context
        try:
            yield
        finally:
            self.context = outer

    def unsure(self, deed: str) -> None:
        """Notes something that may change how later packages load."""
        if not self.is_past_the_end:
            self.doubt = self.doubt or f"{self.place} {deed}"

    def unread(self, deed: str) -> None:
        """Notes code that is not followed, which may also load packages."""
        self.unsure(deed)
        self.gap(deed)

    def gap(self, deed: str) -> None:
        """Notes that packages are loaded which cannot be named."""
        if not self.is_past_the_end:
            self._skip(f"{self.place} {deed}")

    def can_change(self, deed: str) -> bool:
        """Tells whether a change is sure to be made. Any other becomes a doubt."""
        if not self.is_sure_to_run:
            self.unsure(f"{deed}, under a condition that is not known")
        return self.is_sure_to_run

    def excuse(self, package: str | None, trigger: str) -> None:
        """Notes that the job may cope with the failure of a package, or with None of any."""
        if not self.is_past_the_end:
            self._excuses.setdefault(package, trigger)

    def may_fail(self) -> None:
        """Notes a step whose failure would skip the rest of the code that a handler guards."""
        if self.context.is_guarded:
            self.exits.add("error")

    def occasion(self, name: str) -> Occasion:
        """Says how sure it is that the job loads something here, and dies if that fails."""
        here = self.context
        if self._state.has_guessed_folder:
            self.unsure("comes after a relative path in a working folder that is not known")
        if self.exits:
            here = here.at_most("likely", "the job does not take an early way out before it")
        if self.goes_on_after_errors:
            here = here.at_most("likely", "the job, which goes on after an error, needs it")
        chain = (*map(os.path.basename, here.files), name)
        if self.doubt and here.certainty != "possible":
            self._skip(self.doubt)
            return Occasion("unknown", chain, self.doubt)
        is_undecided = here.is_undecided and here.certainty == "possible"
        return Occasion(here.certainty, chain, here.trigger, is_undecided)

    def load_package(
        self, name: str, attaches: bool = True, lib_loc: tuple[str, ...] | None = None
    ) -> None:
        """Records a request for a package, unless an earlier one has settled it."""
        self.attached |= {name} if attaches else set()
        if name == "base" or {(name, True), (name, attaches)} & self._sure:
            return
        occasion, folder = self.occasion(name), self._state.find_package(name, lib_loc)
        is_loaded = (name, False) in self._sure
        if (first := self.folders.get(name)) and folder != first and not is_loaded:
            if occasion.certainty != "possible":
                doubt = f"{self.place} asks for {name} again, which an earlier call may have loaded"
                self._skip(doubt)
                occasion = replace(occasion, certainty="unknown", trigger=doubt)
        elif occasion.certainty == "certain":
            self._sure.add((name, attaches))
        self.folders[name] = first or folder
        self.may_fail()
        if (key := (name, attaches, folder, occasion.certainty)) not in self._seen:
            self._seen.add(key)
            self.add(
                LoadPackage(name, self._state.session(), attaches, lib_loc, occasion, self.file)
            )

    def add(self, act: Act) -> None:
        """Records an act."""
        if len(self._acts) < limits.R_ACTS:
            self._acts.append(act)
        else:
            self.gap("comes after more loads than are followed")

    def forget(self, *, with_doubt: bool) -> None:
        """Drops the acts so far, for a process that shows by itself what it has loaded."""
        for each in (self._acts, self._seen, self._sure, self._gaps, self.folders, self.exits):
            each.clear()
        self.doubt = None if with_doubt else self.doubt

    def acts(self) -> tuple[Act, ...]:
        """Gives the acts in order."""
        return tuple(map(self._excused, self._acts))

    def _excused(self, act: Act) -> Act:
        if not isinstance(act, LoadPackage) or act.occasion.certainty != "certain":
            return act
        if trigger := self._excuses.get(act.name) or self._excuses.get(None):
            return replace(act, occasion=replace(act.occasion, certainty="likely", trigger=trigger))
        return act

    def _skip(self, reason: str) -> None:
        if reason not in self._gaps and len(self._gaps) < _MOST_GAPS:
            self._gaps.add(reason)
            self._acts.append(Skipped(IMPORTS_CHECK, reason))
