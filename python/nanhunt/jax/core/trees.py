"""Arrays by their paths in the program's pytrees."""

import re
import sys
from collections.abc import Iterable, Iterator, Sized
from functools import lru_cache
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax

from nanhunt.jax.core import arrays
from nanhunt.trace.source import is_user_file, user_variables

Path = tuple[str, ...]
# A pytree's leaves and its structure.
Flat = tuple[list[Any], Any]

# A longer list is data, and not worth a search in every recording.
MAX_ITEMS = 4096
_KEY = re.compile(r"\['(.*?)'\]|\[<flat index (\d+)>\]|\[(.*?)\]|([^.\[]+)")


class NamedArray(NamedTuple):
    path: Path
    array: Any


@lru_cache(maxsize=1 << 14)
def parse_path(text: str) -> Path:
    """Turns `params['dense'].kernel` into ("params", "dense", "kernel")."""
    path = tuple("".join(groups) for groups in _KEY.findall(text))
    # An nnx.Variable is a node around its array.
    return path[:-1] if text.endswith((".value", ".raw_value")) and len(path) > 1 else path


def entries(root: Path, tree: Any) -> list[NamedArray]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return [
        NamedArray(root + parse_path("x" + jax.tree_util.keystr(keys))[1:], leaf)
        for keys, leaf in leaves
        if arrays.is_array(leaf)
    ]


def program_variables(frame: FrameType | None = None) -> list[NamedArray]:
    """The arrays that the user's code can see from here. An inner name hides an outer one."""
    return _arrays_in(user_variables(frame or sys._getframe()))


def main_variables() -> list[NamedArray]:
    """The arrays in the main module's globals, for when the program has ended."""
    return _arrays_in(list(vars(sys.modules["__main__"]).items()))


def _arrays_in(variables: Iterable[tuple[str, Any]]) -> list[NamedArray]:
    found: dict[Path, list[NamedArray]] = {}
    for root, value in _with_attributes(variables):
        if not found.get(root):
            try:
                is_data = isinstance(value, list | tuple | dict) and _is_long(value)
                found[root] = [] if is_data else entries(root, value)
            except Exception:
                # Such as a dict whose keys cannot be sorted.
                continue
    return [entry for own in found.values() for entry in own]


def _is_long(container: Sized) -> bool:
    return len(container) > MAX_ITEMS


def _with_attributes(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[Path, Any]]:
    for name, value in variables:
        # A wrapper's arguments have better names in the function that it wraps.
        if name in ("args", "kwargs") and type(value) in (tuple, dict):
            continue
        if isinstance(value, ModuleType | FunctionType | type):
            continue
        module = sys.modules.get(type(value).__module__)
        is_users = is_user_file(getattr(module, "__file__", None) or "<frozen>")
        if is_users and jax.tree_util.all_leaves([value]) and hasattr(value, "__dict__"):
            yield from (((f"{name}.{key}",), item) for key, item in vars(value).items())
        else:
            yield (name,), value
