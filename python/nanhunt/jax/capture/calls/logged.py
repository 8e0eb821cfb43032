"""One logged call, and the arrays that it read and made."""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.capture.calls.callbacks import CallbackLog
from nanhunt.jax.core import arrays
from nanhunt.jax.core.array_stats import ArrayStats, measure
from nanhunt.trace.counts import Counts, count_array

_CALLBACKS = internals.RAISING | internals.PRINTING
_SELECTIONS = ("select_n", "max", "min", "clamp", "scatter", "reduce_max", "reduce_min")

_answers: "weakref.WeakKeyDictionary[Any, dict[Any, bool]]" = weakref.WeakKeyDictionary()


def _contains(params: Mapping[str, Any], test: Callable[[Any], bool]) -> bool:
    """Whether any equation of a call passes the test. Cached, since every call is tested."""
    for jaxpr in internals.inner_jaxprs(params):
        answers = _answers.setdefault(jaxpr, {})
        if test not in answers:
            answers[test] = internals.contains(jaxpr, test)
        if answers[test]:
            return True
    return False


def _is_backward(eqn: Any) -> bool:
    return _outermost_transform(eqn.source_info) == "transpose"


def _calls(eqn: Any) -> bool:
    return any(True for _ in internals.inner_jaxprs(eqn.params))


def _calls_back(eqn: Any) -> bool:
    return getattr(eqn.primitive, "name", None) in _CALLBACKS


def _selects(eqn: Any) -> bool:
    return eqn.primitive.name in _SELECTIONS and eqn.outvars[0].aval.dtype.kind not in "biu"


def _prints(eqn: Any) -> bool:
    return eqn.primitive.name in internals.PRINTING


def _outermost_transform(source_info: Any) -> str | None:
    names = (name for name in source_info.name_stack.stack if not isinstance(name, internals.Scope))
    return next((name.name for name in names if name.name in ("jvp", "transpose")), None)


class HeldArray:
    """One array that the step read or made."""

    def __init__(self, array: Any, is_exact: bool = False, is_weak: bool = False) -> None:
        """Unless `is_exact`, a NumPy array is narrowed as JAX narrows its arguments.

        With `is_weak` the array is not kept alive.
        """
        self._array, self._is_weak = weakref.ref(array) if is_weak else array, is_weak
        self.sharding = array.sharding if isinstance(array, jax.Array) else None
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.saved: arrays.HostCopy | None = None
        self._copy: Any = None
        if not isinstance(array, jax.Array):
            self._copy = np.asarray(array) if is_exact else arrays.host_copy(array)
        self._counts: Counts | None = None
        self._measure: ArrayStats | None = None
        self.dtype = array.dtype if self._copy is None else self._copy.dtype

    @property
    def array(self) -> Any:
        return self._array() if self._is_weak else self._array

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def can_offload(self) -> bool:
        is_plain = isinstance(self._array, jax.Array) and not arrays.is_key_type(self.dtype)
        return is_plain and self.array.is_fully_addressable

    def offload(self) -> None:
        """Replaces the array by a host copy, once the program no longer holds it."""
        self.save()
        self._array = self._copy

    def save(self) -> None:
        """Call this before the array is donated."""
        if self._copy is None and self.array.is_fully_addressable:
            self.saved = arrays.HostCopy(self.array)
            self._copy = self.saved.data

    def is_lost(self) -> bool:
        return self._copy is None and (self.array is None or self.array.is_deleted())

    def data(self) -> arrays.Host:
        return arrays.to_host(self.array if self._copy is None else self._copy)

    def measure(self) -> ArrayStats:
        self._measure = self._measure or measure(self.data())
        return self._measure

    def counts(self) -> Counts:
        dtype = arrays.trace_type(self.dtype)
        if self._counts is None and dtype is not None and dtype.is_inexact and not self.is_lost():
            self._counts = count_array(self.data())
        return self._counts or arrays.FINITE

    def has_contents_of(self, array: Any) -> bool:
        """Whether `array` is this array, or a NumPy copy of it."""
        if isinstance(array, jax.Array) or np.shape(array) != self.shape or self.is_lost():
            return array is self.array
        return np.array_equal(array, self.data(), equal_nan=True)

    def still_holds(self, array: Any) -> bool:
        """A NumPy array may have been written to since it was first read."""
        if isinstance(array, jax.Array):
            return True
        return arrays.host_copy(array).tobytes() == self.data().tobytes()


@dataclass(eq=False)
class LoggedCall:
    """`kind` is `primitive`, `jit`, `compiled` (ahead of time, so with no jaxpr) or `fetch`."""

    kind: str
    primitive: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    # Each is a `HeldArray`, or a Python scalar.
    operands: list[Any] = field(default_factory=list)
    source_info: Any = None
    is_x64: bool = field(default_factory=lambda: jax.config.jax_enable_x64)
    # None if the call raised.
    results: list[HeldArray | None] | None = None
    error: Exception | None = None
    callbacks: CallbackLog | None = None

    @property
    def bad_print_count(self) -> int:
        """How many arrays with NaN or Inf it passed to `jax.debug` or to an `io_callback`."""
        return self.callbacks.bad_operands if self.callbacks and self.kind == "jit" else 0

    @property
    def name(self) -> str:
        return self.params.get("name") or getattr(self.primitive, "name", "compiled function")

    @property
    def has_several_equations(self) -> bool:
        """Whether XLA had anything to fuse."""
        jaxprs = internals.inner_jaxprs(self.params)
        return any(len(jaxpr.eqns) > 1 for jaxpr in jaxprs) or _contains(self.params, _calls)

    @property
    def read(self) -> list[HeldArray]:
        return [operand for operand in self.operands if isinstance(operand, HeldArray)]

    @property
    def donated(self) -> list[HeldArray]:
        pairs = zip(self.operands, self.params.get("donated_invars", ()), strict=False)
        return [operand for operand, donated in pairs if donated and isinstance(operand, HeldArray)]

    @property
    def made(self) -> list[HeldArray]:
        return [result for result in self.results or () if result is not None]

    @property
    def arrays(self) -> list[HeldArray]:
        return self.read + self.made

    @property
    def cache_key(self) -> Hashable:
        """Equal for the same call in another step."""
        return self.params.get("jaxpr"), self.primitive, len(self.made)

    @property
    def gradient_part(self) -> str | None:
        """`jvp` or `transpose` within an uncompiled gradient, and `whole` for a compiled one."""
        whole = "whole" if _contains(self.params, _is_backward) else None
        return _outermost_transform(self.source_info) or whole

    @property
    def has_callbacks(self) -> bool:
        """Such a call is waited for, or else its error would show only when a result is read."""
        return _calls_back(self) or _contains(self.params, _calls_back)

    @property
    def prints(self) -> bool:
        return self.kind == "jit" and _contains(self.params, _prints)

    @property
    def replaces_nan(self) -> bool:
        """Whether it may have made finite results by `where`, `maximum` or the like."""
        is_selection = getattr(self.primitive, "name", None) in _SELECTIONS
        return is_selection or self.is_users_function or _contains(self.params, _selects)

    @property
    def is_users_function(self) -> bool:
        """Whether the program called a function that it compiled itself."""
        if self.gradient_part == "whole":
            # JAX's own function may be the outermost, as under `pmap` or `scan`.
            return True
        if self.kind != "jit":
            return self.kind == "compiled"
        return not internals.is_from_jax(self.params["jaxpr"].jaxpr)
