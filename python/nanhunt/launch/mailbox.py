"""Leaves lines for `nanhunt record`, which decides its exit status by them.

stepped   a framework's steps are being checked; `trains` says whether they have gradients
blind     steps may go unchecked, for a `reason`; given a `framework`, only that one's
caught    a failure has been written to `traces`
"""

import contextlib
import functools
import json
import os
from typing import Any


@functools.cache
def settings() -> dict[str, Any]:
    """The command's options. There are none unless it started this process."""
    return json.loads(os.environ.get("NANHUNT_RECORD", "{}"))


def tell(event: str, **details: Any) -> None:
    if settings():
        line = json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n"
        with contextlib.suppress(OSError), open(settings()["mailbox"], "a") as file:
            file.write(line)
