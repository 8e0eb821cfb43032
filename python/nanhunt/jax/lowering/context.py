"""What a rule is given.

A rule takes a `Context` and then a `Sym` for each input of the equation. It returns the results,
with exactly their types and shapes. `registry.BROADCASTING` has the one exception.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nanhunt.lowering.body import Body
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape


class Context(NamedTuple):
    """An equation as a rule sees it. `dtype` and `shape` are those of the first result."""

    body: Body
    name: str
    params: Mapping[str, Any]
    dtype: DType
    shape: Shape
    # Whether a gather's indexes are class labels.
    reads_labels: bool

    def param(self, name: str, default: Any = None) -> Any:
        return _plain(self.params.get(name, default))


def _plain(value: Any) -> Any:
    """Replaces NumPy's integers, which JSON does not take, with Python's."""
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(_plain, value))
    return value
