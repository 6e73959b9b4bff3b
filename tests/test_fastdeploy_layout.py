import json

import ml_dtypes
import numpy as np
import pytest
import reference_quantizers as reference
from checkpoints import (
    QWEN_MOE,
    assert_same,
    kv_scales,
    loaded,
    model,
    read_back,
    run_python,
    values,
    write,
    write_json,
)
from recorded_runs import RUNS, digests, placement

import fd_loader as fd
from fd_loader.quantize import recipe

BF16 = ml_dtypes.bfloat16
LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 100,
    "tie_word_embeddings": False,
}


def llama(folder, changed=(), **config):
    config = {**LLAMA, **config}
    tensors = {name: array.astype(BF16) for name, array in (model(config) | dict(changed)).items()}
    return write(folder, tensors, config), tensors


def server(source, rank=fd.Placement(), **options):
    return loaded(fd.plan(source, rank, layout="fastdeploy", **options))


def test_all_runs_are_here():
    assert len(RUNS) == 168


@pytest.mark.parametrize(("name", "run"), RUNS)
def test_plan_and_cache_give_what_fastdeploy_loaded(recorded, tmp_path, name, run):
    options = {"quantization": run["quantization"], "arch": 80}
    assert digests(fd.plan(recorded(name), placement(run), layout="fastdeploy", **options)) == run["parameters"]
    assert not fd.cached(recorded(name), placement(run), cache_dir=tmp_path, progress=False, **options).hit
    tensors = fd.cached(recorded(name), placement(run), cache_dir=tmp_path, **options)
    assert digests(tensors) == run["parameters"]
    assert tensors.hit


def test_only_the_embedding_is_padded_and_a_tied_head_is_its_transpose(tmp_path):
    folder, stored = llama(tmp_path, tie_word_embeddings=True)
    table = stored["model.embed_tokens.weight"]
    second = server(folder, fd.Placement(tp_size=2, tp_rank=1))
    assert np.array_equal(second["model.embed_tokens.embeddings.weight"], np.pad(table, [(0, 28), (0, 0)])[64:])
    assert np.array_equal(second["lm_head.linear.weight"], table[50:].T)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_other_moe_families_follow_the_same_names(families, family):
    stored = read_back(families / family)
    block = "model.layers.1.block_sparse_moe"
    if family == "mixtral":
        experts = [np.vstack([stored[f"{block}.experts.{n}.w{w}.weight"] for w in (1, 3)]) for n in (2, 3)]
    else:
        experts = stored[f"{block}.input_linear.weight"][2:]
    got = server(families / family, fd.Placement(ep_size=2, ep_rank=1), dtype="bfloat16")
    expected = np.stack(experts).swapaxes(1, 2).astype(BF16)
    assert np.array_equal(got["model.layers.1.mlp.experts.up_gate_proj_weight"], expected)


def test_redundant_slots_are_stacked_and_unequal_shares_refused(recorded):
    name = "model.layers.1.mlp.experts.down_proj_weight"
    whole = server(recorded("qwen3_moe"))[name]
    third = server(recorded("qwen3_moe"), fd.Placement(ep_size=4, ep_rank=2, redundant_experts=4))[name]
    assert np.array_equal(third, whole[[6, 7, 0]])
    with pytest.raises(fd.LoaderError, match="use 1 redundant experts"):
        server(recorded("qwen3_moe"), fd.Placement(ep_size=3))


@pytest.mark.parametrize(("method", "bits"), [("wint8", 8), ("wint4", 4)])
def test_machete_on_arch_90(tmp_path, method, bits):
    folder, stored = llama(tmp_path, num_key_value_heads=1)  # 192 outputs: Machete cannot take qkv_proj
    got = server(folder, quantization=method, arch=90)
    codes, scales = reference.machete(stored["model.layers.0.mlp.down_proj.weight"], bits, 128)
    assert np.array_equal(got["model.layers.0.mlp.down_proj.weight"], codes)
    assert np.array_equal(got["model.layers.0.mlp.down_proj.weight_scale"], scales.T)
    plain = server(folder, quantization=method, arch=80)
    assert np.array_equal(*(each["model.layers.0.self_attn.qkv_proj.weight"] for each in (got, plain)))
    assert_same(server(folder, quantization=method, arch=90, machete=False), plain)


def test_the_last_machete_layer_sets_every_group_unless_the_method_is_a_mix(tmp_path):
    folder, _ = llama(tmp_path, intermediate_size=192)
    name = "model.layers.0.self_attn.o_proj.weight_scale"
    assert server(folder, quantization="wint8", arch=90)[name].shape == (2, 128)
    mix = {"quantization": "mix_quant", "dense_quant_type": "wint8"}
    assert server(folder, quantization=mix, arch=90)[name].shape == (1, 128)


def test_explicit_mix_as_json(recorded):
    mix = json.dumps({"quantization": "mix_quant", "dense_quant_type": "block_wise_fp8", "moe_quant_type": "wint4"})
    got = server(recorded("qwen3_moe"), quantization=mix, arch=80)
    dense, experts = (server(recorded("qwen3_moe"), quantization=q, arch=80) for q in ("block_wise_fp8", "wint4"))
    expected = {n: a for n, a in dense.items() if ".experts." not in n}
    assert_same(got, expected | {n: a for n, a in experts.items() if ".experts." in n})


def test_float16_is_quantized_as_the_server_would_hold_it(tmp_path):
    tensors = {name: array.astype(np.float16) for name, array in model(LLAMA).items()}
    folder, name = write(tmp_path, tensors, LLAMA), "model.layers.1.self_attn.o_proj.weight"
    for dtype, held in ((None, BF16), ("float16", np.float16)):
        got = server(folder, quantization="wint8", arch=80, dtype=dtype)
        assert_same(
            {0: got[name], 1: got[f"{name}_scale"]}, dict(enumerate(reference.wint8(tensors[name].astype(held))))
        )


def test_skipped_modules_and_a_row_parallel_bias(tmp_path):
    name = "model.layers.0.self_attn.o_proj"
    folder, stored = llama(tmp_path, {f"{name.replace('0', layer)}.bias": values(layer, 128) for layer in "01"})
    quantization = {"quantization": "wint8", "ignore": ["*.o_proj"]}
    got = server(folder, fd.Placement(tp_size=2), quantization=quantization, arch=80)
    assert np.array_equal(got[f"{name}.weight"], stored[f"{name}.weight"][:, :64].T)
    assert np.array_equal(got[f"{name}.bias"], stored[f"{name}.bias"] / 2)
    assert got["model.layers.0.mlp.down_proj.weight"].dtype == np.int8


def test_each_rank_has_its_own_kv_scales_first(tmp_path):
    folder, _ = llama(tmp_path)
    write_json(folder / "kv_cache_scale.json", kv_scales(2, [0.5, 0.25], "model.layers"))
    got = server(folder, fd.Placement(tp_size=2, tp_rank=1), quantization={"kv_cache_quant_type": "float8_e4m3fn"})
    assert got["model.layers.1.self_attn.attn.cache_v_scale"].tolist() == [4, 4]
    assert got["model.layers.1.self_attn.attn.cache_v_out_scale"].tolist() == [0.25, 0.25]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("method", recipe.METHODS)
def test_weights_that_are_not_finite_are_refused_by_name(tmp_path, method, bad):
    weight = values("weight", 128, 256)
    weight[77, 5] = bad
    folder, _ = llama(tmp_path, {"model.layers.1.mlp.down_proj.weight": weight})
    with pytest.raises(fd.LoaderError, match="model.layers.1.mlp.down_proj.weight cannot be quantized"):
        fd.cached(folder, quantization=method, arch=80)
    assert [path.suffix for path in (folder / ".cache" / "fd_loader").iterdir()] in ([], [".lock"])


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"quantization": "wint8"}, "no GPU.*--arch"),
        ({}, {"quantization": "block_wise_fp8"}, "no GPU"),
        ({}, {"quantization": "wint8", "arch": 70}, "arch 70"),
        ({}, {"quantization": "block_wise_fp8", "arch": 100}, "ue8m0"),
        ({}, {"quantization": "w4a8", "arch": 80}, "'w4a8' weights cannot be produced"),
        ({}, {"quantization": "wint8", "arch": 9.0}, "such as 80"),
        ({}, {"quantization": "wint8", "arch": 80, "dtype": "float32"}, "bfloat16 or float16"),
        ({}, {"unfuse": True}, "takes no unfuse"),
        ({"intermediate_size": 96}, {"quantization": "wint4", "arch": 80}, "down_proj.weight has 128 outputs and 96"),
        ({"model_type": "novel"}, {}, "no known family"),
    ],
)
def test_refusals(tmp_path, monkeypatch, config, options, message):
    monkeypatch.setattr(recipe, "local_archs", set)
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(llama(tmp_path, **config)[0], layout="fastdeploy", **options)


def test_arch_is_the_local_gpus(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 9.0\necho 9.0\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (
        server(llama(tmp_path / "m")[0], quantization="wint8")["model.layers.0.mlp.down_proj.weight"].dtype == np.int32
    )


def test_a_missing_weight_is_refused_by_name(tmp_path):
    tensors = model(LLAMA)
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    with pytest.raises(fd.LoaderError, match="lacks self_attn.k_proj in layer 1"):
        server(write(tmp_path, tensors, LLAMA))


def test_building_needs_no_paddle_and_a_hit_no_numba(recorded, tmp_path):
    script = (
        "import sys, fd_loader as fd\n"
        "fd.load(fd.cached(sys.argv[1], quantization='wint8', arch=80, cache_dir=sys.argv[2]), framework='numpy')\n"
        "print([name for name in ('paddle', 'numba') if name in sys.modules])"
    )
    assert [run_python("-c", script, recorded("qwen3"), tmp_path).strip() for _ in range(2)] == ["['numba']", "[]"]


def test_smollm2_keeps_its_answer_through_a_wint8_cache(from_hub, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    fd.cached(from_hub(name), quantization="wint8", arch=80, cache_dir=tmp_path)
    cached = loaded(fd.cached(from_hub(name), quantization="wint8", arch=80, cache_dir=tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(name)
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)

    def answer():
        return tokenizer.decode(network.generate(**prompt, max_new_tokens=7, do_sample=False)[0])

    before = answer()
    for number, layer in enumerate(network.model.layers):
        for fused, parts in {
            "self_attn.qkv_proj": [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj],
            "self_attn.o_proj": [layer.self_attn.o_proj],
            "mlp.up_gate_proj": [layer.mlp.gate_proj, layer.mlp.up_proj],
            "mlp.down_proj": [layer.mlp.down_proj],
        }.items():
            codes, scales = (cached[f"model.layers.{number}.{fused}.weight{end}"] for end in ("", "_scale"))
            n, k = np.indices(codes.shape)
            position = n // 2 * 2 * codes.shape[1] + k // 64 * 128 + n % 2 * 64
            position += k % 64 // 16 * 16 + k % 8 * 2 + k % 16 // 8
            weight = (codes.view(np.uint8).ravel()[position] - np.float32(128)) * scales.astype(np.float32)[:, None]
            for part, rows in zip(parts, torch.tensor(weight).split([p.out_features for p in parts]), strict=True):
                assert not torch.equal(part.weight, rows)
                part.weight.data = rows
    assert "Paris" in before
    assert answer() == before


@pytest.mark.parametrize("rank", [fd.Placement(tp_size=2, tp_rank=1), fd.Placement(ep_size=2, ep_rank=1)])
def test_a_quantized_weight_passes_through_like_a_plain_one(tmp_path, rank):
    """Its blocks are those that the server would make of each fused and cut matrix."""
    config = QWEN_MOE | {"hidden_size": 128, "moe_intermediate_size": 256, "head_dim": 128, "num_experts": 2}
    tensors = {name: array.astype(BF16) for name, array in model(config).items()}
    stored = dict(tensors)
    for name in [name for name in tensors if "_proj" in name]:
        stored[name], stored[f"{name}_scale_inv"] = reference.block_wise(tensors[name])
    write(tmp_path / "plain", tensors, config)
    write(
        tmp_path / "fp8",
        stored,
        config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    )
    assert_same(
        server(tmp_path / "fp8", rank, arch=90),
        server(tmp_path / "plain", rank, quantization="block_wise_fp8", arch=90),
    )
