"""All the private names of JAX that nanhunt uses, each with what is lost without it.

It also hides how the parameters of a primitive differ between releases.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from nanhunt.private import EVERYTHING, WATCH, Attribute, Limitation, PrivateNames

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

# The primitives that run Python, which may raise.
RAISING = frozenset(("pure_callback", "io_callback", "debug_callback", "check"))
PRINTING = frozenset(("debug_callback", "debug_print"))

names = PrivateNames("jax", "JAX", jax.__version__)
names.refuse_before((0, 9))

AHEAD_OF_TIME = Limitation(
    "functions that were compiled ahead of time go unseen", hides_failures=True
)
FETCHES = Limitation("NaN and Inf that Python reads are not noticed", hides_failures=True)
RULES = Limitation(
    "a hand-written derivative shows the line of its call, and a vmap names no member"
)
LITERALS = Limitation("reports give a 16-bit constant as it was rounded, not as it was written")
MESHES = Limitation("the calls of a step under a device mesh are opaque")
CALLBACKS = Limitation(
    "what a step prints is not checked, and its donated state is copied at every call"
)
IO_CALLBACKS = Limitation("calls that get results from an io_callback are opaque")
VMAPS = Limitation("reports do not name the member of a vmap")
LOWERINGS = Limitation("a library's own primitive is opaque if it has only a lowering")
KEYS = Limitation("the calls that are given a typed PRNG key are opaque")

Literal = names.find("jax._src.core:Literal")
Scope = names.find("jax._src.source_info_util:Scope")
inner_jaxprs = names.find("jax._src.core:jaxprs_in_params")
current_source_info = names.find("jax._src.source_info_util:current")
is_top_level = names.find("jax._src.core:trace_state_clean", WATCH)
untransformed = names.find("jax._src.core:eval_context")

# The functions that are wrapped.
EAGER_PRIMITIVE = names.place("jax._src.core:EvalTrace.process_primitive")
COMPILED_CALL = names.place("jax._src.pjit:_pjit_call_impl_python")
FAST_PATH = names.place("jax._src.pjit:_get_fastpath_data")
AHEAD_OF_TIME_CALL = names.place("jax._src.stages:Compiled.__call__", AHEAD_OF_TIME)
HOST_VALUE = names.place("jax._src.array:ArrayImpl._value", FETCHES)
DEBUG_CALLBACK = names.place("jax._src.debugging:debug_callback_p.impl", CALLBACKS)
IO_CALLBACK = names.place("jax._src.callback:io_callback_impl", IO_CALLBACKS)
CUSTOM_CALLS = [
    names.place(f"jax._src.interpreters.ad:{trace}.process_custom_{kind}_call", RULES)
    for trace in ("JVPTrace", "LinearizeTrace")
    for kind in ("jvp", "vjp")
]
_SourceInfo = names.find("jax._src.source_info_util:SourceInfo", RULES)
_source_holder = names.find("jax._src.source_info_util:_source_info_context", RULES)

MAPPED_ARGUMENT = names.place("jax._src.interpreters.batching:to_elt", VMAPS)
_lowerings = names.find("jax._src.interpreters.mlir:_lowerings", LOWERINGS, {})

_MESH_SETTINGS = [
    (
        names.find(f"jax._src.mesh:{setting}", MESHES, older=f"jax._src.config:{setting}"),
        names.find(f"jax._src.mesh:{empty}", MESHES),
    )
    for setting, empty in (
        ("abstract_mesh_context_manager", "empty_abstract_mesh"),
        ("device_context", "empty_concrete_mesh"),
    )
]
_generator_of = names.getter(
    "jax._src.random.prng:KeyTy._impl", KEYS, older="jax._src.prng:KeyTy._impl"
)

# A thread-local setting. As part of the jit dispatch key, it makes a jitted function leave the C++
# fast path while nanhunt is logging. It is in no other cache key, so nothing is traced or compiled
# again.
_Setting = names.find("jax._src.config:config_ext.Config")
if names.has(EVERYTHING):
    _watching = _Setting("nanhunt_watching", False, include_in_jit_key=True)


def _rule(primitive_path: str, limitation: Limitation, *table_paths: str) -> tuple[Any, Any] | None:
    """The table that holds a primitive's rule, and the key."""
    primitive = names.find(primitive_path, limitation, None)
    tables = [names.find(path, limitation, {}) for path in table_paths]
    for table in tables:
        if primitive in table:
            return table, primitive
    names.note_missing(f"has no rule for {primitive_path.partition(':')[2]}", limitation)
    return None


CUSTOM_TRANSPOSE = _rule(
    *("jax._src.interpreters.ad:custom_lin_p", RULES),
    "jax._src.interpreters.ad:fancy_transposes",
    "jax._src.interpreters.ad:primitive_transposes",
)
CONVERSION_FOLDING = _rule(
    *("jax._src.lax.lax:convert_element_type_p", LITERALS),
    "jax._src.interpreters.partial_eval:const_fold_rules",
)


def is_watching() -> bool:
    return _watching.value


@contextmanager
def watching(enabled: bool) -> Iterator[None]:
    previous = _watching.swap_local(enabled)
    try:
        yield
    finally:
        _watching.set_local(previous)


def watch_all_threads(enabled: bool) -> None:
    _watching.set_global(enabled)


@contextmanager
def replaced(place: Attribute, wrap: Callable[[Any], Any]) -> Iterator[None]:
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
    previous = _source_holder.context
    _source_holder.context = _SourceInfo(None, previous.name_stack.extend(scope))
    try:
        yield
    finally:
        _source_holder.context = previous


def current_names() -> tuple[Any, ...]:
    return _source_holder.context.name_stack.stack


def rename_transform(name: str) -> None:
    """Renames the innermost transform of the name stack, until that transform ends."""
    info = _source_holder.context
    _source_holder.context = info.replace(name_stack=info.name_stack[:-1].transform(name))


def definition(primitive: Any) -> Callable[..., Any] | None:
    """The function that says what a library's own primitive computes."""
    rule = getattr(_lowerings.get(primitive), "rule", None)
    lowered = (
        inspect.getclosurevars(rule).nonlocals.get("fun") if inspect.isfunction(rule) else None
    )
    for function in (lowered, primitive.impl):
        module = getattr(getattr(function, "func", function), "__module__", None)
        if callable(function) and module and not module.startswith("jax._src."):
            return function
    return None


def contains(jaxpr: Any, test: Callable[[Any], bool]) -> bool:
    """Whether any of its equations passes the test, at any depth."""
    inner = (other for eqn in jaxpr.eqns for other in inner_jaxprs(eqn.params))
    return any(map(test, jaxpr.eqns)) or any(contains(other, test) for other in inner)


def can_repeat(jaxpr: Any) -> bool:
    """Whether a jaxpr's only effects are `jax.debug` callbacks, which `without_prints` drops."""
    kinds = (type(effect).__name__ for effect in getattr(jaxpr, "effects", ()))
    return all("Debug" in kind and names.has(CALLBACKS) for kind in kinds)


@contextmanager
def without_prints() -> Iterator[None]:
    """Leaves out `jax.debug`'s callbacks, which XLA runs in threads of its own."""
    jax.effects_barrier()
    with ExitStack() as stack:
        if DEBUG_CALLBACK is not None:
            stack.enter_context(replaced(DEBUG_CALLBACK, lambda _: lambda *args, **params: ()))
        stack.callback(jax.effects_barrier)
        yield


def is_searching_for_nan(traceback: Any) -> bool:
    """Once `jax_debug_nans` has stopped a call, JAX runs its function again without compiling."""
    is_on = jax.config.jax_debug_nans or jax.config.jax_debug_infs
    return is_on and any(
        code.co_name == "maybe_recursive_nan_check" for code, _ in raw_frames(traceback)
    )


def file_of(traced: Any) -> str:
    """The "file:line" of the function behind a jaxpr or a wrapped function."""
    info = getattr(traced, "debug_info", None)
    return (getattr(info, "func_src_info", None) or "").partition(" at ")[2]


def is_from_jax(traced: Any) -> bool:
    return file_of(traced).startswith(JAX_FOLDER)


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


def raw_frames(traceback: Any) -> list[tuple[Any, int]]:
    """Code objects and instruction offsets, innermost first."""
    return [] if traceback is None else list(zip(*traceback.raw_frames(), strict=True))


@contextmanager
def on_one_device(device: Any, x64: bool) -> Iterator[None]:
    """Overrides the program's settings that would keep a primitive from running by itself."""
    with ExitStack() as stack:
        stack.enter_context(watching(False))
        stack.enter_context(jax.default_device(device or jax.config.jax_default_device))
        stack.enter_context(jax.enable_x64(x64))
        stack.enter_context(jax.debug_nans(False))
        stack.enter_context(jax.debug_infs(False))
        stack.enter_context(jax.disable_jit(False))
        stack.enter_context(jax.transfer_guard("allow"))
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        for setting, empty in _MESH_SETTINGS if names.has(MESHES) else ():
            stack.callback(setting.set_local, setting.swap_local(empty))
        yield


def without_shardings(params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, jax.sharding.Sharding) else value
        for name, value in params.items()
    }


def bind(primitive: Any, params: Mapping[str, Any], *operands: Any) -> Sequence[Any]:
    arguments = primitive.get_bind_params(dict(params))
    # Before 0.10 a call primitive's functions were returned separately from its parameters.
    functions, arguments = arguments if isinstance(arguments, tuple) else ((), arguments)
    results = primitive.bind(*functions, *operands, **arguments)
    return results if primitive.multiple_results else [results]


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def wrap_key(data: Any, dtype: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=_generator_of(dtype))
