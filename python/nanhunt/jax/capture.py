"""Logs what a program hands to XLA, while it runs as it always does."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from nanhunt.jax import arrays, internals
from nanhunt.trace.counts import Counts, count_array

_transposes: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def _has_gradients(jaxpr: Any) -> bool:
    if jaxpr not in _transposes:
        _transposes[jaxpr] = any(
            _outermost_transform(eqn.source_info) == "transpose"
            or any(map(_has_gradients, internals.inner_jaxprs(eqn.params)))
            for eqn in jaxpr.eqns
        )
    return _transposes[jaxpr]


def _outermost_transform(source_info: Any) -> str | None:
    names = (name for name in source_info.name_stack.stack if not isinstance(name, internals.Scope))
    return next((name.name for name in names if name.name in ("jvp", "transpose")), None)


class Held:
    """One array that the step read or made."""

    def __init__(self, array: Any, is_exact: bool = False) -> None:
        """Unless it `is_exact`, a NumPy array is narrowed as JAX narrows its arguments."""
        self.array = array
        self.shape: tuple[int, ...] = tuple(array.shape)
        self._copy: Any = None
        if not isinstance(array, jax.Array):
            self._copy = np.asarray(array) if is_exact else arrays.host_copy(array)
        self._counts: Counts | None = None
        self.dtype = array.dtype if self._copy is None else self._copy.dtype

    def save(self) -> None:
        """Call this before the array is donated."""
        if self._copy is None:
            self._copy = arrays.device_copy(self.array)

    def is_lost(self) -> bool:
        return self._copy is None and self.array.is_deleted()

    def data(self) -> arrays.Host:
        return arrays.to_host(self.array if self._copy is None else self._copy)

    def counts(self) -> Counts:
        dtype = arrays.trace_type(self.dtype)
        if self._counts is None and dtype is not None and dtype.is_inexact and not self.is_lost():
            self._counts = count_array(self.data())
        return self._counts or arrays.FINITE

    def still_holds(self, array: Any) -> bool:
        """A NumPy array may have been written to since it was first read."""
        if isinstance(array, jax.Array):
            return True
        return arrays.host_copy(array).tobytes() == self.data().tobytes()


@dataclass(eq=False)
class Call:
    """`kind` is `primitive`, `jit`, `compiled` (ahead of time, so with no jaxpr) or `fetch`."""

    kind: str
    # A Held, or a scalar.
    operands: list[Any]
    source_info: Any
    primitive: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    is_x64: bool = field(default_factory=lambda: jax.config.jax_enable_x64)
    # None if the call raised.
    results: list[Held | None] | None = None

    @property
    def read(self) -> list[Held]:
        return [operand for operand in self.operands if isinstance(operand, Held)]

    @property
    def made(self) -> list[Held]:
        return [result for result in self.results or () if result is not None]

    @property
    def arrays(self) -> list[Held]:
        return self.read + self.made

    @property
    def part(self) -> str | None:
        """`jvp` or `transpose` within an uncompiled gradient, and `whole` for a compiled one."""
        whole = "whole" if any(map(_has_gradients, internals.inner_jaxprs(self.params))) else None
        return _outermost_transform(self.source_info) or whole

    @property
    def is_users_function(self) -> bool:
        """Whether the program called a function that it compiled itself."""
        if self.part == "whole":
            # JAX's own function may be the outermost, as under `pmap` or `scan`.
            return True
        if self.kind != "jit":
            return self.kind == "compiled"
        return not internals.is_from_jax(self.params["jaxpr"].jaxpr)


class Capture:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.failure: Exception | None = None
        self._held: dict[int, Held] = {}

    def find(self, array: Any) -> Held | None:
        return self._held.get(id(array))

    def hold(self, array: Any) -> Held:
        held = self.find(array)
        if held is None or not held.still_holds(array):
            held = self._held[id(array)] = Held(array)
        return held

    def keep_only(self, calls: list[Call]) -> None:
        self.calls = calls
        self._held = {id(held.array): held for call in calls for held in call.arrays}

    def starting(self, call: Call) -> None:
        """For a subclass: the call is about to run, and is not yet among `calls`."""

    def ended(self, call: Call) -> None:
        """For a subclass: the call has run."""

    def failed(self) -> None:
        """For a subclass: the recorder has failed, and logs no more."""

    def install(self, undo: ExitStack) -> None:
        for place, wrap in (
            (internals.EAGER_PRIMITIVE, self._wrap_primitive),
            (internals.COMPILED_CALL, self._wrap_jit),
            (internals.AHEAD_OF_TIME_CALL, self._wrap_ahead_of_time),
            (internals.HOST_VALUE, self._wrap_fetch),
            (internals.FAST_PATH, _without_fast_path),
        ):
            if place is not None:
                undo.enter_context(internals.replaced(place, wrap))
        undo.enter_context(internals.watching(True))

    def _wrap_primitive(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def process_primitive(trace: Any, primitive: Any, args: Any, params: Any) -> Any:
            if not internals.is_watching():
                return original(trace, primitive, args, params)
            with internals.watching(False):
                call = self._guarded(self._begin, "primitive", args, primitive, params)
                results = original(trace, primitive, args, params)
                self._guarded(self._end, call, results if primitive.multiple_results else [results])
            return results

        return process_primitive

    def _wrap_jit(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call_compiled(*args: Any, **params: Any) -> Any:
            if not internals.is_watching():
                return original(*args, **params)
            with internals.watching(False):
                call = self._guarded(self._begin, "jit", args, None, params)
                outcome = original(*args, **params)
                self._guarded(self._end, call, outcome[0])
            return outcome

        return call_compiled

    def _wrap_ahead_of_time(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call_compiled(compiled: Any, *args: Any, **kwargs: Any) -> Any:
            if not internals.is_watching():
                return original(compiled, *args, **kwargs)
            with internals.watching(False):
                donated = [info.donated for info in jax.tree.leaves(compiled.args_info)]
                operands = jax.tree.leaves((args, kwargs))
                params = {"donated_invars": donated}
                call = self._guarded(self._begin, "compiled", operands, None, params)
                results = original(compiled, *args, **kwargs)
                self._guarded(self._end, call, jax.tree.leaves(results))
            return results

        return call_compiled

    def _wrap_fetch(self, original: property) -> property:
        def host_value(array: Any) -> Any:
            if internals.is_watching() and self.find(array) is not None:
                with internals.watching(False):
                    self._guarded(self._end, self._guarded(self._begin, "fetch", [array]), [])
            return original.__get__(array)

        return property(host_value)

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """A fault of the recorder must not end the training."""
        if self.failure is None:
            try:
                # Inside a primitive JAX has no current trace, without which it runs no other.
                with jax.transfer_guard("allow"), internals.untransformed():
                    return action(*args)
            except Exception as failure:
                self.failure = failure
                self.failed()
        return None

    def _begin(
        self, kind: str, args: Iterable[Any], primitive: Any = None, params: Any = None
    ) -> Call:
        operands, params = [self._operand(arg) for arg in args], params or {}
        for operand, donated in zip(operands, params.get("donated_invars", ()), strict=False):
            if donated and isinstance(operand, Held):
                operand.save()
        call = Call(kind, operands, internals.current_source_info(), primitive, params)
        self.starting(call)
        self.calls.append(call)
        self._held.update((id(held.array), held) for held in call.read)
        return call

    def _operand(self, arg: Any) -> Any:
        if isinstance(arg, int | float | complex) and not isinstance(arg, np.generic):
            return arg
        if isinstance(arg, jax.Ref):
            return Held(arg[...])
        # JAX wraps a NumPy array anew for each call.
        if isinstance(arg, np.ndarray) and type(arg) is not np.ndarray:
            base = arg.base
            if isinstance(base, np.ndarray) and base.__array_interface__ == arg.__array_interface__:
                arg = base
        return self.hold(arg if hasattr(arg, "dtype") else np.asarray(arg))

    def _end(self, call: Call, results: Sequence[Any]) -> None:
        call.results = []
        for result in results:
            # An array that a call hands on unchanged stays what it was.
            is_new = isinstance(result, jax.Array) and self.find(result) is None
            held = Held(result) if is_new else None
            if held is not None:
                self._held[id(result)] = held
            call.results.append(held)
        self.ended(call)


def _without_fast_path(original: Callable[..., Any]) -> Callable[..., Any]:
    def fast_path(*args: Any, **kwargs: Any) -> Any:
        return None if internals.is_watching() else original(*args, **kwargs)

    return fast_path
