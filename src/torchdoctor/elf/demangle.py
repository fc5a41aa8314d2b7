"""C++ names, made readable."""

import re

_LONGEST_NAME = 2000


def demangle(name: str) -> str:
    """The name itself where it is not a C++ name, or one that the library cannot read."""
    if not name.startswith("_Z") or len(name) > _LONGEST_NAME:
        return name
    import itanium_demangler

    try:
        tree = itanium_demangler.parse(name)
        # It puts a method's const before the parameters.
        return re.sub(r"^([^(]*) const(\(.*\))$", r"\1\2 const", str(tree)) if tree else name
    except Exception:  # it covers part of the grammar, and fails in many ways on the rest
        return name
