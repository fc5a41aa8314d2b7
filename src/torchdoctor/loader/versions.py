"""The check that each library defines the versions that others need from it."""

from collections.abc import Callable, Iterator

from torchdoctor.elf import constants as c
from torchdoctor.loader.build import LoaderBuild
from torchdoctor.loader.defects import Kind, fatal
from torchdoctor.loader.faults import BadFile, Fault, MissingVersion, UnsupportedRelr
from torchdoctor.loader.objects import LoadedObject

RELR_VERSION = "GLIBC_ABI_DT_RELR"


def check_versions(
    requester: LoadedObject, named: Callable[[str], LoadedObject | None], build: LoaderBuild
) -> Iterator[Fault]:
    needed = requester.elf.versions.needed
    unresolved = {lookup.name for lookup in requester.lookups if not lookup.found}
    for file in dict.fromkeys(version.file or "" for version in needed):
        provider = named(file)
        if provider is None:
            if file not in unresolved:
                reason = f"needs versions from {file}, but no library is loaded under that name"
                says = "Inconsistency detected by ld.so"
                yield BadFile(requester.path, fatal(Kind.DAMAGED, reason, says))
        elif provider.elf.versions.defined:
            for version in needed:
                is_weak = version.flags & c.VER_FLG_WEAK
                if version.file == file and not (is_weak or provider.elf.versions.defines(version)):
                    yield MissingVersion(requester, provider, version)
    if c.DT_RELR in requester.elf.image.tags and _relr_fails(requester, build):
        yield UnsupportedRelr(requester)


def _relr_fails(requester: LoadedObject, build: LoaderBuild) -> bool:
    needed = requester.elf.versions.needed
    if any(version.name == RELR_VERSION for version in needed):
        return False  # the version check has the last word
    if not build.understands_relr:
        return True
    uses_libc = any(name.startswith("libc.so.") for name in requester.elf.linkage.needed)
    return bool(needed) and uses_libc
