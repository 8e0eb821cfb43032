"""Where the traces of one run go."""

import itertools
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nanhunt.messages import say, warn
from nanhunt.step.recorder import Writable


class Store:
    def __init__(self, path: str | os.PathLike[str], max_traces: int) -> None:
        self.identity: dict[str, Any] = {"run": uuid.uuid4().hex, "started": time.time()}
        self._path = Path(path)
        self._is_file = self._path.suffix == ".h5"
        self._limit = min(max_traces, 1) if self._is_file else max_traces
        self._kept: list[Path] = []
        self._failures = 0
        self._last_kept_step: int | None = None
        self._rank_tag = ""

    def join(self, run: Mapping[str, Any], rank: int, world_size: int) -> None:
        """Makes it the store of one rank. `run` has the identity that all ranks share."""
        self.identity = {**run, "rank": rank, "world_size": world_size}
        self._rank_tag = f"-rank-{rank:0{len(str(world_size - 1))}d}"

    def take_back(self, path: Path) -> None:
        """Removes a failure's trace, for which a better one is coming."""
        path.unlink(missing_ok=True)
        self._failures -= 1

    def take_back_kept(self, step: int) -> None:
        """This rank may have kept, as healthy, a step that then turns out to fail on another."""
        if self._kept and self._last_kept_step == step:
            self._kept.pop().unlink(missing_ok=True)
            self._last_kept_step = None

    def has_room(self, failed: bool) -> bool:
        if failed or self._is_file:
            return self._failures < self._limit
        return len(self._kept) + self._failures < self._limit - 1

    def write(
        self,
        trace: Writable,
        summary: Mapping[str, Any],
        history: Sequence[Mapping[str, Any]],
        failed: bool,
    ) -> Path | None:
        """None, after a warning, if the trace could not be written."""
        summary = {**self.identity, **summary}
        try:
            if self._is_file:
                path = self._path.with_stem(self._path.stem + self._rank_tag)
                trace.write(path, summary, history)
            else:
                path = self._write_new(trace, summary, history)
            self._count(path, failed)
            self._last_kept_step = None if failed else summary["step"]
        except Exception as failure:
            warn(f"nanhunt could not write step {summary['step']} to {self._path}: {failure}")
            return None
        return path

    def _write_new(
        self, trace: Writable, summary: Mapping[str, Any], history: Sequence[Mapping[str, Any]]
    ) -> Path:
        hidden = self._path / f".{uuid.uuid4().hex}.h5"
        stem = f"step-{summary['step']:06d}{self._rank_tag}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        paths = (self._path / f"{name}.h5" for name in names)
        try:
            trace.write(hidden, summary, history)
            return next(path for path in paths if _publish(hidden, path))
        finally:
            if hidden.exists():
                hidden.unlink()

    def _count(self, path: Path, failed: bool) -> None:
        if failed:
            self._failures += 1
        elif not self._is_file:
            self._kept.append(path)
            if not self.has_room(failed=False):
                say(f"nanhunt: keeping no more healthy steps, since max_traces is {self._limit}")
        if self._kept and len(self._kept) + self._failures > self._limit:
            self._kept.pop(0).unlink(missing_ok=True)


def _publish(source: Path, target: Path) -> bool:
    """False if the name is taken. Unlike a rename, a link cannot replace another run's trace."""
    try:
        os.link(source, target)
    except FileExistsError:
        return False
    except OSError:
        if target.exists():
            return False
        source.rename(target)
    return True
