"""Every tensor has a rule or is refused, and its type follows its purpose."""

import gguf
import gguf_models
import numpy as np
import pytest
import torch
from checkpoints import (
    BF16,
    ERNIE_MOE,
    FP8,
    LLAMA,
    QWEN_MOE,
    arrays,
    assert_same,
    expert_of,
    loaded,
    model,
    paddle_form,
    read_back,
    tp_share,
    transposed,
    values,
    with_experts,
    write,
    write_json,
)
from transformers import AutoConfig, AutoModelForCausalLM

import fd_loader as fd

SECOND_OF_TP, SECOND_OF_EP = fd.Placement(tp_size=2, tp_rank=1), fd.Placement(ep_size=2, ep_rank=1)
DBRX = ("mlp.w1", "mlp.v1", "mlp.w2")


def in_each_layer(shapes, dtype=np.float32):
    return arrays({f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in shapes.items()}, dtype)


@pytest.mark.parametrize(
    ("extra", "placement", "question"),
    [
        (in_each_layer({"self_attn.temperature": (4,)}), SECOND_OF_TP, "how to cut it"),
        (in_each_layer({"self_attn.out_norm.weight": (64,)}), SECOND_OF_TP, "how to cut it"),
        (in_each_layer({"mlp.adapters": (8, 4, 6)}), SECOND_OF_EP, "whether it stacks the experts"),
        (in_each_layer({"mixer.weight": (40,)}), fd.Placement(role="ffn"), "which role"),
        (arrays({"model.embed_norm.weight": (40,)}), fd.Placement(pp_size=2), "which stage"),
    ],
)
def test_a_tensor_without_a_rule_loads_whole_and_is_never_shared_out(tmp_path, extra, placement, question):
    tensors = model(QWEN_MOE) | extra
    assert_same(loaded(fd.plan(write(tmp_path, tensors, QWEN_MOE))), tensors)
    with pytest.raises(fd.LoaderError, match=f"{next(iter(extra))}: no rule says {question}"):
        fd.plan(tmp_path, placement)
    with pytest.raises(fd.LoaderError, match=f"no parameter for {next(iter(extra))}"):
        fd.plan(tmp_path, layout="fastdeploy")


def test_norms_that_span_all_heads_are_not_taken_for_one_heads(tmp_path):
    spanning = in_each_layer({"self_attn.q_norm.weight": (64,), "self_attn.k_norm.weight": (32,)})
    with pytest.raises(fd.LoaderError, match="_norm.weight has shape"):
        fd.plan(write(tmp_path, model(LLAMA) | spanning, LLAMA), SECOND_OF_TP)


def saved(folder, model_type, original=True, **options):
    sizes = {"vocab_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes, **options))
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    network.save_pretrained(folder, save_original_format=original)
    return read_back(folder)


def test_dbrx_is_not_cut_through_its_experts(tmp_path):
    attention = {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8}
    tensors = saved(
        tmp_path, "dbrx", d_model=16, attn_config=attention, ffn_config={"ffn_hidden_size": 16, "moe_num_experts": 6}
    )
    assert_same(loaded(fd.plan(tmp_path)), tensors)
    second = {name: array[32:64] if ".experts." in name else array for name, array in tensors.items()}
    assert_same(loaded(fd.plan(tmp_path, fd.Placement(ep_size=3, ep_rank=1))), second)
    with fd.ExpertStore(tmp_path, budget=1 << 20, framework="numpy") as store:
        assert_same(dict(store.get(1, 2)), {w: second[f"transformer.blocks.1.ffn.experts.{w}"][:16] for w in DBRX})
    write_json(tmp_path / "config.json", {"model_type": "dbrx"})
    with pytest.raises(fd.LoaderError, match="no rule says"):
        fd.plan(tmp_path, fd.Placement(ep_size=3))


@pytest.mark.parametrize("model_type", ["granitemoe", "granitemoeshared"])
@pytest.mark.parametrize("original", [False, True])
def test_granites_experts_are_found_in_both_of_its_forms(tmp_path, model_type, original):
    tensors = saved(tmp_path, model_type, original, hidden_size=16, intermediate_size=12, num_local_experts=4)
    assert_same(loaded(fd.plan(tmp_path, SECOND_OF_EP)), {n: a[2:] if a.ndim == 3 else a for n, a in tensors.items()})


def test_ernies_routing_bias_reaches_the_server_from_both_of_its_forms(tmp_path):
    sizes = {"hidden_size": 16, "num_key_value_heads": 2, "intermediate_size": 24, "moe_intermediate_size": 8}
    published = saved(tmp_path / "published", "ernie4_5_moe", **sizes, moe_num_experts=4, moe_k=2)
    saved(tmp_path / "own", "ernie4_5_moe", False, **sizes, moe_num_experts=4, moe_k=2)
    first, second = (loaded(fd.plan(tmp_path / form, layout="fastdeploy")) for form in ("published", "own"))
    assert_same(second, first)
    bias = published["model.layers.1.mlp.moe_statics.e_score_correction_bias"]
    assert [name for name, array in second.items() if np.array_equal(array, bias)]


def test_merged_gguf_experts_are_shared_out(tmp_path, monkeypatch):
    config, tensors = gguf_models.original("qwen3_moe", tmp_path)
    for name in [name for name in tensors if ".gate_proj." in name]:
        halves = [tensors.pop(name.replace("gate", side)) for side in ("gate", "up")]
        tensors[name.replace("gate", "gate_up")] = np.concatenate(halves)
    merged = [*gguf.MODEL_TENSORS[gguf.MODEL_ARCH.QWEN3MOE], gguf.MODEL_TENSOR.FFN_GATE_UP_EXP]
    monkeypatch.setitem(gguf.MODEL_TENSORS, gguf.MODEL_ARCH.QWEN3MOE, merged)
    path = gguf_models.convert(config, tensors, tmp_path / "merged.gguf")
    assert_same(loaded(fd.plan(path, SECOND_OF_EP)), with_experts(tensors, [2, 3]))


@pytest.mark.parametrize(
    "name",
    [
        "mlp.gate.e_score_correction_bias",
        "mlp.expert_bias",
        "ffn.gate.bias",
        "mlp.router.bias",
        "mixer.A_log",
        "mlp.w.scales",
    ],
)
def test_what_rounding_would_spoil_keeps_its_type(tmp_path, name):
    kept, cast = in_each_layer({name: (8,)}), in_each_layer({"mlp.w.bias": (8,), "mlp.layer_scale": (8,)})
    write(tmp_path, kept | cast)
    assert_same(loaded(fd.plan(tmp_path, dtype="bfloat16")), kept | {n: a.astype(BF16) for n, a in cast.items()})


@pytest.mark.parametrize(("scales", "dtype"), [((1, 1), FP8), ((8, 2), np.int8), ((8, 4), np.int8)])
def test_int8_under_an_fp8_config_is_fp8_unless_its_scales_are_those_of_fp4(tmp_path, scales, dtype):
    tensors = {"w.weight": values("w", 8, 32, dtype=np.int8), "w.scale": values("s", *scales)}
    write(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8"}})
    assert fd.plan(tmp_path)["w.weight"].dtype == dtype


@pytest.mark.parametrize(
    "part",
    [
        "input_scale",
        "activation_scale",
        "input_global_scale",
        "input_zero_point",
        "act_scale",
        "qscale_act",
        "act_global_scale",
    ],
)
def test_every_rank_gets_all_activation_scales(tmp_path, part):
    tensors = model(QWEN_MOE)
    scales = arrays({name.replace("weight", part): (1,) for name in tensors if expert_of(name) is not None})
    write(tmp_path, tensors | scales, QWEN_MOE)
    assert_same(loaded(fd.plan(tmp_path, SECOND_OF_EP)), with_experts(tensors, range(4, 8)) | scales)


def by_kv_head(tensors):
    """As PaddleFormers fuses them: for each KV head its queries, its key and its value."""
    fused = paddle_form(tensors)
    for name in [name for name in fused if "qkv_proj" in name]:
        heads = [np.split(tensors[name.replace("qkv", side)], 2) for side in "qkv"]
        fused[name] = np.concatenate([part for head in zip(*heads, strict=True) for part in head]).T
    return fused


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_order_in_a_fused_matrix_follows_its_writer(tmp_path, size):
    tensors, rank = model(ERNIE_MOE), fd.Placement(tp_size=size, tp_rank=size - 1)
    write(tmp_path / "apart", tensors, ERNIE_MOE)
    write(tmp_path / "fused", by_kv_head(tensors), ERNIE_MOE | {"paddleformers_version": "1.2.0"})
    assert_same(loaded(fd.plan(tmp_path / "fused", rank, unfuse=True)), transposed(tp_share(tensors, size, size - 1)))
    assert_same(*(loaded(fd.plan(tmp_path / form, rank, layout="fastdeploy")) for form in ("fused", "apart")))


def test_a_fused_matrix_of_unknown_order_is_not_cut(tmp_path):
    tensors = paddle_form(model(LLAMA))
    assert_same(loaded(fd.plan(write(tmp_path, tensors, LLAMA | {"paddlenlp_version": "3.0.0"}))), tensors)
    with pytest.raises(fd.LoaderError, match="qkv_proj.*more than one way"):
        fd.plan(tmp_path, SECOND_OF_TP)


def test_w4a8_in_pairs_is_cut_as_fastdeploy_cuts_it(tmp_path):
    """Two codes to a byte along the inputs: a row-parallel cut takes half the bytes' rows."""
    settings = {"moe_quant_type": "w4a8", "is_permuted": False}
    tensors, expected = paddle_form(model(ERNIE_MOE, "ernie")), {}
    for name in [name for name in tensors if expert_of(name) is not None]:
        inputs, outputs = tensors.pop(name).shape
        codes = values(name, inputs // 2, outputs, dtype=np.int8)
        tensors[stored := name.replace("weight", "quant_weight")] = codes
        tensors[f"{name}_scale"] = values(name, outputs)
        expected[stored] = codes[6:] if "down" in name else codes[:, np.r_[12:24, 36:48]]
    planned = fd.plan(write(tmp_path, tensors, ERNIE_MOE | {"quantization_config": settings}), SECOND_OF_TP)
    assert_same(loaded({name: planned[name] for name in expected}), expected)
    write(tmp_path, tensors, ERNIE_MOE | {"quantization_config": settings | {"is_permuted": True}})
    with pytest.raises(fd.LoaderError, match="packed in kernel order"):
        fd.plan(tmp_path, SECOND_OF_TP)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unfused": None}, "takes no unfused"),
        ({"quantization": "wint8"}, "checkpoint layout takes no quantization"),
        ({"unfuse": "false"}, "must be True or False"),
        ({"layout": "fastdeploy", "arch": 80, "quantization": {"dense_quant_typ": "wint8"}}, "no key dense_quant_typ;"),
    ],
)
def test_an_unknown_option_is_refused(tmp_path, options, message):
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(write(tmp_path, model(LLAMA), LLAMA), **options)
