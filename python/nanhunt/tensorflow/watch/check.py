"""Checks a step for NaN and Inf, and takes the numbers for its history."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.catch.adapter import Reading
from nanhunt.tensorflow import internals, tensors
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.names import StateVariable
from nanhunt.tensorflow.notes import Differentiation
from nanhunt.tensorflow.tensors import VariableKey
from nanhunt.trace.counts import Counts

_FLOAT_TYPES = frozenset(number for number, dtype in tensors.DTYPES.items() if dtype.is_float)
_SETTINGS = {
    "learning_rate": "learning_rate",
    "dynamic_scale": "loss_scale",
    "current_loss_scale": "loss_scale",
}


@dataclass
class Tolerance:
    """What a recording has shown to be harmless."""

    gradients: bool = False
    # Each returned value's name, and whether it may hold NaN as well as Inf.
    results: dict[str, bool] = field(default_factory=dict)


def _is_inexact(tensor: Tensor) -> bool:
    dtype = tensors.DTYPES.get(internals.type_number(tensor))
    return dtype is not None and dtype.is_inexact


def _is_float_scalar(tensor: Tensor) -> bool:
    return internals.type_number(tensor) in _FLOAT_TYPES and internals.shape_of(tensor) == ()


def _norms(values: Sequence[Tensor]) -> list[float]:
    """Each is NaN or Inf if its tensor holds one. A device is waited for only once."""
    norms = [0.0] * len(values)
    halved_squares = {}
    for position, value in enumerate(values):
        if "CPU" in value.device:
            flat = tensors.array_of(value).reshape(-1)
            flat = flat.astype(np.float32) if flat.itemsize < 4 else flat
            with np.errstate(all="ignore"):
                norms[position] = math.sqrt(abs(np.vdot(flat, flat)))
        else:
            with tf.device(value.device):
                size = tf.abs(value) if value.dtype.is_complex else value
                halved_squares[position] = tf.nn.l2_loss(tf.cast(size, tf.float32))
    if halved_squares:
        totals = tensors.array_of(tf.stack(list(halved_squares.values())))
        for position, total in zip(halved_squares, totals, strict=True):
            norms[position] = math.sqrt(2 * float(total))
    return norms


def _measure(values: Sequence[Tensor]) -> Iterator[tuple[float, Counts | None]]:
    """The norm of each tensor, and its counts if it holds NaN or Inf."""
    for value, norm in zip(values, _norms(values), strict=True):
        counts = None if math.isfinite(norm) else tensors.count(value)
        if counts is not None and not counts.bad:
            # Only the squares overflowed.
            scaled = np.abs(tensors.array_of(value)).astype(np.float64) / (counts.max_abs or 1)
            norm, counts = float(np.linalg.norm(scaled)) * (counts.max_abs or 1), None
        yield norm, counts


class Check:
    def __init__(self, tolerance: Tolerance) -> None:
        self.has_gradients = False
        # What would be tolerated next, if the recording finds the step healthy.
        self.bad_results: dict[str, bool] = {}
        self.bad_gradients = False
        self._tolerance = tolerance
        self._symptoms: dict[str, str] = {}
        self._numbers: dict[str, Any] = {}
        self._trains = False

    @property
    def has_symptom(self) -> bool:
        return bool(self._symptoms)

    def add_gradients(self, found: Differentiation, thorough: bool) -> None:
        trains = any(internals.type_number(each) == tensors.RESOURCE for each in found.sources)
        if self._trains and not trains:
            return
        self.has_gradients, self._trains = True, trains
        targets = [target for target in found.targets if _is_inexact(target)]
        if any(counts for _, counts in _measure(targets)):
            # A scaled loss may overflow. The loss itself shows in what the step returns.
            self._bad_gradient("loss")
        elif targets and _is_float_scalar(targets[0]):
            self._numbers["loss"] = float(tensors.array_of(targets[0]))
        if thorough:
            measured = list(_measure([parts[0] for parts in found.gradients if parts]))
            self._numbers["gradient_norm"] = math.hypot(*(norm for norm, _ in measured))
            if any(counts for _, counts in measured):
                self._bad_gradient("gradient")

    def _bad_gradient(self, kind: str) -> None:
        self.bad_gradients = True
        if kind == "loss" or not self._tolerance.gradients:
            self._symptoms.setdefault(kind, kind if kind == "loss" else "gradients")

    def add_scalars(self, result: Any) -> bool:
        """The check of most steps, so it is brief. False if `result` needs `add_results`."""
        if type(result) is dict:
            named = list(result.items())
        else:
            named = list(enumerate(result if type(result) in (tuple, list) else [result]))
        numbers = {
            str(name): float(internals.host_array(item))
            for name, item in named
            if type(item) is internals.EagerTensor and _is_float_scalar(item)
        }
        if not numbers or not all(map(math.isfinite, numbers.values())):
            return False
        self._note_loss(numbers)
        return True

    def add_results(self, result: Any) -> None:
        converted = (
            (name, _as_tensor(item)) for name, item in tensors.named_leaves("result", result)
        )
        values = {name: value for name, value in converted if value is not None}
        scalars = {name: value for name, value in values.items() if _is_float_scalar(value)}
        self._note_loss(
            {
                name.removeprefix("result."): float(internals.host_array(value))
                for name, value in scalars.items()
            }
        )
        for name, (_, counts) in zip(values, _measure(list(values.values())), strict=True):
            tolerated = self._tolerance.results.get(name)
            if counts is not None and tolerated not in (True, counts.nan > 0):
                self.bad_results[name] = counts.nan > 0
                self._symptoms.setdefault("returned", name)

    def _note_loss(self, scalars: dict[str, float]) -> None:
        """It is what a tape differentiated, unless scaled; else what is called so, or the first."""
        if scalars and ("loss" not in self._numbers or self._tolerance.gradients):
            self._numbers["loss"] = scalars.get("loss", next(iter(scalars.values())))

    def add_state(
        self,
        contents: Mapping[VariableKey, Tensor | None],
        described: Mapping[VariableKey, StateVariable],
        earlier: Callable[[VariableKey], Tensor | None],
    ) -> None:
        """An infinity counts only if the `earlier` contents had fewer."""
        values = {
            key: value
            for key, value in contents.items()
            if value is not None and _is_inexact(value)
        }
        norms = {}
        for key, (norm, counts) in zip(values, _measure(list(values.values())), strict=True):
            name, role, _ = described.get(key) or (key.name, "buffer", None)
            if counts is not None and (counts.nan or _has_grown(counts, earlier(key))):
                self._symptoms.setdefault("state", f"new.{name}")
            if role == "parameter":
                norms[name] = norm
            elif role == "optimizer" and (setting := _SETTINGS.get(name.rpartition("/")[2])):
                self._numbers[setting] = norm or self._numbers.get(setting)
        if norms:
            self._numbers.update(parameter_norm=math.hypot(*norms.values()), parameter_norms=norms)

    def add_fetched(self, tensor: Tensor) -> None:
        if "fetched" not in self._symptoms and _is_inexact(tensor) and tensors.is_bad(tensor):
            self._symptoms["fetched"] = "fetched"

    def reading(self) -> Reading:
        if not (self._symptoms or self.bad_gradients):
            return Reading(**self._numbers)
        order = (
            "loss",
            "gradient",
            "state",
            "returned",
            *(() if self.has_gradients else ("fetched",)),
        )
        kind = next((kind for kind in order if kind in self._symptoms), None)
        return Reading(
            symptom=None if kind is None else {"kind": kind, "name": self._symptoms[kind]},
            bad_state="state" in self._symptoms,
            doubtful_gradients=self.bad_gradients and kind is None,
            **self._numbers,
        )


def _has_grown(counts: Counts, earlier: Tensor | None) -> bool:
    before = None if earlier is None else tensors.count(earlier)
    return before is not None and counts.inf > before.inf


def _as_tensor(item: Any) -> Tensor | None:
    """None for what cannot hold NaN, and for a variable, which is checked as state."""
    if isinstance(item, tf.IndexedSlices):
        item = item.values
    elif isinstance(item, float | np.floating) or (
        isinstance(item, np.ndarray) and item.dtype.kind == "f"
    ):
        with tf.device("CPU"):
            item = tf.constant(np.asarray(item))
    return item if isinstance(item, internals.EagerTensor) and _is_inexact(item) else None
