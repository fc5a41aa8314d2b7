"""The manual's pages, and the sessions that their code blocks add up to.

docs/contributing.md describes the comments that mark a block.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHELL_LANGUAGES = ("sh", "bash", "console")
_MARK = re.compile(r"<!-- (scene|exits|file|not run): (.+?) -->", re.S)


@dataclass(frozen=True)
class Command:
    line: int
    text: str
    status: int = 0
    shown: str | None = None  # None where the page does not show its output


@dataclass(frozen=True)
class Block:
    line: int  # of its first line of text
    language: str
    text: str
    marks: dict[str, str]

    @property
    def commands(self):
        if "file" in self.marks:
            path = self.marks["file"]
            line = f"mkdir -p \"$(dirname {path})\" && cat > {path} <<'END'\n{self.text}END"
            return [Command(self.line, line)]
        if self.language not in SHELL_LANGUAGES:
            return []
        is_console = self.language == "console"
        prompt = r"\$ " if is_console else r"(?=[^#\n])"
        output = r"((?:(?!\$ ).*\n)*)" if is_console else "()"
        found = list(re.finditer(rf"^{prompt}((?:.*\\\n)*.*)\n{output}", self.text, re.M))
        statuses = self.marks.get("exits", "0 " * len(found)).split()
        assert len(statuses) == len(found), f"line {self.line}: give one status for each command"
        return [
            Command(
                self.line + self.text.count("\n", 0, match.start()),
                match[1],
                int(status),
                match[2] if is_console else None,
            )
            for match, status in zip(found, statuses, strict=True)
        ]


@dataclass(frozen=True)
class Session:
    page: Path
    scene: str
    commands: list[Command] = field(default_factory=list)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    marks = {}
    for token in tokens(page):
        if token.type == "html_block":
            marks |= dict(_MARK.findall(token.content))
        elif token.type == "fence":
            yield Block(token.map[0] + 2, token.info.strip(), token.content, marks)
            marks = {}


def sessions(page):
    found = []
    for block in blocks(page):
        if "scene" in block.marks:
            found.append(Session(page, block.marks["scene"]))
        if found and "not run" not in block.marks:
            found[-1].commands.extend(block.commands)
    return found
