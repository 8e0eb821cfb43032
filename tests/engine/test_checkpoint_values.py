"""`show` on a checkpoint's values. The safetensors library writes them, and NumPy judges them."""

import json
import os
import re

import ml_dtypes
import numpy as np
import pytest
import safetensors

from checkpoints import entry, file_bytes, save, show
from helpers import report_and_peak
from schema_checks import assert_valid, read_schema
from small_traces import assert_refused, nanhunt

FLOAT8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
NARROW = {
    "F16": "float16",
    "BF16": "bfloat16",
    **{"F8_" + re.sub("fnu?$", "", kind).upper(): f"float8_{kind}" for kind in FLOAT8},
}
WIDE = {"F32": "float32", "F64": "float64", "C64": "complex64"}
INTEGERS = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
WHOLE_BYTES = [*NARROW.values(), *WIDE.values(), *INTEGERS.values()]
FLOAT6 = {"F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@np.errstate(all="ignore")
def expected_of(array):
    values = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    finite, nan = np.isfinite(values), np.isnan(values)
    infinities = np.where(np.isinf(values.real), values.real, values.imag)[~finite & ~nan]
    sizes = np.maximum(abs(values.real), abs(values.imag))[finite]
    is_integer = array.dtype.name in INTEGERS.values()
    return {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "nan": nan.sum(),
        "posinf": (infinities > 0).sum(),
        "neginf": (infinities < 0).sum(),
        "first_bad": None if finite.all() else np.argwhere(~finite)[0].tolist(),
        "float16_overflows": 0 if is_integer else np.isinf(sizes.astype(np.float16)).sum(),
        "max_abs": sizes.max() if sizes.size else None,
    }


def assert_agrees(path, arrays, *options):
    report = show(path, *options)
    expected = {name: expected_of(array) for name, array in arrays.items()}
    assert report["by_name"] == {
        name: {"name": name, "file": path.name, **fields} for name, fields in expected.items()
    }
    bad = sum(fields["first_bad"] is not None for fields in expected.values())
    assert (report["nonfinite_tensor_count"], report["verdict"] == "found") == (bad, bad > 0)
    assert report["elements"] == sum(array.size for array in arrays.values())
    return report


def test_these_are_all_the_types_that_the_library_knows():
    with pytest.raises(safetensors.SafetensorError, match="expected one of") as refusal:
        safetensors.deserialize(file_bytes({"a": entry("?")}))
    known = set(re.findall(r"`(\w+)`", str(refusal.value)))
    assert known == {*NARROW, *WIDE, *INTEGERS, *FLOAT6, "F4"}
    names = read_schema("report")["$defs"]["checkpoint_tensor"]["properties"]["dtype"]["examples"]
    assert set(names) == {*WHOLE_BYTES, *FLOAT6.values(), "float4_e2m1fn"}


@pytest.mark.parametrize("dtype", WHOLE_BYTES)
def test_random_bits_scalars_and_empty_tensors(dtype, path):
    bits = np.random.default_rng(0).bytes(3 * 100_003 * np.dtype(dtype).itemsize)
    many = np.frombuffer(bits, dtype).reshape(3, -1)
    if dtype == "bool":
        many = many.view(np.uint8) > 127
    arrays = {"many": many, "scalar": np.ones((), dtype), "empty": np.ones((4, 0), dtype)}
    assert_agrees(save(path, arrays, {"format": "pt"}), arrays)


@pytest.mark.parametrize("dtype", NARROW.values())
def test_every_pattern_of_a_narrow_float(dtype, path):
    size = np.dtype(dtype).itemsize
    patterns = np.arange(256**size, dtype=f"u{size}").view(dtype).reshape(256, -1)
    arrays = {str(number): row for number, row in enumerate(patterns)}
    assert assert_agrees(save(path, arrays), arrays)["verdict"] == "found"


def test_every_byte_of_float4(path):
    packed = {str(byte): ("float4_e2m1fn_x2", np.uint8([byte])) for byte in range(256)}
    arrays = {str(byte): np.uint8([byte & 15, byte >> 4]) for byte in range(256)}
    packed["long"] = ("float4_e2m1fn_x2", np.uint8([0x11] * 300_000 + [0xF0]))
    arrays["long"] = np.uint8([1] * 600_000 + [0, 15])
    arrays = {name: codes.view(ml_dtypes.float4_e2m1fn) for name, codes in arrays.items()}
    assert assert_agrees(save(path, packed), arrays)["verdict"] == "clean"


@pytest.mark.parametrize(("code", "dtype"), FLOAT6.items())
def test_float6_is_finite_by_its_type(code, dtype, path):
    assert np.isfinite(np.arange(64, dtype=np.uint8).view(dtype).astype(np.float16)).all()
    # The library reads this type, but its Python side cannot write it.
    path.write_bytes(file_bytes({"a": entry(code, [2, 4], [0, 6])}, b"\xff" * 6))
    assert safetensors.deserialize(path.read_bytes())[0][1]["shape"] == [2, 4]
    report = show(path)
    (tensor,) = report["tensors"]
    assert (report["verdict"], tensor["dtype"], tensor["max_abs"]) == ("clean", dtype, None)


def test_an_unknown_type_is_never_clean(path):
    path.write_bytes(file_bytes({"a": entry(), "b": entry("F8_E3M4", [0], [8, 8])}))
    assert_refused(nanhunt("show", path), '"b"', 'unknown element type "F8_E3M4"')


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_overflow_starts_where_float16_rounds_to_inf(dtype, path):
    first = np.array([65520], dtype)
    below = (first.view(f"u{first.itemsize}") - 1).view(dtype)
    arrays = {"first": first, "negative": -first, "below": below}
    report = assert_agrees(save(path, arrays), arrays)
    assert [report["by_name"][name]["float16_overflows"] for name in arrays] == [1, 1, 0]
    assert (report["verdict"], report["float16_overflow_tensor_count"]) == ("clean", 2)


def test_either_part_of_a_complex_number_counts(path):
    parts = [1, 7e4, np.nan, np.inf, -np.inf]
    arrays = {f"{a} {b}": np.complex64([complex(a, b)]) for a in parts for b in parts}
    assert_agrees(save(path, arrays), arrays)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_bad_element_is_found_wherever_it_lies(threads, path):
    arrays = {}
    for position in [0, 65_535, 65_536, 131_072, 209_999]:
        arrays[str(position)] = array = np.ones((7, 30_000), np.float32)
        array.flat[[position, -1]] = -np.inf
    assert_agrees(save(path, arrays), arrays, "--threads", threads)


def test_data_need_not_be_aligned(path):
    data = np.float64([1e300, np.inf])
    for padding in range(8):
        header = json.dumps({"a": entry("F64", [2], [0, 16])}) + " " * padding
        path.write_bytes(file_bytes(header.encode(), data.tobytes()))
        assert_agrees(path, {"a": data})


def test_a_file_without_tensors(path):
    assert assert_agrees(save(path, {}), {})["message"].startswith("no NaN or Inf in 0 tensors")


def test_memory_does_not_grow_with_a_tensor(path):
    size = 2**29
    path.write_bytes(file_bytes({"a": entry("F32", [size // 4], [0, size])}, b""))
    with path.open("r+b") as file:
        file.seek(size - 4, os.SEEK_END)
        file.write(np.float32(np.nan).tobytes())
    report, peak = report_and_peak("show", path, "--threads", 2)
    assert_valid(report, "report")
    assert report["tensors"][0]["first_bad"] == [size // 4 - 1]
    assert peak < size / 8


def test_the_text(path):
    arrays = {
        "head.weight": np.float32([[1, 2], [np.nan, -np.inf]]),
        "norm.var": np.float32([65510, 1e5, 3]),
        "scale": np.array(0.5, "bfloat16"),
        "steps": np.array(10**6),
    }
    done = nanhunt("show", save(path, arrays).name, cwd=path.parent)
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "model.safetensors: 4 tensors (1 bfloat16, 2 float32 and 1 int64), 9 elements, "
        f"{path.stat().st_size} B in 1 file",
        "",
        "NaN or Inf",
        "  1 NaN, 1 -Inf of 4, first at [1, 0]  head.weight  float32[2, 2]",
        "",
        "would overflow in float16",
        "  1 of 3, up to 100000  norm.var  float32[3]",
        "",
        "largest finite magnitudes",
        "  100000  norm.var  float32[3]",
        "  2       head.weight  float32[2, 2]",
        "  0.5     scale  bfloat16[]",
        "",
        "NaN or Inf in 1 of 4 tensors; 1 would overflow in float16",
    ]


def test_names_stay_text(path):
    name = "a\0\x1b[2J\n::error::b\u202e##[group]</script>\x9b" + "é" * 300
    save(path, {name: np.float32([np.nan, 1e6])})
    assert list(show(path)["by_name"]) == [name]
    outputs = [nanhunt("show", path, "--format", kind).stdout for kind in ("text", "json")]
    path.write_bytes(file_bytes({name: entry(shape=[3])}))
    refusal = nanhunt("show", path)
    assert_refused(refusal, "needs 12 bytes")
    for output in [*outputs, refusal.stderr]:
        assert "error::b" in output
        assert not re.search(r"[\0\x1b\u202e\x9b]|^\s*::|##\[", output, re.MULTILINE)
