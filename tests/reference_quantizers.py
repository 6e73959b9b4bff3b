"""FastDeploy's quantizers in plain NumPy. Each takes a weight [N, K] and returns (codes, scales)."""

import ml_dtypes
import numpy as np

FP8 = ml_dtypes.float8_e4m3fn


def wint8(weight):
    return _weight_only(weight, 8)


def wint4(weight):
    return _weight_only(weight, 4)


def _weight_only(weight, bits):
    channels, inputs = weight.shape
    values = weight.astype(np.float32)
    largest = np.abs(values).max(axis=1, keepdims=True)
    bound = np.float32(2 ** (bits - 1) - 1)
    scaled = (values / _nonzero(largest) * bound).astype(np.float64)  # widened so that adding 0.5 is exact
    codes = np.trunc(scaled + np.copysign(0.5, scaled)) + 2 ** (bits - 1)

    n, k = np.ogrid[:channels, :inputs]
    if bits == 8:
        sharing, place = 2, 16 * (k % 64 // 16) + 2 * (k % 8) + k % 16 // 8
    else:
        sharing, place = 4, 32 * (k % 64 // 32) + 8 * (k % 8 // 2) + 4 * (k % 2) + k % 32 // 8
    flat = np.empty(weight.size, np.uint8)
    flat[n // sharing * sharing * inputs + k // 64 * 64 * sharing + n % sharing * 64 + place] = codes
    if bits == 4:
        flat = flat[::2] | flat[1::2] << 4
    return flat.view(np.int8).reshape(-1, inputs), (largest[:, 0] / bound).astype(weight.dtype)


def machete(weight, bits, group):
    """Codes int32 [N, K * bits / 32] and scales [N, K / group]."""

    def rounded(values):
        return values.astype(weight.dtype).astype(np.float32)

    offset = 2 ** (bits - 1)
    groups = weight.astype(np.float32).reshape(len(weight), -1, group)
    above = rounded(groups.max(axis=2, keepdims=True) / np.float32(offset - 1))
    below = rounded(groups.min(axis=2, keepdims=True) / np.float32(-offset))
    scales = np.maximum(np.abs(above), np.abs(below))
    codes = np.rint(rounded(groups / _nonzero(scales))).clip(-offset, offset - 1) + offset
    fields = codes.astype(np.uint32).reshape(len(weight), -1, 32 // bits) << np.arange(0, 32, bits, dtype=np.uint32)
    return np.bitwise_or.reduce(fields, axis=2).view(np.int32), scales[..., 0].astype(weight.dtype)


def block_wise(weight):
    channels, inputs = weight.shape
    padded = np.pad(weight.astype(np.float32), [(0, -channels % 128), (0, -inputs % 128)])
    blocks = padded.reshape(len(padded) // 128, 128, -1, 128)
    largest = np.abs(blocks).max(axis=(1, 3), keepdims=True)
    with np.errstate(divide="ignore", over="ignore"):
        multiplier = np.minimum(np.float32(448) / largest, np.finfo(np.float32).max)
    multiplier[largest == 0] = 1
    codes = (blocks * multiplier).astype(FP8).reshape(padded.shape)[:channels, :inputs]
    return np.ascontiguousarray(codes), np.float32(1) / multiplier[:, 0, :, 0]


def per_channel(weight):
    values = weight.astype(np.float32)
    scales = np.maximum(np.abs(values).max(axis=1, keepdims=True), np.float32(1e-4)) * np.float32(1 / 448)
    return (values / scales).clip(-448, 448).astype(FP8), scales


def _nonzero(divisor):
    return np.where(divisor == 0, np.float32(1), divisor)
