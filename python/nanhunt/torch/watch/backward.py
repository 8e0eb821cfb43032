"""Shows a listener each backward pass of a native step, and leaves compiled code compiled."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from nanhunt.torch import internals
from nanhunt.torch.operators import tensors_in


class Listener(Protocol):
    def before_backward(self, losses: list[torch.Tensor]) -> None: ...

    def after_backward(self, computed: Sequence[tuple[Any, Any]] | None) -> None:
        """`computed` pairs tensors with their gradients, unless those went to `.grad`."""


class BackwardTap:
    def __init__(self, listener: Listener) -> None:
        # What went wrong in the listener, which must not end the step.
        self.failure: Exception | None = None
        self.losses: list[torch.Tensor] | None = None
        assert internals.RUN_BACKWARD is not None
        self._place = internals.RUN_BACKWARD
        self._listener = listener
        self._thread: int | None = None
        self._original: Any = None
        self._is_inside = False
        self._tell = torch.compiler.disable(self._tell_listener)
        self._wrapper = self._run_backward

    def open(self, is_quiet: bool) -> None:
        """A quiet tap tells the listener nothing, and only collects `losses`."""
        self.losses = [] if is_quiet else None
        self._thread = threading.get_ident()
        if getattr(*self._place) is not self._wrapper:
            self._original = getattr(*self._place)
            setattr(*self._place, self._wrapper)

    def close(self) -> None:
        self._thread = None
        if getattr(*self._place) is self._wrapper:
            setattr(*self._place, self._original)

    def _run_backward(self, *args: Any, **kwargs: Any) -> Any:
        roots, _, _, create_graph, inputs = args[:5]
        accumulates = kwargs["accumulate_grad"]
        # `autograd.grad(create_graph=True)` takes a derivative that is part of the model.
        trains = accumulates or not create_graph
        if self._is_inside or not trains or threading.get_ident() != self._thread:
            return self._original(*args, **kwargs)
        if self.losses is None:
            self._tell(True, roots)
        else:
            self.losses += filter(torch.is_tensor, roots)
        self._is_inside = True
        try:
            returned = self._original(*args, **kwargs)
        finally:
            self._is_inside = False
        if self.losses is None:
            self._tell(False, None if accumulates else (inputs, returned))
        return returned

    def _tell_listener(self, is_before: bool, subject: Any) -> None:
        try:
            with internals.unrecorded():
                if is_before:
                    self._listener.before_backward(list(tensors_in(subject)))
                else:
                    self._listener.after_backward(subject and list(zip(*subject, strict=True)))
        except Exception as failure:
            self.failure = failure


internals.never_compile(BackwardTap._run_backward)
