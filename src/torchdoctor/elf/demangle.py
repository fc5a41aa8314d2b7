"""C++ names, made readable."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator

from torchdoctor.core import limits


def demangle(name: str) -> str:
    """The name itself where it is not a C++ name, or one that the library cannot read."""
    if not name.startswith("_Z") or len(name) > limits.MANGLED_BYTES:
        return name
    import itanium_demangler

    try:
        with _limited_calls():
            text = str(itanium_demangler.parse(name) or name)
    except Exception:  # it covers part of the grammar, and fails in many ways on the rest
        return name
    # It puts a method's const before the parameters.
    return re.sub(r"^([^(]*) const(\(.*\))$", r"\1\2 const", text)


@contextlib.contextmanager
def _limited_calls() -> Iterator[None]:
    """A name can refer back to its own parts, and so double in length every few bytes."""
    calls, earlier = itertools.count(), sys.gettrace()

    def on_call(*_: object) -> None:
        if next(calls) > limits.DEMANGLING_CALLS:
            raise OverflowError

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)
