"""Hides the recorder from Dynamo, which must compile the same graphs as without it."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from nanhunt.catch.sandbox import replaying
from nanhunt.torch import internals
from nanhunt.torch.compiled.sources import function_name
from nanhunt.trace.source import local_variables

Function = Callable[..., Any]

# The attribute in which each of the recorder's wrappers keeps the function that it wraps.
ORIGINAL = "nanhunt_original"

_CALL_CODE = internals.CALL_MODULE and getattr(*internals.CALL_MODULE).__code__
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
# For each thread in compiled code: the outermost call's frame, and whether it has begun.
_calls: dict[int, tuple[FrameType, bool]] = {}
_removed_wrappers: dict[str, Function] = {}


def without_compiling() -> AbstractContextManager[Any]:
    """For a re-run: code that is already compiled runs compiled, and nothing new is compiled."""
    is_safe = internals.can_record_compiled() and not internals.has_cuda_graph_trees()
    return torch.compiler.set_stance("eager_on_recompile" if is_safe else "force_eager")


def call_hidden_from_dynamo(handler: Function, original: Function, args: Any, kwargs: Any) -> Any:
    """Calls `handler(original, args, kwargs)`. Dynamo may compile `original`, but not `handler`."""
    callback = internals.set_eval_frame(None)
    if callback is None:
        return handler(original, args, kwargs)
    try:
        return handler(functools.partial(_call_visible_to_dynamo, callback, original), args, kwargs)
    finally:
        internals.set_eval_frame(callback)


def _call_visible_to_dynamo(callback: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    internals.set_eval_frame(callback)
    try:
        return original(*args, **kwargs)
    finally:
        internals.set_eval_frame(None)


internals.never_compile(call_hidden_from_dynamo)
# The wrappers call this function, and Dynamo would otherwise compile it as a frame of its own.
internals.never_compile(torch.compiler.is_dynamo_compiling)


@contextmanager
def unwrapped_modules() -> Iterator[None]:
    """Removes the wrappers from `nn.Module` during compiled calls, since Dynamo guards on them."""
    assert internals.ENTER_COMPILED is not None and internals.SET_CALLBACK is not None
    choose, install = getattr(*internals.ENTER_COMPILED), getattr(*internals.SET_CALLBACK)

    def enter(callback: Any) -> Any:
        # In a re-run, the stance would run compiled code even under `torch.compiler.disable`.
        chosen = None if callback is None and replaying() else choose(callback)
        if callback is not None and chosen is not None and threading.get_ident() not in _calls:
            _unwrap(_caller())
        return chosen

    def set_callback(callback: Any) -> Any:
        frame, has_begun = _calls.get(threading.get_ident(), (None, False))
        if frame is sys._getframe(1):
            # A compiled call sets the callback as it begins, and again as it ends.
            _calls[threading.get_ident()] = frame, True
            if has_begun:
                _rewrap(threading.get_ident())
        return install(callback)

    with ExitStack() as undo:
        undo.callback(lambda: _rewrap(*_calls))
        for place, wrapper in (
            (internals.ENTER_COMPILED, enter),
            (internals.SET_CALLBACK, set_callback),
        ):
            internals.never_compile(wrapper)
            undo.callback(setattr, *place, getattr(*place))
            setattr(*place, wrapper)
        yield


@contextmanager
def while_compiling(around: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters `around()` for each compilation. `torch.compiler.reset` would drop a callback."""
    assert internals.COMPILING is not None
    original = getattr(*internals.COMPILING)

    @contextmanager
    def compiling(*args: Any, **kwargs: Any) -> Iterator[None]:
        with around(), original(*args, **kwargs):
            yield

    setattr(*internals.COMPILING, compiling)
    try:
        yield
    finally:
        setattr(*internals.COMPILING, original)


def module_called(frame: FrameType | None, stop: FrameType | None) -> tuple[Any, Any] | None:
    """The innermost module call and its arguments, from the stack, while the wrappers are off."""
    while _removed_wrappers and frame is not None and frame is not stop:
        if frame.f_code is _CALL_CODE:
            variables = dict(local_variables(frame))
            return variables.get("self"), variables.get("args", ())
        frame = frame.f_back
    return None


def compiled_arguments(frame: FrameType) -> dict[str, Any] | None:
    """The arguments of the compiled function in `frame`. Dynamo's frames drop their variables."""
    call, _ = _calls.get(threading.get_ident(), (None, False))
    variables = dict(local_variables(call)) if call else {}
    code = getattr(variables.get("fn"), "__code__", None)
    if code is None or code.co_name != function_name(frame.f_code.co_name):
        return None
    names = code.co_varnames[inspect.ismethod(variables["fn"]) : code.co_argcount]
    return dict(zip(names, variables.get("args", ()), strict=False), **variables.get("kwargs", {}))


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals["__name__"].startswith("nanhunt."):
        frame = frame.f_back
    return frame


def _unwrap(frame: FrameType) -> None:
    with _lock:
        _calls[threading.get_ident()] = frame, False
        for name in internals.MODULE_METHODS:
            method = vars(torch.nn.Module)[name]
            if hasattr(method, ORIGINAL):
                _removed_wrappers[name] = method
                while hasattr(method, ORIGINAL):
                    method = getattr(method, ORIGINAL)
                setattr(torch.nn.Module, name, method)


def _rewrap(*threads: int) -> None:
    with _lock:
        for thread in threads:
            _calls.pop(thread, None)
        while _removed_wrappers and not _calls:
            setattr(torch.nn.Module, *_removed_wrappers.popitem())
