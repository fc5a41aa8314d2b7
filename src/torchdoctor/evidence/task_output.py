"""How a task's answer travels in srun's labelled output."""

import base64
import re
import zlib
from dataclasses import dataclass, field

from torchdoctor.core import limits

_MARK = "@torchdoctor"
TASK_LINE = re.compile(rf" *(\d+): (?:{_MARK} (node|data|exit) )?(.*)")
# Slurm cuts a line at 1,024 bytes, and other tasks' output may then come between the pieces.
_LINE_LENGTH = 600
# The shell outlives a crash of the command, and tells a node that started from one that did not.
TASK_SCRIPT = f'echo "{_MARK} node $SLURMD_NODENAME"; "$@" 2>&1; s=$?; echo; echo "{_MARK} exit $s"'


@dataclass
class Reply:
    """`status` is None where the task never came to an end."""

    status: int | None = None
    pieces: list[str] = field(default_factory=list)
    last_line: str = ""  # of its other output

    @property
    def message(self) -> bytes | None:
        try:
            unpacker = zlib.decompressobj()
            message = unpacker.decompress(base64.b64decode("".join(self.pieces)), limits.JSON_BYTES)
        except (ValueError, zlib.error):
            return None
        return message if unpacker.eof else None


def as_lines(message: bytes) -> str:
    """What a task prints, for `Reply.message` to give it back."""
    text = base64.b64encode(zlib.compress(message)).decode()
    starts = range(0, len(text), _LINE_LENGTH)
    return "\n" + "".join(f"{_MARK} data {text[at : at + _LINE_LENGTH]}\n" for at in starts)


def replies_in(output: str) -> dict[str, Reply]:
    by_task: dict[str, Reply] = {}
    by_node = {}
    for match in filter(None, map(TASK_LINE.fullmatch, output.split("\n"))):
        task, kind, text = match.groups()
        reply = by_task.setdefault(task, Reply())
        if kind == "node":
            by_node[text] = reply
        elif kind == "data":
            reply.pieces.append(text)
        elif kind == "exit" and re.fullmatch("[0-9]{1,3}", text):
            reply.status = int(text)
        elif text.strip():
            reply.last_line = text.strip()
    return by_node
