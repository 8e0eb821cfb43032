"""Makes what was written outlast a host that dies."""

import errno
import os
from contextlib import suppress
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and user-space file systems have no such call.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Makes a new name last. One may be allowed to write to a folder, and not to open it."""
    with suppress(OSError):
        sync(folder)
