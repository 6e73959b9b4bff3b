"""Tensors handed to Paddle and NumPy, and `load_into`."""

import gc

import numpy as np
import paddle
import pytest
from checkpoints import BF16, DTYPES, FP8, arrays, assert_same, framed, loaded, run_python, values, write

import fd_loader as fd
from fd_loader.loading import filling, paddle_tensors

WEIGHTS = arrays({"embed.weight": (10, 4), "linear.weight": (4, 6), "linear.bias": (6,)})


class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = paddle.nn.Embedding(10, 4)
        self.linear = paddle.nn.Linear(4, 6)
        self.tied = self.embed

    def forward(self, ids):
        return self.linear(self.tied(ids))


@pytest.fixture
def planned(tmp_path):
    return fd.plan(write(tmp_path, WEIGHTS))


@pytest.fixture(params=["in place", "copied"])
def route(request, monkeypatch):
    """Runs a test again by the route of tensors that are not in host memory, in several slabs."""
    if request.param == "copied":
        monkeypatch.setattr(paddle_tensors, "host_memory", lambda tensor: None)
        monkeypatch.setattr(filling, "_SLAB", 64)


@pytest.mark.parametrize(("code", "name"), DTYPES.items())
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 8)])
def test_every_dtype(tmp_path, code, name, shape):
    array = values(name, *shape, dtype=name)
    header = {"w": {"dtype": code, "shape": shape, "data_offsets": [0, array.nbytes]}}
    (tmp_path / "model.safetensors").write_bytes(framed(header, array.tobytes()))
    planned = fd.plan(tmp_path)
    assert_same(loaded(planned), {"w": array})
    name = "uint8" if code == "F8_E8M0" else name
    if not hasattr(paddle, name):
        with pytest.raises(fd.LoaderError, match=f"w is of type {name}, which Paddle does not have"):
            fd.stream(planned)
        return
    for tensors in (fd.load(planned), dict(fd.stream(planned))):
        assert (tensors["w"].dtype, tuple(tensors["w"].shape)) == (getattr(paddle, name), shape)
        assert tensors["w"].numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, BF16, FP8])
def test_paddle_tensors_keep_their_memory(tmp_path, dtype):
    tensors = arrays({f"w{n}": (1 << 17,) for n in range(12)}, dtype)
    planned = fd.plan(write(tmp_path, tensors))
    kept = {name: tensor[1:].detach() for name, tensor in fd.stream(planned, memory_limit=1)}
    gc.collect()
    for name, array in tensors.items():
        np.testing.assert_array_equal(kept[name].astype("float32").numpy(), array[1:].astype(np.float32))


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_what_paddle_saves(tmp_path, protocol):
    state = {name: paddle.to_tensor(array).astype("bfloat16") for name, array in WEIGHTS.items()}
    paddle.save(state, str(tmp_path / "bf16.pdparams"), protocol)
    assert_same(loaded(fd.plan(tmp_path / "bf16.pdparams")), {n: a.astype(BF16) for n, a in WEIGHTS.items()})
    state = Network().state_dict()
    paddle.save(state, str(tmp_path / "layer.pdparams"), protocol)
    assert_same(loaded(fd.plan(tmp_path / "layer.pdparams")), {name: value.numpy() for name, value in state.items()})


@pytest.mark.parametrize("lazy", [False, True], ids=["allocated", "LazyGuard"])
def test_load_into_a_layer(planned, route, lazy):
    if lazy:
        with paddle.LazyGuard():
            network = Network()
    else:
        network = Network()
    fd.load_into(network, planned)
    expected = WEIGHTS["embed.weight"][[3, 7]] @ WEIGHTS["linear.weight"] + WEIGHTS["linear.bias"]
    np.testing.assert_allclose(network(paddle.to_tensor([3, 7])).numpy(), expected, rtol=1e-6)
    assert not network.linear.weight.stop_gradient


@pytest.mark.parametrize(("dtype", "name"), [(np.float32, "float32"), (BF16, "bfloat16"), (FP8, "float8_e4m3fn")])
@pytest.mark.parametrize("shape", [(), (0, 3), (30, 7)])
def test_load_into_keeps_a_tensors_storage(route, dtype, name, shape):
    array = values("w", *shape, dtype=dtype)
    target = paddle.zeros(shape).astype(name)
    alias = target.detach()
    fd.load_into({"w": target}, {"w": array})
    assert alias.numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize("zeros", [np.zeros, paddle.zeros])
@pytest.mark.parametrize("window", [np.s_[2:6], np.s_[:, 1:5], np.s_[::2, ::3]], ids=["rows", "columns", "steps"])
def test_load_into_a_window(route, zeros, window):
    whole, expected = zeros([8, 9], "float32"), np.zeros([8, 9], "float32")
    expected[window] = values("w", *expected[window].shape)
    fd.load_into({"w": whole[window]}, {"w": expected[window]})
    np.testing.assert_array_equal(np.asarray(whole), expected)


def test_both_names_of_a_tied_parameter_must_fit(planned):
    fd.load_into(Network(), planned | {"tied.weight": planned["embed.weight"]})
    with pytest.raises(fd.LoaderError, match="1 mismatched: tied.weight"):
        fd.load_into(Network(), planned | {"tied.weight": values("other", 3, 3)})


def test_bad_targets_and_devices(planned):
    with pytest.raises(fd.LoaderError, match="not list"):
        fd.load_into([], planned)
    with pytest.raises(fd.LoaderError, match="no device 'abacus'"):
        fd.load(planned, device="abacus")
    with pytest.raises(fd.LoaderError, match="NumPy arrays cannot be on device"):
        fd.load(planned, framework="numpy", device="gpu:0")


def test_static_mode_is_refused():
    script = """
import numpy as np, paddle, pytest, fd_loader as fd
weights = {"weight": np.ones((2, 2), "f4"), "bias": np.ones(2, "f4")}
begun = fd.stream(weights)
with paddle.LazyGuard():
    layer = paddle.nn.Linear(2, 2)
paddle.enable_static()
for call in (lambda: fd.load(weights), lambda: next(begun), lambda: fd.load_into(layer, weights)):
    with pytest.raises(fd.LoaderError, match="static mode"):
        call()
assert fd.load(weights, framework="numpy")["bias"].tolist() == [1, 1]
"""
    run_python("-c", script)
