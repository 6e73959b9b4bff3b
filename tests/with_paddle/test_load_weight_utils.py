import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from checkpoints import (
    assert_same,
    kv_scales,
    read_back,
    run_python,
    values,
    watch_reads,
    write,
    write_file,
    write_json,
)

from fd_loader import LoaderError
from fd_loader import load_weight_utils as utils

TENSORS = {f"ernie.layers.{n}.{name}": values(f"{n}{name}", 8, 12) for n in (10, 2, 1) for name in ("b", "a")}
NATURAL = [f"ernie.layers.{n}.{name}" for n in (1, 2, 10) for name in ("a", "b")]
NO_MAPPINGS = SimpleNamespace(_get_tensor_parallel_mappings=lambda config: {})


def config(folder, tp=1, rank=0, **parallel):
    return SimpleNamespace(
        model_config=SimpleNamespace(
            model=str(folder),
            pretrained_config=SimpleNamespace(),
            prefix_layer_name="layers",
            num_hidden_layers=2,
            kv_cache_quant_scale_path=str(folder / "kv_cache_scale.json"),
        ),
        parallel_config=SimpleNamespace(tensor_parallel_size=tp, tensor_parallel_rank=rank, **parallel),
        quant_config=None,
        load_config=SimpleNamespace(is_pre_sharded=False),
    )


def arrays(pairs):
    return {name: tensor.numpy() for name, tensor in pairs}


def test_every_iterator_gives_the_tensors_in_natural_order(tmp_path):
    folder = write(tmp_path / "m", TENSORS, shards=2)
    write_file(tmp_path / "state.pdparams", TENSORS)
    files, homes, safetensors, grouped = utils.get_all_weights_file(str(folder))
    assert (len(files), list(homes), safetensors, grouped) == (2, NATURAL, True, False)
    for pairs in (
        utils.get_weight_iterator(str(folder)),
        utils.safetensors_weights_iterator(files),
        utils.multi_thread_safetensors_weights_iterator(files, 3, disable_mmap=True),
        utils.safetensors_weights_iterator_ordered(homes),
        utils.pdparams_weight_iterator([str(tmp_path / "state.pdparams")]),
    ):
        got = arrays(pairs)
        assert list(got) == NATURAL
        assert_same(got, TENSORS)
    assert sorted(TENSORS, key=utils.natural_key) == NATURAL
    assert utils.layers_are_grouped(TENSORS) and not utils.layers_are_grouped([*TENSORS, "layers.10.c"])
    assert np.array_equal(utils.load_reordered_experts(str(folder), NATURAL[3]).numpy(), TENSORS[NATURAL[3]])


@pytest.mark.parametrize("index", [np.s_[:], np.s_[2:5], np.s_[..., 3:], np.s_[::-2, 1:9:3], np.s_[4:4], np.s_[3, 1:]])
def test_slices(tmp_path, index):
    name, piece = next(utils.fast_weights_iterator([str(write(tmp_path, TENSORS) / "model.safetensors")]))
    assert piece.get_shape() == [8, 12] and np.array_equal(piece[index], TENSORS[name][index])


def test_a_slice_of_no_dimensions_is_an_array(tmp_path):
    path = write_file(tmp_path / "model.safetensors", {"scale": np.float32(3)})
    whole = next(utils.fast_weights_iterator([str(path)]))[1][...]
    assert isinstance(whole, np.ndarray) and whole.tolist() == 3


def test_rank_folders(tmp_path):
    for rank in range(2):
        write(tmp_path / f"rank{rank}", {"w": values(f"w{rank}", 4)})
    (tmp_path / "rank_logs").mkdir()
    second = config(tmp_path, 2, 1)
    assert utils.get_model_path(second) == str(tmp_path / "rank1") and second.load_config.is_pre_sharded
    assert_same(arrays(utils.load_pre_sharded_checkpoint(str(tmp_path), 1).items()), {"w": values("w1", 4)})
    state = utils.load_composite_checkpoint(str(tmp_path), NO_MAPPINGS, second)
    assert_same(arrays(state.items()), {"w": values("w1", 4)})
    with pytest.raises(ValueError, match="tp2"):
        utils.get_model_path(config(tmp_path, 4))


def test_text_and_vision_experts_with_any_prefix_and_everyones_activation_scales(tmp_path):
    names = [f"model.layers.0.mlp.experts.{n}.w.{part}" for n in range(8) for part in ("code_zp", "activation_scale")]
    settings = config(write(tmp_path, {name: values(name, 2) for name in names}), use_ep=True)
    vars(settings.parallel_config).update(num_experts_start_offset=2, num_experts_per_rank=2)
    settings.model_config.moe_num_experts = [4, 4]
    state = utils.load_ep_checkpoint(NO_MAPPINGS, str(tmp_path), settings)
    assert set(state) == {name for name in names if name.endswith("scale") or name.split(".")[5] in "2367"}
    assert all(isinstance(tensor, paddle.Tensor) for tensor in state.values())


def test_mappings_become_byte_ranges_with_or_without_the_prefix(tmp_path, monkeypatch):
    def split(array, is_column=True):
        return np.split(array, 2, -1 if is_column else 0)[1]

    tensors = {f"ernie.layers.0.{name}": values(name, 512, 256) for name in ("row", "doubled", "odd")}
    actions = {
        "layers.0.row": partial(split, is_column=False),
        "ernie.layers.0.doubled": partial(lambda array, is_column: array * 2, is_column=True),
        "layers.0.odd": lambda array: array[:5],
    }
    reads = watch_reads(monkeypatch)
    model_class = SimpleNamespace(_get_tensor_parallel_mappings=lambda config: actions)
    state = utils.load_composite_checkpoint(str(write(tmp_path, tensors)), model_class, config(tmp_path, 2, 1))
    row, doubled, odd = tensors.values()
    assert_same(state, dict(zip(tensors, (row[256:], doubled * 2, odd[:5]), strict=True)))
    assert sum(read.size for read in reads) == 2.5 * row.nbytes


PADDLEFORMERS = """
import json, sys, numpy as np
from functools import partial
from paddleformers.transformers.conversion_utils import split_or_merge_func
from fd_loader.plugin.mappings import cut
from fd_loader.tensor.lazy import from_array
split = split_or_merge_func(is_split=True, tensor_model_parallel_size=2, tensor_parallel_rank=1, num_attention_heads=4)
weight, results = np.random.default_rng(0).random((24, 48), np.float32), []
for keywords in json.loads(sys.argv[1]):
    action = partial(split, **keywords)
    tensors, left = cut({"w": from_array(weight)}, {"w": action}, 2)
    results.append("runs" if left else bool(np.array_equal(tensors["w"].numpy(), action(weight))))
print(json.dumps(results))
"""


def test_paddleformers_own_actions():
    kinds = [{"is_column": True}, {"is_column": False}, {"is_naive_2fuse": True}, {"is_naive_3fuse": True}]
    kinds += [{"is_old_qkv": True}, {"is_column": True, "transpose": True}]
    assert json.loads(run_python("-c", PADDLEFORMERS, json.dumps(kinds)).splitlines()[-1]) == [True] * 5 + ["runs"]


def test_kv_scales(tmp_path):
    folder = write(tmp_path, TENSORS)
    settings = config(folder)
    settings.quant_config = SimpleNamespace(kv_cache_quant_type="float8_e4m3fn")
    with pytest.raises(LoaderError, match="layers.0.self_attn.cachek_matmul"):
        utils.load_composite_checkpoint(str(folder), NO_MAPPINGS, settings)
    write_json(folder / "kv_cache_scale.json", scales := kv_scales(2, 0.5))
    state = utils.load_composite_checkpoint(str(folder), NO_MAPPINGS, settings)
    assert [float(state[name]) for name in scales] == [224] * 4
    assert list(dict(utils.get_weight_iterator(str(folder)))) == [*NATURAL, *scales]


def test_the_cache_functions_and_decorators(tmp_path, monkeypatch):
    settings = config(write(tmp_path, {"weight": values("w", 4, 3), "bias": values("b", 3)}))
    settings.quant_config = SimpleNamespace(name=lambda: "wint8", is_checkpoint_bf16=True)
    assert utils.is_weight_cache_enabled(settings)[:2] == (False, None)
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")

    @utils.save_model()
    @utils.measure_time()
    def load_weights(model, fd_config):
        utils.load_weights_from_cache(model, utils.get_weight_iterator(fd_config.model_config.model))
        return "read the checkpoint"

    def start():
        hit, folder, building = utils.is_weight_cache_enabled(settings)
        with building:
            assert settings.quant_config.is_checkpoint_bf16 != hit
            model = paddle.nn.Linear(4, 3)
        result = load_weights(model, settings)
        assert_same(arrays(model.named_parameters()), read_back(tmp_path))
        return hit, folder, result

    assert start()[::2] == (False, "read the checkpoint")
    hit, folder, _ = start()
    assert hit
    assert_same(arrays(utils.get_weight_iterator(folder)), read_back(tmp_path))
    write(tmp_path, {"weight": values("other", 4, 3), "bias": values("b", 3)})
    assert not start()[0]


@pytest.mark.parametrize(
    ("tensor", "message"), [(paddle.ones([5, 3]), "Shape mismatch"), (paddle.ones([4, 3], "int8"), "Type mismatch")]
)
def test_a_cached_tensor_must_fit(tensor, message):
    with pytest.raises(ValueError, match=message):
        utils.load_weights_from_cache(paddle.nn.Linear(4, 3), [("weight", tensor)])


def test_a_cache_must_fill_every_parameter():
    with paddle.LazyGuard():
        model = paddle.nn.Linear(4, 3)
    with pytest.raises(ValueError, match="unfilled: bias"):
        utils.load_weights_from_cache(model, [("weight", paddle.ones([4, 3])), ("unknown", paddle.ones([1]))])


@pytest.mark.parametrize("decorator", [utils.save_model, utils.measure_time])
@pytest.mark.parametrize("stored", [True, False])
def test_a_stored_head_outlasts_a_model_that_ties_it(tmp_path, decorator, stored):
    @decorator()
    def load_weights(model, fd_config):
        model.lm_head.linear.weight.set_value(table[4:].T)

    table, head = np.random.default_rng(0).normal(size=(2, 8, 6)).astype(np.float32)
    tensors = {"model.embed_tokens.weight": table} | ({"lm_head.weight": head} if stored else {})
    model = paddle.nn.Sequential(("lm_head", paddle.nn.Sequential(("linear", paddle.nn.Linear(6, 4)))))
    model.tie_word_embeddings = True
    config = SimpleNamespace(
        model_config=SimpleNamespace(model=str(write(tmp_path, tensors)), hidden_size=6, model_format="torch"),
        parallel_config=SimpleNamespace(tensor_parallel_size=2, tensor_parallel_rank=1),
    )
    load_weights(model, config)
    assert np.array_equal(model.lm_head.linear.weight.numpy(), (head if stored else table)[4:].T)
