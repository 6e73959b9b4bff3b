import itertools
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fd_loader.host.memory import Allocator
from fd_loader.kernels.matrix_copies import convert, transpose

FLOATS = [ml_dtypes.bfloat16, np.float16, np.float32]
SIZES = [0, 1, 15, 16, 31, 32, 33, 64, 65, 130, 300]


def noise(rng, shape, dtype):
    return rng.integers(0, 256, (shape[0], shape[1] * np.dtype(dtype).itemsize), np.uint8).view(dtype)


def window(rng, rows, columns, dtype):
    """A larger array of random bits, and the index of a window at a random offset inside it."""
    top, left, right = rng.integers(1, 40, 3)
    whole = noise(rng, (top + rows + 1, left + columns + right), dtype)
    return whole, np.s_[top : top + rows, left : left + columns]


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(np.float32).astype(dtype)


def run(script, **environment):
    tests = Path(__file__).parent
    environment["PYTHONPATH"] = os.pathsep.join([str(tests), str(tests.parent)])
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | environment)


def assert_same_floats(actual, expected):
    nan = np.isnan(cast(expected, np.float32))
    np.testing.assert_array_equal(np.isnan(cast(actual, np.float32)), nan)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~nan], expected.view(bits)[~nan])


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn, *FLOATS, np.int64])
def test_transpose_fills_its_window_and_nothing_else(dtype):
    rng = np.random.default_rng(0)
    for rows, columns in itertools.product(SIZES, SIZES):
        source, inside = window(rng, rows, columns, dtype)
        source.flags.writeable = False
        out, target = window(rng, columns, rows, dtype)
        expected = out.copy()
        expected[target] = source[inside].T
        transpose(source[inside], out[target])
        assert out.tobytes() == expected.tobytes(), (rows, columns)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_transpose_at_every_alignment_of_a_power_of_two_stride(dtype):
    source = noise(np.random.default_rng(1), (700, 200), dtype)
    for offset in range(64):
        out = np.zeros((200, 1024), dtype)
        transpose(source, out[:, offset : offset + 700])
        np.testing.assert_array_equal(out, np.pad(source.T, [(0, 0), (offset, 324 - offset)]))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("shift", [0, 1, 15])
def test_a_large_transpose_into_whole_cache_lines(dtype, shift):
    source = noise(np.random.default_rng(2), (1088, 1024), dtype)[:, shift : shift + 1001]
    out = Allocator().pages(1001 * 1216 * source.itemsize).view(dtype).reshape(1001, 1216)
    transpose(source, out[:, 64:1152])
    np.testing.assert_array_equal(out, np.pad(source.T, [(0, 0), (64, 64)]))


def test_row_strides_may_be_negative_or_zero():
    values = np.arange(70 * 90, dtype=np.float32).reshape(70, 90)
    for source in values[::-1], np.broadcast_to(values[3], values.shape):
        transposed, converted = np.empty((90, 70), np.float32), np.empty((70, 90), np.float16)
        transpose(source, transposed[::-1])
        convert(source, converted)
        np.testing.assert_array_equal(transposed[::-1], source.T)
        np.testing.assert_array_equal(converted, source.astype(np.float16))


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(FLOATS, 2)))
def test_convert_rounds_as_numpy_does(old, new):
    bits = np.arange(1 << 16, dtype=np.uint16)[None]
    if old is np.float32:  # every upper half, with lower halves at and around the ties of both 16-bit formats
        lower = (np.arange(0, 1 << 16, 1 << 12)[:, None] + [-1, 0, 1]).reshape(-1, 1) & 0xFFFF
        bits = bits.astype(np.uint32) << 16 | lower.astype(np.uint32)
    out = np.empty(bits.shape, new)
    convert(bits.view(old), out)
    assert_same_floats(out, cast(bits.view(old), new))


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(FLOATS, 2)))
def test_convert_fills_its_window_and_nothing_else(old, new):
    rng = np.random.default_rng(2)
    for rows, columns in itertools.product([0, 1, 5], SIZES):
        source, inside = window(rng, rows, columns, old)
        out, target = window(rng, rows, columns, new)
        expected = out.copy()
        expected[target] = cast(source[inside], new)
        convert(source[inside], out[target])
        assert_same_floats(out, expected)


@pytest.mark.parametrize("operation", [transpose, convert])
def test_unsuitable_outputs_are_refused(operation):
    source = np.zeros((64, 64), np.float32)
    with pytest.raises(ValueError, match=r"\(64, 32\)"):
        operation(source, np.empty((64, 32), np.float32))
    with pytest.raises(ValueError, match="contiguous"):
        operation(source, np.empty((64, 128), np.float32)[:, ::2])
    with pytest.raises(ValueError, match="read-only"):
        operation(source, np.broadcast_to(source, source.shape))


def test_convert_refuses_integers():
    with pytest.raises(TypeError, match="int16"):
        convert(np.zeros((1, 1), np.int16), np.zeros((1, 1), np.float16))


def test_convert_on_a_cpu_without_float16_instructions(tmp_path):
    script = """
import numpy as np, test_kernels
test_kernels.test_convert_rounds_as_numpy_does(np.float16, np.float32)
test_kernels.test_convert_rounds_as_numpy_does(np.float32, np.float16)
"""
    run(script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))


def test_kernels_run_without_a_cache_folder():
    script = """
import numba.core.caching, numpy as np
numba.core.caching.CacheImpl._locator_classes = []
from fd_loader.host.memory import Allocator
from fd_loader.kernels.matrix_copies import convert
out = np.zeros((1, 3), np.float16)
convert(np.ones((1, 3), np.float32), out)
assert out.all()
"""
    run(script)


def test_kernels_that_are_on_disk_load_without_numbas_compiler(tmp_path):
    script = """
import sys, zlib, numpy as np
from fd_loader.quantize.methods import quantized
from fd_loader.tensor.lazy import from_array
matrix = from_array(np.arange(128 * 128, dtype="f2").reshape(128, 128) % 97)
parts = [quantized("", matrix, method) for method in ("wint8", "block_wise_fp8")]
made = zlib.crc32(b"".join(t.numpy().tobytes() for each in parts for t in each.values()))
print("numba.np.linalg" in sys.modules, made)
"""
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split() for _ in "12")
    assert (first[0], second) == ("True", ["False", first[1]])
