"""All the private names of PyTorch that nanhunt uses, each with what is lost without it."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nanhunt.private import CHECKS, RECORD, WATCH, Limitation, PrivateNames

# One overload of an operator, such as `torch.ops.aten.add.Tensor`.
Operator = Any

names = PrivateNames("pytorch", "PyTorch", torch.__version__)
_storage_keys = itertools.count()

LINKS = Limitation("gradient ops show the line of `backward`, and their causes are less exact")
MODULES = Limitation("reports name no module, and `nanhunt record` checks no step", ("record",))
COMPOSITES = Limitation("more ops are opaque, and `watch` cannot forestall a device-side assert")
DECOMPOSITIONS = Limitation("the ops that have no lowering of their own are opaque")
ONE_HOT = Limitation("an error that `one_hot` raises is not traced to its label")
SPECTRA = Limitation("a recording may change the rounding of singular values and eigenvalues")
PRODUCTS = Limitation("the gradient of a `prod` that has overflowed is opaque")
NEGATED = Limitation("a step that uses a lazily negated view leaves no trace")
SPARSE = Limitation("sparse gradients are not checked", hides_failures=True)
SCALES = Limitation(
    "loss scales are not read, and their collapse may be missed", hides_failures=True
)
CLIPPING = Limitation("the history has the norm of the gradients from after their clipping")
EXTENSIONS = Limitation("`nanhunt record` does not see an extension write into a tensor of zeros")
SAMPLES = Limitation("reports give no `sample_ids`")
RANKS = Limitation("each rank of a distributed job is on its own, and `watch` runs no step again")
SHARDING = Limitation("the gradients of FSDP2 are not traced to their parameters")
COMPILED = Limitation(
    "compiled code runs eagerly while it is recorded, where a fault of the compiler does not show",
    hides_failures=True,
    is_deferred=True,
)
CUDA_GRAPHS = Limitation("compiled code runs eagerly in a step that `watch` runs again")
DRAWS = Limitation("the trace of a step with Inductor's dropout has other random numbers")
SHARDING_RESET = Limitation("under FSDP2 `watch` cannot re-run a step that raised")

# Where the functions that nanhunt wraps are found.
RUN_BACKWARD = names.place("torch.autograd:_engine_run_backward")
CALL_MODULE = names.place("torch.nn:Module._call_impl", MODULES)
NEXT_BATCH = names.place("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", RECORD)
# This also imports the compiler. PyTorch would do so lazily, which fails inside a dispatch mode.
ENTER_COMPILED = names.place("torch._dynamo.eval_frame:_callback_from_stance", WATCH)
MODULE_METHODS = ("__setattr__", *(CALL_MODULE or ())[1:])
CLIP = names.place("torch.nn.utils.clip_grad:_clip_grads_with_norm_", CLIPPING)
OPEN_CHECKPOINT = names.place("torch.serialization:_open_zipfile_writer", CHECKS)

_Mode = names.find("torch.utils._python_dispatch:TorchDispatchMode")
_disable_modes = names.find("torch.utils._python_dispatch:_disable_current_modes")
innermost_mode = names.find("torch.utils._python_dispatch:_get_current_dispatch_mode")
push_mode = names.find("torch._C:_push_on_torch_dispatch_stack")
pop_mode = names.find("torch._C:_pop_torch_dispatch_stack")
_graph_task = names.find("torch._C:_current_graph_task_id")
base_of = names.getter("torch:Tensor._base")
mode_count = names.find("torch._C:_len_torch_dispatch_stack")
_mode_of_kind = names.find("torch._C:_get_dispatch_mode")
_FAKE = names.find("torch._C:_TorchDispatchModeKey.FAKE")
run_engine = names.find("torch.autograd:_engine_run_backward")
_scoped_library = names.find("torch.library:_scoped_library", ONE_HOT, None)
is_any_autocast_enabled = names.find("torch._C:_is_any_autocast_enabled", WATCH)
without_autocast = names.find("torch._C:_DisableAutocast")

_FRAMES = "torch._C._dynamo.eval_frame"
set_eval_frame = names.find(f"{_FRAMES}:set_eval_frame", CHECKS, lambda callback: None)
_set_strategy = names.find(f"{_FRAMES}:set_code_exec_strategy", CHECKS, None)
_Strategy = names.find("torch._dynamo.types:FrameExecStrategy", CHECKS, None)
_Action = names.find("torch._dynamo.types:FrameAction", CHECKS, None)
compile_context = names.find("torch._guards:CompileContext.try_get", CHECKS, lambda: None)
names.place("torch.utils._python_dispatch:TorchDispatchMode.ignore_compile_internals", COMPILED)
# Without this, Dynamo's guards fail for any tensor under a mode, and it compiles again.
names.place("torch._C._dynamo.guards:set_is_in_mode_without_ignore_compile_internals", COMPILED)
SET_CALLBACK = names.place("torch._dynamo.eval_frame:_maybe_set_eval_frame", COMPILED)
COMPILING = names.place(
    "torch._dynamo.callback:CompilationCallbackHandler.install_callbacks", COMPILED
)
_COMPILES_AUTOGRAD = names.place(
    "torch._dynamo.compiled_autograd:compiled_autograd_enabled", COMPILED
)
HIDE_FROM_DYNAMO = names.place("torch._dynamo.eval_frame:DisableContext.__call__", COMPILED)
# These modules are imported by the first compilation.
AOT_BACKENDS = "torch._dynamo.backends.common"
AOT_AUTOGRAD = "torch._functorch.aot_autograd"
_TREES = "torch._inductor.cudagraph_trees"
INDUCTOR_CODE = "torch._inductor.output_code"
run_inductor_code = names.later(names.place, f"{INDUCTOR_CODE}:CompiledFxGraph.__call__", DRAWS)
_tree_manager = names.later(names.place, f"{_TREES}:get_manager", CUDA_GRAPHS)
_fallback_random = names.later(names.place, "torch._inductor.config:fallback_random", DRAWS)

_has_forward_gradients = names.find("torch._C:_is_fwd_grad_enabled", EXTENSIONS, lambda: True)
next_node_number = names.find("torch._C._autograd:_get_sequence_nr", LINKS, lambda: 0)
_running_node = names.find("torch._C:_current_autograd_node", LINKS)
_node_number = names.getter("torch._C:_FunctionBase._sequence_nr", LINKS)
function_of = names.getter("torch.autograd.function:BackwardCFunction._forward_cls", LINKS)
_saved_factors = [
    names.getter(f"torch._C:_functions.MulBackward0.{name}", SCALES, None)
    for name in ("_saved_other", "_saved_self")
]

saved_by_prod = [
    names.getter(f"torch._C:_functions.ProdBackward1._saved_{name}", PRODUCTS, None)
    for name in ("self", "result", "dim")
]

_KEYS = names.find("torch._C:DispatchKey")
_schema = names.getter("torch._ops:OpOverload._schema", default=None)
_has_kernel = names.find("torch._C:_dispatch_has_kernel", COMPOSITES)
_has_kernel_for = names.find("torch._C:_dispatch_has_kernel_for_dispatch_key", COMPOSITES)
_kernel_caller = names.getter("torch._ops:OpOverload._op_dk", COMPOSITES)
_svd, _eigh, _eigvals = (
    names.find(f"torch:ops.aten._linalg_{name}", SPECTRA) for name in ("svd", "eigh", "eigvals")
)
_all_decompositions = names.find("torch._decomp:decomposition_table", DECOMPOSITIONS, {})
_core_decompositions = names.find("torch._decomp:core_aten_decompositions", DECOMPOSITIONS, dict)

_storage_from_weak = names.find("torch:UntypedStorage._new_with_weak_ptr", CHECKS)
# A "zero tensor" has no memory, and reading its storage crashes.
is_zero_tensor = names.find("torch:Tensor._is_zerotensor")
version_of = names.getter("torch:Tensor._version", WATCH)
norms_of = names.find("torch:_foreach_norm", CHECKS)
negated_view = names.find("torch:_neg_view", NEGATED)
is_functorch_wrapper = names.find("torch._C._functorch:is_functorch_wrapped_tensor")
_keys_of = names.find("torch._C:_dispatch_keys")
has_storage = names.find("torch._C:_has_storage")
_stored_values = names.find("torch:Tensor._values", SPARSE, lambda tensor: torch.zeros(0))

_LOADING = "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter"
NEXT_INDEX = names.place("torch.utils.data.dataloader:_BaseDataLoaderIter._next_index", SAMPLES)
FETCH = names.place("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch", SAMPLES)
dataset_of = names.getter(f"{_LOADING}._dataset", SAMPLES)
collate_of = names.getter(f"{_LOADING}._collate_fn", SAMPLES)
# A loader without workers has none of these: it asks for each batch as it delivers it.
batches_sent = names.getter(f"{_LOADING}._send_idx", SAMPLES, 0)
batches_received = names.getter(f"{_LOADING}._rcvd_idx", SAMPLES, 1)
loads_in_order = names.getter(f"{_LOADING}._in_order", SAMPLES, True)

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
for _table in _MODULE_TABLES:
    names.place(f"torch.nn:Module.{_table}", of_instances=True)
_scaler_state = {
    name: names.getter(f"torch.amp:GradScaler._{name}", SCALES, None)
    for name in ("scale", "growth_tracker")
}

if torch.distributed.is_available():
    _C10D = "torch.distributed.distributed_c10d"
    UPDATE_DEFAULT_GROUP = names.place(f"{_C10D}:_update_default_pg", RANKS)
    world = names.find(f"{_C10D}:_world", RANKS)
    default_store = names.find(f"{_C10D}:_get_default_store", RANKS)
    group_named = names.find(f"{_C10D}:_resolve_process_group", RANKS)
    register_group = names.find(f"{_C10D}:_register_process_group", RANKS)
    unregister_group = names.find(f"{_C10D}:_unregister_process_group", RANKS)
    work_from_future = names.find("torch._C._distributed_c10d:_create_work_from_future", RANKS)
    wait_for_tensor = names.find("torch:ops._c10d_functional.wait_tensor", RANKS)
    devices_of_group = names.getter("torch.distributed:ProcessGroup._device_types", RANKS)
    set_default_backend = names.find("torch.distributed:ProcessGroup._set_default_backend", RANKS)
    register_backend = names.find("torch.distributed:ProcessGroup._register_backend", RANKS)
    set_group_name = names.find("torch.distributed:ProcessGroup._set_group_name", RANKS)
    check_reducer = names.find("torch.distributed:Reducer._check_reducer_finalized", RANKS)
    reset_reducer = names.find("torch.distributed:Reducer._reset_state", RANKS)
    # `IdleReducer` overrides this method.
    names.place("torch.distributed:Reducer._rebuild_buckets", RANKS)

_FSDP = "torch.distributed.fsdp._fully_shard"
_STATE = f"{_FSDP}._fsdp_state:FSDPState"
_state_registry = names.later(
    names.find, "torch.distributed._composable_state:_module_state_mapping", SHARDING, {}
)
_sharding_state = names.later(names.find, _STATE, SHARDING)
_parameter_groups = names.later(
    partial(names.getter, older=f"{_STATE}._fsdp_param_group"),
    *(f"{_STATE}._fsdp_param_groups", SHARDING, None),
)
_whole_parameter = names.later(
    names.getter, f"{_FSDP}._fsdp_param:FSDPParam._unsharded_param", SHARDING, None
)
_is_root = names.later(names.getter, f"{_STATE}._is_root", SHARDING_RESET, False)
_reset_iteration = names.later(
    names.find, f"{_STATE}._reset_iter_state", SHARDING_RESET, lambda state: None
)


class DispatchMode(_Mode):  # type: ignore[misc, valid-type]
    # Lets `torch.cond` and other higher-order ops reach the mode, instead of raising.
    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        never_compile(cls.__torch_dispatch__, with_callees=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # PyTorch would hide the mode from Dynamo by a wrapper, which costs time at each op.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets Dynamo keep compiling while this mode is active."""
        return True


@contextmanager
def unrecorded() -> Iterator[None]:
    """Switches off dispatch modes and autograd, for nanhunt's own work on tensors."""
    with _disable_modes() if is_recording() else nullcontext(), torch.no_grad():
        yield


def is_recording() -> bool:
    """False inside an op, and wherever PyTorch or nanhunt has switched the modes off."""
    return mode_count() > 0


def is_only_mode() -> bool:
    return mode_count() == 1


def in_backward_pass() -> bool:
    return _graph_task() != -1


def in_custom_forward() -> bool:
    """Only an `autograd.Function` and inference mode switch forward-mode gradients off."""
    return not (_has_forward_gradients() or torch.is_inference_mode_enabled())


def is_computed(tensor: torch.Tensor) -> bool:
    """Whether the tensor, or the one that it is a view of, has a `grad_fn`."""
    base = base_of(tensor)
    return not (tensor if base is None else base).is_leaf


def reports_new_nodes() -> bool:
    """Whether `on_new_node` works. Older releases have no such hook."""
    return hasattr(torch.autograd.graph, "node_creation_hook")


def on_new_node(hook: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Calls `hook` for each autograd node that this thread makes."""
    return torch.autograd.graph.node_creation_hook(hook) if reports_new_nodes() else nullcontext()


def is_faking() -> bool:
    """Whether ops run on fake tensors, as when DTensor works out a result's shape."""
    return _mode_of_kind(_FAKE) is not None


def scoped_library(namespace: str) -> AbstractContextManager[Any]:
    """A library whose kernels are removed when the block ends. None if PyTorch lacks that."""
    return nullcontext() if _scoped_library is None else _scoped_library(namespace, "IMPL")


def running_node() -> Any:
    return _running_node() if names.has(LINKS) else None


def node_number(node: Any) -> int:
    return _node_number(node)()


def is_custom_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def schema_of(operator: Operator) -> Any:
    """None for a higher-order operator."""
    return _schema(operator)


def is_composite(operator: Operator) -> bool:
    """Whether the operator only calls others. Autograd expands those, unless it is switched off."""
    own_kernels = ("CPU", "CUDA", "CompositeExplicitAutograd")
    if any(has_kernel(operator, key) for key in own_kernels):
        return False
    return has_kernel(operator, "CompositeImplicitAutograd")


def has_kernel(operator: Operator, key: str) -> bool:
    """Whether the operator has a kernel for exactly this dispatch key."""
    name = operator.name()
    return names.has(COMPOSITES) and _has_kernel(name) and _has_kernel_for(name, key)


def call_composite(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    return _kernel_caller(operator)(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def values_without_vectors(
    name: str, x: torch.Tensor, triangle: str = "L", driver: Any = None
) -> Any:
    """What `linalg_svdvals`, `linalg_eigvalsh` or `linalg_eigvals` does if it needs no vectors."""
    if name == "linalg_svdvals":
        return _svd(x, False, False, driver=driver)[1]
    return _eigh(x, triangle, False)[0] if name == "linalg_eigvalsh" else _eigvals(x)


@cache
def _decompositions() -> dict[Operator, Callable[..., Any]]:
    return {**_all_decompositions, **_core_decompositions()}


def decomposition_of(operator: Operator) -> Callable[..., Any] | None:
    """PyTorch's own definition of the operator in terms of others."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    return _decompositions().get(operator)


def storage_key(storage: torch.UntypedStorage) -> int:
    """A unique number. PyTorch keeps a storage's Python object as long as its data."""
    return storage.__dict__.setdefault("nanhunt_key", next(_storage_keys))


def weak_storage(storage: torch.UntypedStorage) -> object:
    return StorageWeakRef(storage)


def strong_storage(weak: Any) -> torch.UntypedStorage | None:
    """The storage behind a `weak_storage`, or None once it has been freed."""
    return _storage_from_weak(weak.cdata)


def has_python_key(tensor: torch.Tensor) -> bool:
    """True for a tensor subclass with its own `__torch_dispatch__`."""
    return _keys_of(tensor).has(_KEYS.Python)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for the wrappers of `torch.func`."""
    return has_storage(tensor) and not is_functorch_wrapper(tensor)


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage was resized to 0, as FSDP does to a parameter after use."""
    return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or a collective's finished result. Else the tensor itself."""
    if type(tensor) is torch.Tensor or not dispatches_by_itself(type(tensor)):
        return tensor
    if hasattr(tensor, "to_local"):
        # Under `no_grad`, `to_local` returns the shard itself and runs no op.
        with torch.no_grad():
            return local_part(tensor.to_local())
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def sharded_like(tensor: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """The inverse of `local_part` for this tensor. It keeps no reference to the tensor."""
    if not hasattr(tensor, "from_local"):
        return lambda part: part
    spread = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
    return partial(type(tensor).from_local, **spread, shape=tensor.shape, stride=tensor.stride())


def dispatches_by_itself(kind: Any) -> bool:
    """Whether a tensor type has its own `__torch_dispatch__`. Parameter has none."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return _stored_values(tensor) if tensor.is_sparse else tensor.values()


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The module's parameters and buffers, without those of its children."""
    for table in ("_parameters", "_buffers"):
        for name, tensor in vars(module).get(table, {}).items():
            if tensor is not None:
                yield name, tensor


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Its own parameters, buffers and children. A scripted module keeps them elsewhere."""
    attributes = vars(module)
    tables = (attributes.get(name) for name in _MODULE_TABLES)
    return tuple(table if isinstance(table, dict) else dict(table.items()) for table in tables)


def is_initialised(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and "_modules" in vars(module)


def constant_factor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The scalar that the tensor was last multiplied by, if that needs no gradient."""
    node = tensor.grad_fn
    if type(node).__name__ != "MulBackward0":
        return None
    factors = [read(node) for read in _saved_factors]
    constants = [x for x in factors if x is not None and not getattr(x, "requires_grad", False)]
    factor = torch.as_tensor(constants[0]) if constants else None
    return factor.reshape(()) if factor is not None and factor.numel() == 1 else None


def default_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    given = (device.index for device in devices if device.type == "cuda")
    on_cuda = sorted(torch.cuda.current_device() if index is None else index for index in given)
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in on_cuda)]


def never_compile(function: Callable[..., Any], with_callees: bool = False) -> None:
    """Like `torch.compiler.disable`, but adds no wrapper. Dynamo may still inline the function."""
    if None not in (_set_strategy, _Strategy, _Action):
        callees = _Action.SKIP if with_callees else _Action.DEFAULT
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, callees))


def can_record_compiled() -> bool:
    return all(map(names.has, (COMPILED, CHECKS, WATCH)))


def has_cuda_graph_trees() -> bool:
    """If so, running compiled code again would overwrite results that the program holds."""
    if _TREES not in sys.modules:
        return False
    place, devices = _tree_manager(), range(max(torch.cuda.device_count(), 1))
    return place is None or any(getattr(*place)(x, False) is not None for x in devices)


def compiles_autograd() -> bool:
    return _COMPILES_AUTOGRAD is not None and getattr(*_COMPILES_AUTOGRAD)


def inductor_draws_as_eager() -> bool:
    place = _fallback_random()
    return place is None or getattr(*place)


def scaler_state(scaler: torch.amp.GradScaler) -> dict[str, torch.Tensor]:
    state = {name: read(scaler) for name, read in _scaler_state.items()}
    return {name: tensor for name, tensor in state.items() if tensor is not None}


def _sharding_states() -> list[Any]:
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    states = (entry() if callable(entry) else entry for entry in _state_registry().values())
    return [state for state in states if isinstance(state, _sharding_state())]


def sharded_versions() -> dict[int, torch.Tensor]:
    """For the id of each whole parameter that FSDP2 computes with, the shard that it trains."""
    versions = {}
    for state in _sharding_states():
        # Older releases have one group, or None.
        groups = _parameter_groups()(state)
        for group in filter(None, groups if isinstance(groups, list) else [groups]):
            for entry in group.fsdp_params:
                if (whole := _whole_parameter()(entry)) is not None:
                    versions[id(whole)] = entry.sharded_param
    return versions


def reset_sharding() -> None:
    """Resets FSDP2 after an exception has ended a step half way."""
    for state in _sharding_states():
        if _is_root()(state):
            _reset_iteration()(state)


class IdleReducer:
    """Keeps DDP from summing gradients, and from sorting its buckets, which is a collective."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: Any) -> None:
        return
