import numpy as np
import pytest
from checkpoints import LLAMA, assert_same, kv_scales, loaded, model, streamed, tp_share, values, write, write_json

import fd_loader as fd

FILE = "kv_cache_scale.json"
LAST = "ernie.layers.1.self_attn.cachev_matmul.activation_scale"


def cache_of(kind):
    return LLAMA | {"quantization_config": {"kv_cache_quant_type": kind}}


def scales_of(folder, **placement):
    return {name: a for name, a in loaded(fd.plan(folder, fd.Placement(**placement))).items() if "cache" in name}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, model(LLAMA), cache_of("float8_e4m3fn"))


@pytest.mark.parametrize("prefix", ["ernie.layers", "model.layers", "layers"])
@pytest.mark.parametrize(("value", "expected"), [(0.0123, 5.5104), ([0.0123, 2], [5.5104, 896])])
def test_scales_are_multiplied_by_448_and_follow_the_weights(folder, prefix, value, expected):
    scales = kv_scales(2, value, prefix)
    write_json(folder / FILE, scales)
    tensors, _ = streamed(fd.plan(folder, dtype="bfloat16"))
    assert list(tensors)[-4:] == list(scales)
    for name in scales:
        assert (tensors[name].dtype, tensors[name].shape) == (np.float32, np.shape(value))
        np.testing.assert_allclose(tensors[name], expected, rtol=2**-23)


@pytest.mark.parametrize(("size", "heads"), [(2, [448, 896]), (4, [448, 448, 896, 896])])
def test_a_rank_gets_its_own_heads(folder, size, heads):
    write_json(folder / FILE, kv_scales(2, [1, 2]))
    for rank, head in enumerate(heads):
        assert_same(scales_of(folder, tp_size=size, tp_rank=rank), kv_scales(2, np.float32([head])))


def test_a_rank_folders_file_must_agree_with_the_roots(tmp_path):
    for rank in range(2):
        write(tmp_path / f"rank{rank}", tp_share(model(LLAMA), 2, rank))
    write_json(tmp_path / "config.json", LLAMA)
    write_json(tmp_path / "rank1" / FILE, kv_scales(2, [2]))
    write_json(tmp_path / FILE, kv_scales(2, [1, 2]))
    for rank in range(2):
        assert_same(scales_of(tmp_path, tp_size=2, tp_rank=rank), kv_scales(2, np.float32([448 + 448 * rank])))
    write_json(tmp_path / "rank1" / FILE, kv_scales(2, [1]))
    with pytest.raises(fd.LoaderError, match="two copies of a KV-cache scale differ"):
        scales_of(tmp_path, tp_size=2, tp_rank=1)


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, 1e-60, 1e38, [1, 0], [], [[1]], "1", None, True, [1, 2, 3]])
def test_a_bad_scale_is_refused_by_name(folder, value):
    write_json(folder / FILE, kv_scales(2) | {LAST: value})
    with pytest.raises(fd.LoaderError, match=LAST):
        fd.plan(folder)


@pytest.mark.parametrize(("absent", "message"), [(LAST, "no V scale for layer 1"), (".0.", "no K scale for layer 0")])
@pytest.mark.parametrize("config", [LLAMA, cache_of("float8_e4m3fn")])
def test_a_missing_scale_is_refused_by_layer(tmp_path, config, absent, message):
    scales = {name: value for name, value in kv_scales(2).items() if absent not in name}
    write_json(write(tmp_path, model(LLAMA), config) / FILE, scales)
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(tmp_path)


def test_an_fp8_cache_needs_scales_from_somewhere(folder):
    with pytest.raises(fd.LoaderError, match=f"neither {FILE} nor the shards"):
        fd.plan(folder)
    stored = kv_scales(2, np.float32([1, 2]), "model.layers")
    assert_same(scales_of(write(folder, model(LLAMA) | stored)), stored)


def test_the_file_is_not_for_an_int8_cache(tmp_path, caplog):
    stored = kv_scales(2, np.float32([1, 2]))
    write_json(write(tmp_path, model(LLAMA, "ernie") | stored, cache_of("int8")) / FILE, kv_scales(2))
    assert_same(scales_of(tmp_path), stored)
    assert "not used for one of type int8" in caplog.text


def stored_scales(spelling, value=0.5, layers=2, shape=()):
    names = (f"model.layers.{layer}.self_attn.{spelling.format(side)}" for layer in range(layers) for side in "kv")
    return dict.fromkeys(names, np.full(shape, value, np.float32))


SPELLINGS = [
    "cache{}_matmul.activation_scale",
    "{}_scale",
    "attn.{}_scale",
    "{0}_proj.{0}_scale",
    "{}_proj.output_scale",
]
REQUESTS = {
    "compressed-tensors": {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    "ModelOpt": {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"},
    "Quark": {"quant_method": "quark", "export": {"kv_cache_group": ["*k_proj", "*v_proj"]}},
}


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_bad_scale_in_the_shards_is_refused_by_name(tmp_path, spelling, value):
    scales = stored_scales(spelling)
    scales[name := list(scales)[-1]] = np.float32(value)
    with pytest.raises(fd.LoaderError, match=f"{name} must hold positive, finite numbers"):
        fd.plan(write(tmp_path, model(LLAMA) | scales, LLAMA))


@pytest.mark.parametrize("request_", REQUESTS.values(), ids=REQUESTS)
@pytest.mark.parametrize("spelling", SPELLINGS[1:])
def test_a_config_that_asks_for_scales_gets_one_for_each_layer(tmp_path, spelling, request_):
    config, tensors = LLAMA | {"quantization_config": request_}, model(LLAMA) | stored_scales(spelling)
    assert_same(
        loaded(fd.plan(write(tmp_path, tensors, config), fd.Placement(tp_size=2))),
        tp_share(tensors, 2, 0, whole=["scale"]),
    )
    for layers in (0, 1):
        with pytest.raises(fd.LoaderError, match=f"no K scale for layer {layers}|lacks .*layers.1.*scale"):
            fd.plan(write(tmp_path, model(LLAMA) | stored_scales(spelling, layers=layers), config))


def test_modelopt_may_ask_for_scales_in_its_own_file(tmp_path):
    settings = write(tmp_path, model(LLAMA), LLAMA) / "hf_quant_config.json"
    write_json(settings, {"quantization": {"kv_cache_quant_algo": None}})
    assert fd.plan(tmp_path).keys() == model(LLAMA).keys()
    write_json(settings, {"quantization": {"kv_cache_quant_algo": "FP8"}})
    with pytest.raises(fd.LoaderError, match="no K scale for layer 0"):
        fd.plan(tmp_path)


@pytest.mark.parametrize(("spelling", "equal"), [(SPELLINGS[0], 224), ("{}_scale", 0.5)])
def test_the_file_and_the_shards_must_agree(folder, spelling, equal):
    write_json(folder / FILE, kv_scales(2, 0.5))
    write(folder, model(LLAMA) | stored_scales(spelling, equal))
    assert scales_of(folder)[LAST] == 224
    write(folder, model(LLAMA) | stored_scales(spelling, equal * 1.01))
    with pytest.raises(fd.LoaderError, match="two copies of a KV-cache scale differ"):
        fd.plan(folder)


@pytest.mark.parametrize("shape", [(2,), (2, 1, 1), (32,)])
def test_scales_in_the_shards_follow_the_kv_heads(tmp_path, shape):
    scales = {name: 1 + values(name, *shape) for name in stored_scales("{}_scale")}
    write(tmp_path, model(LLAMA) | scales, LLAMA)
    for rank in range(4):
        planned = loaded(fd.plan(tmp_path, fd.Placement(tp_size=4, tp_rank=rank)))
        assert_same({n: planned[n] for n in scales}, {n: np.split(a, 2)[rank // 2] for n, a in scales.items()})


def test_scales_are_checked_in_an_attention_block_of_any_name(tmp_path):
    tensors = {
        name.replace("self_attn", "mixer"): a
        for name, a in (model(LLAMA) | stored_scales("{0}_proj.{0}_scale", np.nan)).items()
    }
    with pytest.raises(fd.LoaderError, match="mixer.k_proj.k_scale must hold positive"):
        fd.plan(write(tmp_path, tensors, LLAMA | {"model_type": "novel"}))


def test_zero_points_are_checked_like_scales(tmp_path):
    tensors, spelling = model(LLAMA) | stored_scales(SPELLINGS[0]), "cache{}_matmul.activation_zero_point"
    assert len(scales_of(write(tmp_path, tensors | stored_scales(spelling, -1), cache_of("int4_zp")))) == 8
    for points, message in (({}, "no K zero point for layer 0"), (stored_scales(spelling, np.nan), "finite numbers")):
        with pytest.raises(fd.LoaderError, match=message):
            fd.plan(write(tmp_path, tensors | points))


def test_a_key_that_the_file_has_twice(folder):
    text = write_json(folder / FILE, kv_scales(2)).read_text()
    (folder / FILE).write_text(text.replace("}", f', "{LAST}": 100}}'))
    with pytest.raises(fd.LoaderError, match=f"has {LAST} twice"):
        fd.plan(folder)
