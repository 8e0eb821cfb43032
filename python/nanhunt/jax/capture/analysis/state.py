"""Finds the state of a step: the results that are the next versions of its inputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from nanhunt.jax.capture.analysis.step_program import NamedVar
from nanhunt.jax.core.program import DataFlow, Op, Var
from nanhunt.jax.core.trees import Path


def is_differentiated(op: Op) -> bool:
    return op.phase == "forward" and ("jvp" in op.source.transforms or op.gradient == "recompute")


def forward_inputs(flow: DataFlow) -> list[Var]:
    """All that the differentiated ops read."""
    return [var for op in flow.steps if is_differentiated(op) for var in op.inputs]


def from_backward(flow: DataFlow) -> set[Var]:
    """The results of the backward ops, and all that is computed from them."""
    return flow.descendants(
        [var for op in flow.steps if op.phase == "backward" for var in op.outputs]
    )


def distances(flow: DataFlow, start: Var, through: Callable[[Op], bool]) -> dict[Var, int]:
    """The ancestors of `start` with its size (or a shard's), and their distances, nearest first."""
    found = dict.fromkeys(flow.passed_from(start), 0)
    waiting = list(found)
    for var in waiting:
        producer = flow.producer.get(var)
        for operand in (
            producer.inputs_behind(var) if producer is not None and through(producer) else ()
        ):
            is_alike = operand.size == var.size or flow.producer[var].source.function == "shard_map"
            if is_alike and operand.is_inexact == start.is_inexact:
                fresh = [origin for origin in flow.passed_from(operand) if origin not in found]
                found.update(dict.fromkeys(fresh, found[var] + 1))
                waiting += fresh
    return found


def common_ending(after: Path, before: Path) -> int:
    """The length of the paths' common suffix, not counting their roots."""
    pairs = zip(after[:0:-1], before[:0:-1], strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(after), len(before)) - 1)


def match_state(
    flow: DataFlow, before: Sequence[NamedVar], after: Sequence[NamedVar]
) -> dict[NamedVar, NamedVar]:
    """For each input that is state, its next version."""
    matches: dict[NamedVar, NamedVar] = {}
    taken: set[NamedVar] = set()
    for *_, old, new in sorted(_candidates(flow, before, after), key=lambda pair: pair[:-2]):
        if old not in matches and new not in taken:
            matches[old] = new
            taken.add(new)
    # Once some leaves of two trees match, their other leaves are matched by path.
    trees: dict[Path, Path] = {}
    for old, new in matches.items():
        ending = common_ending(new.path, old.path)
        trees.setdefault(new.path[: len(new.path) - ending], old.path[: len(old.path) - ending])
    by_path = {old.path: old for old in reversed(before)}
    for new in after:
        for cut in range(len(new.path) - 1, 0, -1):
            root = trees.get(new.path[:cut])
            twin = None if root is None else by_path.get(root + new.path[cut:])
            if (
                twin
                and twin not in matches
                and new not in taken
                and twin.var.shape == new.var.shape
            ):
                matches[twin] = new
                taken.add(new)
    return {old: matches[old] for old in before if old in matches}


def _candidates(
    flow: DataFlow, before: Sequence[NamedVar], after: Sequence[NamedVar]
) -> list[tuple[bool, int, bool, int, NamedVar, NamedVar]]:
    by_var: dict[Var, list[NamedVar]] = defaultdict(list)
    for old in before:
        by_var[old.var].append(old)
    updated = from_backward(flow)
    prepared = flow.ancestors(forward_inputs(flow), lambda op: not is_differentiated(op)) - updated
    candidates = []
    for new in after:
        if new.var in by_var or (new.var in prepared and new.var.is_inexact):
            continue
        near = distances(flow, new.var, lambda op: op.phase != "backward")
        is_computed = any(
            is_differentiated(flow.producer[var]) for var in near if var in flow.producer
        )
        for var, distance in near.items():
            for old in by_var.get(var, ()):
                ending, is_rebound = common_ending(new.path, old.path), new.path == old.path
                # A prediction may have the shape of the batch.
                is_plausible = not is_computed and (new.var in updated or not var.shape)
                is_plausible = is_plausible and bool(updated)
                if var.shape == new.var.shape and (ending or is_rebound or is_plausible):
                    candidates.append((not is_rebound, -ending, is_computed, distance, old, new))
    return candidates
