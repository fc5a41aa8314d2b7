"""The course of a preflight: check here or on every node, report, then start the job or stop it."""

import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchdoctor.core.codec import Json
from torchdoctor.core.errors import COULD_NOT_RUN, ERRORS_FOUND, TorchDoctorError, describe_bug
from torchdoctor.core.handover import (
    as_programs,
    become,
    split_command,
    without_assignments,
)
from torchdoctor.core.options import Options
from torchdoctor.core.values import frozen
from torchdoctor.features.preflight.guard import guarded
from torchdoctor.features.preflight.render import (
    all_nodes_json,
    closing_lines,
    example_report,
    exclusion_lines,
    group_lines,
)
from torchdoctor.features.preflight.request import Job
from torchdoctor.features.preflight.stages import stages, unchecked_report
from torchdoctor.output.reports import ReportFormat, as_json, rendered
from torchdoctor.output.terminal import show_or_drop, write
from torchdoctor.report.json import to_json
from torchdoctor.results import NodeGroup, PreflightReport


@frozen
class Gate:
    """One preflight command line."""

    paths: tuple[str, ...]
    options: Options
    job: Job
    arguments: tuple[str, ...]  # Those before `--` go to the other nodes as they were typed.
    all_nodes: bool
    warn_only: bool
    report_format: ReportFormat
    save: str | None

    def answer_as_task(self) -> int:
        """Checks this node for the preflight that started us through srun."""
        from torchdoctor.features.preflight.task import as_task, task_output

        try:
            report = self._here(as_task(self.job))
        except TorchDoctorError as error:
            report = unchecked_report(error.message, self.options.strict)
        write(task_output(report))
        return 0

    def run(self) -> int:
        """Checks and reports, and then becomes the job's command or gives an exit status."""
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # A log that cannot be written stops no job.
        try:
            groups, is_merged = self._check()
        except Exception as error:
            report = unchecked_report(describe_bug(error), self.options.strict)
            groups, is_merged = self._alone(report), False
        reports, command = [group.report for group in groups], self.job.command
        is_misuse = not command and all(report.is_misuse for report in reports)
        may_run = self.warn_only or all(report.ok for report in reports)
        if is_misuse and not self.warn_only:
            raise TorchDoctorError(reports[0].unchecked[0])
        try:
            self._report(groups, is_merged, may_run)
        except Exception as error:
            show_or_drop([f"torchdoctor preflight: no report: {describe_bug(error)}"], sys.stderr)
        if may_run and command:
            become(command)
        if may_run:
            return 0
        return ERRORS_FOUND if any(each.status == "failed" for each in reports) else COULD_NOT_RUN

    def _check(self) -> tuple[list[NodeGroup], bool]:
        """Gives the groups, and whether they come from all nodes."""
        job = replace(self.job, command=self.job.command and as_programs(self.job.command))
        if not self.all_nodes:
            return self._alone(self._here_for_srun(job)), False
        from torchdoctor.features.preflight.all_nodes import check_every_node
        from torchdoctor.features.preflight.placement import place

        try:
            own, placements = split_command(self.arguments)[0], place(job.command, os.environ)
            return check_every_node(own, placements, job.seconds, self.options.strict), True
        except TorchDoctorError as error:
            reason = f"no other node was looked at: {error.message}"
        # That says nothing against any node, so this one is checked, as it would be by default.
        if "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ:  # A login node.
            return self._alone(unchecked_report(reason, self.options.strict)), False
        here = self._here_for_srun(job)
        unchecked, interruptions = (*here.unchecked, reason), (*here.interruptions, reason)
        return self._alone(replace(here, unchecked=unchecked, interruptions=interruptions)), False

    def _here_for_srun(self, job: Job) -> PreflightReport:
        """Checks this node, which the job's srun may leave out or give other variables."""
        report = self._here(job)
        if self.options.node is not None or "srun" not in map(os.path.basename, job.command):
            return report
        from torchdoctor.features.preflight.relevance import for_this_node

        return for_this_node(report, job.command, os.environ)

    def _here(self, job: Job) -> PreflightReport:
        checks = partial(stages, self.paths, self.options, job)
        return guarded(checks, job.seconds, self.options.strict)

    def _alone(self, report: PreflightReport) -> list[NodeGroup]:
        name = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
        saved = self.options.node
        return [NodeGroup((name if saved is None else f"the node in {saved}",), report)]

    def _report(self, groups: Sequence[NodeGroup], is_merged: bool, may_run: bool) -> None:
        command, example = without_assignments(self.job.command), example_report(groups)
        stream = sys.stderr if command else sys.stdout

        def document() -> Json:
            # The example may be a node that the command leaves out, where nothing is strict.
            own = all_nodes_json(groups) if is_merged else to_json(example)
            return {**own, "strict": self.options.strict}

        if self.report_format != "text":
            show_or_drop(rendered(example, document(), self.report_format).splitlines(), stream)
        else:
            lines = list(group_lines(groups, is_brief=bool(command)))
            lines += closing_lines(groups, command[0] if command else None, may_run)
            show_or_drop([*lines, *(exclusion_lines(groups) if is_merged else ())], stream)
        if self.save:
            from torchdoctor.output.saving import save_file

            try:
                save_file(self.save, as_json(document()).encode("ascii"))
            except OSError as error:
                show_or_drop(
                    [f"torchdoctor: {self.save} was not saved: {error.strerror}"], sys.stderr
                )
