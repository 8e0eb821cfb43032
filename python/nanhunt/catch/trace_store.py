"""Where the traces of one run go."""

import functools
import itertools
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from nanhunt import runlog
from nanhunt.messages import say, warn
from nanhunt.step.recorder import Writable
from nanhunt.trace.hdf5_writer import amend_summary
from nanhunt.trace.sync import sync_folder

Kind = Literal["failure", "handled", "spike", "kept"]


class TraceStore:
    """Keeps at most `max_traces`. A failure displaces any other trace, and a spike a kept one."""

    def __init__(self, path: str | os.PathLike[str], max_traces: int) -> None:
        # The fields that a rank adds to the summary of each trace.
        self.rank_fields: dict[str, Any] = {}
        self._path = Path(path)
        self._is_file = runlog.is_one_file(str(path))
        self._limit = min(max_traces, 1) if self._is_file else max_traces
        self._traces: dict[Path, tuple[Kind, int]] = {}

    def has_room(self, kind: Kind) -> bool:
        if kind == "failure" or self._is_file:
            rivals = ("failure", "handled", "spike") if kind != "failure" else ("failure",)
            return sum(other in rivals for other, _ in self._traces.values()) < self._limit
        others = [x for x, _ in self._traces.values() if (kind, x) != ("spike", "kept")]
        return len(others) < self._limit - 1

    def has_step(self, step: int) -> bool:
        return any((kind, step) in self._traces.values() for kind in ("handled", "spike"))

    def write(
        self,
        trace: Writable,
        summary: Mapping[str, Any],
        history: Sequence[Mapping[str, Any]],
        kind: Kind,
    ) -> Path | None:
        """None, after a warning, if the trace could not be written."""
        summary, step = {**runlog.identity(), **self.rank_fields, **summary}, summary["step"]
        try:
            if self._is_file:
                path = self._path.with_stem(self._path.stem + self._rank_tag())
                trace.write(path, summary, history)
            else:
                path = self._write_new(trace, summary, history)
        except Exception as failure:
            warn(f"nanhunt could not write step {step} to {self._path}: {failure}")
            return None
        self._add(path, step, kind)
        if kind == "kept" and not self.has_room(kind):
            say(f"nanhunt: keeping no more healthy steps, since max_traces is {self._limit}")
        return path

    def mark_failed(self, path: Path, step: int, notes: Sequence[str]) -> None:
        """A step that was written as handled has turned out to be a failure."""
        try:
            amend_summary(path, handled=False, notes=notes)
        except OSError as failure:
            warn(f"nanhunt could not mark {path} as a failure: {failure}")
        self._add(path, step, "failure")

    def remove(self, path: Path | None) -> None:
        if path is not None and path in self._traces:
            del self._traces[path]
            path.unlink(missing_ok=True)

    def remove_step(self, step: int) -> None:
        """Removes a step that this rank wrote as kept or handled, once it has failed on another."""
        for path, (kind, number) in list(self._traces.items()):
            if number == step and kind != "failure":
                self.remove(path)

    def _add(self, path: Path, step: int, kind: Kind) -> None:
        self._traces[path] = kind, step
        runlog.log_for(str(self._path)).write("trace", step=step, file=path.name, kind=kind)
        if len(self._traces) > self._limit:
            others = [x for x, (own, _) in self._traces.items() if own != "failure"]
            self.remove(min(others, key=lambda x: self._traces[x][0] != "kept", default=None))

    def _rank_tag(self) -> str:
        digits = len(str(self.rank_fields.get("world_size", 1) - 1))
        return f"-rank-{self.rank_fields['rank']:0{digits}d}" if self.rank_fields else ""

    def _write_new(
        self, trace: Writable, summary: Mapping[str, Any], history: Sequence[Mapping[str, Any]]
    ) -> Path:
        hidden = self._path / f".{uuid.uuid4().hex}.h5"
        stem = f"step-{summary['step']:06d}{self._rank_tag()}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        paths = (self._path / f"{name}.h5" for name in names)
        try:
            trace.write(hidden, summary, history)
            return next(path for path in paths if _publish(hidden, path))
        finally:
            if hidden.exists():
                hidden.unlink()
            sync_folder(self._path)


@functools.cache
def trace_store_for(path: str, max_traces: int) -> TraceStore:
    """The watchers of a process share their limit."""
    return TraceStore(path, max_traces)


def _publish(source: Path, target: Path) -> bool:
    """Gives the file its name, unless that is taken. Unlike a rename, a link replaces nothing."""
    try:
        os.link(source, target)
    except FileExistsError:
        return False
    except OSError:
        if target.exists():
            return False
        source.rename(target)
    return True
