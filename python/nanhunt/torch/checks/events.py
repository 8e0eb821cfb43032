"""Tells a listener of the backward passes, updates and reads of a step that is not recorded.

No dispatch mode is needed, so compiled code stays compiled. The wrappers are never removed, and do
nothing in a thread with no listener.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nanhunt.catch import sandbox
from nanhunt.catch.policy import Policy
from nanhunt.private import Attribute
from nanhunt.step.raises import note_test
from nanhunt.torch import internals
from nanhunt.torch.capture.hooks import Function, with_closure
from nanhunt.torch.compiled import regions
from nanhunt.torch.core import tensors
from nanhunt.torch.core.model_state import optimized_by
from nanhunt.torch.core.operators import tensors_in
from nanhunt.trace.source import PACKAGE_FOLDER

# The ways in which Python reads a tensor.
_FETCHES = ("item", "tolist", "numpy", "__float__", "__bool__", "__repr__")
# Reads from these files are not the program's: nanhunt's own, and the parts of a `print`.
_NOT_FETCHING = (
    PACKAGE_FOLDER,
    os.path.join(os.path.dirname(torch.__file__), "_tensor_str.py"),
)


class EventListener(Protocol):
    def before_backward(self, losses: list[torch.Tensor]) -> None: ...

    def after_backward(self, computed: Sequence[tuple[Any, Any]] | None) -> None:
        """`computed` pairs tensors with their gradients, unless those went to `.grad`."""

    def before_clearing(self) -> None: ...

    def after_clipping(self, parameters: Any, norm: torch.Tensor) -> None: ...

    def before_update(self, optimizer: Any) -> bool:
        """Says whether to leave the update out. With a closure, it is asked after each call."""

    def after_update(self, optimizer: Any) -> None: ...

    def before_saving(self) -> None: ...

    def fetched(self, name: str, tensor: torch.Tensor, frame: FrameType) -> None: ...


class UpdateOwner(EventListener, Protocol):
    def claims(self, optimizer: Any) -> bool:
        """Whether an update outside any step belongs to this listener's last step."""


class _Thread(threading.local):
    listener: EventListener | None = None
    # Optimizers nest. This is the outermost one, and the depth of the others.
    updating: Any = None
    depth = 0
    changes = 0
    replays_graphs = False
    hidden: Sequence[tuple[torch.Tensor, Any]] = ()


_thread = _Thread()
owners: weakref.WeakSet[UpdateOwner] = weakref.WeakSet()


def listen(listener: EventListener | None) -> EventListener | None:
    """Sets this thread's listener, and returns the previous one."""
    install()
    if _thread.updating is not None:
        _restore_gradients()
    earlier, _thread.listener, _thread.updating, _thread.depth = _thread.listener, listener, None, 0
    _thread.changes += 1
    return earlier


def _notify(event: str, *args: Any) -> Any:
    """Calls the listener, which hears no events of its own work meanwhile."""
    if tensors.is_capturing():
        return None
    listener, changes, _thread.listener = _thread.listener, _thread.changes, None
    try:
        with internals.unrecorded():
            return getattr(listener, event)(*args)
    finally:
        # If the event ended the step, another listener has been set, and stays.
        if _thread.changes == changes:
            _thread.listener = listener


def run_backward(original: Function, *args: Any, **kwargs: Any) -> Any:
    roots, _, _, create_graph, inputs = args[:5]
    accumulates = kwargs["accumulate_grad"]
    # `autograd.grad(create_graph=True)` takes a derivative that is part of the model.
    if create_graph and not accumulates:
        return original(*args, **kwargs)
    _notify_uncompiled("before_backward", list(tensors_in(roots)))
    listener, _thread.listener = _thread.listener, None
    try:
        returned = original(*args, **kwargs)
    finally:
        _thread.listener = listener
    _notify_uncompiled(
        "after_backward", None if accumulates else [*zip(inputs, returned, strict=True)]
    )
    return returned


def _clear(original: Function, *args: Any, **kwargs: Any) -> Any:
    _notify_uncompiled("before_clearing")
    return original(*args, **kwargs)


def _clip(original: Function, parameters: Any, limit: Any, norm: Any, *args: Any) -> Any:
    returned = original(parameters, limit, norm, *args)
    _notify_uncompiled("after_clipping", parameters, norm)
    return returned


def _clip_by_given_norm(
    original: Function, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
) -> Any:
    """The norm may not be that of these gradients, so the listener is given no parameters."""
    returned = original(parameters, max_norm, total_norm, *args, **kwargs)
    _notify_uncompiled("after_clipping", [], total_norm)
    return returned


def _save(original: Function, *args: Any, **kwargs: Any) -> Any:
    _notify_uncompiled("before_saving")
    return original(*args, **kwargs)


def _replay_graph(original: Function, *args: Any, **kwargs: Any) -> Any:
    _thread.replays_graphs = True
    return original(*args, **kwargs)


def replays_graphs() -> bool:
    """Whether this thread has replayed a CUDA graph, which writes to fixed addresses."""
    return _thread.replays_graphs


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if _thread.listener is None and not internals.is_recording():
        _thread.listener = next((owner for owner in owners if owner.claims(optimizer)), None)
    if _thread.listener is None:
        # The program trains, though perhaps only its evaluation is watched.
        Policy.note_training()
        return None
    _thread.depth += 1
    if _thread.depth > 1:
        return None
    _thread.updating = optimizer
    changed = with_closure(args, kwargs, functools.partial(_wrap_closure, optimizer))
    if changed is None:
        _decide(optimizer)
    return changed


def _wrap_closure(optimizer: Any, closure: Function) -> Function:
    @functools.wraps(closure)
    def run_closure(*args: Any, **kwargs: Any) -> Any:
        _restore_gradients()
        loss = closure(*args, **kwargs)
        torch.compiler.disable(_decide)(optimizer)
        return loss

    return run_closure


def _decide(optimizer: Any) -> None:
    if _notify("before_update", optimizer):
        hide_gradients(optimizer)


def hide_gradients(optimizer: Any) -> None:
    """Skips an update: an optimizer ignores a parameter that has no gradient."""
    _thread.hidden = [(parameter, parameter.grad) for parameter in optimized_by(optimizer)]
    for parameter, _ in _thread.hidden:
        parameter.grad = None


def _restore_gradients() -> None:
    hidden, _thread.hidden = _thread.hidden, ()
    for parameter, gradient in hidden:
        parameter.grad = gradient


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _thread.depth = max(_thread.depth - 1, 0)
    if _thread.depth == 0 and _thread.updating is not None:
        _thread.updating = None
        _restore_gradients()
        if _thread.listener is not None:
            _notify("after_update", optimizer)


class _Fetch:
    """Reports a read of a tensor.

    It is a descriptor and no wrapper, so the program's own frame still calls the method, and
    warnings and tracebacks are unchanged.
    """

    def __init__(self, name: str) -> None:
        self._name, self._method = name, getattr(torch.Tensor, name)

    def __get__(self, tensor: torch.Tensor | None, kind: type) -> Any:
        if tensor is None:
            return self._method
        listener = _thread.listener
        if listener is not None and not regions.is_bypassed():
            frame = sys._getframe(1)
            is_optimizers = _thread.updating is not None and not torch.is_grad_enabled()
            if not (is_optimizers or frame.f_code.co_filename.startswith(_NOT_FETCHING)):
                listener.fetched(self._name, tensor, frame)
                note_test(frame)
        return self._method.__get__(tensor, kind)


def _wrap(place: Attribute | None, handler: Function) -> None:
    if place is None:
        return
    original = getattr(*place)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Older releases are "compiling" only while Dynamo traces, and not while AOTAutograd does.
        if torch.compiler.is_compiling() or _thread.listener is None or internals.compile_context():
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    internals.never_compile(wrapper)
    internals.never_compile(handler)
    setattr(*place, wrapper)


def _write_nowhere(original: Function, target: Any) -> Any:
    return original(open(os.devnull, "wb"))  # noqa: SIM115 (PyTorch closes no stream)


_notify_uncompiled: Callable[..., Any] = torch.compiler.disable(_notify)


@functools.cache
def install() -> None:
    _wrap(internals.RUN_BACKWARD, run_backward)
    _wrap(internals.CLIP, _clip)
    _wrap((torch.nn.utils, "clip_grads_with_norm_"), _clip_by_given_norm)
    _wrap(internals.OPEN_CHECKPOINT, _save)
    _wrap((torch.cuda.CUDAGraph, "replay"), _replay_graph)
    for owner in (torch.optim.Optimizer, torch.nn.Module):
        _wrap((owner, "zero_grad"), _clear)
    internals.never_compile(_Fetch.__get__, with_callees=True)
    for name in _FETCHES:
        setattr(torch.Tensor, name, _Fetch(name))
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    if internals.OPEN_CHECKPOINT is not None:
        module, name = internals.OPEN_CHECKPOINT
        sandbox.REPLACEMENTS[f"{module.__name__}:{name}"] = _write_nowhere
