"""The pickles of older Paddle releases."""

import pickle

import numpy as np
import pytest
from checkpoints import assert_same, loaded, streamed, values

import fd_loader as fd


def test_arrays_that_protocol_2_stores_as_text(tmp_path):
    large, path = values("large", 3000, 1000), tmp_path / "model.pdparams"
    # Pickle stores a text of one character once, whether it is a name, a byte order or an array's only byte.
    tensors = {"large": large, "fortran": large[:9, :7].copy().T, "b": np.frombuffer(b"|", "u1"), "empty": np.ones(0)}
    path.write_bytes(pickle.dumps(tensors | {"zeros": np.zeros(1 << 15)}, protocol=2))
    checkpoint = fd.open_checkpoint(path)
    found, bytes_read = streamed(checkpoint)
    assert_same(found, tensors | {"zeros": np.zeros(1 << 15)})
    assert bytes_read <= path.stat().st_size
    np.testing.assert_array_equal(checkpoint["large"].narrow(1, 5, 9).numpy(), large[:, 5:9])
    path.write_bytes(path.read_bytes().replace(b"\xc2\x80", b"ab", 1))
    with pytest.raises(fd.LoaderError, match="model.pdparams holds a damaged array"):
        loaded(fd.open_checkpoint(path))


def test_arrays_that_paddle_sliced_are_refused(tmp_path):
    slices = {"w": {"OriginShape": (2, 2), "slices": ["w@@.0"]}}
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps({"w@@.0": np.ones(4), "UnpackBigParamInfor@@": slices}, 2))
    with pytest.raises(fd.LoaderError, match="stored in slices; save it again with protocol 4"):
        fd.open_checkpoint(tmp_path)
