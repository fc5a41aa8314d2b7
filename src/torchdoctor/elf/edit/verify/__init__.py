"""Checks an edited copy against its original.

It reads both with pyelftools and shares no code with the project's reader or the editor, so that
one misunderstanding cannot both cause a fault and hide it.
"""

import struct
from typing import BinaryIO

from elftools.common.exceptions import ELFError

from torchdoctor.core.changes import ElfEdit
from torchdoctor.elf.edit.patch import WrongResult
from torchdoctor.elf.edit.verify.content import check_code_kept, check_nothing_else_changed
from torchdoctor.elf.edit.verify.layout import check_layout
from torchdoctor.elf.edit.verify.meaning import check_meaning
from torchdoctor.elf.edit.verify.reading import Reading


def verify(original: BinaryIO, copy: BinaryIO, edit: ElfEdit, *, relinked: bool = False) -> None:
    """Raises WrongResult. A `relinked` copy may give its code and data new addresses."""
    try:
        old, new = Reading(original), Reading(copy)
        check_layout(old, new)
        check_meaning(old, new, edit)
        if relinked:
            check_code_kept(old, new)
        else:
            check_nothing_else_changed(old, new)
    except (ELFError, ValueError, OverflowError, struct.error) as error:
        raise WrongResult(f"pyelftools cannot read it: {error}") from error
