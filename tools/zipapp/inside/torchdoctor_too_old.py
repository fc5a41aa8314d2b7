"""What the zipapp says on an old Python, in the syntax of 2.7. Clusters keep one in /usr/bin."""

import os
import subprocess
import sys

try:
    from shlex import quote
except ImportError:
    from pipes import quote


def message(archive):
    # type: (str) -> str
    text = "torchdoctor: it needs Python 3.10 or newer, and {} is {}.{}\n"
    text = text.format(sys.executable, *sys.version_info[:2])
    for name in ("python3.{}".format(minor) for minor in range(30, 9, -1)):
        if _starts(name):
            line = " ".join(map(quote, [name, archive] + sys.argv[1:]))
            return text + "  Use the newer one that is here: " + line + "\n"
    return text + "  Load a newer one first. To see which there are: module avail python\n"


def _starts(name):
    # type: (str) -> bool
    with open(os.devnull, "w") as nowhere:
        try:
            return not subprocess.call([name, "-V"], stdout=nowhere, stderr=nowhere)
        except OSError:
            return False
