"""The private parts of PyTorch that nanhunt reads. `hooks.py` has those that it wraps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

# PyTorch imports this lazily, and that import fails inside a dispatch mode.
import torch._dynamo
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

# One overload of an operator, such as `torch.ops.aten.add.Tensor`.
Operator = Any

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
innermost_mode: Callable[[], Any] = _get_current_dispatch_mode
LoaderIterator = _BaseDataLoaderIter
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
running_node: Callable[[], Any] = torch._C._current_autograd_node


class DispatchMode(TorchDispatchMode):
    # Lets `torch.cond` and its kind reach the mode, on releases that can, instead of raising.
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Compiled code is run eagerly while recording, so the wrapper would only cost time.
        return False


@contextmanager
def unrecorded() -> Iterator[None]:
    """For nanhunt's own work on tensors, outside of an op."""
    with _disable_current_modes() if is_recording() else nullcontext(), torch.no_grad():
        yield


def is_recording() -> bool:
    """False inside an op, and wherever PyTorch or nanhunt has switched the modes off."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_faking() -> bool:
    """Whether ops run on fake tensors, as when DTensor works out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_custom_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def schema_of(operator: Operator) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


def is_composite(operator: Operator) -> bool:
    """Whether the operator only calls others. Autograd expands those, unless it is switched off."""
    name = operator.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    own_kernels = ("CPU", "CUDA", "CompositeExplicitAutograd")
    if any(has_kernel(name, key) for key in own_kernels):
        return False
    return has_kernel(name, "CompositeImplicitAutograd")


def call_composite(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@cache
def _decompositions() -> dict[Operator, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions()}


def decomposition_of(operator: Operator) -> Callable[..., Any] | None:
    """PyTorch's own definition of the operator in terms of others."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    return _decompositions().get(operator)


def storage_key(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def reserve_key(storage: torch.UntypedStorage) -> object:
    """While the result lives no other storage gets this key. It does not keep the data alive."""
    return StorageWeakRef(storage)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Such a tensor has no memory, and reading its storage crashes."""
    return tensor._is_zerotensor()


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for the wrappers of `torch.func` and for subclasses that dispatch by themselves."""
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return False
    return torch._C._has_storage(tensor) and not is_functorch_wrapper(tensor)


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP takes the memory from under a parameter that it has finished with."""
    return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or a collective's finished result. Else the tensor itself."""
    if type(tensor) is torch.Tensor or not dispatches_by_itself(type(tensor)):
        return tensor
    if hasattr(tensor, "_local_tensor"):
        return local_part(tensor._local_tensor)
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def dispatches_by_itself(kind: Any) -> bool:
    """False for a subclass such as Parameter, which a mode is shown when `.data` is read."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_functorch_wrapper(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The module's parameters and buffers, without those of its children."""
    for table in ("_parameters", "_buffers"):
        for name, tensor in vars(module).get(table, {}).items():
            if tensor is not None:
                yield name, tensor


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Its own parameters, buffers and children. A scripted module keeps them elsewhere."""
    attributes = vars(module)
    tables = (attributes.get(name) for name in ("_parameters", "_buffers", "_modules"))
    return tuple(table if isinstance(table, dict) else dict(table.items()) for table in tables)


def is_initialised(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and "_modules" in vars(module)


def constant_factor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The scalar that the tensor was last multiplied by, if that needs no gradient."""
    node = tensor.grad_fn
    if type(node).__name__ != "MulBackward0":
        return None
    factors = [node._saved_other, node._saved_self]
    constants = [x for x in factors if x is not None and not getattr(x, "requires_grad", False)]
    factor = torch.as_tensor(constants[0]) if constants else None
    return factor.reshape(()) if factor is not None and factor.numel() == 1 else None


def default_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    on_cuda = sorted(device.index or 0 for device in devices if device.type == "cuda")
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in on_cuda)]


def never_compile(function: Callable[..., Any]) -> None:
    """Unlike `torch.compiler.disable` it adds no wrapper, and spares what the function calls."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def scaler_state(scaler: torch.amp.GradScaler) -> dict[str, torch.Tensor]:
    state = {"scale": scaler._scale, "growth_tracker": scaler._growth_tracker}
    return {name: tensor for name, tensor in state.items() if tensor is not None}
