"""TensorFlow's stateful random ops, whose state lies inside their kernels and cannot be read."""

import math
from collections import Counter

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.program import Instruction
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.internals import Tensor

_PHILOX = 1
# A kernel moves its counter on by this much for each element that it draws.
_RESERVED_PER_ELEMENT = 256
_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}


class RandomStreams:
    """Makes the draws of one interpreted call, without advancing the program's random streams.

    A seeded kernel's position in its stream follows from the number of earlier calls, provided that
    each of them drew as many elements as this one.
    """

    def __init__(self, earlier_calls: int) -> None:
        self._earlier_calls = earlier_calls
        self._runs: Counter[Instruction] = Counter()

    def draw(self, instruction: Instruction, inputs: list[Tensor]) -> list[Tensor]:
        attrs = instruction.attrs
        if attrs["seed"] or attrs["seed2"]:
            if instruction.kind in _STATELESS:
                return self._seeded_draw(instruction, inputs)
            # Eager ops with the same seeds share a kernel, and so its stream. Use other seeds.
            attrs = {**attrs, "seed2": ~attrs["seed2"]}
        flat = tuple(item for pair in attrs.items() for item in pair)
        return internals.run_op(instruction.kind, inputs, flat, instruction.output_count)

    def _seeded_draw(self, instruction: Instruction, inputs: list[Tensor]) -> list[Tensor]:
        attrs, (shape, *limits) = instruction.attrs, inputs
        runs = self._earlier_calls + self._runs[instruction]
        self._runs[instruction] += 1
        position = runs * math.prod(tensors.array_of(shape).tolist()) * _RESERVED_PER_ELEMENT
        key, counter = (
            tf.constant(np.array([word % 2**64 for word in words], np.uint64))
            for words in ([attrs["seed"]], [position, attrs["seed2"]])
        )
        operands = [shape, key, counter, tf.constant(_PHILOX), *limits]
        types = ("dtype", attrs.get("dtype") or attrs["Tout"], "Tshape", attrs["T"])
        return internals.run_op(_STATELESS[instruction.kind], operands, types, 1)
