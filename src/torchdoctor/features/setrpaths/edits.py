"""Works out what the user asks of every file, and from that the edit for one ELF file."""

import os
from collections.abc import Mapping, Sequence

from torchdoctor.core.changes import ElfEdit, SearchPath, entry_key
from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.values import frozen
from torchdoctor.elf import constants as c
from torchdoctor.elf.file import ElfFile
from torchdoctor.elf.image import ElfError
from torchdoctor.elf.linkage import Linkage
from torchdoctor.fs.view import FileView
from torchdoctor.repair.requested import check_added_folder

_FIRST_LIB64_STACK = 2023


@frozen
class SoftwareStack:
    """A software stack has a glibc of its own below `root`, which `variable` names."""

    variable: str
    root: str
    loader_folders: tuple[str, ...]  # The likelier folder comes first.


@frozen
class SetrpathsRequest:
    """The request is what the command line and the environment ask of every file."""

    folders: tuple[str, ...] = ()
    add_origin: bool = False
    stack: SoftwareStack | None = None
    any_interpreter: bool = False
    force: bool = False


def make_request(
    env: Mapping[str, str],
    *,
    add_paths: Sequence[str] = (),
    add_origin: bool = False,
    any_interpreter: bool = False,
    force: bool = False,
) -> SetrpathsRequest:
    """Checks the folders to add, unless `force` is set, and finds the software stack in `env`."""
    view = FileView()
    folders = [folder for value in add_paths for folder in value.split(":")]
    if not force:
        for folder in folders:
            check_added_folder(view, folder, env)
    # The loader would read a relative entry from the working directory of each job.
    entries = [
        folder if folder[0] in "/$" else view.absolute(folder) for folder in folders if folder
    ]
    return SetrpathsRequest(
        tuple(entries), add_origin, _software_stack(env, view), any_interpreter, force
    )


def _software_stack(env: Mapping[str, str], view: FileView) -> SoftwareStack | None:
    for variable in ("NIXUSER_PROFILE", "EPREFIX", "EESSI_EPREFIX"):
        if root := env.get(variable):
            year = env.get("EBVERSIONGENTOO", "").strip()
            is_old = year.isdecimal() and int(year[:9]) < _FIRST_LIB64_STACK
            lib_first = is_old or variable == "NIXUSER_PROFILE"
            folders = ("lib", "lib64") if lib_first else ("lib64", "lib")
            return SoftwareStack(
                variable, root if os.path.isabs(root) else view.absolute(root), folders
            )
    return None


@frozen
class _GlibcLoader:
    """These are the names and the usual folder of glibc's loader on one architecture."""

    name: str
    standard_folder: str
    lsb_name: str

    def is_standard(self, interpreter: str) -> bool:
        """Tells whether an interpreter is this loader in its usual folder."""
        return interpreter.startswith(f"{self.standard_folder}/{self.name}")

    def is_glibc(self, interpreter: str) -> bool:
        """Tells whether an interpreter is this loader in any folder, or its LSB alias."""
        return self.name in interpreter or self.lsb_name in interpreter


_LOADERS = {
    c.EM_X86_64: _GlibcLoader("ld-linux-x86-64.so.2", "/lib64", "ld-lsb-x86-64.so.3"),
    c.EM_AARCH64: _GlibcLoader("ld-linux-aarch64.so.1", "/lib", "ld-lsb-aarch64.so.3"),
}


@frozen
class EditDecision:
    """A decision holds a file's edit, or the reason to skip it, or neither if it needs nothing."""

    edit: ElfEdit | None = None
    skipped: str | None = None  # This says why a file that one might expect to change does not.
    is_damaged: bool = False


def decide_edit(elf: ElfFile, request: SetrpathsRequest) -> EditDecision:
    """Works out the interpreter and the RPATH that the request gives one file."""
    try:
        header, layout = elf.image.header, elf.image.layout
        if header.e_type not in (c.ET_DYN, c.ET_EXEC):
            return EditDecision()
        linkage = elf.linkage
    except ElfError as error:
        return EditDecision(skipped=f"it {error}", is_damaged=True)
    # A loader or a static program needs nothing, and glibc's abort if they find an RPATH.
    if not elf.image.dynamic or not (linkage.interpreter or linkage.needed):
        return EditDecision()
    loader = _LOADERS.get(header.e_machine)
    if loader is None or (layout.bits, layout.order) != (64, "little"):
        return EditDecision(skipped=f"it is for {layout.bits}-bit {elf.machine}")
    interpreter = None
    if linkage.interpreter and request.stack:
        wanted = _stack_loader(request.stack, loader, request.force)
        if wanted is None and _has_some_loader(request.stack):
            return EditDecision(skipped=f"it is for {elf.machine}, and the software stack is not")
        if linkage.interpreter != wanted:
            if reason := _why_kept(linkage.interpreter, loader, request):
                return EditDecision(skipped=reason)
            if wanted is None:
                raise _no_loader(request.stack, loader)
            interpreter = wanted
    edit = ElfEdit(_search_path(linkage, request), interpreter=interpreter)
    return EditDecision(edit if linkage.after(edit) != linkage else None)


def _search_path(linkage: Linkage, request: SetrpathsRequest) -> SearchPath | None:
    front: dict[str, str] = {}
    for entry in (*request.folders, *(["$ORIGIN"] if request.add_origin else [])):
        front.setdefault(entry_key(entry), entry)
    old = linkage.search_path.entries
    entries = (*front.values(), *(entry for entry in old if entry_key(entry) not in front))
    if entries == old and not request.folders:  # Here setrpaths.sh leaves even the tag alone.
        return None
    return SearchPath("rpath", entries)


def _why_kept(interpreter: str, loader: _GlibcLoader, request: SetrpathsRequest) -> str | None:
    if not loader.is_glibc(interpreter):
        return f"its interpreter, {interpreter}, is not glibc's"
    if not (request.any_interpreter or loader.is_standard(interpreter)):
        return f"its interpreter is {interpreter}; --any_interpreter would replace that"
    return None


def _loader_paths(stack: SoftwareStack, loader: _GlibcLoader) -> list[str]:
    return [os.path.join(stack.root, folder, loader.name) for folder in stack.loader_folders]


def _stack_loader(stack: SoftwareStack, loader: _GlibcLoader, force: bool) -> str | None:
    places = _loader_paths(stack, loader)
    assumed = places[0] if force and not _has_some_loader(stack) else None
    return next(filter(os.path.isfile, places), assumed)


def _has_some_loader(stack: SoftwareStack) -> bool:
    return any(
        os.path.isfile(p) for loader in _LOADERS.values() for p in _loader_paths(stack, loader)
    )


def _no_loader(stack: SoftwareStack, loader: _GlibcLoader) -> TorchDoctorError:
    return TorchDoctorError(
        f"{stack.variable} is {stack.root}, but there is no {_loader_paths(stack, loader)[0]}, "
        "and a program pointed at it would not start",
        f"Load the software stack's module, or unset {stack.variable} to keep the interpreters.",
        "To write that path anyway, use --force.",
    )
