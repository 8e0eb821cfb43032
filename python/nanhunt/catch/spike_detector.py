"""The one rule for a spike. `docs/spikes.md` states it."""

import math
from collections import deque
from itertools import islice, pairwise
from statistics import median_high
from typing import Literal, NamedTuple

from nanhunt.step.rule import Reading

_LEVEL_STEPS = 16
_PEAK_STEPS = 32
_SIGMA_STEPS = 48
_RECORD_STEPS = 256
# The limits are recomputed after each block of steps. The latest block may hold the start of a
# spike, so it does not count as noise yet.
_BLOCK_STEPS = 8
_FIRST_STEPS = 24
_LONG_RUN_STEPS = 500
QUIET_STEPS = 32

_BEYOND_AFTERMATH = math.log(4)
_MOST_BEYOND_RECORD = math.log(8)
# This share of the fall since the start is added to both sides of a ratio, which keeps it
# meaningful for a loss near 0.
_OFFSET_SHARE = 0.01
# A sigma up to this share of the level counts as smooth.
_SMOOTH_SIGMA = 0.25
_MOST_ROUGH = 4
# The median distance between two standard normal numbers.
_DISTANCE_PER_SIGMA = 0.954
# A schedule that ends at 0 may round to just below it.
_RATE_ROUNDING = 1e-6


class _Test(NamedTuple):
    """How far above its level a measure must lie, for so many steps in a row."""

    steps: int
    sigmas: float
    # The ratio to the level must exceed the record ratio to this power: heavy-tailed noise breaks
    # its records by a wide margin.
    power_of_record: float = 1
    # A multiple of the distance from the level to the highest recent value.
    times_peak: float = 1
    # The least rise that matters: this share of the level, plus that of the fall since the start.
    of_level: float = 0.3
    of_fall: float = 0.03


_ONE_STEP = _Test(steps=1, sigmas=7, power_of_record=2, times_peak=1.5)
_LOSS_JUMPS = _ONE_STEP, _Test(steps=3, sigmas=3.5)
_LOSS_CLIMB = _Test(steps=_LEVEL_STEPS, sigmas=3, of_fall=0.05)
# Healthy gradients swing widely, and often grow through a run.
_NORM_JUMPS = (_ONE_STEP._replace(of_level=9, of_fall=3),)


class Spike(NamedTuple):
    step: int
    measure: str
    shape: Literal["jump", "climb"]
    value: float
    usual: float
    # The last step at which the measure was at its usual level.
    since: int

    def what(self) -> str:
        name = self.measure.replace("_", " ")
        if self.shape == "climb":
            change = f"has climbed to {self.value:.4g}, from {self.usual:.4g} at step {self.since}"
        elif self.value < self.usual:
            change = f"has fallen to {self.value:.4g}"
        else:
            change = f"jumped to {self.value:.4g}, from about {self.usual:.4g}"
        return f"step {self.step} is a spike: the {name} {change}"


class _Level(NamedTuple):
    value: float
    batch_bytes: float
    step: int


class _Series:
    """One measure of a run, such as the loss.

    Its level is the median of the latest values. A rise is the logarithm of a value's ratio to the
    level. The steps just after a spike are quiet: they report only a much larger one.
    """

    def __init__(self, measure: str, jumps: tuple[_Test, ...], climb: _Test | None = None) -> None:
        self._measure, self._jumps, self._climb = measure, jumps, climb
        # These have the newest first.
        self._values: deque[float] = deque(maxlen=_SIGMA_STEPS + _BLOCK_STEPS)
        self._sizes: deque[int] = deque(maxlen=_SIGMA_STEPS)
        self._rises = deque([0.0] * jumps[-1].steps, maxlen=jumps[-1].steps)
        # The highest rise in each block of steps, and the limit that each test puts on the next.
        self._records = deque([0.0], maxlen=_RECORD_STEPS // _BLOCK_STEPS)
        self._limits = [math.inf] * len(jumps)
        self._count = self._last_quiet = self._usual_step = 0
        self._first = self._level = self._least = self._zero = self._sigma = 0.0
        self._usual_sizes = 1, 1
        self._lowest: _Level | None = None
        self._has_climbed = False

    def peek(self, step: int, value: float, size: int, is_quiet: bool) -> Spike | None:
        if is_quiet and not self._dwarfs_aftermath(value):
            return None
        rise = self._rise(value, self._level, size)
        for test, limit in zip(self._jumps, self._limits, strict=True):
            if rise > limit and all(x > limit for x in islice(self._rises, test.steps - 1)):
                return Spike(step, self._measure, "jump", value, self._level, self._usual_step)
        if self._has_climbed and rise >= 0 and (lowest := self._lowest) is not None:
            return Spike(step, self._measure, "climb", value, lowest.value, lowest.step)
        return None

    def add(self, step: int, value: float, size: int, is_quiet: bool) -> None:
        """Quiet steps move the level, but set no record, which would hide the next spike."""
        self._count += 1
        self._rises.appendleft(self._rise(value, self._level, size))
        if self._rises[0] <= min(self._limits):
            self._usual_step = step
        if is_quiet:
            self._lowest, self._has_climbed, self._last_quiet = None, False, self._count
        self._values.appendleft(value)
        self._sizes.appendleft(size)
        self._least = min(self._least, value)
        if self._count % _BLOCK_STEPS == 0:
            self._refresh(step)

    def _dwarfs_aftermath(self, value: float) -> bool:
        """Whether a value dwarfs a recent spike that has passed, which must not hide it."""
        highest = max(islice(self._values, QUIET_STEPS), default=math.inf)
        # A batch whose gradient was accumulated shows in the norm only at the next update.
        has_passed = self._last_quiet == self._count and max(self._rises) <= min(self._limits)
        return has_passed and self._rise(value, highest) > _BEYOND_AFTERMATH

    def _rise(self, value: float, level: float, size: int = 0) -> float:
        """A batch of unusual size may have a larger or noisier loss, so its rise counts less."""
        if min(value, level) <= self._zero:
            return 0
        small, large = self._usual_sizes
        oddness = max(small / size, size / large, 1) if size else 1
        return math.log(value - self._zero) - math.log((level - self._zero) * oddness)

    def _refresh(self, step: int) -> None:
        values, sizes = list(self._values), sorted(islice(self._sizes, _LEVEL_STEPS))
        level = self._level = median_high(values[:_LEVEL_STEPS])
        self._first = level if self._count == _BLOCK_STEPS else self._first
        # Ratios are taken from this zero, which lies well below a loss that can be negative.
        self._zero = 2 * self._least - _OFFSET_SHARE * max(self._first - level, 0)
        self._usual_sizes = sizes[len(sizes) // 4], sizes[-1 - len(sizes) // 4]
        if self._count < _FIRST_STEPS:
            return
        if self._count - self._last_quiet >= _FIRST_STEPS:
            self._records.append(self._highest_rise(values))
        # Unlike distances from a mean, those between neighbours do not grow with a trend.
        distance = median_high(abs(x - y) for x, y in pairwise(values[_BLOCK_STEPS:]))
        # The first few steps may understate the noise.
        doubt = 1 + _FIRST_STEPS / self._count
        # In a long run, noise has more chances to pass a limit.
        chances = 1 + max(math.log10(self._count / _LONG_RUN_STEPS), 0) / 2
        self._sigma = doubt * chances * distance / _DISTANCE_PER_SIGMA
        record, peak = doubt * max(self._records), max(values[_BLOCK_STEPS:_PEAK_STEPS])
        self._limits = [self._limit(test, record, peak) for test in self._jumps]
        if self._climb is not None:
            self._look_for_climb(self._climb, _Level(level, median_high(sizes), step))

    def _look_for_climb(self, test: _Test, now: _Level) -> None:
        lowest = self._lowest = min(self._lowest or now, now)
        # A policy gradient's or a critic's loss starts near 0, dips, and comes back as it learns.
        comes_back = abs(self._first) < -lowest.value / 2
        bound = self._bound(test, self._first if comes_back else lowest.value)
        # With two kinds of batch, the median flips to the harder one now and then.
        quartile = sorted(islice(self._values, _LEVEL_STEPS))[_LEVEL_STEPS // 4 - 1]
        is_broad = quartile > (lowest.value + bound) / 2
        growth = max(now.batch_bytes / lowest.batch_bytes, 1)
        self._has_climbed = is_broad and now.value / growth > bound

    def _highest_rise(self, values: list[float]) -> float:
        """The highest rise in the block before the last, over the level at that block's end.

        While the loss falls, the level at the block's start is too high, and would hide the noise.
        """
        level = median_high(values[_BLOCK_STEPS : _BLOCK_STEPS + _LEVEL_STEPS])
        block = range(_BLOCK_STEPS, 2 * _BLOCK_STEPS)
        return max(self._rise(values[at], level, self._sizes[at]) for at in block)

    def _limit(self, test: _Test, record: float, peak: float) -> float:
        beyond_record = min(test.power_of_record * record, record + _MOST_BEYOND_RECORD)
        # While the level falls fast, hard batches set no record, so the peak is tested too.
        beyond_peak = self._level + test.times_peak * (peak - self._level)
        bound = self._rise(max(self._bound(test, self._level), beyond_peak), self._level)
        # A measure that has only been 0 has no ratios.
        return max(bound or math.inf, beyond_record)

    def _bound(self, test: _Test, level: float) -> float:
        # Near 0 a few rows make up the loss, and one hard sample moves it far.
        roughness = min(max(self._sigma / (_SMOOTH_SIGMA * abs(level) or math.inf), 1), _MOST_ROUGH)
        fall = max(self._first - level, 0)
        that_matters = test.of_level * abs(level) + test.of_fall * roughness * fall
        return level + max(test.sigmas * self._sigma, that_matters)


class SpikeDetector:
    def __init__(self) -> None:
        self._start_over()

    def _start_over(self) -> None:
        self._loss = _Series("loss", _LOSS_JUMPS, _LOSS_CLIMB)
        self._norm = _Series("gradient_norm", _NORM_JUMPS)
        self._quiet_steps = self._last_step = 0
        self._highest_rate, self._was_negative = 0.0, False

    def peek(self, step: int, reading: Reading) -> Spike | None:
        """Whether a step is a spike, without adding it. The step need not have ended."""
        if reading.is_new_model or step < self._last_step:
            self._start_over()
        rate = min([reading.learning_rate or 0, *(reading.group_rates or ())])
        highest = self._highest_rate
        if rate < -_RATE_ROUNDING * highest < 0 and not self._was_negative:
            return Spike(step, "learning_rate", "jump", rate, highest, self._last_step)
        for series, value in self._measures(reading):
            if spike := series.peek(step, value, reading.batch_bytes or 1, self._quiet_steps > 0):
                return spike
        return None

    def add(self, step: int, reading: Reading) -> Spike | None:
        spike = self.peek(step, reading)
        self._quiet_steps = QUIET_STEPS if spike else max(self._quiet_steps - 1, 0)
        for series, value in self._measures(reading):
            series.add(step, value, reading.batch_bytes or 1, self._quiet_steps > 0)
        self._highest_rate = max(self._highest_rate, reading.learning_rate or 0)
        self._was_negative |= spike is not None and spike.measure == "learning_rate"
        self._last_step = step
        return spike

    def _measures(self, reading: Reading) -> list[tuple[_Series, float]]:
        # Until the update a gradient may be only part of a sum, and still scaled.
        norm = reading.gradient_norm if reading.updates else None
        pairs = (self._loss, reading.loss), (self._norm, norm)
        return [(series, x) for series, x in pairs if x is not None and math.isfinite(x)]
