"""Tells from its operands when an op adds up gradients, tests them or updates a parameter."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nanhunt.torch.core.log import SEVERAL, OpCall
from nanhunt.torch.core.operators import FINITENESS_TESTS, OperatorInfo, tensors_in

_COMPARISONS = ("eq", "ne", "lt")
GRADIENT_TESTS = {
    *_COMPARISONS,
    *FINITENESS_TESTS,
    "_amp_foreach_non_finite_check_and_unscale",
}


def note_accumulation(call: OpCall, info: OperatorInfo) -> None:
    if call.site.gradient == "rule" and info.base_name == "add" and _joins_gradients(call):
        call.site.gradient = "accumulate"


def classify(call: OpCall, args: Sequence[Any]) -> None:
    """Moves an op outside modules to the optimizer's phase, if it reads a gradient or a moment."""
    site = call.site
    owners = [ref.value.owner for ref in call.operands if ref.value.owner is not None]
    if not owners:
        return
    is_tracked = site.phase == "forward" and torch.is_grad_enabled()
    if is_tracked and any(tensor.requires_grad for tensor in tensors_in(args)):
        return
    # Clipping, unscaling and hand-written updates run outside any optimizer.
    site.phase = "optimizer"
    parameters = {id(owner): owner for owner in owners if owner is not SEVERAL}
    owner = next(iter(parameters.values())) if len(parameters) == 1 else SEVERAL
    if owner is not SEVERAL:
        site.scope = owner
    for result in call.results:
        # A flag or a norm that several parameters write to belongs to none of them.
        is_flag = result.layout.size == 1 and owner is not SEVERAL and len(call.results) > 1
        result.value.owner = SEVERAL if result.base is not None or is_flag else owner


def _joins_gradients(call: OpCall) -> bool:
    """Whether an `add` is the engine's sum of two nodes' gradients for one tensor."""
    if len(call.operands) != 2 or call.operands[0].layout.shape != call.operands[1].layout.shape:
        return False
    earlier = call.operands[0].value.producer
    if earlier is None or earlier.site.node == call.site.node:
        return False
    return earlier.site.phase == "backward" or earlier.lowered.name == "aten.ones_like"


def tests_gradient(call: OpCall, info: OperatorInfo, args: Sequence[Any]) -> bool:
    if all(ref.value.owner is None for ref in call.operands):
        return False
    if info.base_name in _COMPARISONS:
        # `torch.isfinite` is made of comparisons with infinity and with the tensor itself.
        with_infinity = isinstance(args[1], float) and math.isinf(args[1])
        return with_infinity or args[0] is args[1]
    return True
