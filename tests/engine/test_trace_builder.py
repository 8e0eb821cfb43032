"""The parts of the trace writer that can be checked without a framework or the engine."""

import random

import numpy as np
import pytest

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Body, BodyError
from nanhunt.trace.crop import plan_pieces
from nanhunt.trace.dtypes import DType, decode
from nanhunt.trace.layout import Layout


def elements(buffer, shape, strides, offset):
    places = np.tensordot(strides, np.indices(shape), 1) + offset
    return buffer[places.astype(int)]


def random_view(rng, array, sym):
    """The same slices and transposition of an array and of a symbolic tensor."""
    for axis, size in enumerate(array.shape):
        cut = slice(rng.randrange(size), None, rng.choice([1, 1, 2]))
        array = array[(slice(None),) * axis + (cut,)]
        sym = sym.slice(axis, cut.start, cut.stop, cut.step)
    order = rng.sample(range(array.ndim), array.ndim)
    return array.transpose(order), sym.permute(order)


@pytest.mark.parametrize("seed", range(20))
def test_cropped_pieces_hold_the_same_elements(seed):
    rng, buffer = random.Random(seed), np.arange(6 * 8 * 10)
    source = Body().input(DType.INT64, [6, 8, 10])
    views = [random_view(rng, buffer.reshape(6, 8, 10), source) for _ in range(1 + seed % 3)]
    arrays = {Layout(x.dtype, x.shape, x.strides, x.offset): array for array, x in views}
    for layout, piece in plan_pieces(arrays, buffer.size).items():
        stored = elements(buffer, (piece.rows, piece.width), (piece.pitch, 1), piece.start).ravel()
        np.testing.assert_array_equal(elements(stored, *piece.relocate(layout)[1:]), arrays[layout])


def test_consecutive_views_become_one_node():
    body = Body()
    x = body.input(DType.FLOAT32, [4, 6])
    y = x.transposed().slice(0, 2, None).reshape([2, 2, 4]).reverse(2)
    (view,) = body.finish([y]).json["nodes"]
    buffer = np.arange(24)
    expected = buffer.reshape(4, 6).T[2:].reshape(2, 2, 4)[:, :, ::-1]
    got = elements(buffer, view["shape"], view["strides"], view["offset"])
    np.testing.assert_array_equal(got, expected)


def test_dead_nodes_and_inputs_go_but_checks_stay():
    body = Body()
    unused, x = body.input(DType.FLOAT16, [2]), body.input(DType.FLOAT16, [2])
    p.exp(unused)
    p.check(p.is_finite(x), "finite")
    finished = body.finish([x + 1e-8])
    nodes = finished.json["nodes"]
    assert finished.used_inputs == (1,)
    assert [node["op"] for node in nodes] == ["is_finite", "check", "constant", "add"]
    assert nodes[2]["value"] == 1e-8


def test_mixed_types_are_refused():
    body = Body()
    with pytest.raises(BodyError, match="share one type"):
        body.input(DType.FLOAT16, [2]) + body.input(DType.FLOAT32, [2])


@pytest.mark.parametrize(
    ("dtype", "data", "expected"),
    [
        (DType.FLOAT8_E4M3FN, [0x01, 0x38, 0xFE, 0x7F], [2**-9, 1, -448, np.nan]),
        (DType.FLOAT8_E5M2, [0x3C, 0x7B, 0xFC], [1, 57344, -np.inf]),
        (DType.BFLOAT16, [0x80, 0x3F, 0x80, 0x7F], [1, np.inf]),
    ],
)
def test_types_that_numpy_lacks_are_decoded(dtype, data, expected):
    np.testing.assert_array_equal(decode(np.array(data, np.uint8), dtype), expected)
