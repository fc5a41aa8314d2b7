"""What the editor returns: bytes to write over a copy of the file, or a refusal."""

from torchdoctor.core.values import frozen


@frozen
class Patch:
    """`writes` are (offset, bytes), applied in order to a copy that is extended to `size`."""

    writes: tuple[tuple[int, bytes], ...]
    size: int
    caveats: tuple[str, ...] = ()


class SenselessEdit(Exception):
    """No engine should make this edit. The text completes "the file ..."."""


class UnsupportedLayout(Exception):
    """The built-in editor cannot make this edit safely. The text completes "the file ..."."""


class WrongResult(Exception):
    """An edited copy failed its check. The text says what is wrong with the copy."""
