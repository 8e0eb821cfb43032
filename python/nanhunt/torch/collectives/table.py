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


class Signature(NamedTuple):
    kind: Kind
    # The names of the arguments that are sent and received. Without `results`, the op returns them.
    given: str | None
    results: str | None = None


_SIGNATURES = {
    "c10d.allreduce_": Signature(Kind.REDUCE, "tensors", "tensors"),
    "c10d.allreduce_coalesced_": Signature(Kind.REDUCE, "tensors", "tensors"),
    "c10d._reduce_scatter_base_": Signature(Kind.REDUCE, "input_tensor", "output_tensor"),
    "c10d.reduce_scatter_tensor_coalesced_": Signature(Kind.REDUCE, "inputs", "outputs"),
    "c10d._allgather_base_": Signature(Kind.GATHER, "input_tensor", "output_tensor"),
    "c10d.allgather_into_tensor_coalesced_": Signature(Kind.GATHER, "inputs", "outputs"),
    "c10d.allgather_": Signature(Kind.GATHER_INTO_LIST, "input_tensors", "output_tensors"),
    "c10d.broadcast_": Signature(Kind.BROADCAST, "tensors", "tensors"),
    "c10d.send": Signature(Kind.SEND, "tensors"),
    "c10d.recv_": Signature(Kind.RECEIVE, None, "tensors"),
    "c10d.recv_any_source_": Signature(Kind.RECEIVE, None, "tensors"),
    "c10d.allgather_coalesced_": Signature(Kind.OTHER, "input_list", "output_lists"),
    "c10d.reduce_scatter_": Signature(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.reduce_": Signature(Kind.OTHER, "tensors", "tensors"),
    "c10d.gather_": Signature(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.gather_into_tensor_": Signature(Kind.OTHER, "input_tensor", "output_tensor"),
    "c10d.scatter_": Signature(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.alltoall_": Signature(Kind.OTHER, "input_tensors", "output_tensors"),
    "c10d.alltoall_base_": Signature(Kind.OTHER, "input", "output"),
    "_c10d_functional.all_reduce": Signature(Kind.REDUCE, "input"),
    "_c10d_functional.all_reduce_": Signature(Kind.REDUCE, "input", "input"),
    "_c10d_functional.all_reduce_coalesced": Signature(Kind.REDUCE, "inputs"),
    "_c10d_functional.all_reduce_coalesced_": Signature(Kind.REDUCE, "inputs", "inputs"),
    "_c10d_functional.reduce_scatter_tensor": Signature(Kind.REDUCE, "input"),
    "_c10d_functional.reduce_scatter_tensor_out": Signature(Kind.REDUCE, "input", "out"),
    "_c10d_functional.reduce_scatter_tensor_coalesced": Signature(Kind.REDUCE, "inputs"),
    "_c10d_functional.all_gather_into_tensor": Signature(Kind.GATHER, "input"),
    "_c10d_functional.all_gather_into_tensor_out": Signature(Kind.GATHER, "input", "out"),
    "_c10d_functional.all_gather_into_tensor_coalesced": Signature(Kind.GATHER, "inputs"),
    "_c10d_functional.broadcast": Signature(Kind.BROADCAST, "input"),
    "_c10d_functional.broadcast_": Signature(Kind.BROADCAST, "input", "input"),
    "_c10d_functional.all_to_all_single": Signature(Kind.OTHER, "input"),
    "_c10d_functional.reduce": Signature(Kind.OTHER, "input"),
    "_c10d_functional.gather": Signature(Kind.OTHER, "input"),
    "_c10d_functional.scatter": Signature(Kind.OTHER, "input"),
    "_dtensor.shard_dim_alltoall": Signature(Kind.OTHER, "input"),
}
_GROUP_ARGUMENTS = ("process_group", "group_name")
# For these ops gloo copies the result into place only at a wait, and again at each wait.
_COPIES_AT_WAIT = ("c10d._reduce_scatter_base_", "c10d.reduce_scatter_tensor_coalesced_")


def signature_of(info: OperatorInfo) -> Signature | None:
    """None for an operator that moves no data, such as a barrier."""
    return _SIGNATURES.get(info.name) if internals.names.has(internals.RANKS) else None


def group_argument(info: OperatorInfo) -> str | None:
    return next((name for name in _GROUP_ARGUMENTS if name in info.argument_names), None)


def results_of(
    signature: Signature, arguments: dict[str, Any], returned: Any
) -> list[torch.Tensor]:
    return list(tensors_in(returned if signature.results is None else arguments[signature.results]))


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


class ResultPart(NamedTuple):
    """One result of a collective."""

    result: torch.Tensor
    # Which of this rank's inputs the result holds or sums. None if it all comes from other ranks.
    given: int | None
    # Where input and result differ in size: which chunk of the larger one the smaller one is.
    chunk: int = 0


def parts_of(
    signature: Signature, arguments: dict[str, Any], results: list[torch.Tensor], rank: int
) -> Iterator[ResultPart]:
    """Pairs each result with this rank's input. `rank` is the number within the group."""
    for number, result in enumerate(results):
        if signature.kind is Kind.GATHER_INTO_LIST:
            yield ResultPart(result, 0 if number == rank else None)
        elif signature.kind is Kind.BROADCAST:
            is_root = arguments.get("root_rank", arguments.get("src")) == rank
            yield ResultPart(result, number if is_root else None)
        else:
            given = list(tensors_in(arguments[str(signature.given)]))[number]
            yield ResultPart(result, number, 0 if given.numel() == result.numel() else rank)
