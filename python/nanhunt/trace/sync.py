"""Flushes files to disk, so that a trace survives a crash of the host."""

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
    """Flushes a new file's name. Errors are ignored: a folder may be writable but not readable."""
    with suppress(OSError):
        sync(folder)
