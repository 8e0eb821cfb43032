"""The matrix primitives with their results unpacked, and what every framework builds on them."""

from collections.abc import Sequence

import numpy as np

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Body, BodyError, Sym, unify
from nanhunt.lowering.composites import conjugate, total
from nanhunt.lowering.indexing import positions, take_along_axis
from nanhunt.trace.dtypes import DType


def _factorise(primitive: str, a: Sym, rows: int, columns: int, full: bool = False) -> Sym:
    """A node has one result, so the factors come stacked in one matrix of `rows` by `columns`."""
    if not a.dtype.is_inexact or a.dtype is not a.dtype.compute_type:
        raise BodyError(f"{primitive} does not take {a}")
    shape = (*a.shape[:-2], rows, columns)
    return a.body.node(primitive, [a], a.dtype, shape, {"full": full or None})


def _square_size(a: Sym) -> int:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise BodyError(f"{a} is not square")
    return a.shape[-1]


def real_part(x: Sym) -> Sym:
    return p.real(x) if x.dtype.is_complex else x


def adjoint(a: Sym) -> Sym:
    return conjugate(a).transposed()


def diagonal(a: Sym) -> Sym:
    shape = (*a.shape[:-2], min(a.shape[-2:]))
    return a.restride(shape, (*a.strides[:-2], a.strides[-2] + a.strides[-1]))


def identity(body: Body, size: int, dtype: DType) -> Sym:
    return p.eq(body.iota(size).unsqueeze(1), body.iota(size)).to(dtype)


def cholesky(a: Sym) -> Sym:
    return _factorise("cholesky", a, _square_size(a), _square_size(a))


def triangular_solve(a: Sym, b: Sym, upper: bool, unit_diagonal: bool = False) -> Sym:
    """The x of `a @ x = b`. Both have the same batch axes."""
    if b.shape[:-1] != (*a.shape[:-2], _square_size(a)):
        raise BodyError(f"cannot solve {a} for {b}")
    attributes = {"upper": upper or None, "unit_diagonal": unit_diagonal or None}
    return a.body.node("triangular_solve", unify(a, b), b.dtype, b.shape, attributes)


def lu(a: Sym) -> tuple[Sym, Sym]:
    """L and U in one matrix, and the int64 pivots, numbered from 0."""
    rows, columns = a.shape[-2:]
    packed = _factorise("lu", a, rows + 1, columns)
    pivots = packed.at(-2, rows).slice(-1, 0, min(rows, columns))
    return packed.slice(-2, 0, rows), pivots.to(DType.INT64)


def qr(a: Sym, full: bool) -> tuple[Sym, Sym]:
    rows, columns = a.shape[-2:]
    packed = _factorise("qr", a, rows + columns, rows if full else min(rows, columns), full)
    return packed.slice(-2, 0, rows), packed.slice(-2, rows, None).transposed()


def eigh(a: Sym) -> tuple[Sym, Sym]:
    """The values and vectors, from the lower triangle."""
    size = _square_size(a)
    packed = _factorise("eigh", a, size + 1, size)
    return real_part(packed.at(-2, size)), packed.slice(-2, 0, size)


def svd(a: Sym, full: bool) -> tuple[Sym, Sym, Sym]:
    """U, the singular values and V, which is not transposed."""
    rows, columns = a.shape[-2:]
    count = min(rows, columns)
    packed = _factorise("svd", a, rows + columns + 1, max(rows, columns) if full else count, full)
    u = packed.slice(-2, 0, rows).slice(-1, 0, rows)
    v = packed.slice(-2, rows, rows + columns).slice(-1, 0, columns)
    return u, real_part(packed.at(-2, rows + columns).slice(-1, 0, count)), v


def check_factorisable(a: Sym) -> None:
    """Only for an op that raised: whether NaN makes a library fail depends on where the NaN is."""
    p.check(p.is_finite(abs(a)), "the matrix holds NaN or Inf, so its factorisation failed")


def match_signs(bases: Sequence[Sym], rows: Sym, phases: Sym) -> list[Sym]:
    """Gives eigenvectors or singular vectors the signs, or phases, that the framework gave them.

    Each library chooses these freely, and a loss may depend on them. So the recorder stores the row
    and the phase of the largest entry in each column of the framework's first basis. If that entry
    was negative and ours is positive, the column is negated, in every basis alike.
    """
    own = take_along_axis(bases[0], -2, rows)
    turns = phases * conjugate(own) / abs(own).to(own.dtype)
    turns = p.select(abs(own) > 0, turns, 1)
    return [basis * p.pad(turns, 1, [0], [basis.shape[-1] - turns.shape[-1]]) for basis in bases]


def permutation(pivots: Sym, size: int) -> Sym:
    """The original number of each row, after the swaps that `pivots` lists."""
    rows = pivots.body.iota(size)
    if pivots.shape[-1] == 0:
        return rows.broadcast((*pivots.shape[:-1], size))
    steps, partners = positions(pivots, -1).unsqueeze(-1), pivots.unsqueeze(-1)
    swaps = p.select(p.eq(rows, steps), partners, p.select(p.eq(rows, partners), steps, rows))
    # Each row of `swaps` is one swap as a permutation. Composing them in pairs takes log(n) rounds.
    while swaps.shape[-2] > 1:
        if swaps.shape[-2] % 2:
            swaps = p.concat([swaps, rows.broadcast((*swaps.shape[:-2], 1, size))], -2)
        swaps = take_along_axis(swaps.slice(-2, 0, None, 2), -1, swaps.slice(-2, 1, None, 2))
    return swaps.squeeze(-2)


def signed_product(values: Sym, pivots: Sym) -> Sym:
    """The product along the last axis, negated for each row swap. U's diagonal gives det(a)."""
    product = p.reduce(values, "prod", [-1]).squeeze(-1)
    signs = p.select(p.ne(pivots, positions(pivots, -1)), values.full(-1), 1)
    return product * p.reduce(signs, "prod", [-1]).squeeze(-1)


def log_abs_determinant(factors: Sym) -> Sym:
    """From the factors that `lu` gives."""
    return total(p.log(abs(diagonal(factors))), [-1]).squeeze(-1)


def _take_rows(b: Sym, rows: Sym) -> Sym:
    return p.gather(b, [*(positions(rows, axis) for axis in range(rows.ndim - 1)), rows])


def lu_solve(factors: Sym, pivots: Sym, b: Sym, transposed: bool = False) -> Sym:
    """The x of `a @ x = b`, or of `a.T @ x = b`, from `lu(a)`. All have the same batch axes."""
    order = permutation(pivots, _square_size(factors))
    if transposed:
        x = triangular_solve(factors.transposed(), b, upper=False)
        x = triangular_solve(factors.transposed(), x, upper=True, unit_diagonal=True)
        return _take_rows(x, p.argsort(order, -1))
    x = triangular_solve(factors, _take_rows(b, order), upper=False, unit_diagonal=True)
    return triangular_solve(factors, x, upper=True)


def same_batch(*matrices: Sym) -> list[Sym]:
    """Broadcasts the batch axes of the matrices against each other."""
    batch = np.broadcast_shapes(*(a.shape[:-2] for a in matrices))
    return [a.broadcast((*batch, *a.shape[-2:])) for a in matrices]
