"""What an operator's schema says about it, and what the schema leaves out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import OpCall
from nanhunt.torch.internals import Operator

FINITENESS_TESTS = ("isnan", "isinf", "isfinite", "isposinf", "isneginf")
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set", "resize"}
_ALLOCATORS = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    "_efficientzerotensor",
}
_FILLS = {"zeros", "zeros_like", "new_zeros", "zero", "full", "full_like", "new_full", "fill"}
_BATCH_NORMS = {
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    "batch_norm_gather_stats_with_counts",
}
_OVERWRITE_SELF = {
    *("copy", "fill", "zero", "bernoulli", "uniform", "normal", "random", "exponential"),
    *("cauchy", "log_normal", "geometric", "_foreach_copy", "_foreach_zero"),
}
_COMMUNICATION = ("c10d", "_c10d_functional", "_dtensor")
_BOOKKEEPING = {"record_stream", "fsdp.record_grad_output_stream"}
# The kernels that pad their logsumexp, each with the query axis of its output.
_PADDING = {
    "aten._scaled_dot_product_efficient_attention": 2,
    "aten._efficient_attention_forward": 1,
}
_PER_TENSOR = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")


@dataclass(frozen=True, eq=False)
class OperatorInfo:
    operator: Operator
    # As reports show it: `aten.add_`.
    name: str
    # Shared by the in-place and `out=` forms: `add`. Outside ATen it keeps its namespace.
    base_name: str
    # Runs the operator. For those of ATen it adds no Python frame.
    call: Callable[..., Any]
    argument_names: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    # The written arguments whose old contents do not matter.
    overwritten: tuple[str, ...] = ()
    out_arguments: tuple[str, ...] = ()
    is_ignored: bool = False
    is_composite: bool = False
    is_view: bool = False
    is_allocator: bool = False
    # An allocator, or the op that passes on a tensor made from Python's or NumPy's data.
    is_source: bool = False
    # Does the same to each tensor of its lists.
    is_per_tensor: bool = False
    is_gather: bool = False
    is_fill: bool = False
    # Takes only the shape and the type of its first argument.
    reads_only_shape: bool = False
    # Writes to the running statistics in training, though its schema does not say so.
    writes_statistics: bool = False
    returns_tensors: bool = False
    is_random: bool = False
    # An ATen op that writes to no tensor and draws no random numbers.
    is_pure: bool = False
    # Belongs to `torch.distributed`: a collective, a barrier or a wait.
    is_communication: bool = False
    is_fsdp: bool = False

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        names = self.argument_names or [str(position) for position in range(len(args))]
        return dict(zip(names, args, strict=False), **kwargs)

    def written_names(self, arguments: dict[str, Any]) -> tuple[str, ...]:
        if self.writes_statistics and arguments.get("training", True):
            return ("running_mean", "running_var", *self.written)
        return self.written

    def written_tensors(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        names = self.written_names(arguments)
        return [tensor for name in names for tensor in tensors_in(arguments.get(name))]


# Keyed by id, since hashing an operator calls Python. Each entry keeps its operator alive.
described: dict[int, OperatorInfo] = {}


def describe(operator: Operator) -> OperatorInfo:
    return described.get(id(operator)) or described.setdefault(id(operator), _describe(operator))


def _describe(operator: Operator) -> OperatorInfo:
    schema = internals.schema_of(operator)
    if schema is None:
        name = f"higher_order.{operator.name()}"
        return OperatorInfo(operator, name, name, operator)
    short_name = operator.overloadpacket.__name__
    name = f"{operator.namespace}.{short_name}"
    base_name = short_name if operator.namespace == "aten" else name
    if not base_name.endswith("__"):
        base_name = base_name.removesuffix("_")
    written = [arg for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
    out_arguments = tuple(arg.name for arg in written if arg.is_out)
    is_aten = operator.namespace == "aten"
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    changes_view = torch.Tag.inplace_view in operator.tags
    return OperatorInfo(
        operator,
        name,
        base_name,
        operator.op if is_aten else operator,
        argument_names=tuple(arg.name for arg in schema.arguments),
        written=tuple(arg.name for arg in written),
        overwritten=out_arguments
        or (("self",) if written and base_name in _OVERWRITE_SELF else ()),
        out_arguments=out_arguments,
        is_ignored=operator.namespace in ("profiler", "prim") or base_name in _BOOKKEEPING,
        is_composite=internals.is_composite(operator),
        is_view=operator.is_view or changes_view or base_name in _UNDECLARED_VIEWS,
        is_allocator=base_name in _ALLOCATORS,
        is_source=base_name in (*_ALLOCATORS, "lift_fresh"),
        is_per_tensor=base_name.startswith(_PER_TENSOR) and not out_arguments,
        is_fill=base_name in _FILLS,
        is_gather=base_name in ("index", "index_select") and not written,
        reads_only_shape=base_name.endswith("_like") or base_name.startswith("new_"),
        writes_statistics=base_name in _BATCH_NORMS,
        returns_tensors=all("Tensor" in str(x.type) for x in schema.returns)
        and bool(schema.returns or written),
        is_random=is_random,
        is_pure=is_aten and not (written or is_random or base_name in _BATCH_NORMS),
        is_fsdp=operator.namespace == "fsdp",
        is_communication=operator.namespace in _COMMUNICATION,
    )


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def split_per_tensor(info: OperatorInfo, args: Sequence[Any]) -> list[list[Any]]:
    """Splits the arguments of a `_foreach` or fused op into those of one call for each tensor."""
    length = max(len(arg) for arg in args if isinstance(arg, list | tuple))
    is_split = [
        isinstance(arg, list | tuple) or name == "scalars"
        for name, arg in zip(info.argument_names, args, strict=False)
    ]
    return [
        [arg[item : item + 1] if split else arg for arg, split in zip(args, is_split, strict=True)]
        for item in range(length)
    ]


def fresh_results(
    inputs: Sequence[torch.Tensor | None], written: Sequence[torch.Tensor], returned: Any
) -> list[torch.Tensor | None]:
    """The op's results other than its written arguments. None stands for an alias of an input."""
    written_ids = {id(tensor) for tensor in written}
    known = {internals.storage_key(x.untyped_storage()) for x in inputs if x is not None}
    fresh: list[torch.Tensor | None] = []
    for item in returned if isinstance(returned, list | tuple) else [returned]:
        if item is None and returned is not None:
            fresh.append(None)
        for tensor in tensors_in(item):
            if id(tensor) in written_ids:
                continue
            part = tensors.plain_part(tensor)
            aliases = part is not None and internals.storage_key(part.untyped_storage()) in known
            fresh.append(None if aliases else tensor)
    return fresh


def is_scratch_result(name: str, position: int) -> bool:
    """Such a result is partly uninitialised, so its counts mean nothing."""
    return name == "aten._ctc_loss" and position == 1


def without_padding(call: OpCall, position: int, result: torch.Tensor) -> torch.Tensor:
    """A result as the trace has it. Efficient attention pads its logsumexp with unread Inf."""
    if position != 1 or call.lowered.name not in _PADDING:
        return result
    shown = result.detach().clone()
    shown[..., call.results[0].layout.shape[_PADDING[call.lowered.name]] :] = 0
    return shown
