"""The numbers of earlier steps, in bounded memory. Thinning them keeps their extremes."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from nanhunt.step.rule import Reading

MEASURES = ("loss", "gradient_norm", "parameter_norm", "learning_rate", "loss_scale")
_FIELDS = (*MEASURES, "batch_bytes", "group_rates")
_fields_of = attrgetter(*_FIELDS)
# (index in the history, step number, *_FIELDS)
Row = tuple[Any, ...]
COLUMNS = {name: column for column, name in enumerate(MEASURES, start=2)}

_FIRST_STEPS = 16
_RECENT_STEPS = 256
_OLDER_STEPS = 256
_MAX_NORM_CHANGES = 32
_NORMS_PER_DOUBLING = 4
_NORM_DOUBLINGS = 11


def spans_of(rows: Iterable[Row], length: int) -> list[list[Row]]:
    return [list(span) for _, span in groupby(rows, lambda row: row[0] // length)]


def extremes(span: list[Row], column: int) -> list[Row]:
    """The rows in which one measure is lowest, is highest, and first is NaN or Inf."""
    value_of = itemgetter(column)
    known = [row for row in span if row[column] is not None]
    if len(known) <= 1:
        return known
    bad: list[Row] = []
    if not math.isfinite(sum(map(value_of, known))):
        bad = [row for row in known if not math.isfinite(row[column])][:1]
        known = [row for row in known if math.isfinite(row[column])] or bad
    return in_order([min(known, key=value_of), max(known, key=value_of), *bad])


def thinned(rows: Iterable[Row], length: int) -> list[Row]:
    """Keeps, of each span of `length` rows, those that hold an extreme."""
    spans = spans_of(rows, length)
    return in_order(row for span in spans for at in COLUMNS.values() for row in extremes(span, at))


def in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted({row[0]: row for row in rows}.values())


class NormSample(NamedTuple):
    row: Row
    norms: Mapping[str, float]


class NormSamples:
    """Samples of the per-parameter norms, spaced ever wider into the past."""

    def __init__(self) -> None:
        self._first: list[NormSample] = []
        # Level k has the latest samples whose count has its lowest set bit at position k.
        self._levels: dict[int, deque[NormSample]] = {}
        self._count = 0

    def add(self, sample: NormSample) -> None:
        if self._count == 0:
            self._first = [sample]
        else:
            level = min((self._count & -self._count).bit_length(), _NORM_DOUBLINGS)
            if level not in self._levels:
                self._levels[level] = deque(maxlen=_NORMS_PER_DOUBLING)
            self._levels[level].append(sample)
        self._count += 1

    def all(self) -> list[NormSample]:
        later = [sample for level in self._levels.values() for sample in level]
        return self._first + sorted(later, key=lambda sample: sample.row[0])


class History:
    """Keeps the first steps, the latest ones, and the extremes of those between."""

    def __init__(self) -> None:
        self.recent: deque[Row] = deque(maxlen=_RECENT_STEPS)
        self.weights, self.gradients = NormSamples(), NormSamples()
        self._first: list[Row] = []
        self._older: list[Row] = []
        self._count = 0
        self._span = 1
        self._norm_changes: list[NormSample] = []

    def add(self, step: int, reading: Reading) -> Row:
        row = (self._count, step, *_fields_of(reading))
        self._count += 1
        if len(self.recent) == _RECENT_STEPS:
            self._age(self.recent[0])
        self.recent.append(row)
        self._add_norms(row, reading)
        return row

    def amend(self, reading: Reading) -> Row:
        """Completes the last row, for an update that the program makes after the step returned."""
        index, step, *known = self.recent[-1]
        later = _fields_of(reading)
        fields = (old if new is None else new for old, new in zip(known, later, strict=True))
        row = self.recent[-1] = (index, step, *fields)
        self._add_norms(row, reading)
        return row

    def before(self, step: int, with_all_norms: bool = False) -> list[dict[str, Any]]:
        norms = {"parameter_norms": self._norm_changes}
        if with_all_norms:
            norms["parameter_norms"] = self._norm_changes + self.weights.all()
            norms["gradient_norms"] = self.gradients.all()
        sampled = [sample.row for samples in norms.values() for sample in samples]
        entries = {}
        for index, *values in in_order((*sampled, *self._first, *self._older, *self.recent)):
            named = zip(("step", *_FIELDS), values, strict=True)
            entries[index] = {name: value for name, value in named if value is not None}
        for name, samples in norms.items():
            for sample in samples:
                entries[sample.row[0]][name] = sample.norms
        return [entry for entry in entries.values() if entry["step"] < step]

    def _add_norms(self, row: Row, reading: Reading) -> None:
        if norms := reading.parameter_norms:
            self.weights.add(sample := NormSample(row, norms))
            if self._has_grown(norms):
                self._norm_changes.append(sample)
        # Until the update a gradient may be only part of a sum, and still scaled.
        is_whole = reading.updates or (reading.faults and not reading.has_scaler)
        if reading.gradient_norms and is_whole:
            self.gradients.add(NormSample(row, reading.gradient_norms))

    def _has_grown(self, norms: Mapping[str, float]) -> bool:
        """Whether all traces get this sample: the first, and any with a norm grown tenfold."""
        if not 0 < len(self._norm_changes) < _MAX_NORM_CHANGES:
            return not self._norm_changes
        earlier = self._norm_changes[-1].norms
        return any(x > 10 and x > 10 * earlier.get(name, x) for name, x in norms.items())

    def _age(self, row: Row) -> None:
        (self._first if len(self._first) < _FIRST_STEPS else self._older).append(row)
        if len(self._older) > _OLDER_STEPS:
            self._older = thinned(self._older, self._span)
            while len(self._older) > _OLDER_STEPS // 2:
                self._span *= 2
                self._older = thinned(self._older, self._span)
