"""A real terminal, 80 columns wide."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

from tests.support import PLAIN_ENV

BASH, ZSH = ("bash", "--norc", "-i"), ("zsh", "-i")
_SIZE = struct.pack("HHHH", 24, 80, 0, 0)


def on_terminal(command, env, typed=""):
    """All that the terminal receives."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, _SIZE)
    with subprocess.Popen(
        ["timeout", "--foreground", "--signal=KILL", "60", *map(str, command)],
        env=PLAIN_ENV | {"TERM": "xterm"} | {name: str(value) for name, value in env.items()},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    ):
        os.close(theirs)
        os.write(ours, typed.encode())
        received = b""
        with contextlib.suppress(OSError):  # which is how a terminal says that all have left
            while data := os.read(ours, 4096):
                received += data
    os.close(ours)
    return received.decode().replace("\r\n", "\n")


def completed(keys, env, setup='eval "$(torchdoctor --show-completion)"', shell=BASH):
    """The line that an interactive shell makes of these keys."""
    to_start_of_line = "\x01"
    typed = f'{setup}\n{keys}{to_start_of_line}echo "line"is \nexit\n'
    output = on_terminal(shell, env, typed)
    return re.findall(r"lineis (.*)", output)[-1]
