"""Tells from the flow of values which ops update parameters, and what guards an update."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from nanhunt.tensorflow.core.origin import Stack
from nanhunt.tensorflow.core.traits import FINITENESS_TESTS
from nanhunt.tensorflow.core.values import Buffer, Call
from nanhunt.trace.source import is_user_file

_OPTIMIZER_FILES = (
    os.path.join("keras", "src", "optimizers", ""),
    os.path.join("keras", "src", "mixed_precision", "loss_scale_optimizer.py"),
    os.path.join("tensorflow", "python", "training", "optimizer.py"),
)

# The files and functions of a stack.
Places = Callable[[Stack], list[tuple[str, str]]]


def is_loss_scaling(call: Call, places: Places) -> bool:
    return any(scales_loss(*place) for place in places(call.origin.stack))


def scales_loss(file: str, function: str) -> bool:
    return function in ("scale_loss", "get_scaled_loss") and is_optimizer_file(file)


def is_optimizer_file(file: str) -> bool:
    return any(part in file for part in _OPTIMIZER_FILES) and not is_user_file(file)


def downstream(calls: Sequence[Call], sources: Iterable[Buffer]) -> set[Buffer]:
    """The sources, and all that is computed from them."""
    reached = set(sources)
    for call in calls if reached else ():
        if any(value.buffer in reached for value in call.operands):
            reached.update(value.buffer for value in call.results)
    return reached


class Updates:
    def __init__(
        self,
        calls: Sequence[Call],
        gradients: set[Buffer],
        new_parameters: Mapping[Buffer, str],
        places: Places,
    ) -> None:
        # The ops of the optimizer phase, each with the one parameter that it serves, if one.
        self.scopes: dict[Call, str | None] = {}
        self.tested_gradients = False
        differentiated = {call.forward for call in calls}
        derived = set(gradients)
        by_stack: dict[Stack, bool] = {}
        for call in calls:
            if (
                call.origin.role.phase != "forward"
                or call in differentiated
                or call.kind == "numpy"
            ):
                continue
            stack = call.origin.stack
            if stack not in by_stack:
                in_optimizer = any(is_optimizer_file(file) for file, _ in places(stack))
                by_stack[stack] = in_optimizer and not is_loss_scaling(call, places)
            reads_gradient = any(value.buffer in derived for value in call.operands)
            if reads_gradient:
                self.tested_gradients |= call.kind in FINITENESS_TESTS
                made = (value.buffer for value in call.results)
                derived.update(buffer for buffer in made if buffer not in new_parameters)
            if reads_gradient or by_stack[stack]:
                self.scopes[call] = None
        self._name_parameters(new_parameters)

    def _name_parameters(self, new_parameters: Mapping[Buffer, str]) -> None:
        served = {buffer: {name} for buffer, name in new_parameters.items()}
        for call in reversed(self.scopes):
            names = set().union(*(served.get(value.buffer, ()) for value in call.results))
            if len(names) == 1:
                self.scopes[call] = next(iter(names))
            for value in call.operands:
                known = served.setdefault(value.buffer, set())
                # Two names say as much as all of them.
                known.update(list(names)[:2] if len(known) < 2 else ())
