"""The first code of the zipapp to run. Python 2.7 and 3.6 have to understand it too."""

import os
import sys

ARCHIVE = os.path.abspath(os.path.dirname(__file__))

if sys.version_info < (3, 10):
    import torchdoctor_too_old

    sys.stderr.write(torchdoctor_too_old.message(ARCHIVE))
    sys.exit(2)

import torchdoctor_start

torchdoctor_start.start(ARCHIVE)
