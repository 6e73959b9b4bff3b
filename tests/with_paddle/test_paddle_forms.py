"""Where other features meet Paddle: its tensors as a source or a destination, its files, and its quantizer."""

import json

import gguf
import gguf_models
import numpy as np
import paddle
import pytest
from checkpoints import BF16, LLAMA, assert_same, model, nbytes, read_back, write

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.kernels import integer
from fd_loader.tensor.lazy import pad

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def test_paddle_gets_blocks_as_bytes(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (6, 4 * 34), np.uint8)
    packed = fd.open_checkpoint(gguf_models.write(tmp_path / "one.gguf", "other", {"w": (data, Q8_0)}))["w"]
    tensors, expected = {"w": packed.narrow(1, 1, 3)}, data[:, 34:102]
    np.testing.assert_array_equal(fd.load(tensors)["w"].numpy(), expected)
    np.testing.assert_array_equal(dict(fd.stream(tensors))["w"].numpy(), expected)
    np.testing.assert_array_equal(fd.load({"w": pad(packed, 0, 8)})["w"], np.pad(data, [(0, 2), (0, 0)]))
    for target in (paddle.zeros([6, 68], "uint8"), np.zeros((6, 68), np.uint8), np.zeros((6, 2), packed.dtype)):
        fd.load_into({"w": target}, tensors)
        np.testing.assert_array_equal(np.asarray(target).view(np.uint8), expected)


def test_packed_experts_come_as_bytes(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (2, 6, 34), np.uint8)
    path = gguf_models.write(tmp_path / "m.gguf", "other", {"layers.0.mlp.experts.w": (data, Q8_0)})
    with fd.ExpertStore(path, data.nbytes) as store:
        np.testing.assert_array_equal(store.get(0, 1)["w"].numpy(), data[1])


def test_weights_by_name_takes_paddle_tensors():
    table = np.arange(96, dtype=np.float32).reshape(8, 12)
    weights = fd.Weights({"fc.weight": paddle.to_tensor(table).astype("bfloat16")}, fd.Placement(tp_size=2, tp_rank=1))
    np.testing.assert_array_equal(weights.row("fc")["weight"].numpy(), table.astype(BF16)[:, 6:], strict=True)


def test_the_load_command_gives_paddle_tensors_by_default(tmp_path, capsys):
    assert main(["load", str(write(tmp_path, model(LLAMA), LLAMA)), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["framework"], report["ranks"][0]["bytes"]) == ("paddle", nbytes(model(LLAMA)))


def test_pdparams_in_rank_folders(tmp_path, capsys):
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    for rank in range(2):
        state = {EMBEDDING: paddle.to_tensor(table + rank), HEAD: paddle.to_tensor(table.T + rank)}
        paddle.save(state, str(tmp_path / f"in/rank{rank}/model_state.pdparams"))
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--json", "--dtype", "bfloat16"]) == 0
    assert json.loads(capsys.readouterr().out)["dropped"] == {HEAD: EMBEDDING}
    assert_same(read_back(tmp_path / "out/rank1"), {EMBEDDING: (table + 1).astype(BF16)})


@pytest.mark.parametrize("bits", [8, 4])
def test_interleaving_is_paddles(bits):
    bound = 2 ** (bits - 1) - 1
    steps = np.random.default_rng(2).integers(-bound, bound + 1, (64, 192))
    steps[:, 0] = bound  # whole multiples of an exact scale, on which the CPU and GPU roundings agree
    weight = (steps / 64).astype(np.float16)
    expected = paddle.nn.quant.weight_quantize(paddle.to_tensor(weight.T.copy()), f"weight_only_int{bits}", arch=80)
    codes, scales = np.empty((8 * bits, 192), np.int8), np.empty(64, np.float16)
    assert getattr(integer, f"wint{bits}")(weight, codes, scales)
    np.testing.assert_array_equal(codes, expected[0].numpy())
    np.testing.assert_array_equal(scales, expected[1].numpy())
