"""Writes one watcher's history into the run log. `docs/run-log.md` says how much is kept."""

import itertools
import math
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from nanhunt.catch.history import (
    COLUMNS,
    History,
    NormSample,
    Row,
    extremes,
    in_order,
    spans_of,
    thinned,
)
from nanhunt.runlog import RunLog
from nanhunt.step.rule import Reading

_WHOLE_STEPS = 2048
_LEAD_UP_STEPS = 128
# For each kind of event.
_MAX_LEAD_UPS = 100
_NORM_BYTES = 1_500_000
# A write costs as much as all the checks of a small step, so rows are written in batches.
_WAIT_SECONDS = 1, 60
_WAIT_SHARE_OF_RUN = 0.002
_MAX_WAITING = 512
# Each time that the log grows by this much, half as much is written.
_HALVING_BYTES = 4 << 20
_MAX_BYTES = 32 << 20
# Far from the limit on a line, even with long names.
_NAMES_PER_LINE = 256
_BYTES_PER_NORM = 8

_ids = itertools.count()


class HistoryLog:
    def __init__(
        self,
        log: RunLog,
        history: History,
        owner: object,
        rank_fields: Mapping[str, int],
        **facts: str,
    ) -> None:
        """It stays open while `owner` lives. `rank_fields` gets the rank once that is known."""
        self.log = log
        self.history = history
        self.id = next(_ids)
        self._owner = weakref.ref(owner)
        self._rank_fields = rank_fields
        self._waiting: list[Row] = []
        self._span = self._due_count = 1
        self._began = self._due_time = time.monotonic()
        # The index of the first row that has not been written unthinned.
        self._whole_until = 0
        self._lead_ups: Counter[str] = Counter()
        self._last_training: int | None = None
        self._has_updated = False
        for other in list(log.histories):
            if other._owner() is None:
                other.close()
        log.histories.append(self)
        log.write("watch", watcher=self.id, **facts)

    def is_followed_by(self, step: int, reading: Reading) -> bool:
        """False if the training starts over, as in the next fold or trial."""
        if not reading.trains or self._last_training is None:
            return True
        return step >= self._last_training and not (reading.is_new_model and self._has_updated)

    def add(self, step: int, reading: Reading) -> None:
        self._last_training = step if reading.trains else self._last_training
        self._has_updated |= reading.updates
        self._waiting.append(row := self.history.add(step, reading))
        count = row[0] + 1
        if count % self._span == 0:
            if count >= self._due_count or time.monotonic() >= self._due_time:
                self._write_waiting()
        elif len(self._waiting) > 4 * _MAX_WAITING:
            self._waiting = thinned(self._waiting, self._span)

    def amend(self, step: int, reading: Reading) -> None:
        if (recent := self.history.recent) and recent[-1][1] == step:
            self._has_updated = True
            self._waiting.append(self.history.amend(reading))

    def write_event(self, event: str, step: int, **details: Any) -> None:
        """Logs a failure or a spike, with the steps that led to it."""
        self._lead_ups[event] += 1
        is_wanted = self._lead_ups[event] <= _MAX_LEAD_UPS
        if is_wanted or event == "failure":
            self.log.write(event, watcher=self.id, step=step, **details)
        if is_wanted:
            self._write_latest()
            self._write_norms(event, step)

    def close(self) -> None:
        if self in self.log.histories:
            self.log.histories.remove(self)
            self._write_latest()
            if self._has_updated and not self._lead_ups:
                self._write_norms("end", self.history.recent[-1][1])

    def _share(self, most_ranks: int | None = None) -> int:
        """The divisor of how much this watcher writes, which grows with the log.

        Rank 0 writes in full, and all other ranks together about as much again.
        """
        ranks = self._rank_fields["world_size"] if self._rank_fields.get("rank") else 1
        share = 1 << (ranks - 1).bit_length()
        return min(share, most_ranks or share) << self.log.size // _HALVING_BYTES

    def _write_waiting(self) -> None:
        rows, self._waiting = self._waiting, []
        count = rows[-1][0] + 1
        self._write_rows(rows, self._span)
        self._whole_until = count if self._span == 1 else self._whole_until
        checked, share = self.log.checked, self._share()
        is_whole = checked < _WHOLE_STEPS // share
        # A power of 2, so that the spans of all ranks line up.
        self._span = 1 if is_whole else share << max(math.isqrt(checked).bit_length() - 3, 0)
        self._due_count = count + min(checked // 8, _MAX_WAITING) * share
        now, (least, most) = time.monotonic(), _WAIT_SECONDS
        self._due_time = now + min(max(_WAIT_SHARE_OF_RUN * (now - self._began), least), most)

    def _write_latest(self) -> None:
        recent = list(self.history.recent)
        first = len(recent) - _LEAD_UP_STEPS // self._share(most_ranks=8)
        latest = [row for row in recent[max(first, 0) :] if row[0] >= self._whole_until]
        rows, self._waiting = self._waiting, []
        self._write_rows(rows, self._span, latest)
        self._whole_until = recent[-1][0] + 1 if recent else 0

    def _write_rows(self, rows: list[Row], span: int, whole: Iterable[Row] = ()) -> None:
        """The extremes of each span of `rows`, and all of `whole`."""
        whole = in_order((*rows[-1:], *whole))
        if not whole or self.log.size > _MAX_BYTES:
            return
        last, spans, curves = int(whole[-1][1]), spans_of(rows, span), {}
        # The first rank's norms and rate stand for all.
        for name in ("loss",) if self._rank_fields.get("rank") else COLUMNS:
            column = COLUMNS[name]
            kept = [row for each in spans for row in extremes(each, column)]
            kept = in_order(kept + [row for row in whole if row[column] is not None])
            if kept:
                curves[name] = [
                    x for row in kept for x in (last - int(row[1]), _short(row[column]))
                ]
        self.log.write("history", watcher=self.id, step=last, checked=self.log.checked, **curves)

    def _write_norms(self, event: str, step: int) -> None:
        history, spent = self.history, self.log.norm_bytes
        for kind, samples in (("weights", history.weights), ("gradients", history.gradients)):
            taken = samples.all()
            names = list(taken[-1].norms) if taken else []
            nbytes = sum(map(len, names)) + len(names) * len(taken) * _BYTES_PER_NORM
            if spent[event] + nbytes <= _NORM_BYTES // self._share():
                spent[event] += nbytes
                for at in range(0, len(names), _NAMES_PER_LINE):
                    part = _norms_of(names[at : at + _NAMES_PER_LINE], taken)
                    self.log.write("norms", watcher=self.id, step=int(step), of=kind, **part)


def _norms_of(names: list[str], samples: list[NormSample]) -> dict[str, Any]:
    norms = {name: [_short(each.norms.get(name), 4) for each in samples] for name in names}
    return {"steps": [int(each.row[1]) for each in samples], "norms": norms}


def _short(value: float | None, digits: int = 5) -> float | str | None:
    if value is None:
        return None
    rounded = float(f"{value:.{digits}g}")
    return rounded if math.isfinite(rounded) else str(rounded)
