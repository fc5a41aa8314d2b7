"""An ELF file's facts, each parsed once and only when asked for."""

from functools import cached_property, partial

from torchdoctor.core.changes import ElfEdit
from torchdoctor.core.filesystem import FileView
from torchdoctor.elf import constants as c
from torchdoctor.elf.image import ElfError, ElfImage
from torchdoctor.elf.linkage import Linkage, read_linkage
from torchdoctor.elf.relocations import Relocations
from torchdoctor.elf.room import Room, Share
from torchdoctor.elf.symbols import SymbolTable
from torchdoctor.elf.versions import Versions, read_versions


class ElfFile:
    """Any property raises ElfError if the bytes behind it are damaged."""

    def __init__(self, image: ElfImage, room: Room | None = None) -> None:
        self.image = image
        self._room = room or Room()
        self._symbol_damage: str | None = None  # every lookup would otherwise find it anew

    @cached_property
    def linkage(self) -> Linkage:
        return read_linkage(self.image)

    @cached_property
    def versions(self) -> Versions:
        return read_versions(self.image)

    @cached_property
    def relocations(self) -> Relocations:
        return Relocations(self.image)

    @cached_property
    def symbols(self) -> SymbolTable:
        if self._symbol_damage is None:
            share = Share(self._room, partial(vars(self).pop, "symbols", None))
            try:
                return SymbolTable(self.image, self.versions, self.relocations, share)
            except ElfError as error:
                self._symbol_damage = str(error)
                share.give_back()
        raise ElfError(self._symbol_damage)

    @property
    def machine(self) -> str:
        number = self.image.header.e_machine
        return c.MACHINE_NAMES.get(number, f"machine {number}")

    @property
    def is_program(self) -> bool:
        """Meant to be run rather than loaded. Some libraries, like libc, can be both."""
        if self.image.header.e_type == c.ET_EXEC or self.linkage.flags_1 & c.DF_1_PIE:
            return True
        return self.linkage.interpreter is not None and self.linkage.soname is None


class _EditedFile(ElfFile):
    """A file as it will be after an edit, which never touches its symbols."""

    def __init__(self, original: ElfFile, edit: ElfEdit) -> None:
        super().__init__(original.image)
        self._original = original
        self._edit = edit

    @cached_property
    def linkage(self) -> Linkage:
        return self._original.linkage.after(self._edit)

    @property
    def symbols(self) -> SymbolTable:
        return self._original.symbols


class ElfStore:
    """Opens ELF files through a view, and shares one parse among all names of a file."""

    def __init__(self, view: FileView) -> None:
        self.view = view
        self._parsed: dict[object, ElfFile] = {}
        self._room = Room()

    def seen_through(self, view: FileView) -> "ElfStore":
        store = ElfStore(view)
        store._parsed, store._room = self._parsed, self._room
        return store

    def open(self, path: str) -> ElfFile:
        """Raises OSError if the file cannot be opened. Its content is not judged yet."""
        file = self.view.stat(path)
        key = (file.entry.device, file.entry.inode)
        if key not in self._parsed:
            read = partial(self.view.disk.read, file.real_path, file.entry)
            read(0, 0)
            image = ElfImage(read, file.entry.size, self._room.blocks)
            self._parsed[key] = ElfFile(image, self._room)
        return _EditedFile(self._parsed[key], file.edit) if file.edit else self._parsed[key]

    def find(self, path: str) -> ElfFile | None:
        """The file, if it is an ELF library or program whose linkage can be read."""
        try:
            elf = self.open(path)
            if elf.image.header.e_type in (c.ET_DYN, c.ET_EXEC) and elf.linkage:
                return elf
        except (OSError, ElfError):
            pass
        return None
