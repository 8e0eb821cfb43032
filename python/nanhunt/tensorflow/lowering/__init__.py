"""From TensorFlow's ops to the primitives of `docs/primitives.md`."""

from nanhunt.tensorflow.lowering.lowerer import (
    RULES,
    Argument,
    Lowerer,
    passed_on,
)

__all__ = ["RULES", "Argument", "Lowerer", "passed_on"]
