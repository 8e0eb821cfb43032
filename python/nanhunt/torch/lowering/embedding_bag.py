"""`EmbeddingBag`, which looks rows up and reduces each bag of them in one kernel."""

from typing import Any

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context

rules = Rules()

_SUM, _MEAN = 0, 1


class _Bags:
    """Which bag each index belongs to. Offsets [0, 2] and 5 indices give [0, 0, 1, 1, 1]."""

    def __init__(self, indices: Sym, offsets: Sym, count: int, padding_index: int) -> None:
        starts = offsets.slice(0, 1, count)
        marks = p.scatter(offsets.full(0, indices.shape), 1, [starts], "sum", out_of_range="drop")
        self.of_index = p.scan(marks, "sum", 0)
        self.counted = p.ne(indices, padding_index).unsqueeze(1)
        ones = self.counted.squeeze(1).to(offsets.dtype)
        self.sizes = p.scatter(offsets.full(0, [count]), ones, [self.of_index], "sum")

    def weigh(self, rows: Sym, mode: int, sample_weights: Sym | None) -> Sym:
        """What each looked-up row adds to its bag."""
        if sample_weights is not None:
            rows = rows * sample_weights.widen().unsqueeze(1)
        if mode == _MEAN:
            sizes = p.gather(p.maximum(self.sizes, 1), [self.of_index])
            rows = rows / sizes.to(rows.dtype).unsqueeze(1)
        return p.select(self.counted, rows, 0)


@rules("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    op: Context,
    weight: Sym,
    indices: Sym,
    offsets: Sym,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    sample_weights: Sym | None = None,
    has_last_offset: bool = False,
    padding_index: int = -1,
) -> list[Sym]:
    rows = p.gather(weight, [indices]).widen()
    if not op.results:
        return [rows]
    if mode not in (_SUM, _MEAN):
        raise BodyError("mode=max is not lowered")
    bags = _Bags(indices, offsets, op.result.shape[0], padding_index)
    shares = bags.weigh(rows, mode, sample_weights)
    reduced = p.scatter(rows.full(0, op.result.shape), shares, [bags.of_index], "sum")
    # The other results serve only the kernel's own gradient. The rule below recomputes them.
    scratch = [op.body.constant(0, *result) for result in op.results[1:] if result is not None]
    return [reduced, *scratch]


@rules("_embedding_bag_backward")
def embedding_bag_backward(
    op: Context, grad: Sym, indices: Sym, offsets: Sym, *arguments: Any
) -> Sym:
    _, _, _, _, by_frequency, mode, _, sample_weights, *padding = arguments
    if by_frequency or mode not in (_SUM, _MEAN):
        raise BodyError("mode=max and scale_grad_by_freq are not lowered")
    bags = _Bags(indices, offsets, grad.shape[0], padding[0] if padding else -1)
    shares = bags.weigh(p.gather(grad, [bags.of_index]).widen(), mode, sample_weights)
    return p.scatter(shares.full(0, op.result.shape), shares, [indices], "sum")


@rules("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    op: Context, grad: Sym, weight: Sym, indices: Sym, offsets: Sym, *arguments: Any
) -> Sym:
    _, _, *padding = arguments
    bags = _Bags(indices, offsets, grad.shape[0], padding[0] if padding else -1)
    products = p.gather(grad, [bags.of_index]).widen() * p.gather(weight, [indices]).widen()
    return p.select(bags.counted, p.reduce(products, "sum", [1]), 0).squeeze(1)
