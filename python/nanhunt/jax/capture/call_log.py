"""Logs what a program hands to XLA, while it runs as it always does."""

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.capture import offload
from nanhunt.jax.capture.measures import Measure, is_inexact, measure
from nanhunt.jax.core import arrays
from nanhunt.jax.core.devices import has_accelerator
from nanhunt.trace.counts import Counts, count_array

# A watched step must be able to free what is larger.
_ALWAYS_HELD_BYTES = 1 << 18
_SELECTIONS = ("select_n", "max", "min", "clamp", "scatter", "reduce_max", "reduce_min")

_answers: "weakref.WeakKeyDictionary[Any, dict[Any, bool]]" = weakref.WeakKeyDictionary()


def _contains(params: Mapping[str, Any], test: Callable[[Any], bool]) -> bool:
    """It is asked of every call."""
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


def _may_raise(eqn: Any) -> bool:
    return eqn.primitive.name in internals.RAISING


def _selects(eqn: Any) -> bool:
    return eqn.primitive.name in _SELECTIONS and eqn.outvars[0].aval.dtype.kind not in "biu"


def _prints(eqn: Any) -> bool:
    return eqn.primitive.name in internals.PRINTING


def _outermost_transform(source_info: Any) -> str | None:
    names = (name for name in source_info.name_stack.stack if not isinstance(name, internals.Scope))
    return next((name.name for name in names if name.name in ("jvp", "transpose")), None)


class Held:
    """One array that the step read or made."""

    def __init__(self, array: Any, is_exact: bool = False, is_weak: bool = False) -> None:
        """Unless it `is_exact`, a NumPy array is narrowed as JAX narrows its arguments."""
        self._array, self._is_weak = weakref.ref(array) if is_weak else array, is_weak
        self.sharding = array.sharding if isinstance(array, jax.Array) else None
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.saved: arrays.Saved | None = None
        self._copy: Any = None
        if not isinstance(array, jax.Array):
            self._copy = np.asarray(array) if is_exact else arrays.host_copy(array)
        self._counts: Counts | None = None
        self._measure: Measure | None = None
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
        """For an array that the program has let go of. Its copy takes its place."""
        self.save()
        self._array = self._copy

    def save(self) -> None:
        """Call this before the array is donated."""
        if self._copy is None and self.array.is_fully_addressable:
            self.saved = arrays.Saved(self.array)
            self._copy = self.saved.data

    def is_lost(self) -> bool:
        return self._copy is None and (self.array is None or self.array.is_deleted())

    def data(self) -> arrays.Host:
        return arrays.to_host(self.array if self._copy is None else self._copy)

    def measure(self) -> Measure:
        self._measure = self._measure or measure(self.data())
        return self._measure

    def counts(self) -> Counts:
        dtype = arrays.trace_type(self.dtype)
        if self._counts is None and dtype is not None and dtype.is_inexact and not self.is_lost():
            self._counts = count_array(self.data())
        return self._counts or arrays.FINITE

    def has_contents_of(self, array: Any) -> bool:
        """Whether that is this array, or what NumPy has made of it."""
        if isinstance(array, jax.Array) or np.shape(array) != self.shape or self.is_lost():
            return array is self.array
        return np.array_equal(array, self.data(), equal_nan=True)

    def still_holds(self, array: Any) -> bool:
        """A NumPy array may have been written to since it was first read."""
        if isinstance(array, jax.Array):
            return True
        return arrays.host_copy(array).tobytes() == self.data().tobytes()


@dataclass(eq=False)
class Call:
    """`kind` is `primitive`, `jit`, `compiled` (ahead of time, so with no jaxpr) or `fetch`."""

    kind: str
    primitive: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    # Each is a Held, or a scalar.
    operands: list[Any] = field(default_factory=list)
    source_info: Any = None
    is_x64: bool = field(default_factory=lambda: jax.config.jax_enable_x64)
    # None if the call raised.
    results: list[Held | None] | None = None
    error: Exception | None = None
    # Whether it gave NaN or Inf to a print or a callback of `jax.debug`.
    has_shown_bad: bool = False

    @property
    def name(self) -> str:
        return self.params.get("name") or getattr(self.primitive, "name", "compiled function")

    @property
    def has_several_equations(self) -> bool:
        """Whether XLA had anything to fuse."""
        jaxprs = internals.inner_jaxprs(self.params)
        return any(len(jaxpr.eqns) > 1 for jaxpr in jaxprs) or _contains(self.params, _calls)

    @property
    def read(self) -> list[Held]:
        return [operand for operand in self.operands if isinstance(operand, Held)]

    @property
    def donated(self) -> list[Held]:
        pairs = zip(self.operands, self.params.get("donated_invars", ()), strict=False)
        return [operand for operand, donated in pairs if donated and isinstance(operand, Held)]

    @property
    def made(self) -> list[Held]:
        return [result for result in self.results or () if result is not None]

    @property
    def arrays(self) -> list[Held]:
        return self.read + self.made

    @property
    def form(self) -> Hashable:
        """What it shares with the same call in another step."""
        return self.params.get("jaxpr"), self.primitive, len(self.made)

    @property
    def part(self) -> str | None:
        """`jvp` or `transpose` within an uncompiled gradient, and `whole` for a compiled one."""
        whole = "whole" if _contains(self.params, _is_backward) else None
        return _outermost_transform(self.source_info) or whole

    @property
    def has_callbacks(self) -> bool:
        """What one raises would otherwise show only when a result is read."""
        return _contains(self.params, _may_raise)

    @property
    def shows_results(self) -> bool:
        """Whether it prints, and has no gradients."""
        return self.kind == "jit" and _contains(self.params, _prints) and self.part is None

    @property
    def replaces_nan(self) -> bool:
        """Whether it may have made finite results by `where`, `maximum` or the like."""
        is_selection = getattr(self.primitive, "name", None) in _SELECTIONS
        return is_selection or self.is_users_function or _contains(self.params, _selects)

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
    """The calls of one thread, or of all."""

    of_all_threads: ClassVar["Capture | None"] = None

    def __init__(self, saves: bool = True, is_frugal: bool = False) -> None:
        """It `saves` what is donated. One that `is_frugal` keeps no large result alive."""
        self.calls: list[Call] = []
        self.failure: Exception | None = None
        self._saves, self._is_frugal = saves, is_frugal
        self._held: dict[int, Held] = {}
        # Of all the arrays so far, and of those until the last search for abandoned ones.
        self.bytes_seen = self._bytes_searched = 0

    def find(self, array: Any) -> Held | None:
        held = self._held.get(id(array))
        return held if held is not None and held.array is array else None

    def hold(self, array: Any) -> Held:
        held = self.find(array)
        if held is None or not held.still_holds(array):
            held = self._held[id(array)] = Held(array)
            self.bytes_seen += held.nbytes
        return held

    def keep_only(self, calls: list[Call]) -> None:
        self.calls = calls
        self._held = {id(held.array): held for call in calls for held in call.arrays}

    def turn(self, call: Call) -> AbstractContextManager[bool]:
        """For a subclass: whether to log this call, which has no operands yet."""
        return nullcontext(True)

    def starting(self, call: Call) -> None:
        """For a subclass: the call is about to run, and is not yet among `calls`."""

    def ended(self, call: Call) -> Mapping[Held, Any] | None:
        """For a subclass: the call has run. It may give the program other results."""

    def raised(self, call: Call, error: Exception) -> None:
        """For a subclass: the call has raised."""

    def failed(self) -> None:
        """For a subclass: the recorder has failed, and logs no more."""

    def install(self, undo: ExitStack, in_all_threads: bool = False) -> None:
        undo.enter_context(_hooks.installed())
        if in_all_threads:
            Capture.of_all_threads = self
            undo.callback(internals.watch_all_threads, False)
            internals.watch_all_threads(True)
        else:
            undo.callback(setattr, _thread, "capture", getattr(_thread, "capture", None))
            _thread.capture = self
            undo.enter_context(internals.watching(True))

    def log(self, call: Call, args: Iterable[Any], run: Callable[[], Sequence[Any]]) -> Any:
        with internals.watching(False), self.turn(call) as is_logged:
            if not is_logged or (call.kind == "fetch" and self.find(*args) is None):
                return run()
            self._guarded(self._begin, call, args)
            try:
                results = _finished(call, run)
            except Exception as error:
                call.error = error
                self._guarded(self.raised, call, error)
                raise
            return self._guarded(self._end, call, results) or results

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

    def _begin(self, call: Call, args: Iterable[Any]) -> None:
        call.operands = [self._operand(arg) for arg in args]
        for operand in call.donated if self._saves else ():
            operand.save()
        self.starting(call)
        self.calls.append(call)
        self._held.update((id(held.array), held) for held in call.read)
        has_grown = self.bytes_seen - self._bytes_searched > offload.SPARE_BYTES
        if has_accelerator() and (has_grown or call.is_users_function):
            self._offload()

    def _offload(self) -> None:
        self._bytes_searched = self.bytes_seen
        kept = [held for held in self._held.values() if held.can_offload]
        chosen = offload.abandoned([held.array for held in kept])
        for held in kept:
            if id(held.array) in chosen:
                held.offload()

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

    def _end(self, call: Call, results: Sequence[Any]) -> list[Any] | None:
        call.results = []
        is_frugal = self._is_frugal and call.kind != "compiled"
        for result in results:
            held = None
            # An array that a call hands on unchanged stays what it was.
            if isinstance(result, jax.Array) and self.find(result) is None:
                is_weak = is_frugal and result.size * 4 > _ALWAYS_HELD_BYTES
                held = self._held[id(result)] = Held(result, is_weak=is_weak)
                self.bytes_seen += held.nbytes
            call.results.append(held)
        if not (others := self.ended(call)):
            return None
        return [others.get(x, y) if x else y for x, y in zip(call.results, results, strict=True)]


def _finished(call: Call, run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """It waits for the callbacks of a call, where they matter."""
    shown, results = _hooks.bad_prints, run()
    if call.has_callbacks or call.shows_results:
        jax.block_until_ready(results)
    if call.shows_results:
        with suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
        call.has_shown_bad = _hooks.bad_prints > shown
    return results


class _Hooks:
    """They are in place for as long as any thread has a capture."""

    def __init__(self) -> None:
        self._lock, self._undo, self._users = threading.Lock(), ExitStack(), 0
        self.bad_prints = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            for place, wrap in _WRAPPERS if self._users == 0 else ():
                if place is not None:
                    self._undo.enter_context(internals.replaced(place, wrap))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._undo.close()


def _log(call: Call, args: Iterable[Any], run: Callable[[], Sequence[Any]]) -> Any:
    capture: Any = getattr(_thread, "capture", None) or Capture.of_all_threads
    call.source_info = internals.current_source_info()
    if internals.is_searching_for_nan(call.source_info.traceback):
        return run()
    return capture.log(call, args, run)


def _wrap_primitive(original: Callable[..., Any]) -> Callable[..., Any]:
    def process_primitive(trace: Any, primitive: Any, args: Any, params: Any) -> Any:
        run = partial(original, trace, primitive, args, params)
        if not internals.is_watching():
            return run()
        call = Call("primitive", primitive, params)
        if primitive.multiple_results:
            return _log(call, args, run)
        return _log(call, args, lambda: [run()])[0]

    return process_primitive


def _wrap_jit(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_compiled(*args: Any, **params: Any) -> Any:
        if not internals.is_watching():
            return original(*args, **params)
        rest: list[Any] = []

        def run() -> Any:
            results, *rest[:] = original(*args, **params)
            return results

        return _log(Call("jit", None, params), args, run), *rest

    return call_compiled


def _wrap_ahead_of_time(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_compiled(compiled: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, compiled, *args, **kwargs)
        if not internals.is_watching():
            return run()
        donated = [info.donated for info in jax.tree.leaves(compiled.args_info)]
        call = Call("compiled", None, {"donated_invars": donated, "compiled": compiled})
        results = _log(call, jax.tree.leaves((args, kwargs)), lambda: jax.tree.leaves(run()))
        return compiled.out_tree.unflatten(results)

    return call_compiled


def _wrap_fetch(original: property) -> property:
    def host_value(array: Any) -> Any:
        if internals.is_watching():
            _log(Call("fetch"), [array], tuple)
        return original.__get__(array)

    return property(host_value)


def _wrap_print(original: Callable[..., Any]) -> Callable[..., Any]:
    def debug_callback(*args: Any, **params: Any) -> Any:
        _hooks.bad_prints += any(is_inexact(arg) and measure(arg).counts.bad for arg in args)
        return original(*args, **params)

    return debug_callback


def _without_fast_path(original: Callable[..., Any]) -> Callable[..., Any]:
    def fast_path(*args: Any, **kwargs: Any) -> Any:
        return None if internals.is_watching() else original(*args, **kwargs)

    return fast_path


_WRAPPERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (internals.EAGER_PRIMITIVE, _wrap_primitive),
    (internals.COMPILED_CALL, _wrap_jit),
    (internals.AHEAD_OF_TIME_CALL, _wrap_ahead_of_time),
    (internals.HOST_VALUE, _wrap_fetch),
    (internals.DEBUG_CALLBACK, _wrap_print),
    (internals.FAST_PATH, _without_fast_path),
]
_hooks = _Hooks()
_thread = threading.local()
