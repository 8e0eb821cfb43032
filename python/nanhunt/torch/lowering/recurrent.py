"""The fused LSTM layer of the CPU, unrolled in time. Other recurrent layers arrive as small ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context

rules = Rules()

_LSTM = 2


class _Cell(NamedTuple):
    """One time step: the state that it began with, its gates, and the state that it left."""

    old_hidden: Sym
    old_memory: Sym
    admit: Sym
    keep: Sym
    candidate: Sym
    emit: Sym
    memory: Sym
    hidden: Sym


def _as_rows(sequence: Sym) -> Sym:
    steps, batch, features = sequence.shape
    return sequence.widen().reshape([steps * batch, features])


def _stack(by_time: dict[int, Sym]) -> Sym:
    return p.concat([by_time[time].unsqueeze(0) for time in sorted(by_time)], 0)


def _run(
    x: Sym, weights: Sequence[Sym], hidden: Sym, memory: Sym, reverse: bool, has_biases: bool
) -> dict[int, _Cell]:
    """The cells by time, in the order in which they ran."""
    input_weight, hidden_weight, *biases = (weight.widen() for weight in weights)
    steps, batch, _ = x.shape
    size = hidden_weight.shape[1]
    driven = p.dot(_as_rows(x), input_weight.transposed()).reshape([steps, batch, 4 * size])
    if has_biases:
        driven = driven + (biases[0] + biases[1])
    hidden, memory = hidden.widen().reshape([batch, size]), memory.widen().reshape([batch, size])
    cells = {}
    for time in reversed(range(steps)) if reverse else range(steps):
        gates = driven.at(0, time) + p.dot(hidden, hidden_weight.transposed())
        parts = [gates.slice(1, part * size, (part + 1) * size) for part in range(4)]
        admit, keep, emit = (p.logistic(parts[part]) for part in (0, 1, 3))
        candidate = p.tanh(parts[2])
        new_memory = keep * memory + admit * candidate
        new_hidden = emit * p.tanh(new_memory)
        cells[time] = _Cell(hidden, memory, admit, keep, candidate, emit, new_memory, new_hidden)
        hidden, memory = new_hidden, new_memory
    return cells


@rules("mkldnn_rnn_layer")
def lstm_layer(op: Context, x: Sym, *args: Any) -> list[Sym | None]:
    *weights, hidden, memory, reverse, batch_sizes, mode, _, _, has_biases, _, _, _ = args
    if mode != _LSTM or batch_sizes:
        raise BodyError("only an LSTM over sequences of one length is lowered")
    cells = _run(x, weights, hidden, memory, reverse, has_biases)
    last = list(cells.values())[-1]
    # The gradient's body recomputes the gates, so nothing reads the kernel's workspace.
    workspace = op.results[3]
    return [
        _stack({time: cell.hidden for time, cell in cells.items()}),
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
    cells = _run(x, weights, hidden, memory, reverse, has_biases)
    shape = [x.shape[1], size]
    grad_hidden, grad_memory = (
        x.widen().full(0, shape) if grad is None else grad.widen().reshape(shape)
        for grad in (grad_hidden, grad_memory)
    )
    grad_gates = {}
    for time, cell in reversed(cells.items()):
        if grad_output is not None:
            grad_hidden = grad_hidden + grad_output.widen().at(0, time)
        squashed = p.tanh(cell.memory)
        grad_memory = grad_memory + grad_hidden * cell.emit * (1 - squashed * squashed)
        parts = [
            grad_memory * cell.candidate * cell.admit * (1 - cell.admit),
            grad_memory * cell.old_memory * cell.keep * (1 - cell.keep),
            grad_memory * cell.admit * (1 - cell.candidate * cell.candidate),
            grad_hidden * squashed * cell.emit * (1 - cell.emit),
        ]
        grad_gates[time] = p.concat(parts, 1)
        grad_hidden = p.dot(grad_gates[time], weights[1].widen())
        grad_memory = grad_memory * cell.keep
    rows = _as_rows(_stack(grad_gates))
    old_hidden = _as_rows(_stack({time: cell.old_hidden for time, cell in cells.items()}))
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


def _gates(gates: Sym, bias: Sym | None, count: int) -> list[Sym]:
    gates = gates.widen() if bias is None else gates.widen() + bias.widen()
    size = gates.shape[1] // count
    return [gates.slice(1, part * size, (part + 1) * size) for part in range(count)]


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
    drives = [first + second for first, second in pairs]
    admit, keep, emit = (p.logistic(drives[part]) for part in (0, 1, 3))
    candidate = p.tanh(drives[2])
    new_memory = keep * memory.widen() + admit * candidate
    return emit * p.tanh(new_memory), new_memory, p.concat([admit, keep, candidate, emit], 1)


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
    admit, keep, candidate, emit = _gates(workspace, None, 4)
    squashed = p.tanh(memory.widen())
    outer, inner = (
        squashed.full(0) if grad is None else grad.widen() for grad in (grad_hidden, grad_memory)
    )
    inner = inner + outer * emit * (1 - squashed * squashed)
    parts = [
        inner * candidate * (1 - admit) * admit,
        inner * old_memory.widen() * (1 - keep) * keep,
        inner * admit * (1 - candidate * candidate),
        outer * squashed * (1 - emit) * emit,
    ]
    grad_gates = p.concat(parts, 1).to(workspace.dtype)
    return grad_gates, inner * keep, c.total(grad_gates, [0]).flatten()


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
    reset, keep = (p.logistic(inputs[part] + recurrent[part]) for part in (0, 1))
    candidate = p.tanh(inputs[2] + reset * recurrent[2])
    workspace = p.concat([reset, keep, candidate, hidden.widen(), recurrent[2]], 1)
    return candidate + keep * (hidden.widen() - candidate), workspace


@rules("_thnn_fused_gru_cell_backward")
def gru_cell_backward(op: Context, grad: Sym, workspace: Sym, has_bias: bool) -> list[Sym]:
    reset, keep, candidate, hidden, recurrent = _gates(workspace, None, 5)
    grad = grad.widen()
    grad_keep = grad * (hidden - candidate) * (1 - keep) * keep
    grad_candidate = grad * (1 - keep) * (1 - candidate * candidate)
    grad_reset = grad_candidate * recurrent * (1 - reset) * reset
    grad_gates = [
        p.concat([grad_reset, grad_keep, last], 1).to(workspace.dtype)
        for last in (grad_candidate, grad_candidate * reset)
    ]
    return [*grad_gates, grad * keep, *(c.total(gates, [0]).flatten() for gates in grad_gates)]
