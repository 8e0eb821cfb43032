"""Every private name of TensorFlow that nanhunt uses, and what stops working if it is missing.

`capture/selftest.py` checks at first use that they still behave as expected.
"""

import dataclasses
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import tensorflow as tf
from numpy.typing import NDArray

from nanhunt.private import CHECKS, Limitation, PrivateNames, Unsupported

OLDEST, NEWEST = (2, 19), (2, 22)
FOLDER = os.path.dirname(tf.__file__) + os.sep


def unsupported(problem: object) -> Unsupported:
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
    return Unsupported(
        f"nanhunt cannot record TensorFlow {tf.__version__}: {problem}. "
        f"It supports TensorFlow {oldest} to {newest}."
    )


names = PrivateNames("tensorflow", "TensorFlow", tf.__version__)
names.refuse_before(OLDEST)

GRADIENT_LINKS = Limitation(
    "gradient ops show the line of `tape.gradient`, and their causes are less exact"
)
GRAPH_GRADIENTS = Limitation("the gradients of `tf.gradients` are not checked", hides_failures=True)
LITERALS = Limitation("reports give a constant as it was rounded, not as it was written")
RETRACING = Limitation(
    "in a function that was traced before nanhunt's first use, reports lack detail"
)
SESSIONS = Limitation("what runs in a `tf.compat.v1.Session` is not checked", hides_failures=True)
DRAWS = Limitation("a step that is run again draws other random numbers, and may not fail again")
PIPELINES = Limitation("a NaN in a batch is not traced into the tf.data pipeline")
REPLICAS = Limitation("reports name no replica, and eager replicas are not checked")
KERAS_NAMES = Limitation("reports name no Keras layer or variable")

_RUNTIME = "tensorflow.python.pywrap_tfe"
_OPS = "tensorflow.python.framework.ops"
_EAGER = "tensorflow.python.eager"
_FUNCTIONS = f"{_EAGER}.polymorphic_function"
_KERNELS = "tensorflow.python.ops"
_DATA = "tensorflow.python.data"
_REPLICA = "tensorflow.python.distribute.mirrored_run:_MirroredReplicaThread"
_ALL_REDUCE = "tensorflow.python.distribute.cross_device_ops:CollectiveAllReduce"
_SESSION = "tensorflow.python.client.session:BaseSession"

# The functions that `install_hook` can wrap.
_HOOK_POINTS = {
    "fast_path": names.place(f"{_RUNTIME}:TFE_Py_FastPathExecute"),
    "execute": names.place(f"{_RUNTIME}:TFE_Py_Execute"),
    "call_function": names.place(f"{_FUNCTIONS}.atomic_function:AtomicFunction.call_flat"),
    "eager_constant": names.place(
        "tensorflow.python.framework.constant_op:convert_to_eager_tensor"
    ),
    "fetch": names.place(f"{_OPS}:_EagerTensorBase._numpy"),
    "graph_op": names.place(f"{_OPS}:Graph._create_op_helper"),
    "graph_constant": names.place(f"{_OPS}:_create_graph_constant", LITERALS),
    "tape_op": names.place(f"{_EAGER}.execute:record_gradient", GRADIENT_LINKS),
    "tape_call": names.place(f"{_EAGER}.record:record_operation", GRADIENT_LINKS),
    "tape_begin": (tf.GradientTape, "__enter__"),
    "invalid_argument": (tf.errors.InvalidArgumentError, "__init__"),
    "tape_gradient": names.place(f"{_EAGER}.imperative_grad:imperative_grad"),
    "gradient_rule": names.place(f"{_EAGER}.backprop:_gradient_function", GRADIENT_LINKS),
    "graph_gradient": names.place(f"{_KERNELS}.gradients_util:_GradientsHelper", GRAPH_GRADIENTS),
    "eager_custom_gradient": names.place(
        f"{_KERNELS}.custom_gradient:_eager_mode_decorator", GRADIENT_LINKS
    ),
    "graph_custom_gradient": names.place(
        f"{_KERNELS}.custom_gradient:_graph_mode_decorator", GRADIENT_LINKS
    ),
    "session_run": names.place(f"{_SESSION}._call_tf_sessionrun", SESSIONS),
    "session_partial_run": names.place(f"{_SESSION}._call_tf_sessionprun", SESSIONS),
    "session_callable": names.place(f"{_SESSION}._make_callable_from_options", SESSIONS),
    "replica_thread": names.place(f"{_REPLICA}.__init__", REPLICAS),
    "all_reduce": names.place(f"{_ALL_REDUCE}._all_reduce_per_replica_values", REPLICAS),
    "python_call": names.place(f"{_KERNELS}.script_ops:FuncRegistry.__call__", CHECKS),
    "next_element": names.place(f"{_DATA}.ops.iterator_ops:OwnedIterator._next_internal", CHECKS),
    "next_optional": names.place(
        f"{_DATA}.ops.iterator_ops:OwnedIterator.get_next_as_optional", CHECKS
    ),
    **{
        name: names.place(f"{_KERNELS}.gen_random_ops:{name}", DRAWS)
        for name in (
            *("random_uniform", "random_uniform_int", "random_standard_normal"),
            *("truncated_normal", "multinomial", "random_shuffle"),
        )
    },
}
_register_gradient_rule = names.find(
    f"{_RUNTIME}:TFE_Py_RegisterGradientFunction", GRADIENT_LINKS, lambda rule: None
)

# The module that writes files from C++, where the sandbox would not see it. It may be missing.
FILE_SYSTEM = "tensorflow.python.lib.io._pywrap_file_io"

EagerTensor = names.find(f"{_OPS}:EagerTensor")
Variable = names.find(f"{_KERNELS}.resource_variable_ops:BaseResourceVariable")
# Raising this from an eager op's fast path makes the op take the slow path, which Python can see.
Fallback = names.find(f"{_EAGER}.core:_FallbackException")
# Releases differ in which of these a kernel raises.
KERNEL_ERRORS = (names.find(f"{_EAGER}.core:_NotOkStatusException"), tf.errors.OpError)
_to_public_error = names.find(f"{_EAGER}.core:_status_to_exception")

# A tensor's id. Unlike `id()`, it is never reused, and later tensors have larger ones.
identity_of = names.getter(f"{_OPS}:EagerTensor._id")
type_number = names.find(f"{_OPS}:EagerTensor._datatype_enum")
shape_of = names.find(f"{_OPS}:EagerTensor._shape_tuple")
# A string with the resource's unique name, its C++ class and, for a variable, its dtype's number.
describe_handle = names.find(f"{_OPS}:EagerTensor._summarize_value")
# Looked up before the hooks are installed, so that nanhunt's own ops bypass the hooks.
_execute = names.find(f"{_RUNTIME}:TFE_Py_Execute")
_numpy = names.find(f"{_OPS}:_EagerTensorBase._numpy")

_runtime = names.find(f"{_EAGER}.context:context")
_runtime_handle = names.getter(f"{_EAGER}.context:Context._handle")
_seed_generator = names.getter(f"{_EAGER}.context:Context._rng", CHECKS, None)
_definition_named = names.find(f"{_EAGER}.context:get_function_def")
anonymous_name = names.find(f"{_EAGER}.context:anonymous_name")
global_seed = names.find(f"{_EAGER}.context:global_seed", DRAWS)
op_definition = names.find("tensorflow.python.framework.op_def_registry:get")
_gradient_rules = names.find(f"{_OPS}:_gradient_registry", GRADIENT_LINKS, None)

_make_decorator = names.find(
    "tensorflow.python.util.tf_decorator:make_decorator",
    GRADIENT_LINKS,
    lambda model, wrapper: wrapper,
)

tapes_stopped = names.find(f"{_EAGER}.record:stop_recording")
_has_no_tape = names.find(f"{_RUNTIME}:TFE_Py_TapeSetIsEmpty")
_tapes_are_stopped = names.find(f"{_RUNTIME}:TFE_Py_TapeSetIsStopped")
_restart_tapes = names.find(f"{_RUNTIME}:TFE_Py_TapeSetRestartOnThread")
_stop_tapes = names.find(f"{_RUNTIME}:TFE_Py_TapeSetStopOnThread")

graph_of = names.getter(f"{_FUNCTIONS}.atomic_function:AtomicFunction._cached_graph")
# A function's `FunctionDef`.
definition_of = names.getter(f"{_FUNCTIONS}.atomic_function:AtomicFunction.cached_definition")
_from_definition = names.find(f"{_FUNCTIONS}.atomic_function:from_function_def")
_function_named = names.find(f"{_OPS}:Graph._get_function")
_read_only = names.find(
    "tensorflow.python.framework.auto_control_deps_utils:"
    "get_read_only_resource_input_indices_graph",
    Limitation("`watch` also checks and copies the variables that a function only reads"),
    lambda graph: (),
)
_op_maker = names.getter(f"{_OPS}:Graph._create_op_internal")
_TF_FUNCTION = f"{_FUNCTIONS}.polymorphic_function:Function"
_TfFunction = names.find(_TF_FUNCTION, RETRACING)
_tracings = names.getter(f"{_TF_FUNCTION}._function_cache", RETRACING)
_later_options = names.getter(f"{_TF_FUNCTION}._no_variable_creation_config", RETRACING)
_first_options = names.getter(f"{_TF_FUNCTION}._variable_creation_config", RETRACING)
_trace = names.find(f"{_FUNCTIONS}.tracing_compilation:trace_function", RETRACING)

DataIterator = names.find(f"{_DATA}.ops.iterator_ops:OwnedIterator", PIPELINES)
dataset_of = names.getter(f"{_DATA}.ops.iterator_ops:OwnedIterator._dataset", PIPELINES, None)
_variant_of = names.getter(f"{_DATA}.ops.dataset_ops:DatasetV2._variant_tensor", PIPELINES, None)
_upstream_lister = names.getter(f"{_DATA}.ops.dataset_ops:DatasetV2._inputs", PIPELINES)
_mapper = names.getter(f"{_DATA}.ops.map_op:_MapDataset._map_func", PIPELINES, None)
_batch_size = names.getter(f"{_DATA}.ops.batch_op:_BatchDataset._batch_size", PIPELINES)
_to_tensors = names.find(f"{_DATA}.util.structure:to_tensor_list", PIPELINES)
_function_behind = names.getter(
    f"{_FUNCTIONS}.concrete_function:ConcreteFunction._inference_function", PIPELINES
)

replica_function = names.getter(f"{_REPLICA}.main_fn", REPLICAS)
replica_number = names.getter(f"{_REPLICA}.replica_id", REPLICAS, None)
replica_devices = names.getter(f"{_REPLICA}.devices", REPLICAS, ())
group_size = names.getter(f"{_ALL_REDUCE}._group_size", REPLICAS, None)

# Looked up before the hooks are installed, so that nanhunt's own runs bypass the hooks.
run_session = names.find(f"{_SESSION}._call_tf_sessionrun", SESSIONS)
# These convert a graph's tensor and op to the C objects that a session takes.
session_output = names.find(f"{_OPS}:SymbolicTensor._as_tf_output", SESSIONS)
_session_target = names.getter(f"{_OPS}:Operation._c_op", SESSIONS)
_op_name = names.find("tensorflow.python.client.pywrap_tf_session:TF_OperationName", SESSIONS)
_eager_mode = names.find(f"{_EAGER}.context:eager_mode")

_keras_state = names.later(
    names.find,
    *("keras.src.backend.common.global_state:get_global_attribute", KERAS_NAMES, lambda name: None),
)
_keras_value = names.later(names.getter, "keras:Variable._value", KERAS_NAMES, None)

T = TypeVar("T")
Tensor = Any
Graph = Any
Operation = Any
# One traced graph, as TensorFlow registers and calls it.
Function = Any
Dataset = Any
# The function that a hook wraps.
Original = Callable[..., Any]


def install_hook(point: str, hook: Callable[..., Any]) -> Callable[[], None]:
    """Wraps a function so that calls go to `hook(original, ...)`. Returns a function to undo it."""
    if (found := _HOOK_POINTS[point]) is None:
        return lambda: None
    owner, attribute = found
    original = getattr(owner, attribute)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    def install(function: Callable[..., Any]) -> None:
        setattr(owner, attribute, function)
        if point == "gradient_rule":
            _register_gradient_rule(function)

    # AutoGraph would otherwise rewrite the hook, and all that it calls, inside a tf.function.
    hooked.autograph_info__ = None  # type: ignore[attr-defined]
    # AutoGraph also inspects the signature of an error's constructor to raise a copy of it.
    if inspect.isfunction(original):
        hooked.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    install(hooked)
    return lambda: install(original)


# Eager tensors and ops


def host_array(tensor: Tensor) -> NDArray[Any]:
    """Shares the memory of a tensor on the CPU."""
    return _numpy(tensor)


def run_op(kind: str, inputs: Sequence[Tensor], attrs: tuple[Any, ...], count: int) -> list[Tensor]:
    """Runs a kernel, unseen by tapes and hooks. `attrs` alternates names and values."""
    runtime = _runtime()
    try:
        return (
            _execute(_runtime_handle(runtime), runtime.device_name, kind, inputs, attrs, count)
            or []
        )
    except KERNEL_ERRORS as failure:
        raise public_error(failure) from None


def read_variables(handles: Sequence[Tensor], types: list[int]) -> list[Tensor]:
    """Reads them with one op, which raises unless all are initialised and on one device."""
    return run_op("_ReadVariablesOp", handles, ("N", len(types), "dtypes", types), len(types))


def public_error(failure: Exception) -> Exception:
    return failure if isinstance(failure, tf.errors.OpError) else _to_public_error(failure)


def gradient_rule_file(kind: str) -> str | None:
    code = getattr(_gradient_rules and _gradient_rules.lookup(kind), "__code__", None)
    return None if code is None else code.co_filename


@contextmanager
def eagerly() -> Iterator[None]:
    """Runs the block eagerly, whatever graph or strategy the program has made its default."""
    with _empty_graph().as_default(), _eager_mode():
        _runtime().ensure_initialized()
        yield


_empty_graph = functools.cache(tf.Graph)


def handle_of(variable: Any) -> Tensor | None:
    """None until the variable is initialised. Bypasses a subclass's `handle`, which may run ops."""
    try:
        return Variable.handle.fget(variable)
    except AttributeError:
        return None


def is_under_tape() -> bool:
    return not _has_no_tape()


@contextmanager
def tapes_resumed() -> Iterator[None]:
    """Lets tapes work again inside `tapes_stopped`."""
    was_stopped = _tapes_are_stopped()
    _restart_tapes()
    try:
        yield
    finally:
        if was_stopped:
            _stop_tapes()


@contextmanager
def same_eager_seeds() -> Iterator[None]:
    """Restores the generator from which eager random ops take their seeds, if a seed is set."""
    generator = _seed_generator(_runtime())
    state = None if generator is None else generator.getstate()
    try:
        yield
    finally:
        if generator is not None:
            generator.setstate(state)


def with_signature_of(model: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    return _make_decorator(model, wrapper)


# Traced functions


def current_graph() -> Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def add_node(kind: str, inputs: list[Tensor], attrs: dict[str, Any]) -> Operation:
    return _op_maker(tf.compat.v1.get_default_graph())(kind, inputs, attrs=attrs)


class FunctionCache(Generic[T]):
    """Caches a value for each function, for as long as the function's graph lives."""

    def __init__(self, make: Callable[[Function], T]) -> None:
        self._make = make

    def of(self, function: Function) -> T:
        # A function has slots and takes no weak reference. Several may share a graph.
        graph = graph_of(function)
        owner: Any = self if graph is None else graph
        if not hasattr(owner, "nanhunt_cache"):
            owner.nanhunt_cache = {}
        entries = owner.nanhunt_cache
        key = (self, function.name)
        if key not in entries:
            entries[key] = self._make(function)
        return entries[key]


def call(function: Function, *inputs: Tensor) -> Any:
    return function.call_flat(*inputs)


def callee(caller: Function, name: str) -> Function:
    graph = graph_of(caller)
    found = None if graph is None else _function_named(graph, name)
    if found is not None:
        return found
    waiting = list(caller.children)
    for child in waiting:
        if child.name.decode() == name:
            return child
        waiting += child.children
    return _from_definition(_definition_named(name), None)


def callee_graph(graph: Graph, op: Operation, attribute: str, position: int) -> Graph | None:
    value = op.get_attr(attribute)
    function = _function_named(graph, (value[position] if isinstance(value, list) else value).name)
    return None if function is None else graph_of(function)


def read_only_positions(function: Function) -> Collection[int]:
    """The positions of the resource arguments that the function never writes."""
    graph = graph_of(function)
    return () if graph is None else _read_only(graph)


def structured_results(function: Function, results: Sequence[Tensor] | None) -> Any:
    """Packs flat results into the structure that the tf.function returns."""
    graph, following = graph_of(function), iter(results or ())
    if graph is None:
        return results
    return tf.nest.map_structure(
        lambda part: None if part is None else next(following, None),
        graph.structured_outputs,
        expand_composites=True,
    )


def must_compile(definition: Any) -> bool:
    return "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b


def named_arguments(function: Function, inputs: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    """The call's explicit arguments. The remaining inputs are captured tensors."""
    graph = graph_of(function)
    if graph is None:
        return []
    captures = len(graph.internal_captures) + len(graph.deferred_internal_captures)
    arguments = zip(graph.inputs, inputs[: len(inputs) - captures], strict=False)
    return [(placeholder.op.name, tensor) for placeholder, tensor in arguments]


def only_initialises(function: Function) -> bool:
    """Whether this is the helper with which a tf.function initialises the variables it made."""
    return function.name.startswith(b"__inference_initialize_variables_")


def trace_again(graph: Graph) -> Graph | None:
    """Traces the Python function behind `graph` again, without adding to its cache."""
    for owner in live_objects(_TfFunction):
        if any(concrete.graph is graph for concrete in _tracings(owner).values()):
            options = _later_options(owner) or _first_options(owner)
            options = dataclasses.replace(options, function_cache=None)
            args, kwargs = graph.structured_input_signature
            return _trace(args, kwargs, options).graph
    return None


def live_objects(kind: type | tuple[type, ...]) -> Iterator[Any]:
    # `isinstance` would make lazy modules and proxies load their targets.
    matching: dict[type, bool] = {}
    for item in gc.get_objects():
        own = type(item)
        if own not in matching:
            matching[own] = any(base in own.__mro__ for base in tf.nest.flatten(kind))
        if matching[own]:
            yield item


# Sessions


def session_names(feeds: Any, fetches: Any, targets: Any) -> tuple[tuple[str, ...], ...]:
    tensors = (tuple(f"{_op_name(x.oper)}:{x.index}" for x in each) for each in (feeds, fetches))
    return (*tensors, tuple(map(_op_name, targets)))


def session_arguments(feeds: Any, fetches: list[Tensor], targets: list[Operation]) -> Any:
    """The arguments of `run_session`. `feeds` has pairs of a tensor and an array."""
    fed = {session_output(tensor): array for tensor, array in feeds}
    return None, fed, list(map(session_output, fetches)), list(map(_session_target, targets)), None


def function_in(graph: Graph, name: str) -> Function:
    found = _function_named(graph, name)
    # The functions of an imported graph have an older class, without `call_flat`.
    return found if hasattr(found, "call_flat") else _from_definition(found.cached_definition, None)


# tf.data


def is_tracing_dataset() -> bool:
    graph = current_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def identity_of_dataset(dataset: Dataset) -> int | None:
    """The identity of its variant tensor. None for a dataset that was built in a graph."""
    variant = _variant_of(dataset)
    return identity_of(variant) if isinstance(variant, EagerTensor) else None


def map_function(dataset: Dataset) -> tuple[Function, list[Tensor]] | None:
    """The function of a stage that has one, and the tensors that it captured."""
    concrete = getattr(_mapper(dataset), "function", None)
    return concrete and (_function_behind(concrete), list(concrete.captured_inputs))


def upstream_datasets(dataset: Dataset) -> list[Dataset]:
    return list(_upstream_lister(dataset)())


def batch_size(dataset: Dataset) -> int:
    return int(_batch_size(dataset))


def element_tensors(dataset: Dataset, element: Any) -> list[Tensor]:
    """An element as a map function takes it."""
    return _to_tensors(dataset.element_spec, element)


# Keras


def _has_keras() -> bool:
    """Whether the program has finished importing Keras."""
    return hasattr(sys.modules.get("keras"), "Variable")


def keras_scope() -> str:
    """The path of the layer that is being called."""
    scopes = _keras_state()("name_scope_stack") if _has_keras() else None
    return "/".join(scope.name for scope in scopes) if scopes else ""


def variable_behind(keras_variable: Any) -> Any:
    return _keras_value()(keras_variable) if _has_keras() else None
