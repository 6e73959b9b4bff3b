"""A cast that makes a finite value infinite is refused by the tensor's name, and every other cast is NumPy's."""

import gguf
import gguf_models
import numpy as np
import pytest
from checkpoints import BF16, FP8, LLAMA, QWEN_MOE, assert_same, loaded, model, streamed, write

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.kernels.matrix_copies import convert
from fd_loader.tensor.lazy import compute, from_array

F16, F32, F64 = map(np.dtype, ("f2", "f4", "f8"))
TOO_LARGE = [(F32, F16, 65520), (BF16, F16, -65536), (F32, BF16, 3.4e38), (F64, F32, 1e39), (F64, BF16, 1e39)]


@pytest.mark.parametrize(("stored", "dtype", "value"), [*TOO_LARGE, (F32, FP8, 500), (np.dtype("i4"), F16, 70000)])
@pytest.mark.parametrize("shape", [(3, 5), (300, 301)], ids=["NumPy", "kernel"])
@pytest.mark.parametrize("turned", [False, True])
def test_each_narrowing_cast(tmp_path, stored, dtype, value, shape, turned):
    fine = np.ones(shape, stored)
    if stored.kind != "i":
        fine[0, :3] = np.inf, -np.inf, np.nan
    large = fine.copy()
    large[-1, -1] = value
    checkpoint = fd.open_checkpoint(write(tmp_path, {"fine": fine, "large": large}))
    cast = {name: (t.transpose() if turned else t).astype(dtype) for name, t in checkpoint.items()}
    np.testing.assert_array_equal(
        cast["fine"].numpy().astype(F32), (fine.T if turned else fine).astype(dtype).astype(F32)
    )
    with pytest.raises(fd.LoaderError, match=f"^large: the value .* overflows {dtype}"):
        loaded(cast)
    with pytest.raises(fd.LoaderError, match="^large: .* overflows"):
        cast["large"].numpy()


@pytest.mark.parametrize(("dtype", "edge"), [(F16, 65520), (BF16, 2.0**128 - 2.0**119), (F32, np.inf)])
def test_the_kernel_draws_the_line_where_numpy_does(dtype, edge):
    for bits in range(-3, 4):
        for column in (0, 31, 39):
            row = np.zeros((1, 40), F32)
            row[0, column] = -(np.array([edge], F32).view("i4") + bits).view(F32)[0]
            with np.errstate(all="ignore"):
                overflows = (np.isfinite(row) & np.isinf(row.astype(dtype))).any()
            assert convert(row, np.empty(row.shape, dtype)) != overflows


def test_every_way_of_loading_names_the_tensor(tmp_path, capsys):
    config, name = QWEN_MOE, "model.layers.1.mlp.experts.3.up_proj.weight"
    tensors = model(config)
    tensors[name][5, 5] = 1e5
    planned = fd.plan(folder := write(tmp_path / "in", tensors, config), dtype="float16")
    targets = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in planned.items()}
    with fd.ExpertStore(folder, 1 << 20, dtype="float16", framework="numpy") as store:
        for call in (
            lambda: loaded(planned),
            lambda: streamed(planned),
            lambda: fd.load_into(targets, planned),
            lambda: fd.save(planned, tmp_path / "out"),
            lambda: fd.Weights(folder, dtype="float16").tensor(name).numpy(),
        ):
            with pytest.raises(fd.LoaderError, match=f"{name}.*overflows float16"):
                call()
        with pytest.raises(fd.LoaderError, match="expert 3 of layer 1: up_proj.weight: .*overflows float16"):
            store.get(1, 3)
    with pytest.raises(fd.LoaderError, match="layers.1.mlp.experts.up_gate_proj_weight: .*overflows float16"):
        fd.cached(folder, quantization=None, dtype="float16")
    assert main(["convert", str(folder), str(tmp_path / "out"), "--dtype", "float16"]) == 1
    assert name in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("value", "stored"), [(128, "i8"), (-129, "i2"), (200, "u1"), (1e3, BF16), (np.nan, F32)])
def test_integers_do_not_wrap_around(value, stored):
    assert from_array(np.array([0, 127], stored)).astype("i1").numpy().tolist() == [0, 127]
    with pytest.raises(fd.LoaderError, match="^w: .*overflows int8"):
        loaded({"w": from_array(np.array([0, value], stored)).astype("i1")})


def test_columns_of_one_matrix_are_told_apart():
    matrix = np.ones((4, 6), F32)
    matrix[2, 4] = 1e5
    cast = from_array(matrix).astype(F16)
    with pytest.raises(fd.LoaderError, match="^right: "):
        loaded({"left": cast.narrow(1, 0, 3), "right": cast.narrow(1, 3, 6)})


def test_another_ranks_value_is_no_fault(tmp_path):
    tensors = model(LLAMA)
    tensors["lm_head.weight"][-1, 0] = 1e5
    planned = fd.plan(write(tmp_path, tensors, LLAMA), fd.Placement(tp_size=2), dtype="float16")
    assert_same(loaded({"w": planned["lm_head.weight"]}), {"w": tensors["lm_head.weight"][:50].astype(F16)})


def test_within_a_computation():
    def scale(filler, out):
        out[...] = np.full(2, 1e5, F32)

    with pytest.raises(fd.LoaderError, match="^w: .*overflows"):
        loaded({"w": compute(scale, [], [((2,), F16)])[0]})


def test_dequantized_values(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    packed = {"w": (gguf.quantize(np.full((2, 32), 1e5, F32), kind), kind)}
    checkpoint = fd.open_checkpoint(gguf_models.write(tmp_path / "m.gguf", "other", packed, lambda writer: None))
    with pytest.raises(fd.LoaderError, match="^w: .*overflows float16"):
        loaded(fd.dequantize(checkpoint, "float16"))
