"""Pipeline stages, attention and FFN roles, and the Step3 and gpt-oss families."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from packed import arrays, write
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fd_loader as fd

STEP3 = {
    "model_type": "step3_text",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "head_dim": 6,
    "share_q_dim": 10,
    "moe_num_experts": 4,
    "moe_intermediate_size": 8,
    "share_expert_dim": 12,
    "num_hidden_layers": 5,
    "vocab_size": 20,
}
# Each tensor's shape, the axis that TP cuts, and its role.
COMMON = {
    "input_layernorm": ((16,), None, "all"),
    "post_attention_layernorm": ((16,), None, "all"),
    "self_attn.q_proj": ((10, 16), None, "attention"),
    "self_attn.k_proj": ((6, 16), None, "attention"),
    "self_attn.v_proj": ((6, 16), None, "attention"),
    "self_attn.inter_norm": ((10,), None, "attention"),
    "self_attn.wq": ((24, 10), 0, "attention"),
    "self_attn.o_proj": ((16, 24), 1, "attention"),
}
DENSE = {
    "mlp.gate_proj": ((24, 16), 0, "ffn"),
    "mlp.up_proj": ((24, 16), 0, "ffn"),
    "mlp.down_proj": ((16, 24), 1, "ffn"),
}
SPARSE = {
    "moe.gate": ((4, 16), None, "ffn"),
    "moe.gate_proj": ((4, 8, 16), 1, "ffn"),
    "moe.up_proj": ((4, 8, 16), 1, "ffn"),
    "moe.down_proj": ((4, 16, 8), 2, "ffn"),
    "share_expert.gate_proj": ((12, 16), 0, "ffn"),
    "share_expert.up_proj": ((12, 16), 0, "ffn"),
    "share_expert.down_proj": ((16, 12), 1, "ffn"),
}
TENSORS = {
    "model.embed_tokens.weight": ((20, 16), 0, "all"),
    "model.norm.weight": ((16,), None, "all"),
    "lm_head.weight": ((20, 16), 0, "all"),
    **{
        f"model.layers.{layer}.{name}.weight": facts
        for layer in range(5)
        for name, facts in (COMMON | (SPARSE if layer else DENSE)).items()
    },
}
_rng = np.random.default_rng(0)
STORED = {name: _rng.random(shape, np.float32) for name, (shape, _, _) in TENSORS.items()}
EXPERTS = "model.layers.0.mlp.experts."


@pytest.fixture(scope="module")
def step3(tmp_path_factory):
    return write(tmp_path_factory.mktemp("step3"), STORED, **STEP3)


@pytest.mark.parametrize("role", ["all", "attention", "ffn"])
@pytest.mark.parametrize("ep_size", [1, 2])
def test_step3(step3, role, ep_size):
    loaded = arrays(fd.plan(step3, fd.Placement(tp_size=2, tp_rank=1, ep_size=ep_size, ep_rank=ep_size - 1, role=role)))
    assert loaded.keys() == {name for name, facts in TENSORS.items() if role == "all" or facts[2] in ("all", role)}
    for name, array in loaded.items():
        axis = 0 if array.ndim == 3 and ep_size > 1 else TENSORS[name][1]
        assert_array_equal(array, STORED[name] if axis is None else np.split(STORED[name], 2, axis)[1], err_msg=name)


def test_step3_fuses_its_unequal_projections_whole(step3, tmp_path):
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    second = fd.Placement(tp_size=2, tp_rank=1)
    fused = fd.Weights(step3, second).replicated(*names)["weight"].numpy()
    assert_array_equal(fused, np.vstack([STORED[f"{name}.weight"] for name in names]))
    others = {name: array for name, array in STORED.items() if name.removesuffix(".weight") not in names}
    write(tmp_path, others | {"model.layers.0.self_attn.qkv_proj.weight": fused}, **STEP3)
    unfused = arrays(fd.plan(tmp_path, second, unfuse=True))
    for name in names:
        assert_array_equal(unfused[f"{name}.weight"], STORED[f"{name}.weight"])


def test_step3s_vision_tower_is_whole_on_the_first_stage(tmp_path):
    vision = {
        "vision_model.embeddings.patch_embedding.weight": np.ones((4, 3, 2, 2)),
        "vision_model.transformer.layers.0.self_attn.qkv_proj.weight": np.ones((12, 4)),
        "vit_large_projector.weight": np.ones((16, 4)),
    }
    write(tmp_path, STORED | vision, model_type="step3_vl", text_config=STEP3)
    planned = fd.plan(tmp_path, fd.Placement(tp_size=2, pp_size=2))
    assert all(planned[name].shape == array.shape for name, array in vision.items())


@pytest.mark.parametrize("tied", [False, True])
def test_uneven_stages(tmp_path, tied):
    stored = {name: array for name, array in STORED.items() if not (tied and name == "lm_head.weight")}
    write(tmp_path, stored, **STEP3, tie_word_embeddings=tied)
    ends = [{"model.embed_tokens.weight"}, set(), {"model.norm.weight", "lm_head.weight"}]
    if tied:
        ends[2] = {"model.norm.weight", "model.embed_tokens.weight"}
    for rank, layers in enumerate(["01", "23", "4"]):
        inside = {name for name in stored if ".layers." in name and name.split(".")[2] in layers}
        assert fd.plan(tmp_path, fd.Placement(pp_size=3, pp_rank=rank)).keys() == inside | ends[rank]


def test_more_stages_than_layers(step3):
    with pytest.raises(fd.LoaderError, match="5 layers cannot be shared among 6"):
        fd.plan(step3, fd.Placement(pp_size=6))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """As wide as its experts, like the real one: shapes do not show which way `down_proj` lies."""
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 8}
    config = AutoConfig.for_model(
        "gpt_oss", **sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.2)
    model.save_pretrained(folder := tmp_path_factory.mktemp("gpt_oss"))
    return model, folder


@pytest.mark.parametrize(("tp_size", "ep_size"), [(2, 1), (4, 1), (2, 2), (4, 2)])
def test_gpt_oss_experts_sum_to_the_whole(gpt_oss, tp_size, ep_size):
    model, folder = gpt_oss
    mlp, tokens = model.model.layers[0].mlp, torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    logits, chosen = (tokens @ mlp.router.weight.T + mlp.router.bias).topk(2)
    shares = torch.zeros(5, 4).scatter(1, chosen, logits.softmax(-1))
    total = torch.zeros(5, 64)
    for rank in range(tp_size):
        cuts = {"moe_tp_size": tp_size // ep_size, "moe_tp_rank": rank // ep_size}
        placement = fd.Placement(tp_size=tp_size, tp_rank=rank, ep_size=ep_size, ep_rank=rank % ep_size, **cuts)
        own = {name.removeprefix(EXPERTS): torch.tensor(a) for name, a in arrays(fd.plan(folder, placement)).items()}
        both = tokens @ own["gate_up_proj"] + own["gate_up_proj_bias"][:, None]
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        outputs = ((up + 1) * gate * (1.702 * gate).sigmoid()) @ own["down_proj"] + own["down_proj_bias"][:, None]
        total += torch.einsum("te,eth->th", shares.chunk(ep_size, 1)[placement.ep_rank], outputs)
    torch.testing.assert_close(total, mlp(tokens[None])[0][0], atol=1e-4, rtol=1e-4)


def test_gpt_oss_attention(gpt_oss):
    model, folder = gpt_oss
    loaded = arrays(fd.plan(folder, fd.Placement(tp_size=2, tp_rank=1, role="attention")))
    attention = model.model.layers[0].self_attn
    assert not any(".mlp." in name for name in loaded)
    assert_array_equal(loaded["model.layers.0.self_attn.sinks"], attention.sinks[2:])
    assert_array_equal(loaded["model.layers.0.self_attn.k_proj.bias"], attention.k_proj.bias[8:])
    assert not any("self_attn" in name for name in fd.plan(folder, fd.Placement(role="ffn")))


def test_mxfp4_cut_then_dequantize(gpt_oss, tmp_path):
    def dequantized(tensors, name):
        blocks, scales = (torch.tensor(tensors[f"{EXPERTS}{name}_{part}"]) for part in ("blocks", "scales"))
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu().numpy()

    model, folder = gpt_oss
    rng, stored = np.random.default_rng(0), arrays(fd.open_checkpoint(folder))
    for name, outputs in (("gate_up_proj", 128), ("down_proj", 64)):
        del stored[EXPERTS + name]
        stored[f"{EXPERTS}{name}_blocks"] = rng.integers(256, size=(4, outputs, 2, 16), dtype=np.uint8)
        stored[f"{EXPERTS}{name}_scales"] = rng.integers(120, 130, (4, outputs, 2), np.uint8)
    write(tmp_path, stored, **model.config.to_dict(), quantization_config={"quant_method": "mxfp4"})
    for rank in range(2):
        placement = fd.Placement(tp_size=2, tp_rank=rank, ep_size=2, ep_rank=1, moe_tp_size=2, moe_tp_rank=rank)
        loaded = arrays(fd.plan(tmp_path, placement, dtype="float16"))
        for name, axis in (("gate_up_proj", 2), ("down_proj", 1)):
            assert_array_equal(dequantized(loaded, name), np.split(dequantized(stored, name)[2:], 2, axis)[rank])
        assert loaded[f"{EXPERTS}down_proj_bias"].any() == (rank == 0)
    with pytest.raises(fd.LoaderError, match="MXFP4 block of 32.*expert parallelism"):
        fd.plan(tmp_path, fd.Placement(tp_size=4))
