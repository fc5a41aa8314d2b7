"""The memory that the files of one scan share, however many they are."""

from collections.abc import Callable

from torchdoctor.core import limits
from torchdoctor.elf.image import Blocks


class Room:
    def __init__(self) -> None:
        self.symbols_left = limits.KEPT_SYMBOLS
        self.string_bytes_left = limits.KEPT_STRING_BYTES
        self.shares: dict[Share, None] = {}  # oldest first
        self.blocks: Blocks = {}


class Share:
    """One table's part of the room. `forget` drops the table, to be read again if it is needed."""

    def __init__(self, room: Room, forget: Callable[[], object]) -> None:
        self._room = room
        self._forget = forget
        self._symbols = self._string_bytes = 0

    def take_symbols(self, count: int) -> None:
        room = self._room
        room.shares[self] = None
        while count > room.symbols_left and (oldest := next(iter(room.shares))) is not self:
            oldest.give_back()
        room.symbols_left -= count
        self._symbols += count

    def take_strings(self, length: int) -> bool:
        """False if they do not fit."""
        if length > self._room.string_bytes_left:
            return False
        self._room.string_bytes_left -= length
        self._string_bytes = length
        return True

    def give_back(self) -> None:
        self._room.shares.pop(self, None)
        self._room.symbols_left += self._symbols
        self._room.string_bytes_left += self._string_bytes
        self._forget()
