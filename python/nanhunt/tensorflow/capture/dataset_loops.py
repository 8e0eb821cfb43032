"""`for x in dataset` inside a function, which AutoGraph turns into scan, take_while and reduce."""

from collections.abc import Callable, Iterator

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.datasets import Element, read
from nanhunt.tensorflow.capture.program import Instruction
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.internals import Tensor

# Interprets the stage's function. It takes the inputs and the number of the iteration.
Body = Callable[[Element, int], Element]


def run_stage(
    instruction: Instruction, inputs: list[Tensor], body: Body, argument_types: list[int]
) -> list[Tensor]:
    """Runs one stage. Those before the reduction return a Python iterator in place of a dataset."""
    state_size = len(instruction.attrs.get("Tstate", ()))
    source, state, captures = inputs[0], inputs[1 : 1 + state_size], inputs[1 + state_size :]
    if isinstance(source, internals.EagerTensor):
        source = read(source, argument_types[state_size : len(argument_types) - len(captures)])
    elements = enumerate(source)

    def scan(state: Element) -> Iterator[Element]:
        for number, element in elements:
            results = body([*state, *element, *captures], number)
            state = results[:state_size]
            yield results[state_size:]

    def take_while() -> Iterator[Element]:
        for number, element in elements:
            if not tensors.array_of(body([*element, *captures], number)[0]):
                return
            yield element

    if instruction.kind != "ReduceDataset":
        return [scan(state) if instruction.kind == "ScanDataset" else take_while()]
    for number, element in elements:
        state = body([*state, *element, *captures], number)
    return state
