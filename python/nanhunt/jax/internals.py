"""The parts of JAX's private API that the recorder uses, apart from the shape of a jaxpr."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from jax._src import array, config, core, mesh, pjit, source_info_util, stages
from jax._src.interpreters import ad, partial_eval
from jax._src.lax import lax
from jax._src.lib import xla_client

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

ArrayImpl = array.ArrayImpl
Literal = core.Literal
Tracer = core.Tracer
Scope = source_info_util.Scope
is_top_level = core.trace_state_clean
inner_jaxprs = core.jaxprs_in_params
current_source_info = source_info_util.current

# Each is an owner and the name of its attribute.
EAGER_PRIMITIVE = (core.EvalTrace, "process_primitive")
COMPILED_CALL = (pjit, "_pjit_call_impl_python")
FAST_PATH = (pjit, "_get_fastpath_data")
AHEAD_OF_TIME_CALL = (stages.Compiled, "__call__")
HOST_VALUE = (array.ArrayImpl, "_value")
CUSTOM_CALLS = [
    (trace, name)
    for trace in (ad.JVPTrace, ad.LinearizeTrace)
    for name in ("process_custom_jvp_call", "process_custom_vjp_call")
]

# Each is a table of rules and a key.
CUSTOM_TRANSPOSE = (ad.primitive_transposes, ad.custom_lin_p)
CONVERSION_FOLDING = (partial_eval.const_fold_rules, lax.convert_element_type_p)

# A setting of each thread. It is part of the key under which a jitted function finds its
# executable without entering Python, and not of the keys of its jaxpr or its compilation.
_watching = config.config_ext.Config("nanhunt_watching", False, include_in_jit_key=True)


def is_watching() -> bool:
    return _watching.value


@contextmanager
def watching(enabled: bool) -> Iterator[None]:
    previous = _watching.swap_local(enabled)
    try:
        yield
    finally:
        _watching.set_local(previous)


@contextmanager
def replaced(place: tuple[Any, str], wrap: Callable[[Any], Any]) -> Iterator[None]:
    owner, name = place
    original = vars(owner)[name]
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def fresh_source(scope: str) -> Iterator[None]:
    """Gives new equations their real stack, not that of the equation being transformed."""
    holder = source_info_util._source_info_context
    previous = holder.context
    holder.context = source_info_util.SourceInfo(None, previous.name_stack.extend(scope))
    try:
        yield
    finally:
        holder.context = previous


def is_jitted(function: Any) -> bool:
    return isinstance(function, xla_client._xla.PjitFunction)


def is_from_jax(traced: Any) -> bool:
    """Whether JAX itself defines the function behind a jaxpr or a wrapped function."""
    info = getattr(traced, "debug_info", None)
    return JAX_FOLDER in (getattr(info, "func_src_info", None) or "")


def signature(closed: Any, arguments: int, results: int) -> tuple[list[str], list[str]]:
    """The paths of a jaxpr's flat arguments and results, made up where JAX has none."""
    info = None if closed is None else closed.jaxpr.debug_info
    names, paths = getattr(info, "arg_names", None), getattr(info, "result_paths", None)
    names = names if isinstance(names, tuple) and len(names) == arguments else [""] * arguments
    paths = paths if isinstance(paths, tuple) and len(paths) == results else [""] * results
    return (
        [name or f"argument{number}" for number, name in enumerate(names)],
        [path or f"result[{number}]" for number, path in enumerate(paths)],
    )


def raw_frames(traceback: xla_client.Traceback | None) -> list[tuple[Any, int]]:
    """Code objects and instruction offsets, innermost first."""
    return [] if traceback is None else list(zip(*traceback.raw_frames(), strict=True))


@contextmanager
def on_one_device(x64: bool) -> Iterator[None]:
    """Lets single primitives run, whatever the program has configured."""
    with ExitStack() as stack:
        stack.enter_context(watching(False))
        stack.enter_context(jax.enable_x64(x64))
        stack.enter_context(jax.debug_nans(False))
        stack.enter_context(jax.debug_infs(False))
        stack.enter_context(jax.disable_jit(False))
        stack.enter_context(jax.transfer_guard("allow"))
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        for setting, empty in (
            (config.abstract_mesh_context_manager, mesh.empty_abstract_mesh),
            (config.device_context, mesh.empty_concrete_mesh),
        ):
            stack.callback(setting.set_local, setting.swap_local(empty))
        yield


def without_shardings(params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, jax.sharding.Sharding) else value
        for name, value in params.items()
    }


def bind(primitive: Any, params: Mapping[str, Any], *operands: Any) -> Sequence[Any]:
    arguments = primitive.get_bind_params(dict(params))
    # Before 0.10 the functions of a call primitive came apart from its parameters.
    functions, arguments = arguments if isinstance(arguments, tuple) else ((), arguments)
    results = primitive.bind(*functions, *operands, **arguments)
    return results if primitive.multiple_results else [results]


def wrap_key(data: Any, dtype: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=dtype._impl)
