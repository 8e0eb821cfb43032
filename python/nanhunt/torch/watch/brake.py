"""Holds back an optimizer's update, for a training whose weights have no snapshot."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.hooks import with_closure
from nanhunt.torch.state import optimized_by


class Brake:
    """An optimizer passes over a parameter that has no gradient, so the brake hides them."""

    def __init__(self, must_hold: Callable[[Any], bool]) -> None:
        self.is_armed = False
        self.failure: Exception | None = None
        self._must_hold = must_hold
        self._fitted: weakref.WeakSet[Any] = weakref.WeakSet()
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def fit(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._fitted:
            self._fitted.add(optimizer)
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))
            optimizer.register_step_post_hook(torch.compiler.disable(self.release))

    def release(self, *hook_arguments: Any) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden.clear()

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_armed:
            return None
        changed = with_closure(args, kwargs, functools.partial(self._wrap_closure, optimizer))
        if changed is None:
            self._decide(optimizer)
        return changed

    def _wrap_closure(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._decide(optimizer)
            return loss

        return run_closure

    def _decide(self, optimizer: Any) -> None:
        try:
            with internals.unrecorded():
                holds = self._must_hold(optimizer)
        except Exception as failure:
            self.failure, holds = failure, False
        for parameter in optimized_by(optimizer) if holds else ():
            self._hidden.append((parameter, parameter.grad))
            parameter.grad = None
