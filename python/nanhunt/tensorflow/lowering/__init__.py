"""Lowers TensorFlow's ops to primitives."""

from nanhunt.tensorflow.lowering.lowerer import Argument, Lowerer, passed_on

__all__ = ["Argument", "Lowerer", "passed_on"]
