"""The course of a preflight: check here or on every node, report, then start the job or stop it."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TextIO

from torchdoctor import api
from torchdoctor.checks.verdict import Verdict, encode
from torchdoctor.checks.verdict_groups import Group, merge
from torchdoctor.cli.bugs import describe_bug
from torchdoctor.cli.guard import GRACE_SECONDS, guarded
from torchdoctor.cli.handover import become
from torchdoctor.cli.options import Format
from torchdoctor.cli.output import rendered
from torchdoctor.cli.status import COULD_NOT_RUN, ERRORS_FOUND
from torchdoctor.core import shipped
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen
from torchdoctor.evidence import srun
from torchdoctor.evidence.task_output import as_lines
from torchdoctor.node.documents import Json
from torchdoctor.node.job import Job
from torchdoctor.report import preflight as wording
from torchdoctor.report.terminal import Line, show, wants_colour

AS_TASK = "--as-task"
# Unlike `-m torchdoctor`, this imports nothing from the job's folder.
_START_TASK = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from torchdoctor.cli.main import main; main()"
)
_LAUNCH_SECONDS = 20  # for srun, and for Python to start from a cold file server


@frozen
class Gate:
    paths: tuple[str, ...]
    options: api.Options
    job: Job
    arguments: tuple[str, ...]  # as they were typed, for the other nodes
    all_nodes: bool
    warn_only: bool
    report_format: Format
    save: str | None

    def answer_as_task(self) -> int:
        sys.stdout.write(as_lines(encode(self._here())))
        return 0

    def run(self) -> int:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # a log that cannot be written stops no job
        try:
            groups, is_merged = self._check()
        except Exception as error:
            groups, is_merged = self._alone(
                Verdict(self.options.strict, unchecked=(describe_bug(error),))
            )
        verdicts, command = [group.verdict for group in groups], self.job.command
        is_misuse = not command and all(verdict.is_misuse for verdict in verdicts)
        may_run = self.warn_only or all(verdict.ok for verdict in verdicts)
        if is_misuse and not self.warn_only:
            raise TorchDoctorError(verdicts[0].unchecked[0])
        try:
            self._report(groups, is_merged, may_run)
        except Exception as error:
            _write([f"torchdoctor preflight: no report: {describe_bug(error)}"], sys.stderr)
        if may_run and command:
            become(command)
        has_failed = any(verdict.status == "failed" for verdict in verdicts)
        return 0 if may_run else ERRORS_FOUND if has_failed else COULD_NOT_RUN

    @property
    def _needs_document(self) -> bool:
        return self.report_format != "text" or bool(self.save)

    def _check(self) -> tuple[list[Group], bool]:
        if not self.all_nodes:
            return self._alone(self._here())
        start = [shipped.ARCHIVE] if shipped.ARCHIVE else ["-c", _START_TASK]
        task = [sys.executable, *start, "preflight", AS_TASK, *self.arguments]
        try:
            answers = srun.on_every_node(
                task, os.environ, self.job.seconds + GRACE_SECONDS + _LAUNCH_SECONDS
            )
        except TorchDoctorError as error:
            problem = error.message
        else:
            if len(answers.refusals) < len(answers.nodes):
                return merge(answers, self.options.strict), True
            problem = answers.refusals[answers.nodes[0]]
        # That says nothing against any node, so this one is checked, as it would be by default.
        reason = f"no other node was looked at: {problem}"
        is_login_node = "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ
        here = Verdict(self.options.strict) if is_login_node else self._here()
        unchecked = (*here.unchecked, reason)
        known = {"ok": here.ok and not here.strict, "not_checked": list(unchecked)}
        return self._alone(
            replace(here, unchecked=unchecked, report=here.report and here.report | known)
        )

    def _here(self) -> Verdict:
        def checks() -> Iterator[Verdict]:
            for report in api.preflight_stages(self.paths, self.options, self.job):
                verdict = wording.verdict_of(report, with_json=self._needs_document)
                # A thousand nodes' lists of libraries would only slow srun down.
                is_trimmed = self.job.is_one_of_many and verdict.report
                yield (
                    replace(verdict, report=verdict.report | {"loads": []})
                    if is_trimmed
                    else verdict
                )

        return guarded(checks, self.job.seconds, self.options.strict)

    def _alone(self, verdict: Verdict) -> tuple[list[Group], bool]:
        name = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
        saved = self.options.node
        return [Group((name if saved is None else f"the node in {saved}",), verdict)], False

    def _report(self, groups: Sequence[Group], is_merged: bool, may_run: bool) -> None:
        command = self.job.command
        stream = sys.stderr if command else sys.stdout
        document: Json = {}
        if self._needs_document:
            merged = wording.groups_json(groups) if is_merged else None
            document = merged or wording.verdict_json(groups[0].verdict)
        if self.report_format != "text":
            _write(rendered(document, self.report_format).splitlines(), stream)
        else:
            lines = list(wording.verdict_lines(groups, is_brief=bool(command)))
            lines += wording.closing_lines(groups, command[0] if command else None, may_run)
            _write([*lines, *(wording.exclusion_lines(groups) if is_merged else ())], stream)
        if self.save:
            from torchdoctor.cli.saving import save

            try:
                save(self.save, rendered(document, "json").encode("ascii"))
            except OSError as error:
                _write([f"torchdoctor: {self.save} was not saved: {error.strerror}"], sys.stderr)


def _write(lines: Sequence[Line], stream: TextIO | None) -> None:
    """Past Python's buffer, which an exec would lose, and a failed write would leave full."""
    if stream is None:
        return
    with contextlib.suppress(OSError):
        if wants_colour(stream):
            show(lines, stream)
            stream.flush()
            return
        text = io.StringIO()
        show(lines, text)
        with open(stream.fileno(), "wb", closefd=False) as raw:
            raw.write(text.getvalue().encode(stream.encoding, "backslashreplace"))
