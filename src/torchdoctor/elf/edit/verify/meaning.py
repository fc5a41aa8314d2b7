"""Whether the copy asks of the loader what the original did, plus the edit."""

import os
from bisect import bisect_left
from collections import Counter

from elftools.elf.constants import P_FLAGS

from torchdoctor.core.changes import ElfEdit
from torchdoctor.elf.edit.patch import WrongResult
from torchdoctor.elf.edit.verify.reading import Reading

PATH_TAGS = ("DT_RPATH", "DT_RUNPATH")
DEPENDENCY_TAGS = ("DT_NEEDED", "DT_FILTER", "DT_AUXILIARY")
_NAME_TAGS = ("DT_SONAME", "DT_AUDIT", "DT_DEPAUDIT", "DT_CONFIG")
_FLAG_TAGS = ("DT_FLAGS", "DT_FLAGS_1")
_RUN_TIME_SEGMENTS = ("PT_TLS", "PT_GNU_EH_FRAME", "PT_GNU_RELRO", "PT_GNU_PROPERTY")
_NT_GNU_PROPERTY = (b"\5\0\0\0GNU\0", b"\0\0\0\5GNU\0")  # its type and name, in either order

Names = list[tuple[str | int, bytes]]


def check_meaning(old: Reading, new: Reading, edit: ElfEdit) -> None:
    interpreter = os.fsencode(edit.interpreter) if edit.interpreter else _interpreter(old)
    executable_stack = _has_executable_stack(old) and not edit.clear_executable_stack
    for what, found, expected in (
        ("search path", dict(_names(new, PATH_TAGS)), _expected_paths(old, edit)),
        ("list of libraries", _names(new, DEPENDENCY_TAGS), _expected_dependencies(old, edit)),
        ("interpreter", _interpreter(new), interpreter),
        ("stack permission", _has_executable_stack(new), executable_stack),
        ("name", _names(new, _NAME_TAGS), _names(old, _NAME_TAGS)),
        ("set of dynamic entries", _other_entries(new), _other_entries(old)),
        ("set of program headers", _run_time_segments(new), _run_time_segments(old)),
        ("property note", _property_notes(new), _property_notes(old)),
        ("set of symbol versions", sorted(new.versions()), sorted(old.versions())),
    ):
        if found != expected:
            raise WrongResult(f"its {what} is wrong")
    if not _symbols_agree(old, new):
        raise WrongResult("its symbols have changed")


def _names(file: Reading, tags: tuple[str, ...]) -> Names:
    return [(tag, file.string(value)) for tag, value in file.dynamic if tag in tags]


def _expected_paths(old: Reading, edit: ElfEdit) -> dict[str | int, bytes]:
    if (path := edit.search_path) is None:
        return dict(_names(old, PATH_TAGS))
    return {f"DT_{path.tag.upper()}": os.fsencode(path.text)} if path.entries else {}


def _expected_dependencies(old: Reading, edit: ElfEdit) -> Names:
    names = _names(old, DEPENDENCY_TAGS)
    for name in edit.add_needed:
        if (entry := ("DT_NEEDED", os.fsencode(name))) not in names:
            names.append(entry)
    return names


def _interpreter(file: Reading) -> bytes | None:
    for segment in file.of_type("PT_INTERP"):
        name = file.read(segment.p_offset, segment.p_filesz)
        if not name.endswith(b"\0"):
            raise WrongResult("its interpreter's name has no end")
        return name.partition(b"\0")[0]
    return None


def _has_executable_stack(file: Reading) -> bool:
    if stacks := file.of_type("PT_GNU_STACK"):
        return bool(stacks[-1].p_flags & P_FLAGS.PF_X)
    return bool(file.header.e_machine != "EM_AARCH64")


def _other_entries(file: Reading) -> object:
    return Counter(
        (tag, value if tag in _FLAG_TAGS else None)
        for tag, value in file.dynamic
        if tag not in (*PATH_TAGS, *DEPENDENCY_TAGS)
    )


def _run_time_segments(file: Reading) -> object:
    return Counter(segment.p_type for segment in file.of_type(*_RUN_TIME_SEGMENTS))


def _property_notes(file: Reading) -> object:
    notes = [
        (segment.p_type, file.read(segment.p_offset, segment.p_filesz))
        for segment in file.of_type("PT_NOTE", "PT_GNU_PROPERTY")
    ]
    return {note for note in notes if any(mark in note[1] for mark in _NT_GNU_PROPERTY)}


def _symbols_agree(old: Reading, new: Reading) -> bool:
    if old.symbol_table != new.symbol_table:
        return _symbol_digest(old) == _symbol_digest(new)
    # Only a name that ends after the string tables begin to differ can have changed.
    last_end = old.strings.rfind(0, 0, _common_length(old.strings, new.strings))
    names = (name for name, _, _ in old.symbols() if name > last_end)
    return all(old.string(name) == new.string(name) for name in names)


def _common_length(first: bytes, second: bytes) -> int:
    def differs_by(index: int) -> bool:
        return not second.startswith(memoryview(first)[: index + 1])

    return bisect_left(range(len(first)), True, key=differs_by)


def _symbol_digest(file: Reading) -> int:
    """It ignores order, so that a hundred thousand names need not be held at once."""
    return sum(hash((file.string(name), info, bool(at))) for name, info, at in file.symbols())
