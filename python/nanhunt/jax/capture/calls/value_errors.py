"""Tells the exceptions that are about a value from the others, and finds the test behind them.

They come from a callback, `checkify`, `jax_debug_nans`, or Python's `if isnan(x): raise`.
"""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import dropwhile, takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify, io_callback

from nanhunt.catch.sandbox import replaying, sandbox
from nanhunt.jax import internals
from nanhunt.jax.capture.calls.logged import HeldArray, LoggedCall
from nanhunt.jax.core.array_stats import is_inexact, measure
from nanhunt.jax.core.arrays import is_array, is_deleted
from nanhunt.jax.core.program import Eqn
from nanhunt.step.raises import RaiseSite, chain_of
from nanhunt.trace.source import PACKAGE_FOLDER, Stack, is_user_file

# How far back to look for the test: building the error's message may read more values.
_LATEST_READS = 64


class CallbackRaised(Exception):  # noqa: N818 (it only carries another error)
    """Carries the error of a callback that raised in the op-by-op run, as it did in the step."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def is_from_checkify(error: BaseException | None) -> bool:
    return any(isinstance(each, checkify.JaxRuntimeError) for each in chain_of(error))


def is_from_debug_nans(error: BaseException | None) -> bool:
    return any("FloatingPointError" in type(each).__name__ for each in chain_of(error))


def may_be_about_value(error: BaseException | None) -> bool:
    """Whether it came from inside a call: a callback, `checkify` or `jax_debug_nans`."""
    is_callback = any("CpuCallback error" in str(each) for each in chain_of(error))
    return is_callback or is_from_checkify(error) or is_from_debug_nans(error)


def errors_in(tree: Any) -> list[Any]:
    """The `checkify.Error` values in a checkified function's result."""
    leaves = jax.tree.leaves(tree, lambda node: isinstance(node, checkify.Error))
    return [leaf for leaf in leaves if isinstance(leaf, checkify.Error)]


def thrown_error(tree: Any) -> Exception | None:
    """Calls `throw` on each error value in the tree, and gives the exception."""
    for error_value in errors_in(tree):
        try:
            error_value.throw()
        except checkify.JaxRuntimeError as error:
            return error
    return None


def may_have_raised(eqn: Eqn, error: Exception | None) -> bool:
    """Whether a callback without results may have raised `error`. If not, it is not run again."""
    if eqn.name == "check" or error is None:
        return is_from_checkify(error)
    return eqn.is_callback and f"in {eqn.name}_impl" in _text(error)


def _text(error: Exception) -> str:
    return "".join(traceback.format_exception(error))


def quietly() -> AbstractContextManager[None]:
    """The sandbox, for the program's callbacks when they run again."""
    return nullcontext() if replaying() else sandbox()


def callback_runner(eqn: Eqn, error: Exception | None) -> Callable[..., Any]:
    """`error` is of the real call."""
    callback = eqn.kept_results or eqn.params.get("callback", eqn.run)
    types = [jax.ShapeDtypeStruct(var.shape, var.jax_type) for var in eqn.outputs]

    def call(*operands: Any) -> Any:
        # The callback runs in this thread, since the sandbox does not cover XLA's threads.
        with nullcontext() if eqn.name == "pure_callback" else quietly():
            try:
                results = callback(*map(jnp.asarray, operands))
            except Exception as problem:
                if error is not None and str(problem).partition("\n")[0] in _text(error):
                    raise CallbackRaised(problem) from None
                raise
        return [np.asarray(result) for result in results] if types else []

    def run(*operands: Any) -> Any:
        # A callback may have no operands, so a new array shows whether JAX is tracing.
        is_traced = isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)
        return io_callback(call, types, *operands) if is_traced else call(*operands)

    return run


def find_read(calls: Sequence[LoggedCall], error: BaseException | None) -> LoggedCall | None:
    """The read by Python whose test led to the exception."""
    if error is None or any(call.error is x for x in chain_of(error) for call in calls):
        return None
    raises = [each for each in map(RaiseSite, chain_of(error)) if each.may_refuse]
    reads = [call for call in calls if call.kind == "fetch"][-_LATEST_READS:] if raises else []
    tests = [x for x in reversed(reads) if any(each.follows(_stack(x)) for each in raises)]
    if not tests:
        return (
            (_find_test_for_nan(calls, error) or _read_by_numpy(calls, raises)) if raises else None
        )
    return next((call for call in tests if call.read[0].dtype == bool), tests[0])


def _find_test_for_nan(calls: Sequence[LoggedCall], error: BaseException) -> LoggedCall | None:
    """Finds a library's test for NaN, whose result it passed around in Python before raising."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    library = [*takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), frames[::-1])]
    entry = id(library[-1].f_code) if library else None
    inside = takewhile(lambda call: entry in _stack(call)[::2], reversed(calls))
    about_bad: set[HeldArray] = set()
    for call in [*inside][::-1]:
        if any(held in about_bad or held.counts().bad for held in call.read):
            if call.kind == "fetch" and call.read[0].dtype == bool:
                return call
            about_bad.update(held for held in call.made if held.dtype == bool)
    return None


def _read_by_numpy(calls: Sequence[LoggedCall], raises: list[RaiseSite]) -> LoggedCall | None:
    """NumPy's reads are not logged, so this makes up one of a tested variable with NaN or Inf."""
    tested = (value for each in raises for value in each.tested_variables())
    for value in (x for x in tested if (type(x) is float or is_array(x)) and not is_deleted(x)):
        for call in reversed(calls if is_inexact(value) and measure(value).counts.bad else ()):
            if same := [held for held in call.made if held.has_contents_of(value)]:
                return LoggedCall(
                    "fetch", operands=same[:1], source_info=call.source_info, results=[]
                )
    return None


def _stack(call: LoggedCall) -> Stack:
    """A call's stack, without the inner frames of JAX and nanhunt."""
    frames = internals.raw_frames(call.source_info.traceback)
    own = internals.JAX_FOLDER, PACKAGE_FOLDER
    outer = dropwhile(lambda frame: frame[0].co_filename.startswith(own), frames)
    return tuple(part for code, offset in outer for part in (id(code), offset))
