"""Lowers one op, and caches the result by its attributes, types and small constants."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nanhunt.lowering.body import Body, BodyError, Scalar, Sym
from nanhunt.lowering.primitives import allow_tf32
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import devices, tensors
from nanhunt.tensorflow.core.events import OpEvent
from nanhunt.tensorflow.core.tensors import TensorType
from nanhunt.tensorflow.core.values import Lowered, Value
from nanhunt.tensorflow.internals import Tensor
from nanhunt.tensorflow.lowering.context import Context, Kernels
from nanhunt.tensorflow.lowering.registry import RULES
from nanhunt.trace.dtypes import DType

# Constants up to this size are part of the cache key, since a rule may read them.
_MAX_KEY_ELEMENTS = 64
_PRODUCTS = ("MatMul", "Einsum", "Conv", "XlaDot")
_logger = logging.getLogger("nanhunt")


class Argument(NamedTuple):
    value: Value
    tensor: Tensor | None


@functools.lru_cache(maxsize=256)
def passed_on(types: tuple[TensorType, ...]) -> Lowered:
    """The body of a random op, whose operands are its stored draws."""
    body = Body()
    return Lowered(body=body.finish([body.input(*kind) for kind in types]).json)


class Lowerer:
    def __init__(self) -> None:
        self._cache: dict[Any, Lowered] = {}

    def lower(
        self, event: OpEvent, arguments: Sequence[Argument | None], results: Sequence[TensorType]
    ) -> Lowered:
        kernels = _kernels_of(event)
        signature = tuple(None if each is None else _signature(each.value) for each in arguments)
        key = (event.kind, repr(event.attrs), signature, tuple(results), kernels, _is_on_gpu(event))
        if key in self._cache:
            return self._cache[key]
        call = _RuleCall(event, arguments, results, kernels)
        lowered = call.lowered()
        if not call.read_results and all(_is_in_key(arguments[each]) for each in call.read):
            self._cache[key] = lowered
        return lowered


def _is_in_key(argument: Argument | None) -> bool:
    buffer = None if argument is None else argument.value.buffer
    return buffer is not None and buffer.is_constant and buffer.size <= _MAX_KEY_ELEMENTS


def _signature(value: Value) -> tuple[Any, ...]:
    buffer = value.buffer
    if buffer.contents is not None and _is_in_key(Argument(value, None)):
        return buffer.dtype, value.shape, repr(buffer.literal), buffer.contents.tobytes()
    return buffer.dtype, value.shape


def _kernels_of(event: OpEvent) -> Kernels:
    if event.error is not None:
        return "cpu"
    if event.node.is_compiled:
        return "xla"
    return "gpu" if _is_on_gpu(event) else "cpu"


def _is_on_gpu(event: OpEvent) -> bool:
    made = [*event.outputs, *event.written.values()]
    return bool(made) and devices.type_of(made[0]) == "GPU"


class _RuleCall:
    """Applies an op's rule, and notes which real inputs and results the rule read."""

    def __init__(
        self,
        event: OpEvent,
        arguments: Sequence[Argument | None],
        results: Sequence[TensorType],
        kernels: Kernels,
    ) -> None:
        self.read: dict[int, Any] = {}
        self.read_results = False
        self._event = event
        self._arguments = arguments
        attrs = dict(zip(event.attrs[::2], event.attrs[1::2], strict=True))
        # A cycle would keep the op's tensors on their device until Python's collector runs.
        call = weakref.proxy(self)
        readers = (lambda x: call._array(x)), (lambda position: call._result_array(position))
        self._op = Context(Body(), attrs, results, kernels, *readers)
        self._inputs: list[Sym | None] = []
        self._declared: list[int] = []
        self._literals: dict[int, Scalar] = {}

    def lowered(self) -> Lowered:
        definition = internals.op_definition(self._event.kind)
        present = tuple(place for place, each in enumerate(self._arguments) if each is not None)
        opaque = Lowered(
            "opaque" if self._event.error is None else "compute",
            operands=present,
            parameter_names=tuple(_parameter_names(definition, self._op.attrs)),
            attributes=tuple(_unusual_attributes(definition, self._op.attrs)),
        )
        try:
            finished = self._op.body.finish(self._apply())
        except Exception:
            _logger.debug("%s is opaque", self._event.kind, exc_info=True)
            return opaque
        used = [self._declared[each] for each in finished.used_inputs if each < len(self._declared)]
        shown = {place: array.tolist() for place, array in self.read.items() if array.size <= 8}
        is_on_gpu, body = _is_on_gpu(self._event), finished.json
        # All kernels flush denormals to 0, except those that XLA compiles for a GPU.
        if not (is_on_gpu and self._op.kernels == "xla"):
            body["flush_denormals"] = True
        is_product = is_on_gpu and any(word in self._event.kind for word in _PRODUCTS)
        if is_product and self._op.results[0].dtype is DType.FLOAT32 and devices.may_use_tf32():
            allow_tf32(body)
        return replace(
            opaque,
            kind="compute",
            body=body,
            operands=tuple(used),
            read_values=tuple(self.read),
            stored=self._op.stored,
            constants=dict(sorted((shown | self._literals).items())),
        )

    def _apply(self) -> list[Sym]:
        op = self._op
        if self._event.kind not in RULES:
            raise BodyError("there is no rule")
        for position, argument in enumerate(self._arguments):
            self._inputs.append(None if argument is None else self._input(position, argument.value))
        returned = RULES[self._event.kind](op, *self._inputs)
        outputs = list(returned) if isinstance(returned, list | tuple) else [returned]
        if self._event.error is not None:
            return outputs
        return [
            output.reshape(result.shape).to(result.dtype)
            for output, result in zip(outputs, op.results, strict=True)
        ]

    def _input(self, position: int, value: Value) -> Sym:
        buffer = value.buffer
        if buffer.literal is None:
            self._declared.append(position)
            return self._op.body.input(buffer.dtype, value.shape)
        self._literals[position] = buffer.literal
        return self._op.body.constant(buffer.literal, buffer.dtype).reshape(value.shape)

    def _array(self, x: Sym) -> NDArray[Any]:
        position = next(place for place, each in enumerate(self._inputs) if each is x)
        argument = self._arguments[position]
        assert argument is not None
        self.read[position] = tensors.array_of(argument.tensor)
        return self.read[position]

    def _result_array(self, position: int) -> NDArray[Any]:
        self.read_results = True
        return tensors.array_of(self._event.outputs[position])


def _parameter_names(definition: Any, attrs: Any) -> Iterator[str]:
    for parameter in definition.input_arg if definition else ():
        if parameter.number_attr or parameter.type_list_attr:
            count = attrs.get(parameter.number_attr) or len(attrs.get(parameter.type_list_attr, ()))
            yield from (f"{parameter.name}[{position}]" for position in range(count))
        else:
            yield parameter.name


def _unusual_attributes(definition: Any, attrs: Any) -> Iterator[str]:
    for declared in definition.attr if definition else ():
        value, default = attrs.get(declared.name), declared.default_value
        if declared.type in ("bool", "int", "float", "string", "list(int)") and value:
            usual = (default.b, default.i, default.f, default.s, list(default.list.i))
            if value not in usual and not declared.name.startswith(("N", "grad_", "seed")):
                yield f"{declared.name}={value.decode() if isinstance(value, bytes) else value}"
