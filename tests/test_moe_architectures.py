"""Expert parallelism for transformers' MoE architectures that have no family.

Those that store their experts in a way of their own always run. `FD_LOADER_TEST_ALL_MOE=1` runs the rest too.
"""

import os
import re
from pathlib import Path

import pytest
import transformers
from checkpoints import assert_same, loaded
from models_in_memory import Numbered, expert_part, tiny_model

import fd_loader as fd
from fd_loader.families import FAMILIES

UNUSUAL = ["dbrx", "doge", "jetmoe", "switch_transformers"]
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 24, "budget": 8, "compress_ratio": 2}
_LOOP = {"n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 4}
_TALKER = {"spatial_merge_size": 2, "text_config": {"shared_expert_intermediate_size": 40}}
OPTIONS = {
    "dbrx": {"n_heads": 4, "n_layers": 2, "attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}},
    "diffusion_gemma": {"ending": "ForBlockDiffusion"},
    "doge": {"is_moe": True},
    "dots3_note": {
        "text_config": {"use_sliding_window": False, "shared_experts_intermediate_size": 40},
        "vision_config": {"pyramid_num_routed": [-1, 4, 6, 8]},
    },
    "gemma4": {"text_config": {"enable_moe_block": True}},
    "glm5_next": {"text_config": {"qk_rope_head_dim": 0}},
    "hy_v4_vl": {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}},
    "inkling": {"vision_config": {"patch_size": 2}},
    "inkling2_loop": {"text_config": {"num_hidden_layers": 6} | _LOOP},
    "kolibri1_1": {"num_hidden_layers": 5, "head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "muse_spark": {"audio_config": {"hidden_sizes": (8, 8, 8, 8)}},
    "openai_privacy_filter": {"ending": "ForTokenClassification"},
    "qwen3_omni_moe": {"talker_config": _TALKER},
    "qwen4_exp": {"text_config": {f"indexer_{key}": size for key, size in _INDEXER.items()}},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "vitpose_backbone": {"ending": "Backbone", "part_features": 16},
    "zaya": {"num_experts_per_tok": 1},
}
BORROWERS = {"param2moe": "glm4_moe", "sarvam_mla": "deepseek_v3", "sarvam_moe": "glm4_moe"}
"""These have a config and names of their own for another's class."""


def architectures():
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    found = {
        path.parent.name for path in sources if re.search(r"(?m)^class \w*(Experts|Mo[Ee])\w*\(", path.read_text())
    }
    return sorted(found - FAMILIES.keys() | BORROWERS.keys())


@pytest.mark.parametrize("package", architectures() if os.environ.get("FD_LOADER_TEST_ALL_MOE") else UNUSUAL)
def test_a_rank_holds_its_experts_and_all_else(tmp_path, package):
    options = (
        {"config_class": transformers.CONFIG_MAPPING[package]} if package in BORROWERS else OPTIONS.get(package, {})
    )
    numbered = Numbered(tiny_model(BORROWERS.get(package, package), **options), tmp_path)
    for folder in numbered.folders:
        whole, second = (numbered.expected(folder, expert_part(*rank)) for rank in ((1, 0), (2, 1)))
        assert sum(array.size for array in second.values()) < sum(array.size for array in whole.values())
        assert_same(loaded(fd.plan(folder)), whole)
        assert_same(loaded(fd.plan(folder, fd.Placement(ep_size=2, ep_rank=1))), second)
