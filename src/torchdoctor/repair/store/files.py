"""Small writes that are on the disk when they return, and never go through a symlink."""

import errno
import os
import shutil
from contextlib import suppress

from torchdoctor.repair.store.metadata import copy_metadata
from torchdoctor.repair.store.state import State

_NO_HARD_LINK = (errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EACCES)


def write_new(path: str, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            raise
    finally:
        os.close(descriptor)


def make_link(path: str, link: State) -> None:
    os.symlink(link.target, path)
    with suppress(OSError):  # a link's owner decides nothing, so it is no reason to refuse
        os.lchown(path, link.owner, link.group)


def clone(source: str, destination: str) -> None:
    """A second name for a regular file; failing that, a copy with the same metadata."""
    try:
        os.link(source, destination, follow_symlinks=False)
        return
    except OSError as error:
        if error.errno not in _NO_HARD_LINK:
            raise
    info = os.stat(source)
    os.close(os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    shutil.copyfile(source, destination)
    os.utime(destination, ns=(info.st_atime_ns, info.st_mtime_ns))
    copy_metadata(source, destination)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def remove_if_empty(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise
