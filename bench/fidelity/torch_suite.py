"""PyTorch's OpInfo database: each entry's own samples, forward and backward."""

import random
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from special_values import FLOAT_TYPES, Injector
from suite import Batch, Case, choose, seed_of

VERSION = torch.__version__.split("+")[0]
KERNELS = "ATen"
REQUIRED_OPS = frozenset()
DTYPES = ("float32", "float16", "bfloat16")
# PyTorch itself crashes on special values in a grid, so these get them in the first argument alone.
_SAMPLING = {"nn.functional.grid_sample", "grid_sampler_2d", "grid_sampler_3d"}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _entries() -> dict[str, Any]:
    # The jiterator entries claim the CPU, but compile CUDA code.
    on_cpu = [info for info in op_db if not info.name.startswith("jiterator")]
    return {info.full_name: info for info in on_cpu if info.supports_dtype(torch.float32, "cpu")}


def entries(samples: int) -> list[str]:
    return list(_entries())


def to_array(tensor: torch.Tensor) -> np.ndarray:
    is_unknown_to_numpy = tensor.dtype is torch.bfloat16 or "float8" in str(tensor.dtype)
    return (tensor.float() if is_unknown_to_numpy else tensor).numpy(force=True)


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _copy(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The same view of a changed copy of its memory, since kernels differ by layout."""
    if tensor.layout is not torch.strided or tensor.is_conj():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    memory = change(_memory_of(tensor.detach()).clone())
    view = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


def _spoiled(injector: Injector | None, memory: torch.Tensor) -> torch.Tensor:
    if injector is not None and _name_of(memory.dtype) in FLOAT_TYPES:
        positions, values = injector.spoil(memory.numel(), _name_of(memory.dtype))
        memory[torch.from_numpy(positions)] = torch.from_numpy(values).to(memory.dtype)
    return memory


def _widened(memory: torch.Tensor) -> torch.Tensor:
    return memory.double() if memory.is_floating_point() else memory


def _copies(arguments: Any, change: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> Any:
    return tree_map_only(torch.Tensor, partial(_copy, change=change), arguments)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return tensor.to(torch.complex64) if tensor.dtype is torch.complex32 else tensor


def _incoming_gradient(result: torch.Tensor, injector: Injector | None, seed: int) -> torch.Tensor:
    # Sixteenths are exact in every type, so float64 gets the same ones.
    values = np.random.default_rng(seed).integers(-32, 33, result.numel()) / 16
    if injector is not None and _name_of(result.dtype) in FLOAT_TYPES:
        positions, special = injector.spoil(values.size, _name_of(result.dtype))
        values[positions] = special
    return torch.tensor(values.reshape(result.shape), dtype=result.dtype)


def _compute(
    info: Any, seed: int, spoiled_round: int | None, arguments: Any
) -> dict[str, torch.Tensor]:
    first, args, kwargs = arguments
    torch.default_generator.manual_seed(seed)
    results = [_comparable(result) for result in _tensors(info(first, *args, **kwargs))]
    named = {f"result{number}": result for number, result in enumerate(results)}
    roots = [result for result in results if result.requires_grad]
    leaves = [tensor for tensor in _tensors(arguments) if tensor.requires_grad]
    if not roots or not leaves:
        return named
    if info.name == "linalg.eig":
        # PyTorch refuses a loss that depends on the eigenvectors' arbitrary phase.
        roots = roots[:1]
    injector = None if spoiled_round is None else Injector(spoiled_round, seed)
    incoming = [_incoming_gradient(root, injector, seed) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, incoming, allow_unused=True)
    for number, gradient in enumerate(gradients):
        if gradient is not None:
            named[f"gradient{number}"] = _comparable(gradient)
    return named


def _case(info: Any, number: int, sample: Any, round_number: int | None) -> Case:
    seed = seed_of(info.full_name, number)
    arguments = sample.input, sample.args, sample.kwargs
    label, gradient_round = f"sample {number}", None
    if round_number is not None:
        spoiled = 1 if info.name in _SAMPLING else len(arguments)
        spoil = partial(_spoiled, Injector(round_number, seed))
        arguments = *_copies(arguments[:spoiled], spoil), *arguments[spoiled:]
        label += f", round {round_number}"
        # Every other pair of rounds spoils the incoming gradient too.
        gradient_round = round_number if round_number % 4 >= 2 else None
    compute = partial(_compute, info, seed, gradient_round)
    return Case(
        label, partial(_copies, arguments), compute, lambda: compute(_copies(arguments, _widened))
    )


def _samples(info: Any, dtype: torch.dtype) -> list[tuple[int, Any]]:
    differentiates = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        seed(0)
    # `sample_inputs` gives the same, but searches the stack for a running test, which is slow.
    return list(enumerate(info.sample_inputs_func(info, "cpu", dtype, differentiates)))


def _has_elements(sample: Any) -> bool:
    tensors = _tensors([sample.input, sample.args, sample.kwargs])
    return any(tensor.is_floating_point() and tensor.numel() > 0 for tensor in tensors)


def batches(entry: str, samples: int) -> Iterator[Batch]:
    warnings.simplefilter("ignore")
    info = _entries()[entry]
    for name in DTYPES:
        dtype = getattr(torch, name)
        if not info.supports_dtype(dtype, "cpu"):
            continue
        every = _samples(info, dtype)
        chosen = choose(every, samples, seed_of(entry, name))
        yield Batch(name, False, [_case(info, *pair, None) for pair in chosen])
        filled = [pair for pair in every if _has_elements(pair[1])]
        if filled:
            # An entry with few samples gets each one several times, with other values.
            chosen = choose(filled, samples, seed_of(entry, name, "special"))
            rounds = range(max(len(chosen), min(samples, 8)))
            yield Batch(name, True, [_case(info, *chosen[n % len(chosen)], n) for n in rounds])
