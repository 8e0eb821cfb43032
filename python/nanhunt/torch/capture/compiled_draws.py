"""Reproduces the random numbers that Inductor's code drew, for the graph's run op by op.

On the CPU Inductor takes one seed for each op from PyTorch's generator. An element gets the first
words of Philox 4x32, with that seed as the key and the element's position as the counter.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanhunt.torch import internals
from nanhunt.torch.capture.compiled_runs import ForwardCall
from nanhunt.torch.core.operators import OperatorInfo

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_WORD = 0xFFFFFFFF
# The largest factor that keeps 31 bits below 1.
_TO_UNIT = np.float32(4.6566127342e-10)
_CHUNK = 1 << 16


class Draws:
    def __init__(self, forward: ForwardCall) -> None:
        self._forward = forward
        self._has_own = forward.region.is_inductor and not internals.inductor_draws_as_eager()
        self._seeds = torch.Generator()
        self._seeds.set_state(forward.draws[0][1])
        self._is_used = False

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Sets the generators back to before the compiled run, and restores them afterwards."""
        with ExitStack() as undo:
            for generator, before, _ in self._forward.draws:
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(before)
            yield

    def were_the_same(self) -> bool:
        """Whether the ops drew what the compiled run drew, as the generators' states show."""
        pairs = []
        for generator, before, after in self._forward.draws:
            if generator.device.type != "cpu":
                # Triton's numbers are not reproduced, so they match only if the run drew none.
                pairs.append((before if self._has_own else generator.get_state(), after))
            elif self._is_used:
                # Inductor takes all its seeds first. So a draw by any other op would be out of
                # order.
                pairs += [(self._seeds.get_state(), after), (generator.get_state(), before)]
            else:
                pairs.append((generator.get_state(), after))
        return all(torch.equal(*pair) for pair in pairs)

    def covers(self, info: OperatorInfo, args: Sequence[Any], kwargs: Any, node: str) -> bool:
        """Whether Inductor draws for this op itself. It leaves an explicit `bernoulli` to ATen."""
        if not self._has_own or kwargs.get("generator") is not None:
            return False
        if info.name == "aten.bernoulli_":
            return "bernoulli" not in node and not torch.is_tensor(_chance(args))
        if info.name == "aten.normal_":
            return len(args) == 1 and args[0].is_contiguous()
        return info.base_name in ("rand", "rand_like", "randn", "randn_like")

    def fill(self, result: torch.Tensor, info: OperatorInfo, args: Sequence[Any]) -> None:
        self._is_used = True
        seed = int(torch.randint(-(2**63), 2**63 - 1, (), generator=self._seeds, device="cpu"))
        flat = result.detach().as_strided([result.numel()], [1])
        for start in range(0, len(flat), _CHUNK):
            first, second = _philox(seed, start, min(start + _CHUNK, len(flat)))
            if info.base_name == "bernoulli":
                drawn = first > np.float32(1 - _chance(args))
            elif info.base_name.startswith(("randn", "normal")):
                radius = np.sqrt(-2.0 * np.log(1 - first).astype(np.float64))
                drawn = radius * np.cos(2 * np.pi * (1 - second).astype(np.float64))
            else:
                drawn = first
            flat[start : start + _CHUNK] = torch.from_numpy(drawn.astype(np.float32))


def _chance(args: Sequence[Any]) -> Any:
    """The probability of `bernoulli_`. The dispatcher leaves out an argument at its default."""
    return args[1] if len(args) > 1 else 0.5


def _philox(seed: int, start: int, stop: int) -> list[NDArray[Any]]:
    """Two numbers in [0, 1) for each position."""
    a = np.arange(start, stop, dtype=np.uint64)
    b = c = d = np.zeros_like(a)
    word, bits = np.uint64(_WORD), np.uint64(32)
    for turn in range(_ROUNDS):
        low = np.uint64((seed + turn * _KEY_STEPS[0]) & _WORD)
        high = np.uint64(turn * _KEY_STEPS[1] & _WORD)
        one, other = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (other >> bits) ^ b ^ low, other & word, (one >> bits) ^ d ^ high, one & word
    return [(x & np.uint64(_WORD >> 1)).astype(np.float32) * _TO_UNIT for x in (a, b)]
