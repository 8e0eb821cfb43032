"""Tells exceptions that a bad value caused from those that a mistake in the code caused."""

import re
from typing import Any

import tensorflow as tf

from nanhunt.step.raises import RaiseSite, chain_of

# Kernel messages about shapes, types and other mistakes that do not depend on values.
_ABOUT_CODE = re.compile(
    r"[Ii]ncompatible shapes|size-incompatible|broadcastable|Input to reshape|Can not squeeze|"
    r"was expected to be an? \w+ tensor|Value for attr|No OpKernel|You must feed|"
    r"([Dd]imensions?|[Ss]hapes?|[Rr]anks?|depth) [^\n]{0,80}(must|should) (match|be e)|"
    r"must have the same (first dimension|shape|size|rank)|expected shape|input dim |"
    r"must be (at least |at most )?(\d+-?[dD]|rank|a scalar|a vector|a matrix)|"
    r"Invalid reduction dimension|tensors? (to the batch|with different shapes)|"
    # A Python exception from a generator or a `tf.py_function`.
    r"\nTraceback \(most"
)
_ASSERTION = re.compile(r"assertion failed|did not hold|to be true")
_FLOATS = re.compile(r"float|\d\.|\bnan\b|\binf\b")


def raised_for_value(error: BaseException | None, is_in_step: bool = True) -> bool:
    """Whether the error, or a cause of it, came from a kernel's or a program's test of a value."""
    return isinstance(error, Exception) and any(
        is_about_values(each) or RaiseSite(each).follows_noted_test(is_in_step)
        for each in chain_of(error)
    )


def is_about_values(error: BaseException) -> bool:
    """Whether this is an error of TensorFlow's that rejects a tensor's contents."""
    # AutoGraph's errors are raised during tracing, when there are no values yet.
    if not isinstance(error, tf.errors.InvalidArgumentError) or "in user code:" in error.message:
        return False
    return bool(_ASSERTION.search(error.message) or not _ABOUT_CODE.search(error.message))


def is_same_error(repeated: Any, original: BaseException | None) -> bool:
    """Whether nanhunt's run raised the program's error, ignoring node names and source files."""
    text, is_of_graph, _ = repeated.message.partition("\n\t [[")
    lines = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", text).strip().splitlines() or [""]
    return lines[-1 if is_of_graph else 0].strip() in str(original)


def is_static_assertion(error: BaseException | None) -> bool:
    """Whether an assertion failed while a graph was built. Valid only if no tensor was tested."""
    return "did not hold" in str(error) and "assertion failed" not in str(error)


def may_be_shape_error(error: BaseException) -> bool:
    """Whether it takes a recording to tell if an assertion tested a value or a shape."""
    text = str(error)
    return "assertion failed" in text or bool(_ASSERTION.search(text) and not _FLOATS.search(text))
