"""The short cuts of skimming, held against parsing the whole."""

import pytest

from torchdoctor.installs.python.imports.conditions import Setting
from torchdoctor.installs.python.imports.parsing import Reader, parse
from torchdoctor.installs.python.imports.skimming import skim

SOURCES = {
    "lists": "from a import (b,  # c)\n\n    d as e,\n)\nimport f.g as h, i.j\nfrom . import k\n",
    "a name with as in it": "from base import last, asks\nimport classes\n",
    "a blank line in the last list": "from a import (\n    b,\n\n    c,\n)\n",
    "strings": 'import a\n"""\nimport no\n"""\n\nimport b  # """\nimport c\n',
    "an import in the later clause": "if TYPE_CHECKING:\n    x = 1\nelse:\n    import a\n",
    "a function before a decided clause": """
if sys.platform == "win32":
    @wraps(g)
    def f(
        x,
    ):
        import no

        return x
elif sys.platform == "linux":
    import a
""",
    "a function with a line at column 0": """
try:
    def f():
        x = 1
# a comment
        import no
    import a
except ImportError:
    pass
""",
    "functions in strings": """
try:
    one = '''
    def f():
        pass'''
    import a
    other = '''
    def g():
        pass'''
except ImportError:
    pass
""",
}


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("name", SOURCES)
def test_skimming_gives_what_parsing_does(name, ending):
    source, setting = SOURCES[name].replace("\n", ending).encode(), Setting((3, 11))
    assert skim(source, setting) == parse(source, Reader(setting)) != ()
