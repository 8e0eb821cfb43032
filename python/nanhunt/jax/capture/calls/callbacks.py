"""What passes between a logged call and its callbacks, which XLA runs in threads of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash

from nanhunt.jax import internals
from nanhunt.jax.core.array_stats import is_inexact, measure

# A call may hold a whole training, and get every batch from a callback.
_MAX_KEPT_BYTES = 1 << 28


class CallbackResults:
    """What one `io_callback` returned or raised. It has effects, so it must not be called again."""

    def __init__(self) -> None:
        self._results: list[list[Any] | Exception] = []
        self._by_operands: dict[bytes, list[int]] = {}
        # Of the next result. Whoever runs a part of the call again must set it back.
        self.position = 0

    def add(self, operands: Sequence[Any], results: list[Any] | Exception) -> None:
        self._by_operands.setdefault(_digest(operands), []).append(len(self._results))
        self._results.append(results)

    def __call__(self, *operands: Any) -> list[Any]:
        """Gives the results for these operands or, if rounding has changed those, the next ones."""
        same = self._by_operands.get(_digest(operands), [self.position])
        at = self.position if self.position in same else same[0]
        self.position = (at + 1) % len(self._results)
        if isinstance(results := self._results[at], Exception):
            raise results
        return results


def _digest(operands: Sequence[Any]) -> bytes:
    return xxhash.xxh3_64_digest(b"".join(np.asarray(each).tobytes() for each in operands))


class CallbackLog:
    def __init__(self) -> None:
        # How many operands of prints and other callbacks with effects held NaN or Inf.
        self.bad_operands = 0
        self._results: dict[Any, CallbackResults] = {}
        self._nbytes = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        _listening.append(self)
        try:
            yield
        finally:
            _listening.remove(self)

    def add(self, callback: Any, operands: Sequence[Any], results: list[Any] | Exception) -> None:
        self._nbytes += sum(x.nbytes for x in results) if isinstance(results, list) else 0
        if self._nbytes > _MAX_KEPT_BYTES:
            self._results.clear()
        else:
            self._results.setdefault(callback, CallbackResults()).add(operands, results)

    def results_of(self, callback: Any) -> CallbackResults:
        if self._nbytes > _MAX_KEPT_BYTES or internals.IO_CALLBACK is None:
            raise NotImplementedError("the results of its io_callback were not kept")
        return self._results.setdefault(callback, CallbackResults())


_listening: list[CallbackLog] = []


def _count_bad(operands: Sequence[Any]) -> None:
    for log in tuple(_listening):
        log.bad_operands += sum(is_inexact(x) and bool(measure(x).counts.bad) for x in operands)


def wrap_print(original: Callable[..., Any]) -> Callable[..., Any]:
    def debug_callback(*operands: Any, **params: Any) -> Any:
        _count_bad(operands)
        return original(*operands, **params)

    return debug_callback


def wrap_io_callback(original: Callable[..., Any]) -> Callable[..., Any]:
    def io_callback(*operands: Any, **params: Any) -> Any:
        _count_bad(operands)
        try:
            results = original(*operands, **params)
        except Exception as error:
            for log in tuple(_listening):
                log.add(params["callback"], operands, error)
            raise
        for log in tuple(_listening) if results else ():
            log.add(params["callback"], operands, list(map(np.array, results)))
        return results

    return io_callback
