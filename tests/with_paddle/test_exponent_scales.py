"""E8M0, the type of MXFP4's and MXFP8's scales, which Paddle does not have."""

import ml_dtypes
import numpy as np
import paddle

import fd_loader as fd
from fd_loader.tensor.lazy import concat, from_array


def test_paddle_gets_exponents_as_bytes():
    exponents = np.arange(100, 124, dtype=np.uint8).reshape(4, 6)
    scale = from_array(exponents.view(ml_dtypes.float8_e8m0fnu))
    tensors = {"s": concat([scale.narrow(1, 4), scale.narrow(1, 0, 1)], 1).transpose()}
    expected = exponents[:, [4, 5, 0]].T
    for loaded in (fd.load(tensors), dict(fd.stream(tensors))):
        np.testing.assert_array_equal(loaded["s"].numpy(), expected, strict=True)
    for target in (paddle.zeros([3, 4], "uint8"), np.zeros((3, 4), np.uint8), np.ones((3, 4), scale.dtype)):
        fd.load_into({"s": target}, tensors)
        np.testing.assert_array_equal(np.asarray(target).view(np.uint8), expected)
    assert fd.load(tensors, framework="numpy")["s"].dtype == scale.dtype
