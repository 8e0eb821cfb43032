"""From TensorFlow's ops to the primitives of `docs/primitives.md`."""

from nanhunt.tensorflow.lowering.lowerer import (
    FETCH,
    OPAQUE,
    RULES,
    Argument,
    Lowered,
    Lowerer,
    passed_on,
)

__all__ = ["FETCH", "OPAQUE", "RULES", "Argument", "Lowered", "Lowerer", "passed_on"]
