"""Finds the ops of the optimizer phase, by following the gradients to the parameters."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from nanhunt.tensorflow.core.op_context import Stack
from nanhunt.tensorflow.core.op_kinds import FINITENESS_TESTS
from nanhunt.tensorflow.core.values import Buffer, RecordedOp
from nanhunt.trace.source import is_user_file

_OPTIMIZER_FILES = (
    os.path.join("keras", "src", "optimizers", ""),
    os.path.join("keras", "src", "mixed_precision", "loss_scale_optimizer.py"),
    os.path.join("tensorflow", "python", "training", "optimizer.py"),
)

# Gives the file and function of each frame of a stack.
FrameNames = Callable[[Stack], list[tuple[str, str]]]


def is_loss_scaling(op: RecordedOp, frame_names: FrameNames) -> bool:
    return any(scales_loss(*frame) for frame in frame_names(op.context.stack))


def scales_loss(file: str, function: str) -> bool:
    return function in ("scale_loss", "get_scaled_loss") and is_optimizer_file(file)


def is_optimizer_file(file: str) -> bool:
    return any(part in file for part in _OPTIMIZER_FILES) and not is_user_file(file)


def downstream(ops: Sequence[RecordedOp], sources: Iterable[Buffer]) -> set[Buffer]:
    """The sources, and all that is computed from them."""
    reached = set(sources)
    for op in ops if reached else ():
        if any(value.buffer in reached for value in op.operands):
            reached.update(value.buffer for value in op.results)
    return reached


class Updates:
    def __init__(
        self,
        ops: Sequence[RecordedOp],
        gradients: set[Buffer],
        new_parameters: Mapping[Buffer, str],
        frame_names: FrameNames,
    ) -> None:
        # The ops of the optimizer phase, each with the parameter that it updates, or None if
        # several.
        self.scopes: dict[RecordedOp, str | None] = {}
        self.tested_gradients = False
        differentiated = {op.forward for op in ops}
        derived = set(gradients)
        by_stack: dict[Stack, bool] = {}
        for op in ops:
            if op.context.role.phase != "forward" or op in differentiated or op.kind == "numpy":
                continue
            stack = op.context.stack
            if stack not in by_stack:
                in_optimizer = any(is_optimizer_file(file) for file, _ in frame_names(stack))
                by_stack[stack] = in_optimizer and not is_loss_scaling(op, frame_names)
            reads_gradient = any(value.buffer in derived for value in op.operands)
            if reads_gradient:
                self.tested_gradients |= op.kind in FINITENESS_TESTS
                made = (value.buffer for value in op.results)
                derived.update(buffer for buffer in made if buffer not in new_parameters)
            if reads_gradient or by_stack[stack]:
                self.scopes[op] = None
        self._name_parameters(new_parameters)

    def _name_parameters(self, new_parameters: Mapping[Buffer, str]) -> None:
        served = {buffer: {name} for buffer, name in new_parameters.items()}
        for op in reversed(self.scopes):
            names = set().union(*(served.get(value.buffer, ()) for value in op.results))
            if len(names) == 1:
                self.scopes[op] = next(iter(names))
            for value in op.operands:
                known = served.setdefault(value.buffer, set())
                # Two names are enough to know that a value serves several parameters.
                known.update(list(names)[:2] if len(known) < 2 else ())
