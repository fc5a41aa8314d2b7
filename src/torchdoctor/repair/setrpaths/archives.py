"""Patches the ELF members of a wheel or a jar."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from zipfile import ZipFile, ZipInfo

from torchdoctor.core.changes import ElfEdit
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.filesystem import FileView
from torchdoctor.elf.constants import ELF_MAGIC
from torchdoctor.elf.file import ElfStore
from torchdoctor.repair.rewrite import Engine, write_edited
from torchdoctor.repair.setrpaths import zips
from torchdoctor.repair.setrpaths.edits import decide
from torchdoctor.repair.setrpaths.repack import repack
from torchdoctor.repair.setrpaths.request import Request
from torchdoctor.repair.store import record
from torchdoctor.repair.store.caveats import merged
from torchdoctor.repair.store.files import write_new
from torchdoctor.repair.store.state import state_of

SUFFIXES = (".whl", ".jar")
_RECORD = re.compile(r"[^/]+\.dist-info/RECORD")
_SIGNATURE = re.compile(r"[^/]+\.dist-info/RECORD\.(jws|p7s)|(?i:META-INF/[^/]+\.SF)")


def elf_members(archive: ZipFile) -> list[ZipInfo]:
    def is_elf(member: ZipInfo) -> bool:
        with archive.open(member) as content:
            return content.read(len(ELF_MAGIC)) == ELF_MAGIC

    return [member for member in archive.infolist() if zips.is_regular(member) and is_elf(member)]


@dataclass
class ArchivePatch:
    """What needs doing shows only once members are unpacked, so `write` also fills in that."""

    path: str
    request: Request
    engine: Engine
    progress: Callable[[int, int], None]
    edits: dict[str, ElfEdit] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def write(self, destination: str) -> list[str]:
        """Creates `destination` only if some member changes."""
        by_member, replacements = {}, {}
        with zips.opened(self.path) as archive:
            for number, member in enumerate(elf_members(archive)):
                patched = f"{destination}.{number}"
                by_member[member.filename] = self._patch(archive, member, patched)
                if os.path.exists(patched):
                    replacements[member] = patched
            caveats = [f"in {self.path}, {caveat}" for caveat in merged(by_member)]
            if replacements:
                caveats += self._check_signature(archive)
                replacements |= self._records(archive, replacements, f"{destination}.record")
                repack(archive, destination, replacements, self.progress)
        for scratch in replacements.values():
            os.unlink(scratch)
        return caveats

    def _patch(self, archive: ZipFile, member: ZipInfo, patched: str) -> tuple[str, ...]:
        label, unpacked = f"{self.path}:{member.filename}", f"{patched}.in"
        zips.extract(archive, member, unpacked)
        decision = decide(ElfStore(FileView()).open(unpacked), self.request)
        caveats: tuple[str, ...] = ()
        if decision.skipped:
            self.skipped[label] = decision.skipped
        if decision.edit:
            try:
                caveats = write_edited(unpacked, patched, decision.edit, self.engine)
            except TorchDoctorError as error:
                message = error.message.replace(unpacked, label)
                raise TorchDoctorError(message, *error.hints) from error
            self.edits[label] = decision.edit
        os.unlink(unpacked)
        return caveats

    def _check_signature(self, archive: ZipFile) -> list[str]:
        if not any(map(_SIGNATURE.fullmatch, archive.namelist())):
            return []
        if self.request.force:
            return [f"The signature of {self.path} no longer holds."]
        raise TorchDoctorError(
            f"{self.path} is signed, and patching it would break the signature",
            "To patch it anyway, use --force, and then sign it again.",
        )

    def _records(
        self, archive: ZipFile, patched: dict[ZipInfo, str], scratch: str
    ) -> dict[ZipInfo, str]:
        states = {_name_in_record(member): state_of(file) for member, file in patched.items()}
        records = {}
        for number, member in enumerate(archive.infolist()):
            if _RECORD.fullmatch(member.filename):
                record.check_size(f"{self.path}:{member.filename}", member.file_size)
                with archive.open(member) as content:
                    text = content.read(member.file_size)
                records[member] = f"{scratch}{number}"
                write_new(records[member], record.updated(text, states))
        return records


def _name_in_record(member: ZipInfo) -> str:
    """A RECORD is in UTF-8, and is read as file names are, whatever the locale makes of it."""
    return os.path.normpath(os.fsdecode(member.filename.encode()))
