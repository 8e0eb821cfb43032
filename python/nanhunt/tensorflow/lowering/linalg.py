"""Products, solves and factorisations."""

import math
import string

import numpy as np

from nanhunt.lowering import composites as c
from nanhunt.lowering import matrices as m
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import positions, take_along_axis
from nanhunt.tensorflow.lowering.rules import Op, Rules
from nanhunt.trace.dtypes import DType

rules = Rules()


def _same_batch(*matrices: Sym) -> list[Sym]:
    batch = np.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return [m.with_batch(matrix, batch) for matrix in matrices]


def _adjoint_if(op: Op, flag: str, a: Sym) -> Sym:
    return m.adjoint(a) if op.flag(flag) else a


@rules("MatMul", "SparseMatMul")
def matmul(op: Op, a: Sym, b: Sym) -> Sym:
    a = a.transposed() if op.flag("transpose_a") else a
    b = b.transposed() if op.flag("transpose_b") else b
    return p.dot(a.to(op.result.dtype), b.to(op.result.dtype))


@rules("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(op: Op, a: Sym, b: Sym) -> Sym:
    a, b = (
        x.to(op.result.dtype) for x in (_adjoint_if(op, "adj_x", a), _adjoint_if(op, "adj_y", b))
    )
    if b.ndim == 2:
        # A dense layer on sequences is one product.
        a = a.reshape([math.prod(a.shape[:-1]), a.shape[-1]])
    return p.dot(*_same_batch(a, b))


@rules("SparseTensorDenseMatMul")
def sparse_dense_matmul(op: Op, index: Sym, values: Sym, _shape: Sym, b: Sym) -> Sym:
    rows, columns = index.at(1, 0), index.at(1, 1)
    if op.flag("adjoint_a"):
        rows, columns, values = columns, rows, c.conjugate(values)
    terms = values.unsqueeze(1) * p.gather(_adjoint_if(op, "adjoint_b", b), [columns])
    return p.scatter(b.full(0, op.shape), terms, [rows], "sum") if op.results else terms


def _spelled_out(equation: str, operands: tuple[Sym, ...]) -> tuple[list[str], str]:
    """The labels of the operands and of the result, with letters in place of each ellipsis."""
    left, result = equation.split("->")
    labels = left.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [
        x.ndim - len(text.replace("...", "")) for text, x in zip(labels, operands, strict=True)
    ]
    most = max(hidden)
    spelled = [
        text.replace("...", spare[most - count : most])
        for text, count in zip(labels, hidden, strict=True)
    ]
    return spelled, result.replace("...", spare[:most])


def _by_label(x: Sym, labels: str, order: list[str], sizes: dict[str, int]) -> Sym:
    """One axis for each of `order`. A repeated label takes a diagonal, and any other is summed."""
    steps = dict.fromkeys(labels, 0)
    for label, size, stride in zip(labels, x.shape, x.strides, strict=True):
        steps[label] += stride if size > 1 else 0
    axes = order + [label for label in steps if label not in order]
    x = x.restride([sizes[label] for label in axes], [steps[label] for label in axes])
    return c.total(x, range(len(order), len(axes))).reshape(x.shape[: len(order)])


@rules("Einsum")
def einsum(op: Op, *operands: Sym) -> Sym:
    labels, result = _spelled_out(op.text("equation"), operands)
    sizes: dict[str, int] = {}
    for text, x in zip(labels, operands, strict=True):
        sizes.update(pair for pair in zip(text, x.shape, strict=True) if sizes.get(pair[0], 1) == 1)
    kept = list(dict.fromkeys(result))
    if len(operands) == 1:
        x, order = _by_label(operands[0], labels[0], kept, sizes), kept
    else:
        first, second = labels
        batch = [label for label in kept if label in first and label in second]
        rows = [label for label in kept if label not in second]
        columns = [label for label in kept if label not in first]
        inner = [label for label in dict.fromkeys(first) if label in second and label not in kept]

        def matrices(x: Sym, text: str, *groups: list[str]) -> Sym:
            x = _by_label(x, text, [label for group in groups for label in group], sizes)
            return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

        order = batch + rows + columns
        x = p.dot(
            matrices(operands[0], first, batch, rows, inner),
            matrices(operands[1], second, batch, inner, columns),
        )
        x = x.reshape([sizes[label] for label in order])
    if len(kept) == len(result):
        return x.permute([order.index(label) for label in result])
    # A repeated label in the result puts the values on a diagonal.
    whole = x.full(0, op.shape)
    return p.fold(x, op.shape, _by_label(whole, result, order, sizes).strides)


@rules("Cholesky")
def cholesky(op: Op, a: Sym) -> Sym:
    """Where it fails, TensorFlow's CPU kernel fills the whole triangle with NaN."""
    factor = m.cholesky(a)
    last = m.diagonal(factor).slice(-1, -1, None).unsqueeze(-1)
    return p.select(c.is_nan(last) & (positions(a, -2) >= positions(a, -1)), last, factor)


def _solved(op: Op, a: Sym, b: Sym) -> Sym:
    factors, pivots = m.lu(_adjoint_if(op, "adjoint", a))
    if not op.results:
        p.check(abs(m.diagonal(factors)) > 0, "the matrix is not invertible")
    return m.lu_solve(factors, pivots, b)


@rules("MatrixSolve")
def solve(op: Op, a: Sym, b: Sym) -> Sym:
    return _solved(op, *_same_batch(a, b))


@rules("MatrixInverse")
def inverse(op: Op, a: Sym) -> Sym:
    return solve(op, a, m.identity(op.body, a.shape[-1], a.dtype))


@rules("MatrixTriangularSolve")
def triangular_solve(op: Op, a: Sym, b: Sym) -> Sym:
    a, b = _same_batch(_adjoint_if(op, "adjoint", a), b)
    if not op.results:
        p.check(abs(m.diagonal(a)) > 0, "the matrix is not invertible")
    return m.triangular_solve(a, b, upper=op.flag("lower") == op.flag("adjoint"))


@rules("Lu")
def lu(op: Op, a: Sym) -> tuple[Sym, Sym]:
    factors, pivots = m.lu(a)
    if not op.results:
        p.check(abs(m.diagonal(factors)) > 0, "the matrix is not invertible")
    return factors, m.permutation(pivots, a.shape[-1])


@rules("MatrixDeterminant")
def determinant(op: Op, a: Sym) -> Sym:
    factors, pivots = m.lu(a)
    product = p.reduce(m.diagonal(factors), "prod", [-1]).squeeze(-1)
    return product * m.permutation_sign(pivots, a.dtype)


@rules("LogMatrixDeterminant")
def log_determinant(op: Op, a: Sym) -> tuple[Sym, Sym]:
    factors, pivots = m.lu(a)
    diagonal = m.diagonal(factors)
    phases = p.select(p.eq(diagonal, 0), 0, diagonal / abs(diagonal).to(a.dtype))
    sign = p.reduce(phases, "prod", [-1]).squeeze(-1) * m.permutation_sign(pivots, a.dtype)
    return sign, c.total(p.log(abs(diagonal)), [-1])


def _turned_like(op: Op, position: int, count: int, *bases: Sym) -> list[Sym]:
    """The sign of a vector is the library's choice, and a loss may depend on it. So the largest
    entry of each real vector is stored, and the body turns its own vectors to match.
    """
    if not op.results:
        return list(bases)
    vectors = np.nan_to_num(op.result_array(position)[..., :count])
    rows = np.abs(vectors).argmax(-2)[..., None, :]
    phases = np.take_along_axis(vectors, rows, -2)
    phases = np.where(phases == 0, 1, phases)
    own = take_along_axis(bases[0], -2, op.store(DType.INT64, rows.astype(np.int64)))
    wanted = op.store(own.dtype, phases / np.abs(phases))
    turns = p.select(abs(own) > 0, wanted * c.conjugate(own) / abs(own).to(own.dtype), 1)
    return [basis * p.pad(turns, 1, [0], [basis.shape[-1] - count]) for basis in bases]


def _check_if_raised(op: Op, a: Sym) -> None:
    if not op.results:
        p.check(p.is_finite(abs(a)), "the matrix holds NaN or Inf, so its factorisation failed")


def _unwanted(op: Op) -> list[Sym]:
    return [op.body.constant(0, *result) for result in op.results[1:]]


@rules("SelfAdjointEigV2")
def eigh(op: Op, a: Sym) -> list[Sym]:
    _check_if_raised(op, a)
    values, vectors = m.eigh(a)
    if not op.flag("compute_v"):
        return [values, *_unwanted(op)]
    return [values, *_turned_like(op, 1, a.shape[-1], vectors)]


@rules("Svd")
def svd(op: Op, a: Sym) -> list[Sym]:
    _check_if_raised(op, a)
    u, values, v = m.svd(a, op.flag("full_matrices"))
    if not op.flag("compute_uv"):
        return [values, *_unwanted(op)]
    return [values, *_turned_like(op, 1, values.shape[-1], u, v)]


@rules("Qr")
def qr(op: Op, a: Sym) -> tuple[Sym, Sym]:
    return m.qr(a, op.flag("full_matrices"))
