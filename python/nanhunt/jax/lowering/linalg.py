"""Factorisations and solves. JAX raises for none of them, and answers with NaN."""

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import matrices
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.composites import conjugate, total
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("cholesky")
def cholesky(eqn: Context, a: Sym) -> Sym:
    factor = matrices.cholesky(a)
    # A failure makes the last pivot NaN, and in JAX the whole matrix.
    last = factor.slice(-2, -1, None).slice(-1, -1, None)
    return p.select(p.ne(last, last), last, factor)


@rules("triangular_solve")
def triangular_solve(eqn: Context, a: Sym, b: Sym) -> Sym:
    from_left = eqn.param("left_side")
    flipped = eqn.param("transpose_a") == from_left
    a, b = a.widen(), b.widen()
    a = conjugate(a) if eqn.param("conjugate_a") else a
    x = matrices.triangular_solve(
        a.transposed() if flipped else a,
        b if from_left else b.transposed(),
        upper=eqn.param("lower") == flipped,
        unit_diagonal=eqn.param("unit_diagonal"),
    )
    return (x if from_left else x.transposed()).to(eqn.dtype)


@rules("lu")
def lu(eqn: Context, a: Sym) -> list[Sym]:
    factors, pivots = matrices.lu(a)
    order = matrices.permutation(pivots, a.shape[-2])
    return [factors, pivots.to(DType.INT32), order.to(DType.INT32)]


@rules("lu_pivots_to_permutation")
def permutation(eqn: Context, pivots: Sym) -> Sym:
    return matrices.permutation(pivots.to(DType.INT64), eqn.shape[-1]).to(eqn.dtype)


@rules("tridiagonal_solve")
def tridiagonal_solve(eqn: Context, below: Sym, middle: Sym, above: Sym, b: Sym) -> Sym:
    columns = positions(middle, -1).unsqueeze(-2)
    offsets = columns - columns.transposed()
    a = middle.full(0)
    for offset, diagonal in ((-1, below), (0, middle), (1, above)):
        a = p.select(p.eq(offsets, offset), diagonal.unsqueeze(-1), a)
    return matrices.lu_solve(*matrices.lu(a), b)


@rules("qr")
def qr(eqn: Context, a: Sym) -> tuple[Sym, Sym]:
    if eqn.param("pivoting"):
        raise BodyError("qr with pivoting")
    return matrices.qr(a, eqn.param("full_matrices"))


def _aligned(vectors: Sym, recorded: Sym) -> Sym:
    """Gives each column the sign, or phase, of the recorded one.

    Unlike `matrices.match_signs`, this has the framework's whole result to compare with.
    """
    overlap = total(conjugate(vectors) * recorded, [-2])
    if not vectors.dtype.is_complex:
        return p.select(overlap < 0, -vectors, vectors)
    size = abs(overlap)
    return vectors * p.select(size > 0, overlap / size.to(vectors.dtype), 1)


@rules("eigh")
def eigh(eqn: Context, a: Sym, recorded: Sym) -> list[Sym]:
    values, vectors = matrices.eigh(a if eqn.param("lower") else matrices.adjoint(a))
    first, last = eqn.param("subset_by_index") or (0, None)
    return [_aligned(vectors.slice(-1, first, last), recorded), values.slice(-1, first, last)]


@rules("svd")
def svd(eqn: Context, a: Sym, *recorded: Sym) -> list[Sym]:
    u, values, v = matrices.svd(a, eqn.param("full_matrices") and bool(recorded))
    if not recorded:
        return [values]
    v = _aligned(v, matrices.adjoint(recorded[1]))
    return [values, _aligned(u, recorded[0]), matrices.adjoint(v)]
