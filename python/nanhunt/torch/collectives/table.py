"""The operators that exchange tensors between ranks, and what each does with them."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.collectives import groups
from nanhunt.torch.core.operators import OperatorInfo, tensors_in


class Kind(Enum):
    # The result combines what the ranks gave: all of it, or this rank's chunk.
    REDUCE = "reduce"
    # The result has what each rank gave, side by side.
    GATHER = "gather"
    GATHER_INTO_LIST = "gather into list"
    BROADCAST = "broadcast"
    SEND = "send"
    RECEIVE = "receive"
    OTHER = "other"


POINT_TO_POINT = (Kind.SEND, Kind.RECEIVE)


class Form(NamedTuple):
    kind: Kind
    # The names of the arguments. Without `results`, the operator returns them.
    given: str | None
    results: str | None = None


_FORMS = {
    "c10d.allreduce_": Form(Kind.REDUCE, "tensors", "tensors"),
    "c10d.allreduce_coalesced_": Form(Kind.REDUCE, "tensors", "tensors"),
    "c10d._reduce_scatter_base_": Form(Kind.REDUCE, "input_tensor", "output_tensor"),
    "c10d.reduce_scatter_tensor_coalesced_": Form(Kind.REDUCE, "inputs", "outputs"),
    "c10d._allgather_base_": Form(Kind.GATHER, "input_tensor", "output_tensor"),
    "c10d.allgather_into_tensor_coalesced_": Form(Kind.GATHER, "inputs", "outputs"),
    "c10d.allgather_": Form(Kind.GATHER_INTO_LIST, "input_tensors", "output_tensors"),
    "c10d.broadcast_": Form(Kind.BROADCAST, "tensors", "tensors"),
    "c10d.send": Form(Kind.SEND, "tensors"),
    "c10d.recv_": Form(Kind.RECEIVE, None, "tensors"),
    "c10d.recv_any_source_": Form(Kind.RECEIVE, None, "tensors"),
    "c10d.allgather_coalesced_": Form(Kind.OTHER, "input_list", "output_lists"),
    "c10d.reduce_scatter_": Form(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.reduce_": Form(Kind.OTHER, "tensors", "tensors"),
    "c10d.gather_": Form(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.gather_into_tensor_": Form(Kind.OTHER, "input_tensor", "output_tensor"),
    "c10d.scatter_": Form(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.alltoall_": Form(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.alltoall_base_": Form(Kind.OTHER, "input", "output"),
    "_c10d_functional.all_reduce": Form(Kind.REDUCE, "input"),
    "_c10d_functional.all_reduce_": Form(Kind.REDUCE, "input", "input"),
    "_c10d_functional.all_reduce_coalesced": Form(Kind.REDUCE, "inputs"),
    "_c10d_functional.all_reduce_coalesced_": Form(Kind.REDUCE, "inputs", "inputs"),
    "_c10d_functional.reduce_scatter_tensor": Form(Kind.REDUCE, "input"),
    "_c10d_functional.reduce_scatter_tensor_out": Form(Kind.REDUCE, "input", "out"),
    "_c10d_functional.reduce_scatter_tensor_coalesced": Form(Kind.REDUCE, "inputs"),
    "_c10d_functional.all_gather_into_tensor": Form(Kind.GATHER, "input"),
    "_c10d_functional.all_gather_into_tensor_out": Form(Kind.GATHER, "input", "out"),
    "_c10d_functional.all_gather_into_tensor_coalesced": Form(Kind.GATHER, "inputs"),
    "_c10d_functional.broadcast": Form(Kind.BROADCAST, "input"),
    "_c10d_functional.broadcast_": Form(Kind.BROADCAST, "input", "input"),
    "_c10d_functional.all_to_all_single": Form(Kind.OTHER, "input"),
    "_c10d_functional.reduce": Form(Kind.OTHER, "input"),
    "_c10d_functional.gather": Form(Kind.OTHER, "input"),
    "_c10d_functional.scatter": Form(Kind.OTHER, "input"),
    "_dtensor.shard_dim_alltoall": Form(Kind.OTHER, "input"),
}
_GROUP_ARGUMENTS = ("process_group", "group_name")
# Gloo copies their result into place only when it is waited for, and again at each wait.
_COPIES_AT_WAIT = ("c10d._reduce_scatter_base_", "c10d.reduce_scatter_tensor_coalesced_")


def form_of(info: OperatorInfo) -> Form | None:
    """None for an operator that moves no data, such as a barrier."""
    return _FORMS.get(info.name) if internals.names.has(internals.RANKS) else None


def group_argument(info: OperatorInfo) -> str | None:
    return next((name for name in _GROUP_ARGUMENTS if name in info.argument_names), None)


def results_of(form: Form, arguments: dict[str, Any], returned: Any) -> list[torch.Tensor]:
    return list(tensors_in(returned if form.results is None else arguments[form.results]))


def complete(
    info: OperatorInfo,
    arguments: dict[str, Any],
    returned: Any,
    results: list[torch.Tensor],
    seconds: float,
) -> Any:
    """Waits for a collective, and gives what the program is to get in place of `returned`."""
    if not info.name.startswith("c10d."):
        for result in results:
            internals.wait_for_tensor(result)
        return returned
    has_tensors = isinstance(returned, tuple)
    work = groups.work_in(returned[-1] if has_tensors else returned)
    if work is None:
        return returned
    group = groups.group_in(arguments["process_group"])
    device = next(tensors_in(list(arguments.values())), torch.empty(0)).device
    groups.wait_for(work, group, device, seconds)
    if info.name not in _COPIES_AT_WAIT:
        return returned
    work = groups.finished_work(results)
    return (returned[0], work) if has_tensors else work


class Piece(NamedTuple):
    """One result of a collective."""

    result: torch.Tensor
    # Which of the tensors that this rank gave it holds or sums. None if it is all from others.
    given: int | None
    # Which chunk of the larger of the two the smaller is.
    chunk: int = 0


def pieces_of(
    form: Form, arguments: dict[str, Any], results: list[torch.Tensor], place: int
) -> Iterator[Piece]:
    """`place` is this rank's number in the group."""
    for number, result in enumerate(results):
        if form.kind is Kind.GATHER_INTO_LIST:
            yield Piece(result, 0 if number == place else None)
        elif form.kind is Kind.BROADCAST:
            is_root = arguments.get("root_rank", arguments.get("src")) == place
            yield Piece(result, number if is_root else None)
        else:
            given = list(tensors_in(arguments[str(form.given)]))[number]
            yield Piece(result, number, 0 if given.numel() == result.numel() else place)
