"""Keeps the collectives of a re-run off the training's own process groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from nanhunt.torch import internals
from nanhunt.torch.collectives import groups
from nanhunt.torch.collectives import table as collectives
from nanhunt.torch.core import operators
from nanhunt.torch.core.operators import OperatorInfo, tensors_in


class NeedsOtherRanks(RuntimeError):
    """Ends a step that one rank re-runs alone, at the first collective that it needs."""


class CollectiveRedirect(internals.DispatchMode):
    """Sends each collective to the duplicate of its group, by the group's name.

    A group with no duplicate is used as it is, with a timeout. If `duplicates` is None, the rank
    re-runs alone.
    """

    def __init__(
        self,
        duplicates: Mapping[str, groups.Group] | None,
        seconds: float,
        skips_all_reduce: bool = False,
    ) -> None:
        super().__init__()
        self._duplicates = duplicates
        self._seconds = seconds
        self._skips_all_reduce = skips_all_reduce

    def __torch_dispatch__(
        self,
        operator: internals.Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        info, kwargs = operators.describe(operator), kwargs or {}
        if info.is_ignored or not info.argument_names or internals.is_faking():
            return operator(*args, **kwargs)
        if any(map(internals.dispatches_by_itself, types)):
            return NotImplemented
        name = collectives.group_argument(info) if info.is_communication else None
        if name is None:
            return operator(*args, **kwargs)
        if self._duplicates is None:
            return _alone(info, args, self._skips_all_reduce)
        arguments = info.bind(args, kwargs)
        duplicate = self._duplicates.get(groups.group_in(arguments[name]).group_name)
        if duplicate is not None:
            position = info.argument_names.index(name)
            stand_in = groups.as_argument(duplicate, arguments[name])
            return operator(*args[:position], stand_in, *args[position + 1 :], **kwargs)
        returned, signature = operator(*args, **kwargs), collectives.signature_of(info)
        if signature is None or signature.kind in collectives.POINT_TO_POINT:
            return returned
        results = collectives.results_of(signature, arguments, returned)
        return collectives.complete(info, arguments, returned, results, self._seconds)


def _alone(info: OperatorInfo, args: Sequence[Any], skips_all_reduce: bool) -> Any:
    if info.name == "c10d.barrier":
        return groups.finished_work([])
    # A broadcast is how DDP shares its buffers, which the step has done once already.
    if info.name == "c10d.broadcast_" or (skips_all_reduce and info.name == "c10d.allreduce_"):
        return args[0], groups.finished_work(list(tensors_in(args[0])))
    raise NeedsOtherRanks(f"{info.name} needs the other ranks")
