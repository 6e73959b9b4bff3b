"""Every family cuts what transformers saves, in both its forms, as the model in memory and its `tp_plan` say."""

import functools
import json
import re

import numpy as np
import pytest
from checkpoints import FP8, arrays, assert_same, loaded, read_back, write
from manual import ROOT
from models_in_memory import Numbered, assert_ranks_add_up, expert_part, tensor_part, tiny_model

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.families import ALIASES, FAMILIES, TOLERANT

SLIDING = {"layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]}
BIASED = {"attention_bias": True}
QWEN_TOWER = {"vision_config": {"patch_size": 4, "deepstack_visual_indexes": [0]}}
SMALL_IMAGES = {"image_size": 8, "patch_size": 4, "num_hidden_layers": 2}
OPTIONS = {
    "afmoe": BIASED,
    "cohere2_moe": {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 48},
    "deepseek_v4": {
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "layer_types": ["sliding_attention", "heavily_compressed_attention", *["compressed_sparse_attention"] * 2],
    },
    "ernie4_5_vl_moe": {
        "text_config": {"moe_intermediate_size": [20, 12], "rope_parameters": {"mrope_section": [3, 3, 2]}},
        "vision_config": {"patch_size": 4},
    },
    "glm4v_moe": {"vision_config": SMALL_IMAGES},
    "glm_moe_dsa": {"indexer_types": ["full", "full", "shared", "full"]},
    "kimi_k25": {"vision_config": {"patch_size": 4, "pos_emb_height": 3, "pos_emb_width": 3}},
    "laguna": SLIDING | {"num_attention_heads_per_layer": [4, 8, 8, 4], "gating": "per-element"},
    "llama4": {
        "vision_config": SMALL_IMAGES
        | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 48)
    },
    "llama4_text": {"interleave_moe_layer_step": 2, "intermediate_size": 32},  # so its gate_up_proj is square
    "minicpm5_moe": BIASED,
    "paddleocr_vl": {"vision_config": SMALL_IMAGES},
    "phimoe": BIASED | {"lm_head_bias": True},
    "qwen2_5_vl": {"vision_config": {"patch_size": 4}},
    "qwen3_5": {"vision_config": {"patch_size": 4}},
    "qwen3_5_moe": {"vision_config": {"patch_size": 4}},
    "qwen3_next": {"mlp_only_layers": [1]},
    "qwen3_vl": QWEN_TOWER,
    "qwen3_vl_moe": QWEN_TOWER,
    "step3p7": {
        "text_config": SLIDING | {"num_sliding_attention_heads": 8, "moe_layers_enum": "1,2,3", "sliding_window": 8},
        "vision_config": SMALL_IMAGES,
    },
}
NO_CLASS = {"ernie4_5_moe_vl", "step3_text", "step3_vl", "step3p5"}
"""transformers cannot save these. They are tested on generated checkpoints, and the last on Step-3.7's decoder."""
SAVED = sorted(FAMILIES.keys() - NO_CLASS)


def build(family):
    package = family.removesuffix("_text")
    return tiny_model(package, "ForCausalLM" if package != family else "", **OPTIONS.get(family, {}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: Numbered(build(family), tmp_path_factory.mktemp(family)))


def planned(folder, **placement):
    return loaded(fd.plan(folder, fd.Placement(**placement)))


@pytest.mark.parametrize("family", SAVED)
def test_ranks_hold_their_part_of_the_model_in_memory(saved, family, caplog):
    numbered = saved(family)
    for folder in numbered.folders:
        for size, rank in ((2, 0), (4, 2)):
            # Of a bias that only the first rank adds, the others hold zeros.
            found = {name: a for name, a in planned(folder, tp_size=size, tp_rank=rank).items() if a.any()}
            assert_same(found, numbered.expected(folder, tensor_part(size, rank)))
        assert_same(planned(folder, ep_size=3, ep_rank=1), numbered.expected(folder, expert_part(3, 1)))

        names = read_back(folder).keys()
        stages = [fd.plan(folder, fd.Placement(pp_size=2, pp_rank=rank)).keys() for rank in range(2)]
        assert stages[0] | stages[1] == names and all("embed_tokens" in name for name in stages[0] & stages[1])
        attention, ffn = (fd.plan(folder, fd.Placement(role=role)).keys() for role in ("attention", "ffn"))
        assert attention | ffn == names and not [name for name in attention if "expert" in name]
    assert not [record for record in caplog.records if record.name.startswith("fd_loader")]


@pytest.mark.parametrize(
    "family", ["qwen3_next", "qwen3_5_moe_text", "deepseek_v4", "step3p7", "llama4_text", "mistral4"]
)
def test_cuts_that_no_tp_plan_states_compute_what_the_model_does(family):
    assert_ranks_add_up(build(family), 4)


def stored(numbered):
    folder = numbered.folders[0]
    return read_back(folder), json.loads((folder / "config.json").read_text())


def assert_cut_alike(tmp_path, original, config, renamed):
    """With another config, and under the names that `renamed` gives. It may leave a tensor out."""

    def rename(tensors):
        return {renamed(name): array for name, array in tensors.items() if renamed(name)}

    write(tmp_path, rename(read_back(original)), config)
    for placement in ({"tp_size": 2, "tp_rank": 1}, {"pp_size": 2}, {"pp_size": 2, "pp_rank": 1, "ep_size": 2}):
        assert_same(planned(tmp_path, **placement), rename(planned(original, **placement)))


def test_kimi_k2_is_deepseek_v3(saved, tmp_path):
    config = stored(saved("deepseek_v3"))[1] | {"model_type": "kimi_k2", "architectures": None}
    assert_cut_alike(tmp_path, saved("deepseek_v3").folders[0], config, lambda name: name)


def test_step_3_5_as_stepfun_publishes_it(saved, tmp_path):
    text = stored(saved("step3p7"))[1]["text_config"]
    kept = ("hidden_size", "intermediate_size", "moe_intermediate_size", "share_expert_dim", "vocab_size", "head_dim")
    config = {key: text[key] for key in (*kept, "num_hidden_layers", "num_attention_heads", "layer_types")}
    config |= {"model_type": "step3p5", "num_attention_groups": 2, "moe_num_experts": 6}
    config |= {"attention_other_setting": {"num_attention_heads": 8}}
    assert_cut_alike(tmp_path, saved("step3p7").folders[0], config, lambda name: not name.startswith("vi") and name)


def test_deepseek_v4_as_deepseek_publishes_it(saved, tmp_path):
    config = stored(saved("deepseek_v4"))[1] | {"layer_types": None, "mlp_layer_types": None}
    config |= {"compress_ratios": [0, 128, 4, 4, 0], "num_hash_layers": 3}
    changes = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}

    def renamed(name):
        return functools.reduce(lambda name, change: name.replace(*change), changes.items(), name)

    assert_cut_alike(tmp_path, saved("deepseek_v4").folders[0], config, renamed)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v4", "minimax_m2", "step3p7"])
def test_rank_folders_hold_the_same_cuts(saved, tmp_path, family):
    folder = saved(family).folders[0]
    assert main(["shard", str(folder), str(tmp_path), "-tp", "2"]) == 0
    assert_same(planned(tmp_path, tp_size=2, tp_rank=1), planned(folder, tp_size=2, tp_rank=1))


def test_block_scales_follow_the_three_projections_of_a_recurrence(saved, tmp_path):
    tensors, config = stored(saved("qwen3_5_text"))
    names = [name for name in tensors if name.endswith("in_proj_qkv.weight")]
    tensors |= {name: (tensors[name] % 16).astype(FP8) for name in names}
    tensors |= arrays({f"{name}_scale_inv": (10, 4) for name in names})  # of 32 + 32 + 96 outputs
    write(tmp_path, tensors, config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}})
    scales = f"{names[0]}_scale_inv"
    np.testing.assert_array_equal(planned(tmp_path, tp_size=2, tp_rank=1)[scales], tensors[scales][[1, 3, 7, 8, 9]])
    with pytest.raises(fd.LoaderError, match="cut through a scale block.*TP sizes that work: 1, 2$"):
        planned(tmp_path, tp_size=4)


def fused(tensors):
    for name in [name for name in tensors if ".q_proj." in name]:
        tensors[name.replace(".q_", ".qkv_")] = np.concatenate(
            [tensors.pop(name.replace(".q_", f".{x}_")) for x in "qkv"]
        )
    return tensors


@pytest.mark.parametrize(
    ("change", "keys", "reason"),
    [
        (fused, {}, "does not fit the olmoe family.*lacks self_attn.q_proj"),
        (dict, {"intermediate_size": 96}, "does not fit the olmoe family.*96"),
        (dict, {"intermediate_size": [88] * 4}, "intermediate_size must be one"),
    ],
)
def test_a_variant_that_does_not_fit_loads_as_a_model_of_no_family(saved, tmp_path, change, keys, reason):
    tensors, config = stored(saved("olmoe"))
    write(tmp_path, tensors := change(tensors), config | keys)
    assert_same(planned(tmp_path), tensors)
    assert planned(tmp_path, ep_size=2).keys() == {name for name in tensors if not re.search(r"experts\.[345]", name)}
    with pytest.raises(fd.LoaderError, match=f"no rule says how to cut.*{reason}"):
        planned(tmp_path, tp_size=2)


@pytest.mark.parametrize("absent", ["layers.0.linear_attn.out_proj", "layers.2.", "layers.2.mlp.experts.5."])
def test_what_no_variant_goes_without_is_still_refused(saved, tmp_path, absent):
    tensors, config = stored(saved("qwen3_next"))
    write(tmp_path, {name: array for name, array in tensors.items() if absent not in name}, config)
    with pytest.raises(fd.LoaderError, match="lacks"):
        planned(tmp_path)


def test_a_draft_without_rules_loads_by_expert_and_leaves_the_main_model_its_cuts(saved, tmp_path):
    tensors, config = stored(saved("qwen3_next"))
    draft = {name.replace("model.layers.3", "mtp.layers.0"): a for name, a in tensors.items() if ".layers.3." in name}
    draft["mtp.fc.weight"] = np.ones((64, 128), np.float32)
    write(tmp_path, tensors | draft, config)
    assert_same(planned(tmp_path, tp_size=2), planned(saved("qwen3_next").folders[0], tp_size=2))
    assert_same(
        planned(tmp_path, draft=True, ep_size=2), {n: a for n, a in draft.items() if not re.search(r"\.[345]\.", n)}
    )
    with pytest.raises(fd.LoaderError, match="no rule says how to cut"):
        planned(tmp_path, draft=True, tp_size=2)


def test_the_manual_lists_every_family_under_its_kind():
    sections = re.split(r"(?m)^#+ ", (ROOT / "docs/families.md").read_text())
    listed = {
        s.partition("\n")[0]: set(re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|.*?\|(.*?)\|", s))))
        for s in sections
    }
    assert listed["Strict families"] - {"model_type"} == FAMILIES.keys() - TOLERANT.keys() | ALIASES.keys()
    assert listed["Tolerant families"] - {"model_type"} == TOLERANT.keys()
