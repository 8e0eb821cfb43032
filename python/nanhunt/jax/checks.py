"""Looks for NaN and Inf among the results of a step, without waiting for the device."""

import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanhunt.catch.adapter import Probe, Reading
from nanhunt.trace.counts import count_array
from nanhunt.trace.dtypes import DType

# Up to this size an array is read on the host, which needs no compilation.
_SMALL = 1 << 14
_BYTES_PER_SECOND = {"cpu": 2e9}
_ACCELERATOR_BYTES_PER_SECOND = 2e11

_ARRAYS: Any = (np.ndarray, np.generic, jax.Array)
_INEXACT = frozenset(jnp.dtype(dtype.value) for dtype in DType if dtype.is_inexact)

_LOSS = re.compile(r"(^|[._])loss$")
_LOSS_SCALE = re.compile(r"(loss_scale|dynamic_scale|scaler)(\.scale)?$|^scale$")
_RATE = re.compile(r"(^|[./])(learning_rate|lr)$")
_GRADIENT_NORM = re.compile(r"g(rad\w*)?_?norm$")
_NOT_PARAMETER = re.compile(r"opt|Opt|batch_stats|BatchStat|metric")


class Measure(NamedTuple):
    nan: float
    inf: float
    # The value of a scalar, and otherwise the norm.
    size: float
    is_scalar: bool


@jax.jit
def _measure_on_device(x: Any) -> Any:
    magnitudes = jnp.abs(x).astype(jnp.promote_types(jnp.abs(x).dtype, jnp.float32))
    size = jnp.real(x) if x.ndim == 0 else jnp.sqrt(jnp.sum(magnitudes * magnitudes))
    counts = (jnp.sum(test(magnitudes), dtype=magnitudes.dtype) for test in (jnp.isnan, jnp.isinf))
    return jnp.stack([*counts, size.astype(magnitudes.dtype), x.ndim == 0])


def measure_on_host(array: Any) -> Measure:
    data = np.asarray(array)
    if data.ndim == 0 and data.dtype.kind != "c":
        value = float(data)
        return Measure(math.isnan(value), math.isinf(value), value, True)
    counts = count_array(data)
    wide = data.astype(np.complex128 if data.dtype.kind == "c" else np.float64)
    with np.errstate(all="ignore"):
        size = wide.real if data.ndim == 0 else np.linalg.norm(wide.ravel())
    return Measure(counts.nan, counts.inf, float(size), data.ndim == 0)


def is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, float) or (isinstance(leaf, _ARRAYS) and leaf.dtype in _INEXACT)


def _loss_name(returned: Mapping[str, Measure]) -> str | None:
    scalars = [name for name, measure in returned.items() if measure.is_scalar]
    return next(filter(_LOSS.search, scalars), scalars[0] if scalars else None)


def read_numbers(state: Mapping[str, Measure], returned: Mapping[str, Measure]) -> Reading:
    """The numbers for the history, going by their names. The parameters come first in the state."""
    scalars = {name: x.size for name, x in (*state.items(), *returned.items()) if x.is_scalar}
    first = next(iter(state), "").partition(".")[0]
    norms = {
        name: abs(measure.size)
        for name, measure in state.items()
        if name.partition(".")[0] == first and not _NOT_PARAMETER.search(name)
    }

    def scalar(pattern: re.Pattern[str]) -> float | None:
        return next((size for name, size in scalars.items() if pattern.search(name)), None)

    return Reading(
        loss=scalars.get(_loss_name(returned) or ""),
        gradient_norm=scalar(_GRADIENT_NORM),
        parameter_norm=math.hypot(*norms.values()) if norms else None,
        learning_rate=scalar(_RATE),
        loss_scale=scalar(_LOSS_SCALE),
        parameter_norms=norms or None,
    )


class Tolerance:
    """What recordings have shown to be harmless, by the position among a step's results."""

    def __init__(self) -> None:
        self.infinities: dict[int, float] = {}
        # These are computed from gradients that a loss scaler may discard.
        self.doubtful: set[int] = set()


class Check(Probe):
    def __init__(
        self,
        leaves: Mapping[int, Any],
        state: Mapping[int, Any],
        at_risk: Container[int],
        tolerance: Tolerance,
        names: Sequence[str],
    ) -> None:
        """The next step reads the positions in `state`, and may donate those `at_risk`."""
        self._state, self._tolerance, self._names = state, tolerance, names
        self._pending: dict[int, tuple[Any, bool]] = {}
        self._measures: dict[int, Measure] | None = None
        for position, leaf in leaves.items():
            on_device = isinstance(leaf, jax.Array) and (leaf.size > _SMALL or position in at_risk)
            if on_device:
                speed = _BYTES_PER_SECOND.get(jax.default_backend(), _ACCELERATOR_BYTES_PER_SECOND)
                self.hidden_seconds += leaf.nbytes / speed
                with jax.debug_nans(False), jax.debug_infs(False):
                    leaf = _measure_on_device(leaf)
            self._pending[position] = leaf, on_device

    def ready(self) -> bool:
        waited = (array for array, _ in self._pending.values() if isinstance(array, jax.Array))
        return all(array.is_deleted() or array.is_ready() for array in waited)

    def measures(self) -> dict[int, Measure]:
        if self._measures is None:
            try:
                self._measures = self._fetch()
            except jax.errors.JaxRuntimeError:
                # The program forbids transfers. An error of the device's comes again.
                with jax.transfer_guard("allow"):
                    self._measures = self._fetch()
            self._pending = {}
        return self._measures

    def _fetch(self) -> dict[int, Measure]:
        return {
            at: Measure(*np.asarray(array).tolist()) if is_measured else measure_on_host(array)
            for at, (array, is_measured) in self._pending.items()
            if not (isinstance(array, jax.Array) and array.is_deleted())
        }

    def failing(self) -> list[int]:
        allowed = self._tolerance.infinities
        found = self.measures().items()
        return [at for at, measure in found if measure.nan or measure.inf > allowed.get(at, 0)]

    def read(self) -> Reading:
        state: dict[str, Measure] = {}
        returned: dict[str, Measure] = {}
        for at, measure in self.measures().items():
            (state if at in self._state else returned)[self._names[at]] = measure
        failing = self.failing()
        certain = [at for at in failing if at not in self._tolerance.doubtful]
        symptom = None
        if certain:
            loss = _loss_name(returned)
            worst = min(certain, key=lambda at: (self._names[at] != loss, at not in self._state))
            name = self._names[worst]
            kind = "loss" if name == loss else "state" if worst in self._state else "returned"
            symptom = {"kind": kind, "name": "loss" if name == loss else name}
        return replace(
            read_numbers(state, returned),
            symptom=symptom,
            bad_state=any(at in self._state for at in certain),
            doubtful_gradients=len(certain) < len(failing),
        )

    def tolerate(self, discarded_gradients: bool) -> None:
        """Call this once a recording has found no fault in the step."""
        for position in self.failing():
            measure = self.measures()[position]
            if measure.nan or (discarded_gradients and position not in self._state):
                self._tolerance.doubtful.add(position)
            else:
                is_state = position in self._state
                self._tolerance.infinities[position] = measure.inf if is_state else math.inf


class ScalarCheck(Probe):
    """The usual cheap check, of a loss and a few metrics. It runs at every step, so it is lean."""

    def __init__(self, scalars: Sequence[Any], in_full: Callable[[], Check]) -> None:
        """The loss comes first. `in_full` takes over if anything is amiss."""
        self._scalars, self._in_full = scalars, in_full

    def ready(self) -> bool:
        try:
            # They all come from one call.
            return self._scalars[0].is_ready()
        except (AttributeError, RuntimeError):
            return True

    def read(self) -> Reading:
        try:
            values = [float(np.asarray(scalar)) for scalar in self._scalars]
        except RuntimeError:
            return self._in_full().read()
        return Reading(loss=values[0]) if math.isfinite(sum(values)) else self._in_full().read()


def loss_first(positions: Sequence[int], names: Sequence[str]) -> list[int]:
    return sorted(positions, key=lambda at: not _LOSS.search(names[at]))
