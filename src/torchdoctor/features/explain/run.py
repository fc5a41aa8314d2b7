"""Explains a rule, a message, or the errors in a job's log."""

import io
import os
import re
import sys
from collections.abc import Sequence
from difflib import get_close_matches

from torchdoctor.core.errors import ERRORS_FOUND, TorchDoctorError
from torchdoctor.core.text import command, listing, quote
from torchdoctor.features.explain.causes import LogReading, read_log
from torchdoctor.features.explain.documents import log_json, rules_json
from torchdoctor.features.explain.render import (
    list_lines,
    log_lines,
    log_ticket,
    rule_lines,
    rule_list,
    rule_page,
)
from torchdoctor.machine.local import read_invocation
from torchdoctor.output.reports import ReportFormat, as_json
from torchdoctor.output.terminal import show, write
from torchdoctor.rulebook.rules import Rules


def explain(
    rule: str | None, log: str | None, folders: Sequence[str], report_format: ReportFormat
) -> int:
    """Prints the explanation that was asked for, and gives the exit status."""
    rules = Rules(folders, os.environ)
    if log is not None and rule is not None:
        raise TorchDoctorError(
            "explain takes one log or one RULE at a time",
            "For several logs: cat slurm-*.out | torchdoctor explain --log -",
        )
    if log is not None:
        return _print_reading(_read_file(log, rules), rules, report_format)
    if rule is None:
        _print_rules(None, rules, report_format)
    elif name := _rule_name(rule, rules):
        _print_rules(name, rules, report_format)
    else:
        _print_reading(_read_message(rule, rules), rules, report_format)
    return 0


def _rule_name(typed: str, rules: Rules) -> str | None:
    """Finds the rule that was meant, even typed as a report prints it: error[missing-library]."""
    unwrapped = re.sub(r"^\w*\[(.*)\]:?$", r"\1", typed.strip())
    spellings = (typed, unwrapped, re.sub(r"[_ ]", "-", unwrapped.lower()))
    return next((name for name in spellings if name in rules.names), None)


def _read_file(path: str, rules: Rules) -> LogReading:
    if path == "-" and os.isatty(0):
        show(["Paste the log, then press Enter and Ctrl-D."], sys.stderr)
    try:
        with open(0 if path == "-" else path, "rb") as file:
            return read_log(file, path, rules)
    except OSError as error:
        raise TorchDoctorError(f"cannot read {quote(path)}: {error.strerror}") from error


def _read_message(typed: str, rules: Rules) -> LogReading:
    reading = read_log(io.BytesIO(os.fsencode(typed)), "That message", rules)
    if reading.causes or reading.deaths:
        return reading
    word = typed.lower()
    near = get_close_matches(word, rules.names, 1, 0.8)
    near = near or [name for name in rules.names if len(word) > 2 and word in name]
    if typed == "-" or os.path.isfile(typed):
        hint = f"To read it as a log: {command('torchdoctor', 'explain', '--log', typed)}"
    elif near := near or get_close_matches(word, rules.names):
        hint = f"Did you mean {' or '.join(listing(near).rsplit(' and ', 1))}?"
    else:
        hint = "To list the rules: torchdoctor explain"
    raise TorchDoctorError(f"{typed!r} is not a rule, nor a message that torchdoctor knows", hint)


def _print_rules(name: str | None, rules: Rules, report_format: ReportFormat) -> None:
    document = rules_json(rules, [name] if name else rules.names)
    if report_format == "json":
        write(as_json(document))
    elif report_format == "markdown":
        write(rule_page(document["rules"][0]) if name else rule_list(document))
    else:
        show(rule_lines(document["rules"][0]) if name else list_lines(document))


def _print_reading(reading: LogReading, rules: Rules, report_format: ReportFormat) -> int:
    if reading.unread and not (reading.causes or reading.deaths):
        raise TorchDoctorError(
            f"cannot read {reading.name} to its end: {reading.unread}",
            f"There is no known symptom in the {reading.lines:,} lines before that.",
        )
    document = log_json(reading, rules)
    if report_format == "json":
        write(as_json(document))
    elif report_format == "markdown":
        write(log_ticket(document, read_invocation()))
    else:
        show(log_lines(document))
    return ERRORS_FOUND if reading.causes else 0
