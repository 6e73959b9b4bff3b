"""Saves a tiny model of each family with transformers, into the folder given.

It runs as a script because importing PaddleFormers, as other tests do, hides torch from transformers.
"""

import sys
from pathlib import Path

COMMON = {
    "vocab_size": 102,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
EXPERTS = 4
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 24}
_ROUTED = {
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 2,
    "moe_intermediate_size": 24,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
_ERNIE = {"moe_num_experts": EXPERTS, "moe_k": 2, "moe_intermediate_size": 24, "moe_num_shared_experts": 2}

DENSE = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 24},
    "ernie4_5": {"head_dim": 24, "tie_word_embeddings": True},
}
SPARSE = {
    "ernie4_5_moe": _ERNIE | {"moe_layer_start_index": 1},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": _QWEN | {"head_dim": 24},
    "qwen3_moe-stacked": _QWEN | {"head_dim": 24},
    "deepseek_v2": _ROUTED | _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _ROUTED | _LATENT | {"q_lora_rank": 32},
    "glm4_moe": _ROUTED | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
    "mixtral": {"num_local_experts": EXPERTS},
    "mixtral-stacked": {"num_local_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
}
MODELS = DENSE | SPARSE


def main(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    for name, options in MODELS.items():
        kind, _, stacked = name.partition("-")
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON | options))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)  # biases and norms start as constants, which would hide a wrong cut
        model.bfloat16().save_pretrained(folder / name, max_shard_size="40KB", save_original_format=not stacked)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
