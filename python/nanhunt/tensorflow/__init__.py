"""nanhunt for TensorFlow. `docs/tensorflow.md` describes how it works."""

from nanhunt.tensorflow.hooks import prepare
from nanhunt.tensorflow.randomness import repeatable_random
from nanhunt.tensorflow.recorder import make_recorder
from nanhunt.tensorflow.watch.adapter import TensorFlowAdapter
from nanhunt.tensorflow.watch.command import Steps

make_adapter = TensorFlowAdapter
install = Steps

__all__ = ["install", "make_adapter", "make_recorder", "prepare", "repeatable_random"]
