"""The lowering rules of PyTorch's operators, and how one is applied."""

from collections.abc import Sequence
from typing import Any

from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.rules import Rule, collect_rules
from nanhunt.torch.core.operators import OperatorInfo
from nanhunt.torch.lowering import (
    activations,
    arithmetic,
    attention,
    ctc,
    distances,
    embedding_bag,
    fourier,
    grid_sample,
    images,
    indexing,
    linalg,
    losses,
    normalization,
    optimizers,
    pooling,
    products,
    randomness,
    recurrent,
    reductions,
    shapes,
    sorting,
    special,
)
from nanhunt.torch.lowering.context import Context, TensorType

RULES = collect_rules(
    *(activations, arithmetic, attention, ctc, distances, embedding_bag, fourier),
    *(grid_sample, images, indexing, linalg, losses, normalization, optimizers),
    *(pooling, products, randomness, recurrent, reductions, shapes, sorting),
    special,
)


def find_rule(info: OperatorInfo) -> Rule | None:
    return RULES.get(info.base_name) or RULES.get(info.base_name.removeprefix("_foreach_"))


def apply_rule(
    rule: Rule, info: OperatorInfo, op: Context, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Sym]:
    if info.is_per_tensor:
        # The recorder splits a `_foreach` op into one op for each tensor, so no list has more.
        args = [next(iter(arg), None) if isinstance(arg, list) else arg for arg in args]
    kwargs = {name: value for name, value in kwargs.items() if name not in info.out_arguments}
    returned = rule(op, *args, **kwargs)
    outputs = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not op.results:
        return [output for output in outputs if output is not None]
    return fit_results(outputs, op.results, converts=bool(info.written))


def fit_results(
    outputs: Sequence[Sym | None], results: Sequence[TensorType | None], converts: bool
) -> list[Sym]:
    """Rounds each output to the type of the real result, and refuses any other difference."""
    fitted = []
    for output, result in zip(outputs, results, strict=True):
        if result is None:
            continue
        if output is None or output.shape != result.shape:
            raise BodyError(f"the body gives {output} where the op gave {result}")
        if not converts and output.dtype not in (result.dtype, result.dtype.compute_type):
            raise BodyError(f"the body gives {output} where the op gave {result}")
        fitted.append(output.to(result.dtype))
    return fitted
