"""The CPU's fused LSTM layer, unrolled in time, and CUDA's fused LSTM and GRU cells.

Other recurrent layers reach the recorder as small ops. `memory` is the LSTM's cell state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import stack
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context

rules = Rules()

_LSTM = 2


class _LstmStep(NamedTuple):
    """One time step: the state that it began with, its gates, and the state that it left."""

    old_hidden: Sym
    old_memory: Sym
    input_gate: Sym
    forget_gate: Sym
    candidate: Sym
    output_gate: Sym
    memory: Sym
    hidden: Sym


def _gates(gates: Sym, bias: Sym | None, count: int) -> list[Sym]:
    gates = gates.widen() if bias is None else gates.widen() + bias.widen()
    size = gates.shape[1] // count
    return [gates.slice(1, part * size, (part + 1) * size) for part in range(count)]


def _as_rows(sequence: Sym) -> Sym:
    steps, batch, features = sequence.shape
    return sequence.widen().reshape([steps * batch, features])


def _stack(by_time: dict[int, Sym]) -> Sym:
    return stack([by_time[time] for time in sorted(by_time)], 0)


def _unroll(
    x: Sym, weights: Sequence[Sym], hidden: Sym, memory: Sym, reverse: bool, has_biases: bool
) -> dict[int, _LstmStep]:
    """Each time step by its position in the sequence, in the order in which they ran."""
    input_weight, hidden_weight, *biases = (weight.widen() for weight in weights)
    steps, batch, _ = x.shape
    size = hidden_weight.shape[1]
    from_input = p.dot(_as_rows(x), input_weight.transposed()).reshape([steps, batch, 4 * size])
    if has_biases:
        from_input = from_input + (biases[0] + biases[1])
    hidden, memory = hidden.widen().reshape([batch, size]), memory.widen().reshape([batch, size])
    unrolled = {}
    for time in reversed(range(steps)) if reverse else range(steps):
        gates = from_input.at(0, time) + p.dot(hidden, hidden_weight.transposed())
        parts = _gates(gates, None, 4)
        input_gate, forget_gate, output_gate = (p.logistic(parts[part]) for part in (0, 1, 3))
        candidate = p.tanh(parts[2])
        new_memory = forget_gate * memory + input_gate * candidate
        new_hidden = output_gate * p.tanh(new_memory)
        unrolled[time] = _LstmStep(
            hidden, memory, input_gate, forget_gate, candidate, output_gate, new_memory, new_hidden
        )
        hidden, memory = new_hidden, new_memory
    return unrolled


@rules("mkldnn_rnn_layer")
def lstm_layer(op: Context, x: Sym, *args: Any) -> list[Sym | None]:
    *weights, hidden, memory, reverse, batch_sizes, mode, _, _, has_biases, _, _, _ = args
    if mode != _LSTM or batch_sizes:
        raise BodyError("only an LSTM over sequences of one length is lowered")
    unrolled = _unroll(x, weights, hidden, memory, reverse, has_biases)
    last = list(unrolled.values())[-1]
    # The gradient's body recomputes the gates, so nothing reads the kernel's workspace.
    workspace = op.results[3]
    return [
        _stack({time: step.hidden for time, step in unrolled.items()}),
        last.hidden.reshape(hidden.shape),
        last.memory.reshape(memory.shape),
        None if workspace is None else op.body.constant(0, *workspace),
    ]


@rules("mkldnn_rnn_layer_backward")
def lstm_layer_backward(op: Context, x: Sym, *args: Any) -> list[Sym]:
    *weights, hidden, memory = args[:6]
    grad_output, grad_hidden, grad_memory, reverse, mode, size, _, has_biases = args[9:17]
    if mode != _LSTM or args[19]:
        raise BodyError("only an LSTM over sequences of one length is lowered")
    unrolled = _unroll(x, weights, hidden, memory, reverse, has_biases)
    shape = [x.shape[1], size]
    grad_hidden, grad_memory = (
        x.widen().full(0, shape) if grad is None else grad.widen().reshape(shape)
        for grad in (grad_hidden, grad_memory)
    )
    grad_gates = {}
    for time, step in reversed(unrolled.items()):
        if grad_output is not None:
            grad_hidden = grad_hidden + grad_output.widen().at(0, time)
        squashed = p.tanh(step.memory)
        grad_memory = grad_memory + grad_hidden * step.output_gate * (1 - squashed * squashed)
        parts = [
            grad_memory * step.candidate * step.input_gate * (1 - step.input_gate),
            grad_memory * step.old_memory * step.forget_gate * (1 - step.forget_gate),
            grad_memory * step.input_gate * (1 - step.candidate * step.candidate),
            grad_hidden * squashed * step.output_gate * (1 - step.output_gate),
        ]
        grad_gates[time] = p.concat(parts, 1)
        grad_hidden = p.dot(grad_gates[time], weights[1].widen())
        grad_memory = grad_memory * step.forget_gate
    rows = _as_rows(_stack(grad_gates))
    old_hidden = _as_rows(_stack({time: step.old_hidden for time, step in unrolled.items()}))
    grad_bias = c.total(rows, [0]).flatten()
    return [
        p.dot(rows, weights[0].widen()).reshape(x.shape),
        p.dot(rows.transposed(), _as_rows(x)),
        p.dot(rows.transposed(), old_hidden),
        grad_bias,
        grad_bias,
        grad_hidden.reshape(hidden.shape),
        grad_memory.reshape(memory.shape),
    ]


@rules("_thnn_fused_lstm_cell")
def lstm_cell(
    op: Context,
    from_input: Sym,
    from_hidden: Sym,
    memory: Sym,
    input_bias: Sym | None = None,
    hidden_bias: Sym | None = None,
) -> tuple[Sym, Sym, Sym]:
    pairs = zip(_gates(from_input, input_bias, 4), _gates(from_hidden, hidden_bias, 4), strict=True)
    gates = [first + second for first, second in pairs]
    input_gate, forget_gate, output_gate = (p.logistic(gates[part]) for part in (0, 1, 3))
    candidate = p.tanh(gates[2])
    new_memory = forget_gate * memory.widen() + input_gate * candidate
    return (
        output_gate * p.tanh(new_memory),
        new_memory,
        p.concat([input_gate, forget_gate, candidate, output_gate], 1),
    )


@rules("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    op: Context,
    grad_hidden: Sym | None,
    grad_memory: Sym | None,
    old_memory: Sym,
    memory: Sym,
    workspace: Sym,
    has_bias: bool,
) -> tuple[Sym, Sym, Sym]:
    input_gate, forget_gate, candidate, output_gate = _gates(workspace, None, 4)
    squashed = p.tanh(memory.widen())
    outer, inner = (
        squashed.full(0) if grad is None else grad.widen() for grad in (grad_hidden, grad_memory)
    )
    inner = inner + outer * output_gate * (1 - squashed * squashed)
    parts = [
        inner * candidate * (1 - input_gate) * input_gate,
        inner * old_memory.widen() * (1 - forget_gate) * forget_gate,
        inner * input_gate * (1 - candidate * candidate),
        outer * squashed * (1 - output_gate) * output_gate,
    ]
    grad_gates = p.concat(parts, 1).to(workspace.dtype)
    return grad_gates, inner * forget_gate, c.total(grad_gates, [0]).flatten()


@rules("_thnn_fused_gru_cell")
def gru_cell(
    op: Context,
    from_input: Sym,
    from_hidden: Sym,
    hidden: Sym,
    input_bias: Sym | None = None,
    hidden_bias: Sym | None = None,
) -> tuple[Sym, Sym]:
    inputs, recurrent = _gates(from_input, input_bias, 3), _gates(from_hidden, hidden_bias, 3)
    reset, update = (p.logistic(inputs[part] + recurrent[part]) for part in (0, 1))
    candidate = p.tanh(inputs[2] + reset * recurrent[2])
    workspace = p.concat([reset, update, candidate, hidden.widen(), recurrent[2]], 1)
    return candidate + update * (hidden.widen() - candidate), workspace


@rules("_thnn_fused_gru_cell_backward")
def gru_cell_backward(op: Context, grad: Sym, workspace: Sym, has_bias: bool) -> list[Sym]:
    reset, update, candidate, hidden, recurrent = _gates(workspace, None, 5)
    grad = grad.widen()
    grad_update = grad * (hidden - candidate) * (1 - update) * update
    grad_candidate = grad * (1 - update) * (1 - candidate * candidate)
    grad_reset = grad_candidate * recurrent * (1 - reset) * reset
    grad_gates = [
        p.concat([grad_reset, grad_update, last], 1).to(workspace.dtype)
        for last in (grad_candidate, grad_candidate * reset)
    ]
    return [*grad_gates, grad * update, *(c.total(gates, [0]).flatten() for gates in grad_gates)]
