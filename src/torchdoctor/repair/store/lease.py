"""A lock for mounts whose kernel locks are absent, or known only to one node.

The lease is a folder that holds one file named after its holder, who keeps touching it. It is
taken by a rename, which the file server refuses while the folder is occupied. A waiter that sees
no touch for a while removes that one file, so it can never evict a holder who came later.
"""

import errno
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from torchdoctor.core.errors import TorchDoctorError
from torchdoctor.repair.store.files import remove, write_new
from torchdoctor.repair.store.layout import Store, listdir, require_plain_folder
from torchdoctor.repair.store.metadata import share_like

PATIENCE = 90.0  # seconds, on the waiter's own clock; NFS caches attributes for up to 60


class Lease:
    def __init__(
        self, store: Store, on_wait: Callable[[], None], patience: float = PATIENCE
    ) -> None:
        self._store = store
        self._on_wait = on_wait
        self._patience = patience
        self._name = secrets.token_hex(8)
        self._token = f"{store.lease}/{self._name}"
        self._done = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "Lease":
        require_plain_folder(self._store.lease)
        seen, since, pause = None, time.monotonic(), 0.01
        while not self._try():
            self._on_wait()
            holders = self._holders()
            if holders != seen:
                seen, since = holders, time.monotonic()
            elif time.monotonic() - since > self._patience:
                for token in holders:
                    remove(token)
            pause = min(pause * 1.5, self._patience / 30)
            time.sleep(pause)
        for name in listdir(self._store.folder):  # offers of killed runs; a live one offers again
            if name.startswith("lease-") and os.path.isdir(path := f"{self._store.folder}/{name}"):
                shutil.rmtree(path, ignore_errors=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._heart.join()
        with suppress(OSError):
            os.unlink(self._token)
            os.rmdir(self._store.lease)

    def confirm(self) -> None:
        try:
            os.utime(self._token)
        except FileNotFoundError:
            raise LockLostError(
                f"this run was paused for so long that another took over {self._store.home}",
                "Run the command again.",
            ) from None

    def _try(self) -> bool:
        offer = f"{self._store.lease}-{self._name}"
        os.mkdir(offer)
        try:
            share_like(self._store.home, offer)
            write_new(f"{offer}/{self._name}", b"")
            os.rename(offer, self._store.lease)
        except OSError as error:
            shutil.rmtree(offer, ignore_errors=True)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        return os.path.exists(self._token)  # a repeated NFS request can report a false failure

    def _holders(self) -> dict[str, int]:
        holders = {}
        for name in listdir(self._store.lease):
            with suppress(OSError):
                token = f"{self._store.lease}/{name}"
                holders[token] = os.lstat(token).st_mtime_ns
        return holders

    def _beat(self) -> None:
        while not self._done.wait(self._patience / 30):
            with suppress(OSError):
                os.utime(self._token)


class LockLostError(TorchDoctorError):
    """The store is another run's now, so not even cleaning up is allowed."""
