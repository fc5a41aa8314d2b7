"""`make docs`: writes the pages of the manual that are made from the source."""

import inspect
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools import rule_pages
from torchdoctor.cli.declarations import COMMAND_NAMES, Argument, Command, Option, Parameter

_DOCS = Path(__file__).parents[1] / "docs"
# Each group is listed once, under its title. A command that has only part of one lists that part.
_MODELLING = [p for p in Command("tree").parameters if p in Command("preflight").parameters]
_TARGET = [p for p in Command("tree").parameters if p in Command("why").parameters]
_GROUPS = {
    "Arguments that name what to check": [p for p in _TARGET if p not in _MODELLING],
    "Options for modelling a process": _MODELLING,
}
_MORE = {
    "scan": "discovery",
    "tree": "inspecting",
    "why": "inspecting",
    "fix": "repair",
    "undo": "repair#undo",
    "setrpaths": "setrpaths",
    "preflight": "preflight",
    "trace": "trace",
    "audit": "audit",
    "node": "node-checks#check-before-queueing",
    "diff": "inspecting#compare-two-machines",
    "explain": "help-desk",
}
_OPENING = """\
# Commands

<!-- Made by `make docs` from the commands' help and tools/docs.py. Change the text there. -->

Each command prints its part with `--help`. `torchdoctor --version` prints the release.
[Exit statuses](#exit-statuses) and [output](#output) are at the end of this page, and
[inspecting](inspecting.md#what-if) has examples of the options that commands share.
"""
_CLOSING = """\
## Exit statuses

| Command | 0 | 1 |
|---|---|---|
| `scan` | No errors | Errors; with `--strict`, warnings too |
| `scan` of [wheels](wheels.md) | Each package has a wheel that passes | Some package has none |
| `fix` | No errors are left, or would be under `--dry-run` | Some are |
| `preflight` | Passed, or [not checked](preflight.md#outcomes) | Failed |
| `audit` | No install has an error | One has |
| `tree`, `why` | All is resolved | Something is unresolved, or nothing asks for NAME |
| `diff` | No difference | A difference |
| `explain` | It was explained, or the log has no symptom of a rule | The log has one |
| `undo`, `setrpaths` | Done, or nothing to do | |
| `node` | Done | |

Status 2 means, for every command, that it could not do its work: wrong usage, nothing to scan, an
unknown rule, a file that cannot be read to its end or used, too many files for its
[memory](limits.md#memory), a refused repair, or a bug. After a bug, `TORCHDOCTOR_DEBUG=1` prints
the traceback.

Once `preflight` has started its COMMAND, the status is that command's. One that cannot be started
gives 127 or 126, as in a shell. `trace` always ends as its COMMAND did.

## Output

Reports go to stdout, and progress and errors to stderr. When `preflight` has a COMMAND, stdout is
the job's and the report goes to stderr.

Colour is used only on a terminal, and not when `NO_COLOR` is set. A command is never wrapped, so it
can be pasted. The sentences of `scan` and `fix` are wrapped only on a terminal, so a log can be
searched. `explain` always wraps its own. Scripts should read [the JSON report](json.md).\
"""


def generated() -> dict[Path, str]:
    return {_DOCS / "commands.md": "\n".join(_commands_page()) + "\n"} | rule_pages.generated()


def _commands_page() -> Iterator[str]:
    commands = [Command(name) for name in COMMAND_NAMES]
    yield from [_OPENING, "| Command | Does | More |", "|---|---|---|"]
    for command in commands:
        name = command.name
        summary = _paragraphs(command)[0].removesuffix(".")
        yield f"| [`{name}`](#{name}) | {summary} | {_link_to_more(name)} |"
    for command in commands:
        yield from _section(command)
    for title, group in _GROUPS.items():
        yield from ["", f"## {title}", *_table(group)]
    yield from ["", _CLOSING]


def _section(command: Command) -> Iterator[str]:
    arguments = [p.declared.metavar for p in command.parameters if isinstance(p.declared, Argument)]
    rest = [command.unparsed.usage] if command.unparsed and command.unparsed.usage else []
    usage = " ".join(["torchdoctor", command.name, "[OPTIONS]", *arguments, *rest])
    yield from ["", f"## {command.name}", "", "```text", usage, "```"]
    _, *paragraphs = _paragraphs(command)
    for paragraph in paragraphs:
        label, _, lines = paragraph.partition(":")
        if label in ("Example", "Examples"):
            yield from ["", "<!-- not run: the help's example, with no install behind it -->"]
            yield from ["```sh", *map(str.strip, lines.strip().splitlines()), "```"]
        else:
            yield from ["", textwrap.fill(paragraph, 100, break_on_hyphens=False)]
    if not command.parameters:
        yield from ["", f"See {_link_to_more(command.name)}."]
        return
    own, links = command.parameters, []
    for title, group in _GROUPS.items():
        if all(parameter in own for parameter in group):
            own = [parameter for parameter in own if parameter not in group]
            links.append(f"[{title.lower()}](#{title.lower().replace(' ', '-')})")
    yield from _table(own)
    if links:
        yield from ["", "It also takes the " + " and the\n".join(links) + "."]


def _link_to_more(name: str) -> str:
    page, mark, anchor = _MORE[name].partition("#")
    return f"[{page}]({page}.md{mark}{anchor})"


def _paragraphs(command: Command) -> list[str]:
    return inspect.cleandoc(command.function.__doc__ or "").split("\n\n")


def _table(parameters: Iterable[Parameter]) -> Iterator[str]:
    yield from ["", "| Argument | Meaning |", "|---|---|"]
    for parameter in parameters:
        declared = parameter.declared
        if isinstance(declared, Argument):
            yield f"| `{declared.metavar}` | {declared.help} |"
        elif not declared.is_hidden:
            yield _option_row(parameter, declared)


def _option_row(parameter: Parameter, option: Option) -> str:
    value = r"\|".join(parameter.choices) or option.metavar
    default = f" The default is `{parameter.default}`." if parameter.choices else ""
    repeatable = " Repeatable." if parameter.is_repeated else ""
    spelling = f"{option.flag} {value}" if value else option.flag
    return f"| `{spelling}` | {option.help}{default}{repeatable} |"


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
