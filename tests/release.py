"""What users get: a repository made of the working tree, and the wheel and zipapp built in it."""

import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

from tests.support import bed

ROOT = Path(__file__).parents[1]
OLDEST, NEWEST = "3.10", "3.15"
# How this machine reaches its package index.
INDEX_ENV = {
    name: value
    for name, value in os.environ.items()
    if name.upper().startswith(("PIP_", "UV_", "SSL_", "HTTP", "NO_PROXY", "REQUESTS_"))
}


def python(version):
    return bed(f"python-{version}") / "bin/python3"


def _run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Release:
    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def repository(self):
        copy = self.folder / "repository"
        names = _run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")
        for name in (name for name in names if (ROOT / name).is_file()):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
            _run("git", *words, cwd=copy)
        return copy

    @property
    def url(self):
        return f"git+file://{self.repository}"

    @cached_property
    def zipapp(self):
        """With bytecode for the tests' own Python and the newest, and none for the oldest."""
        _run("make", "zipapp", f"ARGS=--bytecode-for {python(NEWEST)}", cwd=self.repository)
        return self.repository / "dist/torchdoctor.pyz"

    @property
    def wheel(self):
        (wheel,) = self.zipapp.parent.glob("*.whl")
        return wheel
