"""The adapter with which `nanhunt record` watches one tf.function call or session run as a step."""

from typing import Any

from nanhunt.catch.adapter import StepCall
from nanhunt.catch.options import WatchOptions
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core.traits import Subgraph
from nanhunt.tensorflow.watch.adapter import TensorFlowAdapter


class FunctionAdapter(TensorFlowAdapter):
    """Its steps are calls of `internals.call`, whose first argument is the traced function."""

    def __init__(self, options: WatchOptions) -> None:
        super().__init__(internals.call, options)

    def batch_of(self, call: StepCall) -> list[tuple[str, Any]]:
        function, *inputs = call.args
        return [] if isinstance(function, Subgraph) else internals.named_arguments(function, inputs)

    def results_of(self, call: StepCall, result: Any) -> Any:
        function = call.args[0]
        if isinstance(function, Subgraph):
            return None
        return result and internals.structured_results(function, result)

    def is_graph(self, call: StepCall) -> bool:
        return True
