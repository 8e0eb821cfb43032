"""Logs the calls that a program makes to XLA, without changing how they run."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.capture.calls import callbacks
from nanhunt.jax.capture.calls.logged import HeldArray, LoggedCall
from nanhunt.jax.core import offload
from nanhunt.jax.core.devices import has_accelerator

# Under `watch` larger results are held weakly, so that the step can free them.
_ALWAYS_HELD_BYTES = 1 << 18


class CallLog:
    """The calls of one thread, or of all."""

    of_all_threads: ClassVar["CallLog | None"] = None

    def __init__(self, saves: bool = True, holds_weakly: bool = False) -> None:
        """With `saves`, donated arrays are copied first. `holds_weakly` is for large results."""
        self.calls: list[LoggedCall] = []
        self.failure: Exception | None = None
        self._saves, self._holds_weakly = saves, holds_weakly
        self._held: dict[int, HeldArray] = {}
        # The bytes of all arrays seen so far, and that count at the last search for abandoned ones.
        self.bytes_seen = self._bytes_searched = 0

    def find(self, array: Any) -> HeldArray | None:
        held = self._held.get(id(array))
        return held if held is not None and held.array is array else None

    def hold(self, array: Any) -> HeldArray:
        held = self.find(array)
        if held is None or not held.still_holds(array):
            held = self._held[id(array)] = HeldArray(array)
            self.bytes_seen += held.nbytes
        return held

    def keep_only(self, calls: list[LoggedCall]) -> None:
        self.calls = calls
        self._held = {id(held.array): held for call in calls for held in call.arrays}

    def should_log(self, call: LoggedCall) -> AbstractContextManager[bool]:
        """For a subclass: whether to log this call, which has no operands yet."""
        return nullcontext(True)

    def starting(self, call: LoggedCall) -> None:
        """For a subclass: the call is about to run, and is not yet among `calls`."""

    def ended(self, call: LoggedCall) -> Mapping[HeldArray, Any] | None:
        """For a subclass: the call has run. It may give the program other results."""

    def raised(self, call: LoggedCall, error: Exception) -> None:
        """For a subclass: the call has raised."""

    def failed(self) -> None:
        """For a subclass: the recorder has failed, and logs no more."""

    def install(self, undo: ExitStack, in_all_threads: bool = False) -> None:
        undo.enter_context(_hooks.installed())
        if in_all_threads:
            undo.callback(setattr, CallLog, "of_all_threads", CallLog.of_all_threads)
            CallLog.of_all_threads = self
            undo.callback(internals.watch_all_threads, False)
            internals.watch_all_threads(True)
        else:
            undo.callback(setattr, _thread, "call_log", getattr(_thread, "call_log", None))
            _thread.call_log = self
            undo.enter_context(internals.watching(True))

    def log(self, call: LoggedCall, args: Iterable[Any], run: Callable[[], Sequence[Any]]) -> Any:
        with internals.watching(False), self.should_log(call) as is_logged:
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
                # Inside a primitive JAX has no current trace, and needs one to run another.
                with jax.transfer_guard("allow"), internals.untransformed():
                    return action(*args)
            except Exception as failure:
                self.failure = failure
                self.failed()
        return None

    def _begin(self, call: LoggedCall, args: Iterable[Any]) -> None:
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
            return HeldArray(arg[...])
        # JAX wraps a NumPy array anew for each call.
        if isinstance(arg, np.ndarray) and type(arg) is not np.ndarray:
            base = arg.base
            if isinstance(base, np.ndarray) and base.__array_interface__ == arg.__array_interface__:
                arg = base
        return self.hold(arg if hasattr(arg, "dtype") else np.asarray(arg))

    def _end(self, call: LoggedCall, results: Sequence[Any]) -> list[Any] | None:
        call.results = []
        holds_weakly = self._holds_weakly and call.kind != "compiled"
        for result in results:
            held = None
            # An operand that is returned unchanged gets no second entry.
            if isinstance(result, jax.Array) and self.find(result) is None:
                is_weak = holds_weakly and result.size * 4 > _ALWAYS_HELD_BYTES
                held = self._held[id(result)] = HeldArray(result, is_weak=is_weak)
                self.bytes_seen += held.nbytes
            call.results.append(held)
        if not (others := self.ended(call)):
            return None
        return [others.get(x, y) if x else y for x, y in zip(call.results, results, strict=True)]


class BlockLog(CallLog):
    """The calls of a `with` block, which may hand its work to other threads.

    Another thread is followed once it computes a gradient, or if the block started it and it calls
    a compiled function. The rest load data, or run XLA's callbacks.
    """

    def __init__(self) -> None:
        super().__init__()
        self._followed = {threading.current_thread()}
        self._older = set(threading.enumerate())

    def should_log(self, call: LoggedCall) -> AbstractContextManager[bool]:
        thread = threading.current_thread()
        if thread not in self._followed:
            is_worker = not (thread in self._older or thread.daemon)
            if call.gradient_part is not None or (is_worker and call.is_users_function):
                self._followed.add(thread)
        return nullcontext(thread in self._followed)


def _finished(call: LoggedCall, run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """Runs a call, and waits for its callbacks, which may raise or be given NaN."""
    if not call.has_callbacks:
        return run()
    call.callbacks = callbacks.CallbackLog()
    with call.callbacks.listening():
        results = jax.block_until_ready(run())
        with suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
    return results


class _Hooks:
    """The wrappers around JAX's functions, installed for as long as any thread has a call log."""

    def __init__(self) -> None:
        self._lock, self._undo, self._users = threading.Lock(), ExitStack(), 0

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


def _log(call: LoggedCall, args: Iterable[Any], run: Callable[[], Sequence[Any]]) -> Any:
    call_log: Any = getattr(_thread, "call_log", None) or CallLog.of_all_threads
    call.source_info = internals.current_source_info()
    if call_log is None or internals.is_searching_for_nan(call.source_info.traceback):
        return run()
    return call_log.log(call, args, run)


def _wrap_primitive(original: Callable[..., Any]) -> Callable[..., Any]:
    def process_primitive(trace: Any, primitive: Any, args: Any, params: Any) -> Any:
        run = partial(original, trace, primitive, args, params)
        if not internals.is_watching():
            return run()
        call = LoggedCall("primitive", primitive, params)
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

        return _log(LoggedCall("jit", None, params), args, run), *rest

    return call_compiled


def _wrap_ahead_of_time(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_compiled(compiled: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, compiled, *args, **kwargs)
        if not internals.is_watching():
            return run()
        donated = [info.donated for info in jax.tree.leaves(compiled.args_info)]
        call = LoggedCall("compiled", None, {"donated_invars": donated, "compiled": compiled})
        results = _log(call, jax.tree.leaves((args, kwargs)), lambda: jax.tree.leaves(run()))
        return compiled.out_tree.unflatten(results)

    return call_compiled


def _wrap_fetch(original: property) -> property:
    def host_value(array: Any) -> Any:
        if internals.is_watching():
            _log(LoggedCall("fetch"), [array], tuple)
        return original.__get__(array)

    return property(host_value)


def _without_fast_path(original: Callable[..., Any]) -> Callable[..., Any]:
    def fast_path(*args: Any, **kwargs: Any) -> Any:
        return None if internals.is_watching() else original(*args, **kwargs)

    return fast_path


_WRAPPERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (internals.EAGER_PRIMITIVE, _wrap_primitive),
    (internals.COMPILED_CALL, _wrap_jit),
    (internals.AHEAD_OF_TIME_CALL, _wrap_ahead_of_time),
    (internals.HOST_VALUE, _wrap_fetch),
    (internals.DEBUG_CALLBACK, callbacks.wrap_print),
    (internals.IO_CALLBACK, callbacks.wrap_io_callback),
    (internals.FAST_PATH, _without_fast_path),
]
_hooks = _Hooks()
_thread = threading.local()
