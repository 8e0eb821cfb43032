"""The run log, from which `nanhunt record`, `bisect` and `history` learn how a run went.

`docs/run-log.md` has the format. Nothing heavy is imported here.
"""

import contextlib
import json
import os
import time
from collections import Counter
from typing import Any

_INHERITED = "NANHUNT_RUN"

_logs: dict[str, "RunLog"] = {}
_blind_spots: list[dict[str, Any]] = []
_joined: dict[str, Any] = {}
_process: dict[str, Any] = {}


def record_settings() -> dict[str, Any]:
    """The options of `nanhunt record`. There are none unless it started this process."""
    return json.loads(os.environ.get("NANHUNT_RECORD", "{}"))


def identity() -> dict[str, Any]:
    """The name and start of the run. Child processes inherit them."""
    if (settings := record_settings()) and not _joined:
        return {"run": settings["run"], "started": settings["started"]}
    if _INHERITED not in os.environ:
        name = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(4).hex()
        os.environ[_INHERITED] = json.dumps({"run": name, "started": time.time()})
    return json.loads(os.environ[_INHERITED])


def join(run: dict[str, Any], rank: int) -> None:
    """Makes this process a rank of a run whose identity the ranks have agreed on."""
    _process["rank"] = rank
    if run != identity():
        os.environ[_INHERITED] = json.dumps(run)
        if settings := record_settings():
            log_for(settings["path"])
        _joined.update(run)
        for log in set(_logs.values()):
            log.write("join", run=run["run"])


def is_one_file(path: str) -> bool:
    return path.lower().endswith(".h5")


class RunLog:
    def __init__(self, folder: str) -> None:
        self.checked = self.handled = self.warnings = 0
        # The file's size after the last write. Other processes append to it too.
        self.size = 0
        # The frameworks that the log knows this process to train with.
        self.trains_with: set[str] = set()
        # For `catch.history_log`: the open histories, and the bytes of norms written for each
        # event.
        self.histories: list[Any] = []
        self.norm_bytes: Counter[str] = Counter()
        run, settings = identity(), record_settings()
        self._path = settings.get("log") or os.path.join(folder, f"run-{run['run']}.jsonl")
        _process.setdefault("process", f"{os.getpid()}-{os.urandom(4).hex()}")
        self.write("start", format=1, way="record" if settings else "watch", **run)
        for details in _blind_spots:
            self.write("blind", **details)

    def shows_training(self) -> bool:
        """Whether any process of the run has trained."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            return any(b'"trains":true' in line for line in file)
        return False

    def write(self, event: str, **details: Any) -> None:
        """Appends one line in one write, so that the lines of several processes do not mix."""
        line = json.dumps({"event": event, **_process, **details}, separators=(",", ":")) + "\n"
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "ab", buffering=0) as file:
                file.write(line.encode())
                if file.tell() < self.size:
                    # The program has emptied the folder, and the log begins anew.
                    self.trains_with.clear()
                self.size = file.tell()


def log_for(path: str) -> RunLog:
    """The log of this process, for the traces that go to `path`."""
    if path not in _logs:
        folder = os.path.dirname(path) if is_one_file(path) else path
        _logs[folder] = _logs[path] = _logs.get(folder) or RunLog(folder)
    return _logs[path]


def note_blind(reason: str, framework: str | None = None) -> None:
    """Logs that steps may go unchecked: all of them, or those of one framework."""
    if settings := record_settings():
        log_for(settings["path"])
    details = {"reason": reason} | ({"framework": framework} if framework else {})
    if details not in _blind_spots:
        _blind_spots.append(details)
        for log in set(_logs.values()):
            log.write("blind", **details)


def close_all() -> None:
    for log in set(_logs.values()):
        for history in list(log.histories):
            history.close()
        log.write("end", checked=log.checked, handled=log.handled, warnings=log.warnings)
    _logs.clear()


def forget() -> None:
    """For a forked child, whose counts begin at 0."""
    _logs.clear()
    _blind_spots.clear()
    _process.clear()


os.register_at_fork(after_in_child=forget)
