"""The `trtllm` layout, against transformers' DeepSeek-V2."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from packed import arrays, write
from safetensors.torch import load_file
from test_publishing import killed
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers import AutoConfig, AutoModelForCausalLM

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.layouts.trtllm import placement_of

PLAIN, ROTARY, VALUE, LATENT, HEADS = 12, 8, 10, 16, 4
CONFIG = {
    "vocab_size": 37,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "max_position_embeddings": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "first_k_dense_replace": 1,
    "kv_lora_rank": LATENT,
    "qk_nope_head_dim": PLAIN,
    "qk_rope_head_dim": ROTARY,
    "v_head_dim": VALUE,
}
TOKENS = torch.randn(6, 48, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    @cache
    def build(q_lora_rank=24, tied=False, stacked=False):
        torch.manual_seed(0)
        config = AutoConfig.for_model("deepseek_v2", **CONFIG, q_lora_rank=q_lora_rank, tie_word_embeddings=tied)
        model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
        for parameter in model.parameters():
            parameter.normal_(0, 0.3)
        model.save_pretrained(folder := tmp_path_factory.mktemp("deepseek"), save_original_format=not stacked)
        return model, folder

    return build


def ranks_of(folder, layer, tp_size, ep_size=1):
    prefix = f"transformer.layers.{layer}."
    for rank in range(tp_size):
        loaded = arrays(fd.plan(folder, placement_of(rank, tp_size=tp_size, ep_size=ep_size), layout="trtllm"))
        yield {name.removeprefix(prefix): torch.tensor(array) for name, array in loaded.items()}


def rotated(vectors, turns):
    return torch.view_as_real(torch.view_as_complex(vectors.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)


def attend(own, turns, absorbed):
    """One rank's term of the attention's output, with the KV latent expanded (prefill) or not (decode)."""
    heads = len(own["attention.q_b_proj"]) // (PLAIN + ROTARY)
    down = TOKENS @ own["attention.fused_a.weight"].T
    query, latent, k_rotary = down.split([down.shape[1] - LATENT - ROTARY, LATENT, ROTARY], -1)
    norm = own.get("attention.q_a_layernorm.weight")
    query = TOKENS if norm is None else rms_norm(query, norm.shape, norm, 1e-6)
    latent = rms_norm(latent, [LATENT], own["attention.kv_a_layernorm.weight"], 1e-6)
    to_k, to_v = (m.unflatten(0, (heads, -1)) for m in own["attention.kv_b_proj"].split([heads * PLAIN, heads * VALUE]))
    q = query @ own["attention.fused_q_proj" if absorbed else "attention.q_b_proj"].unflatten(0, (heads, -1)).mT
    q = torch.cat([q[..., :-ROTARY], rotated(q[..., -ROTARY:], turns)], -1)
    k = latent.expand(heads, -1, -1) if absorbed else latent @ to_k.mT
    k = torch.cat([k, rotated(k_rotary, turns).expand(heads, -1, -1)], -1)
    mixed = scaled_dot_product_attention(q, k, latent @ to_v.mT, is_causal=True, scale=(PLAIN + ROTARY) ** -0.5)
    return mixed.transpose(0, 1).flatten(1) @ own["attention.dense.weight"].T


@pytest.mark.parametrize("absorbed", [False, True])
@pytest.mark.parametrize("tp_size", [1, 2, 4])
@pytest.mark.parametrize("q_lora_rank", [24, None])
def test_attention_sums_to_transformers(deepseek, q_lora_rank, tp_size, absorbed):
    model, folder = deepseek(q_lora_rank)
    turns = model.model.rotary_emb(TOKENS[None], torch.arange(6)[None])
    mask = torch.full((1, 1, 6, 6), -torch.inf).triu(1)
    expected = model.model.layers[1].self_attn(TOKENS[None], mask, position_embeddings=turns)[0][0]
    total = sum(attend(own, turns[0], absorbed) for own in ranks_of(folder, 1, tp_size))
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(("tp_size", "ep_size"), [(1, 1), (2, 1), (4, 2), (4, 4)])
def test_experts_sum_to_transformers(deepseek, tp_size, ep_size, stacked):
    def swiglu(fc, proj):
        up, gate = (TOKENS @ fc.mT).chunk(2, -1)
        return (up * silu(gate)) @ proj.mT

    model, folder = deepseek(stacked=stacked)
    total = 0
    for rank, own in enumerate(ranks_of(folder, 2, tp_size, ep_size)):
        scores, chosen = (TOKENS @ own["mlp.router.weight"].T).softmax(-1).topk(2)
        shares = torch.zeros(6, 4).scatter(1, chosen, scores).chunk(ep_size, 1)[rank % ep_size]
        total += torch.einsum("te,eth->th", shares, swiglu(own["mlp.fc.weight"], own["mlp.proj.weight"]))
        total += swiglu(own["mlp.shared_expert.fc.weight"], own["mlp.shared_expert.proj.weight"])
    torch.testing.assert_close(total, model.model.layers[2].mlp(TOKENS[None])[0], atol=1e-4, rtol=1e-4)


def test_dense_mlp_sums_to_transformers(deepseek):
    model, folder = deepseek()
    total = sum(
        (silu(TOKENS @ own["mlp.fc.weight"].T) * (TOKENS @ own["mlp.gate.weight"].T)) @ own["mlp.proj.weight"].T
        for own in ranks_of(folder, 0, 2)
    )
    torch.testing.assert_close(total, model.model.layers[0].mlp(TOKENS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_convert_writes_every_rank_and_the_config(deepseek, tmp_path, tied):
    model, folder = deepseek(tied=tied)
    flags = ["--layout", "trtllm", "-tp", "4", "-pp", "2", "-ep", "2", "--dtype", "float16"]
    assert main(["convert", str(folder), str(tmp_path), *flags]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", *(f"rank{n}.safetensors" for n in range(8))}
    ranks = [load_file(tmp_path / f"rank{n}.safetensors") for n in range(8)]
    for number, rank in enumerate(ranks):
        outside = (
            {"transformer.ln_f.weight", "lm_head.weight"} if number > 3 else {"transformer.vocab_embedding.weight"}
        )
        assert {name for name in rank if ".layers." not in name} == outside
        assert {name.split(".")[2] for name in rank.keys() - outside} == ({"0"} if number > 3 else {"0", "1"})
        assert all(t.dtype == (torch.float32 if "router" in name else torch.float16) for name, t in rank.items())
    last = model.model.layers[2]
    head = torch.cat([rank["lm_head.weight"] for rank in ranks[4:]])
    assert torch.equal(head, torch.cat([model.lm_head.weight, torch.zeros(3, 48)]).half())
    assert torch.equal(ranks[3]["transformer.vocab_embedding.weight"], model.model.embed_tokens.weight.half())
    assert torch.equal(ranks[6]["transformer.layers.0.mlp.router.weight"], last.mlp.gate.weight)
    assert torch.equal(ranks[6]["transformer.layers.0.mlp.proj.weight"], last.mlp.experts.down_proj[:2, :, 10:].half())
    assert torch.equal(
        ranks[6]["transformer.layers.0.post_layernorm.weight"], last.post_attention_layernorm.weight.half()
    )
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["mapping"] == {"world_size": 8, "tp_size": 4, "pp_size": 2, "moe_tp_size": 2, "moe_ep_size": 2}
    expected = {"dtype": "float16", "q_lora_rank": 24, "rotary_base": 10000, "rotary_scaling": None, "moe_top_k": 2}
    assert expected.items() <= config.items()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_parallel_embedding(deepseek, tmp_path, axis):
    model, folder = deepseek()
    assert main(["convert", str(folder), str(tmp_path), "--layout=trtllm", "-tp=2", f"--embedding-axis={axis}"]) == 0
    parts = [load_file(tmp_path / f"rank{n}.safetensors")["transformer.vocab_embedding.weight"] for n in range(2)]
    assert parts[0].shape == parts[1].shape
    assert torch.equal(torch.cat(parts, axis)[:37], model.model.embed_tokens.weight)
    assert json.loads((tmp_path / "config.json").read_text())["embedding_sharding_dim"] == axis


def variant(source, folder, tensors=(), **changes):
    stored = {name: a for name, a in (arrays(fd.open_checkpoint(source)) | dict(tensors)).items() if a is not None}
    return write(folder, stored, **json.loads((source / "config.json").read_text()) | changes)


@pytest.mark.parametrize(
    ("method", "normalized", "top_k", "mode"),
    [
        ("greedy", False, 2, 0),
        ("greedy", True, 2, 1),
        ("group_limited_greedy", True, 1, 3),
        ("group_limited_greedy", True, 2, 4),
    ],
)
def test_routing_and_yarn(deepseek, tmp_path, method, normalized, top_k, mode):
    yarn = {"type": "yarn", "factor": 40, "beta_fast": 16, "beta_slow": 2, "mscale": 0.7, "mscale_all_dim": 0.7}
    yarn["original_max_position_embeddings"] = 32
    changes = {"topk_method": method, "norm_topk_prob": normalized, "num_experts_per_tok": top_k}
    source = variant(deepseek()[1], tmp_path / "in", rope_scaling=yarn, rope_theta=500, **changes)
    assert main(["convert", str(source), str(tmp_path / "out"), "--layout", "trtllm"]) == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["moe_renorm_mode"], config["rotary_scaling"], config["rotary_base"]) == (mode, yarn, 500)


@pytest.mark.parametrize(
    ("tensors", "changes", "flags", "message"),
    [
        ({}, {"topk_method": "novel"}, [], "topk_method must be"),
        ({}, {"routed_scaling_factor": 16}, [], "needs routed_scaling_factor 1"),
        ({}, {"routed_scaling_factor": 0}, [], "must be a positive number"),
        ({}, {"rope_scaling": {"type": "linear", "factor": 2}}, [], "yarn only"),
        ({}, {"model_type": "deepseek_v3"}, [], "is deepseek_v3"),
        ({}, {}, ["-tp", "3"], "do not divide among 3"),
        ({}, {}, ["-tp", "2", "-ep", "4"], "EP 4 does not divide 2"),
        ({}, {}, ["-tp", "3", "--enable-expert-parallel"], "divides the 4 experts"),
        ({}, {}, ["--dtype", "float64"], "no float64"),
        ({"model.layers.2.self_attn.kv_b_proj.weight": None}, {}, [], "kv_b_proj"),
        ({f"model.layers.{n}.self_attn.o_proj.bias": np.ones(48) for n in range(3)}, {}, [], "no place for"),
        ({"model.layers.2.self_attn.o_proj.weight": np.ones((48, 40), np.int8)}, {}, [], "is quantized"),
    ],
)
def test_a_refused_conversion_leaves_nothing(deepseek, tmp_path, capsys, tensors, changes, flags, message):
    source = variant(deepseek()[1], tmp_path / "in", tensors, **changes)
    assert main(["convert", str(source), str(tmp_path / "out"), "--layout", "trtllm", *flags]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_conversion_can_be_repeated(deepseek, tmp_path):
    arguments = ["convert", str(deepseek()[1]), str(tmp_path), "--layout", "trtllm", "-tp", "2"]
    assert killed(2, lambda: main(arguments))
    assert not (tmp_path / "rank0.safetensors").exists()
    assert main(arguments) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "rank0.safetensors", "rank1.safetensors"]


def test_a_conversion_that_fails_midway_leaves_nothing(deepseek, tmp_path, monkeypatch):
    from fd_loader.cli import convert

    def write_once(named, path, *others, write_file=convert.write_file):
        if path.name == "rank1.safetensors":
            raise OSError(28, "No space left on device")
        write_file(named, path, *others)

    monkeypatch.setattr(convert, "write_file", write_once)
    assert main(["convert", str(deepseek()[1]), str(tmp_path / "out"), "--layout", "trtllm", "-tp", "2"]) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("placement", "message"), [({"role": "ffn"}, "role"), ({"tp_size": 4, "ep_size": 2}, "4 is not 1 x 2")]
)
def test_placements_that_the_engine_lacks(deepseek, placement, message):
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(deepseek()[1], fd.Placement(**placement), layout="trtllm")
