"""Records a training step, so that the `nanhunt` command can find where its NaN was born.

Importing this package imports no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nanhunt import runlog

if TYPE_CHECKING:
    from nanhunt.catch.failure import NonFiniteError
    from nanhunt.catch.sandbox import replaying
    from nanhunt.recording import Trace, record
    from nanhunt.watching import watch

__all__ = ["NonFiniteError", "Trace", "record", "replaying", "watch"]
# pyproject.toml and CMakeLists.txt read this line.
__version__ = "0.2.0"

# The processes that the program starts from now on belong to its run.
runlog.identity()

# Loaded at first use, because `nanhunt record` imports the package before the program starts.
_HOMES = {
    "NonFiniteError": "catch.failure",
    "Trace": "recording",
    "record": "recording",
    "replaying": "catch.sandbox",
    "watch": "watching",
}


def __getattr__(name: str) -> Any:
    if name in ("keras", "lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
