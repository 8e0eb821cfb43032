"""nanhunt for TensorFlow. `docs/tensorflow.md` describes how it works."""

from nanhunt.tensorflow.capture.hooks import prepare
from nanhunt.tensorflow.capture.randomness import repeatable_random
from nanhunt.tensorflow.capture.recorder import make_recorder
from nanhunt.tensorflow.launch.steps import Steps
from nanhunt.tensorflow.watch.adapter import TensorFlowAdapter

make_adapter = TensorFlowAdapter
install = Steps

__all__ = ["install", "make_adapter", "make_recorder", "prepare", "repeatable_random"]
