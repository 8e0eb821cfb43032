"""All use of the private API of TensorFlow and Keras. `selftest.py` tries it at first use."""

import dataclasses
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import tensorflow as tf
from numpy.typing import NDArray

OLDEST, NEWEST = (2, 19), (2, 22)
_WRITE = re.compile(r"assign_.*variable_op|resource_(scatter|strided)_.*|rng_read_and_skip")
FOLDER = os.path.dirname(tf.__file__) + os.sep


def unsupported(problem: object) -> RuntimeError:
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
    return RuntimeError(
        f"nanhunt cannot record TensorFlow {tf.__version__}: {problem}. "
        f"It supports TensorFlow {oldest} to {newest}."
    )


try:
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client import session
    from tensorflow.python.data.ops import iterator_ops
    from tensorflow.python.data.util import structure
    from tensorflow.python.eager import backprop, context, core, execute, imperative_grad, record
    from tensorflow.python.eager.polymorphic_function import (
        atomic_function,
        polymorphic_function,
        tracing_compilation,
    )
    from tensorflow.python.framework import constant_op, op_def_registry, ops
    from tensorflow.python.ops import (
        custom_gradient,
        gen_array_ops,
        gen_random_ops,
        gen_resource_variable_ops,
        gen_state_ops,
        gen_stateful_random_ops,
        gradients_util,
        resource_variable_ops,
    )

    EagerTensor = ops.EagerTensor
    Variable = resource_variable_ops.BaseResourceVariable
    DataIterator = iterator_ops.OwnedIterator
    # Raised by the fast path of an eager op, it makes the op take the path that Python can see.
    Fallback = core._FallbackException
    # Releases differ in which of these a kernel raises.
    KERNEL_ERRORS = (core._NotOkStatusException, tf.errors.OpError)
    _PLACES = {
        "fast_path": (pywrap_tfe, "TFE_Py_FastPathExecute"),
        "execute": (pywrap_tfe, "TFE_Py_Execute"),
        "call_function": (atomic_function.AtomicFunction, "call_flat"),
        "eager_constant": (constant_op, "convert_to_eager_tensor"),
        "fetch": (ops._EagerTensorBase, "_numpy"),
        "graph_op": (ops.Graph, "_create_op_helper"),
        "graph_constant": (ops, "_create_graph_constant"),
        "tape_op": (execute, "record_gradient"),
        "tape_call": (record, "record_operation"),
        "tape_begin": (backprop.GradientTape, "__enter__"),
        "tape_gradient": (imperative_grad, "imperative_grad"),
        "gradient_rule": (backprop, "_gradient_function"),
        "graph_gradient": (gradients_util, "_GradientsHelper"),
        "eager_custom_gradient": (custom_gradient, "_eager_mode_decorator"),
        "graph_custom_gradient": (custom_gradient, "_graph_mode_decorator"),
        "session_run": (session.BaseSession, "run"),
        "next_element": (iterator_ops.OwnedIterator, "_next_internal"),
        "random_uniform": (gen_random_ops, "random_uniform"),
        "random_uniform_int": (gen_random_ops, "random_uniform_int"),
        "random_standard_normal": (gen_random_ops, "random_standard_normal"),
        "truncated_normal": (gen_random_ops, "truncated_normal"),
        "multinomial": (gen_random_ops, "multinomial"),
        "random_shuffle": (gen_random_ops, "random_shuffle"),
    }
    # The eager ops that change the variable whose handle is their first argument.
    WRITES = {
        name: (module, name)
        for module in (
            gen_resource_variable_ops,
            gen_state_ops,
            gen_array_ops,
            gen_stateful_random_ops,
        )
        for name in vars(module)
        if _WRITE.fullmatch(name) and not name.endswith("_fallback")
    }
    _PLACES.update(WRITES)
    # The recorder's own work must not pass through its hooks.
    _execute = pywrap_tfe.TFE_Py_Execute
    _numpy = ops._EagerTensorBase._numpy
except (ImportError, AttributeError) as missing:
    raise unsupported(missing) from missing

T = TypeVar("T")
Tensor = Any
Graph = Any
Operation = Any
# One traced graph, as TensorFlow registers and calls it.
Function = Any
Dataset = Any


def replace(place: str, hook: Callable[..., Any]) -> Callable[[], None]:
    """Routes a function to `hook(original, ...)`. Returns what undoes that."""
    owner, attribute = _PLACES[place]
    original = getattr(owner, attribute)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    def install(function: Callable[..., Any]) -> None:
        setattr(owner, attribute, function)
        if place == "gradient_rule":
            pywrap_tfe.TFE_Py_RegisterGradientFunction(function)

    # AutoGraph would otherwise rewrite the hook, and all that it calls, inside a tf.function.
    hooked.autograph_info__ = None  # type: ignore[attr-defined]
    install(hooked)
    return lambda: install(original)


# Eager tensors and ops


def identity_of(tensor: Tensor) -> int:
    """A number that no other tensor ever gets."""
    return tensor._id


def type_number(tensor: Tensor) -> int:
    return tensor._datatype_enum()


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tensor._shape_tuple()


def host_array(tensor: Tensor) -> NDArray[Any]:
    """Shares the memory of a tensor on the CPU."""
    return _numpy(tensor)


def describe_handle(handle: Tensor) -> str:
    """Holds the resource's unique name, its C++ class and, for a variable, its type's number."""
    return handle._summarize_value()


def anonymous_name() -> str:
    return context.anonymous_name()


def run_op(kind: str, inputs: Sequence[Tensor], attrs: tuple[Any, ...], count: int) -> list[Tensor]:
    """Runs a kernel, unseen by tapes and hooks. `attrs` alternates names and values."""
    runtime = context.context()
    try:
        return _execute(runtime._handle, runtime.device_name, kind, inputs, attrs, count) or []
    except KERNEL_ERRORS as failure:
        raise public_error(failure) from None


def public_error(failure: Exception) -> Exception:
    return failure if isinstance(failure, tf.errors.OpError) else core._status_to_exception(failure)


def op_definition(kind: str) -> Any:
    return op_def_registry.get(kind)


def gradient_rule_file(kind: str) -> str | None:
    code = getattr(ops._gradient_registry.lookup(kind), "__code__", None)
    return None if code is None else code.co_filename


def runs_eagerly() -> bool:
    """False once a program has switched to graphs and sessions."""
    return ops.executing_eagerly_outside_functions()


def handle_of(variable: Any) -> Tensor | None:
    return getattr(variable, "_handle", None)


def is_under_tape() -> bool:
    return not pywrap_tfe.TFE_Py_TapeSetIsEmpty()


def untaped() -> Any:
    return record.stop_recording()


@contextmanager
def taped() -> Iterator[None]:
    """Lets tapes work again inside `untaped`."""
    was_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if was_stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def global_seed() -> int | None:
    return context.global_seed()


@contextmanager
def same_eager_seeds() -> Iterator[None]:
    """Puts back the generator from which eager random ops take their seeds, if a seed is set."""
    generator = getattr(context.context(), "_rng", None)
    state = None if generator is None else generator.getstate()
    try:
        yield
    finally:
        if generator is not None:
            generator.setstate(state)


def with_signature_of(model: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    return tf.__internal__.decorator.make_decorator(model, wrapper)


# Traced functions


def current_graph() -> Graph | None:
    return None if context.executing_eagerly() else ops.get_default_graph()


def add_node(kind: str, inputs: list[Tensor], attrs: dict[str, Any]) -> Operation:
    return ops.get_default_graph()._create_op_internal(kind, inputs, attrs=attrs)


class FunctionCache(Generic[T]):
    """Keeps something for each function for as long as its graph lives."""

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


def definition_of(function: Function) -> Any:
    """Its `FunctionDef`."""
    return function.cached_definition


def call(function: Function, *inputs: Tensor) -> Any:
    return function.call_flat(*inputs)


def graph_of(function: Function) -> Graph | None:
    return function._cached_graph


def callee(caller: Function, name: str) -> Function:
    graph = graph_of(caller)
    found = None if graph is None else graph._get_function(name)
    if found is not None:
        return found
    waiting = list(caller.children)
    for child in waiting:
        if child.name.decode() == name:
            return child
        waiting += child.children
    return atomic_function.from_function_def(context.get_function_def(name), None)


def callee_graph(graph: Graph, op: Operation, attribute: str, position: int) -> Graph | None:
    value = op.get_attr(attribute)
    function = graph._get_function((value[position] if isinstance(value, list) else value).name)
    return None if function is None else graph_of(function)


@contextmanager
def separate_kernels() -> Iterator[None]:
    """Functions that run inside get kernels, and so random streams, apart from their usual ones."""
    runtime = context.context()
    usual = runtime.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
    config.graph_options.timeline_step += 1
    runtime.function_call_options = context.FunctionCallOptions(usual.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = usual


def named_arguments(function: Function, inputs: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    """The inputs that follow these are captures."""
    graph = graph_of(function)
    if graph is None:
        return []
    captures = len(graph.internal_captures) + len(graph.deferred_internal_captures)
    arguments = zip(graph.inputs, inputs[: len(inputs) - captures], strict=False)
    return [(placeholder.op.name, tensor) for placeholder, tensor in arguments]


def only_initialises(function: Function) -> bool:
    """Whether it is the function with which a tf.function sets the variables that it has made."""
    return function.name.startswith(b"__inference_initialize_variables_")


def trace_again(graph: Graph) -> Graph | None:
    """A second tracing of the Python function that made `graph`. No cache keeps it."""
    for owner in live_objects(polymorphic_function.Function):
        if any(concrete.graph is graph for concrete in owner._function_cache.values()):
            options = owner._no_variable_creation_config or owner._variable_creation_config
            options = dataclasses.replace(options, function_cache=None)
            args, kwargs = graph.structured_input_signature
            return tracing_compilation.trace_function(args, kwargs, options).graph
    return None


def live_objects(kind: type | tuple[type, ...]) -> Iterator[Any]:
    # `isinstance` would wake lazy modules and proxies.
    matching: dict[type, bool] = {}
    for item in gc.get_objects():
        own = type(item)
        if own not in matching:
            matching[own] = any(base in own.__mro__ for base in tf.nest.flatten(kind))
        if matching[own]:
            yield item


# tf.data


def is_tracing_dataset() -> bool:
    graph = current_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def dataset_of(iterator: Any) -> Dataset | None:
    return getattr(iterator, "_dataset", None)


def stage_of(dataset: Dataset) -> tuple[str, Dataset | None]:
    """The name of the last transformation, such as `Map`, and the dataset that it reads."""
    name = type(dataset).__name__.strip("_").removesuffix("Dataset")
    return name, getattr(dataset, "_input_dataset", None)


def map_function(dataset: Dataset) -> tuple[Function, list[Tensor]]:
    """The function of a map stage, and the tensors that it captured."""
    concrete = dataset._map_func.function
    return concrete._inference_function, list(concrete.captured_inputs)


def stage_function(dataset: Dataset) -> Function | None:
    """Of a stage that maps elements to elements or to datasets."""
    return map_function(dataset)[0] if hasattr(dataset, "_map_func") else None


def upstream_datasets(dataset: Dataset) -> list[Dataset]:
    return list(dataset._inputs())


def batch_size(dataset: Dataset) -> int:
    return int(dataset._batch_size)


def element_tensors(dataset: Dataset, element: Any) -> list[Tensor]:
    """An element as a map function takes it."""
    return structure.to_tensor_list(dataset.element_spec, element)


# Keras


def keras_scope() -> str:
    """The path of the layer that is being called."""
    module = sys.modules.get("keras.src.backend.common.name_scope")
    if module is None:
        return ""
    scopes = module.global_state.get_global_attribute("name_scope_stack")
    return "/".join(scope.name for scope in scopes) if scopes else ""


def variable_behind(keras_variable: Any) -> Any:
    return getattr(keras_variable, "_value", None)
