from functools import partial

import ml_dtypes
import numpy as np
import pytest
import reference_quantizers as reference

from fd_loader.kernels import fp8, integer

METHODS = {
    "wint8": (integer.wint8, reference.wint8),
    "wint4": (integer.wint4, reference.wint4),
    **{
        f"machete{bits}/{group}": (integer.machete, partial(reference.machete, bits=bits, group=group))
        for bits in (4, 8)
        for group in (64, 128)
    },
    "block_wise": (fp8.block_wise, reference.block_wise),
    "per_channel": (fp8.per_channel, reference.per_channel),
}

each_method = pytest.mark.parametrize("method", METHODS)
each_dtype = pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])


def gaussian(shape, dtype):
    return np.random.default_rng(0).normal(0, 0.02, shape).astype(dtype)


def magnitudes(dtype):
    """Every finite value from zero up."""
    return np.arange(np.array(np.inf, dtype).view(np.uint16), dtype=np.uint16).view(dtype)


def quantize(method, weight):
    """The kernel's codes and scales, once they are seen to equal the reference's and to stay within their arrays."""
    quantizer, answer = METHODS[method]
    expected = answer(weight)
    buffers = [np.full(array.nbytes + 256, 0xA5, np.uint8) for array in expected]
    outputs = [
        buffer[128:-128].view(like.dtype).reshape(like.shape) for buffer, like in zip(buffers, expected, strict=True)
    ]
    assert quantizer(weight, *outputs) is True
    for buffer, array in zip(buffers, expected, strict=True):
        np.testing.assert_array_equal(buffer, np.pad(array.ravel().view(np.uint8), 128, constant_values=0xA5))
    return outputs


@each_method
@each_dtype
def test_gaussian_weights(method, dtype):
    weight = gaussian((260, 640), dtype)
    weight.flags.writeable = False
    quantize(method, weight)


@each_method
@each_dtype
@pytest.mark.parametrize("signs", [[1], [-1], [1, -1]], ids=["positive", "negative", "mixed"])
def test_every_magnitude_as_a_channels_largest(method, dtype, signs):
    rng = np.random.default_rng(1)
    largest = magnitudes(dtype).astype(np.float32)[:, None]
    fractions = rng.random((len(largest), 128), np.float32)
    fractions[:, [5, 70]] = 1
    quantize(method, (largest * fractions * rng.choice(np.float32(signs), fractions.shape)).astype(dtype))


@pytest.mark.parametrize("method", ["wint8", "wint4", "machete4/64", "machete8/64"])
@each_dtype
@pytest.mark.parametrize("inputs", [64, 192])
def test_an_odd_number_of_tiles(method, dtype, inputs):
    quantize(method, gaussian((8, inputs), dtype))


@pytest.mark.parametrize("method", ["block_wise", "per_channel"])
@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (3, 63), (127, 65), (129, 127), (130, 129), (257, 321)])
def test_fp8_takes_any_shape(method, dtype, shape):
    quantize(method, gaussian(shape, dtype))


@each_dtype
@pytest.mark.parametrize("method", ["block_wise", "per_channel"])
def test_fp8_cast_of_every_value_in_range(method, dtype):
    values = magnitudes(dtype)
    values = values[values.astype(np.float32) <= 448]
    weight = np.resize(np.concatenate([values, -values]), (512, 128))
    weight = np.insert(weight, [0, 127], 448, axis=1)  # a scale of 1 in every block and channel
    codes, scales = quantize(method, weight)
    assert (scales == 1).all()
    assert codes.tobytes() == weight.astype(np.float32).astype(reference.FP8).tobytes()


@each_dtype
def test_wint_ties_round_away_from_zero(dtype):
    weight = np.zeros((4, 64), dtype)
    weight[:, 0] = 254
    weight[0, 1:5] = [1, -1, 5, -5]
    codes, _ = quantize("wint8", weight)
    assert list(codes.view(np.uint8)[0, 2:10:2].astype(int) - 128) == [1, -1, 3, -3]


@each_dtype
def test_machete_ties_round_to_even(dtype):
    weight = np.zeros((1, 64), dtype)
    weight[0, :8] = [-8, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 6.5]
    codes, _ = quantize("machete4/64", weight)
    assert [(int(codes[0, 0]) >> shift & 15) - 8 for shift in range(0, 32, 4)] == [-8, 0, 2, 2, 0, -2, -2, 6]


@each_dtype
@pytest.mark.parametrize("bound", [7, 127])
def test_machete_scales_do_not_depend_on_how_paddle_divides(dtype, bound):
    values = magnitudes(dtype).astype(np.float32)
    divided, multiplied = values / np.float32(bound), values * np.float32(1 / bound)
    assert divided.astype(dtype).tobytes() == multiplied.astype(dtype).tobytes()


@each_method
@each_dtype
def test_zeros_give_codes_that_mean_zero(method, dtype):
    codes, _ = quantize(method, np.zeros((4, 128), dtype))
    zero = 0 if codes.dtype == reference.FP8 else 0x88 if "4" in method.split("/")[0] else 0x80
    assert (codes.view(np.uint8) == zero).all()


@each_method
@each_dtype
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, -np.nan])
def test_a_weight_that_is_not_finite_is_reported(method, dtype, bad):
    quantizer, answer = METHODS[method]
    weight = gaussian((132, 256), dtype)
    outputs = answer(weight)
    for position in (0, 0), (64, 100), (131, 255):
        spoiled = weight.copy()
        spoiled[position] = bad
        assert quantizer(spoiled, *outputs) is False


def test_machete_refuses_other_group_sizes():
    weight = gaussian((4, 256), np.float16)
    with pytest.raises(ValueError, match="64 or 128"):
        integer.machete(weight, *reference.machete(weight, bits=4, group=32))
