"""Lowers an operator that has no rule, by running PyTorch's decomposition on meta tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.torch import internals
from nanhunt.torch.core import operators, tensors
from nanhunt.torch.core.operators import OperatorInfo, tensors_in
from nanhunt.torch.lowering.context import Context, TensorType
from nanhunt.torch.lowering.registry import apply_rule, find_rule, fit_results
from nanhunt.trace.layout import is_row_major


def decompose(
    info: OperatorInfo, op: Context, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Sym]:
    # A decomposition leaves out its kernel's checks, so it cannot say why an op raised.
    if not op.results or torch.Tag.nondeterministic_seeded in getattr(info.operator, "tags", ()):
        raise BodyError(f"{info.name} cannot be decomposed")
    tracer = _DecompositionTracer(op)
    meta_args = tracer.to_meta(args)
    meta_kwargs = {name: tracer.to_meta(value) for name, value in kwargs.items()}
    returned = tracer.expand(info, meta_args, meta_kwargs)
    written = info.written_tensors(info.bind(meta_args, meta_kwargs))
    items = returned if isinstance(returned, list | tuple) else [returned]
    fresh = [item for item in items if not any(item is tensor for tensor in written)]
    outputs = tracer.to_symbolic([*written, *fresh])
    return fit_results(outputs, op.results, converts=False)


class _DecompositionTracer(internals.DispatchMode):
    """Applies the rule of each operator that a decomposition calls, and tracks views and writes."""

    def __init__(self, op: Context) -> None:
        super().__init__()
        self._op = op
        # The flat contents of each meta storage. Holding the storage keeps its key unique.
        self._contents: dict[int, tuple[torch.UntypedStorage, Sym]] = {}
        self._expanding: list[OperatorInfo] = []

    def to_meta(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.to_meta(item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("meta")
        if not isinstance(value, Sym):
            return value
        tensor = torch.empty(value.shape, dtype=tensors.TORCH_DTYPES[value.dtype], device="meta")
        self._set_contents(tensor, value)
        return tensor

    def to_symbolic(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.to_symbolic(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        dtype, shape, strides, offset = tensors.layout_of(value)
        contents = self._get_contents(value)
        if contents.dtype is not dtype or value.is_conj() or value.is_neg():
            raise BodyError("the decomposition reinterprets a tensor")
        if shape == contents.shape and offset == 0 and is_row_major(shape, strides):
            return contents
        return contents.view(shape, strides, offset)

    def expand(self, info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        definition = internals.decomposition_of(info.operator)
        if definition is None and info.is_composite:
            definition = partial(_call_composite, info.operator)
        if definition is None or info in self._expanding:
            raise BodyError(f"{info.name} has no rule and no decomposition")
        self._expanding.append(info)
        with self:
            returned = definition(*args, **kwargs)
        self._expanding.pop()
        if returned is NotImplemented:
            raise BodyError(f"the decomposition of {info.name} does not apply")
        return returned

    def __torch_dispatch__(
        self,
        operator: internals.Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        info = operators.describe(operator)
        if info.is_composite:
            with self:
                return internals.call_composite(operator, args, kwargs)
        if info.is_view or info.is_ignored:
            return operator(*args, **kwargs)
        if info.is_allocator:
            tensor = operator(*args, **kwargs)
            flat = tensors.layout_of(tensor)
            self._set_contents(tensor, self._op.body.constant(0, flat.dtype, [flat.end]))
            return tensor
        rule = find_rule(info)
        if rule is None:
            return self.expand(info, args, kwargs)

        sym_args = self.to_symbolic(args)
        sym_kwargs = {name: self.to_symbolic(value) for name, value in kwargs.items()}
        returned = operator(*args, **kwargs)
        written = info.written_tensors(info.bind(args, kwargs))
        results = written or list(tensors_in(returned))
        types_ = [TensorType(*tensors.layout_of(result)[:2]) for result in results]
        op = Context(self._op.body, types_, self._op.on_cpu)
        outputs = apply_rule(rule, info, op, sym_args, sym_kwargs)
        if written:
            for tensor, output in zip(written, outputs, strict=True):
                self._write(tensor, output)
            return returned
        made = [self.to_meta(output) for output in outputs]
        return made[0] if isinstance(returned, torch.Tensor) else type(returned)(made)

    def _write(self, tensor: torch.Tensor, new: Sym) -> None:
        _, shape, strides, offset = tensors.layout_of(tensor)
        old = self._get_contents(tensor)
        if new.size != old.size or not is_row_major(shape, strides):
            places = old.body.iota(old.size).view(shape, strides, offset)
            new = p.scatter(old.flatten(), new, [places], "set")
        self._set_contents(tensor, new)

    def _get_contents(self, tensor: torch.Tensor) -> Sym:
        return self._contents[internals.storage_key(tensor.untyped_storage())][1]

    def _set_contents(self, tensor: torch.Tensor, contents: Sym) -> None:
        storage = tensor.untyped_storage()
        self._contents[internals.storage_key(storage)] = storage, contents


def _call_composite(operator: internals.Operator, /, *args: Any, **kwargs: Any) -> Any:
    return internals.call_composite(operator, args, kwargs)
