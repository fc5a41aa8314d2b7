"""Gives a new file the mode, owner, group and extended attributes of an old one, or refuses."""

import errno
import os
import stat
from contextlib import suppress

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.core.text import command

# These describe one inode's bytes or where they are stored, so a copy must have its own.
_NOT_COPIED = (
    "security.ima",
    "security.evm",
    "lustre.",
    "trusted.lov",
    "trusted.lma",
    "trusted.link",
    "trusted.som",
    "trusted.overlay.",
    "user.overlay.",
)
_NOT_ALLOWED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP)


def copy_metadata(source: str, destination: str) -> None:
    """`destination` is a file that we have just made.

    For a symlink, the owner is the link's and the rest is its target's, less any privileges.
    """
    wanted, mode = os.lstat(source), stat.S_IMODE(os.stat(source).st_mode)
    if stat.S_ISLNK(wanted.st_mode):
        mode &= 0o777
    descriptor = os.open(destination, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        # In this order: chown clears set-id bits and capabilities, and user.* needs write access.
        _copy_owner(source, wanted, descriptor)
        _copy_attributes(source, descriptor)
        if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
            os.fchmod(descriptor, mode)
        if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:  # chmod drops set-gid silently
            raise TorchDoctorError(
                f"a copy of {source} cannot be given its mode, {mode:o}",
                "Run the command as a member of the file's group.",
            )
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def share_like(folder: str, path: str, mask: int = 0o2777) -> None:
    """Lets those who may change `folder` use a part of its store too, as far as we may."""
    model = os.stat(folder)
    if model.st_mode & stat.S_ISVTX:  # others may add files there, but not touch ours
        mask &= ~0o022
    else:
        with suppress(OSError):
            os.lchown(path, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
    with suppress(OSError):
        os.chmod(path, (model.st_mode | 0o700) & mask)


def _copy_owner(source: str, wanted: os.stat_result, descriptor: int) -> None:
    have = os.fstat(descriptor)
    if (have.st_uid, have.st_gid) == (wanted.st_uid, wanted.st_gid):
        return
    try:
        os.fchown(descriptor, wanted.st_uid, wanted.st_gid)
    except OSError as error:
        if error.errno not in _NOT_ALLOWED:
            raise
        if have.st_uid != wanted.st_uid:
            raise TorchDoctorError(
                f"{source} belongs to user {wanted.st_uid}, and a copy made by you would not",
                "Ask its owner to run the command, or run it on your own copy of the install.",
            ) from error
        raise TorchDoctorError(
            f"{source} belongs to group {wanted.st_gid}, which you cannot give to a copy of it",
            f"Give it a group of yours first: {command('chgrp', str(have.st_gid), source)}",
        ) from error


def _copy_attributes(source: str, descriptor: int) -> None:
    wanted, have = _attributes(source), _attributes(descriptor)
    if os.path.islink(source):
        wanted.pop("security.capability", None)
    for name in sorted(wanted.keys() | have.keys(), reverse=True):  # user.* before any ACL
        try:
            if name not in wanted:
                if name.startswith("system.posix_acl"):  # inherited from the folder
                    os.removexattr(descriptor, name)
            elif have.get(name) != wanted[name]:
                os.setxattr(descriptor, name, wanted[name])
        except OSError as error:
            if error.errno not in _NOT_ALLOWED:
                raise
            raise TorchDoctorError(
                f"a copy of {source} cannot keep its attribute {name}: {error.strerror}",
                "Ask an administrator to run the command.",
            ) from error


def _attributes(file: str | int) -> dict[str, bytes]:
    try:
        names = os.listxattr(file)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENOSYS):
            raise
        return {}
    return {name: os.getxattr(file, name) for name in names if not name.startswith(_NOT_COPIED)}
