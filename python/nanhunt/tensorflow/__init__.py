"""nanhunt for TensorFlow. `docs/internals.md` describes how it works."""

from nanhunt.launch.session import Session
from nanhunt.step.recorder import RecorderOptions
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.capture.recorder import TensorFlowRecorder
from nanhunt.tensorflow.capture.repeatable_random import repeatable_random
from nanhunt.tensorflow.hooks import prepare
from nanhunt.tensorflow.launch.steps import TensorFlowHook
from nanhunt.tensorflow.watch.adapter import TensorFlowAdapter
from nanhunt.tensorflow.watch.function_adapter import FunctionAdapter

__all__ = ["install", "make_adapter", "make_recorder", "prepare", "repeatable_random"]

make_adapter = TensorFlowAdapter


def make_recorder(options: RecorderOptions) -> TensorFlowRecorder:
    internals.names.require("block")
    prepare()
    return TensorFlowRecorder(RecordedStep(options))


def install(session: Session) -> TensorFlowHook:
    return TensorFlowHook(session, FunctionAdapter)
