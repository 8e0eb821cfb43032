"""Finds the axis along which the members of a `vmap` lie in each op's results.

A jaxpr only says that an equation ran under a vmap. So the axis is followed from the arguments.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from nanhunt.jax.core.annotations import Vmap
from nanhunt.jax.core.program import Block, Control, Eqn, Fill, Op, Scan, Var, walk

# The mapped axis of each variable, or None if it is unknown. Unmapped variables are absent.
_Axes = dict[Var, int | None]


def find_maps(program: Block) -> dict[Op, list[dict[str, Any]]]:
    """The `maps` of each op's site."""
    steps = [step for each in walk(program) for step in getattr(each, "eqns", [each])]
    regions: dict[int, tuple[list[Vmap], list[Any]]] = {}
    for step in steps:
        vmaps = step.source.vmaps
        for depth, vmap in enumerate(vmaps):
            regions.setdefault(id(vmap), (vmaps[: depth + 1], []))[1].append(step)
    axes: dict[int, _Axes] = {}
    for key, ((*outer, vmap), inside) in regions.items():
        axes[key] = _follow(vmap, inside, [axes[id(each)] for each in outer])
    maps = {}
    for op in (step for step in walk(program) if isinstance(step, Op)):
        maps[op] = [{"kind": "pmap", "index": device} for device in op.source.devices]
        for vmap in op.source.vmaps:
            found = {axes[id(vmap)].get(var) for var in op.outputs}
            if len(found) == 1 and None not in found:
                maps[op].append({"kind": "vmap", "axis": found.pop()})
    return maps


def _follow(vmap: Vmap, steps: list[Any], outer: list[_Axes]) -> _Axes:
    axes: _Axes = dict(_arguments(vmap, steps, outer))
    count = 0
    # Repeats until nothing changes, since a loop carries an axis back to earlier equations.
    while count < len(axes):
        count = len(axes)
        for step in steps:
            if isinstance(step, Control):
                _hand_on(step, axes)
            elif any(var in axes for var in step.inputs):
                found = ((var, _axis_of(var, step, axes, vmap.size)) for var in step.outputs)
                axes.update((var, axis) for var, axis in found if axes.get(var) is None)
    return axes


def _arguments(vmap: Vmap, steps: list[Any], outer: list[_Axes]) -> Iterator[tuple[Var, int]]:
    """Finds the mapped arguments, by their shapes. A shape that is ambiguous is left out."""
    own = {var for step in steps for var in step.outputs}
    own.update(x for step in steps for block in getattr(step, "blocks", ()) for x in block.params)
    alike: dict[tuple[Any, ...], dict[Var, int]] = defaultdict(dict)
    for step in (step for step in steps if step.source.stage == "primal"):
        source = step.source
        for var in (x for x in step.inputs if x not in own and not isinstance(x, Fill)):
            taken = {axes.get(var) for axes in outer}
            seen = [axis for axis in range(len(var.shape)) if axis not in taken]
            signature = getattr(var.jax_type, "kind", None), tuple(var.shape[axis] for axis in seen)
            axis, *others = set(vmap.arguments.get(signature, [None]))
            if axis is not None and not others:
                alike[signature, source.shard, source.stack[len(source.call) :]][var] = seen[axis]
    for (signature, *_), variables in alike.items():
        if len(variables) <= len(vmap.arguments[signature]):
            yield from variables.items()


def _hand_on(step: Control, axes: _Axes) -> None:
    for giver, receiver in step.edges():
        if giver in axes and axes.get(receiver) is None and not isinstance(receiver, Fill):
            axis = axes[giver]
            if axis is not None and isinstance(step, Scan):
                axis += len(receiver.shape) - len(giver.shape)
            axes[receiver] = None if axis == -1 else axis


def _axis_of(result: Var, eqn: Eqn, axes: _Axes, size: int) -> int | None:
    known = [(at, axis) for at, x in enumerate(eqn.inputs) if (axis := axes.get(x)) is not None]
    found = {_moved(eqn, at, axis, result) for at, axis in known}
    fitting = [axis for axis, length in enumerate(result.shape) if length == size]
    if found <= {None} and len(fitting) == 1 and eqn.source.stage != "transposed":
        # In a forward pass the one axis with the vmap's size is the mapped one, except in a
        # convolution, which merges it into another.
        is_sure = eqn.name == "reshape" or (known and "axes" not in eqn.params)
        return fitting[0] if is_sure and eqn.name != "conv_general_dilated" else None
    axis = found.pop() if len(found) == 1 else None
    return next((at for at in fitting if at == axis), None)


def _moved(eqn: Eqn, operand: int, axis: int, result: Var) -> int | None:
    """Where an axis of an operand is in the result."""
    shape, params = eqn.inputs[operand].shape, eqn.params
    if eqn.name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if eqn.name == "transpose":
        return list(params["permutation"]).index(axis)
    if eqn.name == "reshape":
        before = [math.prod(result.shape[:at]) for at in range(len(result.shape))]
        places = zip(before, result.shape, strict=True)
        wanted = math.prod(shape[:axis]), shape[axis]
        at = next((at for at, place in enumerate(places) if place == wanted), None)
        return None if params.get("dimensions") else at
    if eqn.name == "dot_general":
        summed, shared = params["dimension_numbers"]
        order = [(operand, at) for at in shared[operand]]
        for side, var in enumerate(eqn.inputs[:2]):
            used = (*summed[side], *shared[side])
            order += [(side, at) for at in range(len(var.shape)) if at not in used]
        return order.index((operand, axis)) if (operand, axis) in order else None
    if eqn.name == "squeeze" or "axes" in params:
        gone = params.get("axes", params.get("dimensions"))
        return None if axis in gone else axis - sum(other < axis for other in gone)
    is_indexed = "dimension_numbers" in params and (operand > 0 or "scatter" not in eqn.name)
    return axis if len(shape) == len(result.shape) and not is_indexed else None
