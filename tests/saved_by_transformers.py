"""Writes the tiny models of tests/transformers_files, for the tests that run beside Paddle and so without torch.

Most matrices are square, the head and the routers too, so that no shape gives a wrong orientation away.
"""

from pathlib import Path

FOLDER = Path(__file__).with_name("transformers_files")

_COMMON = {
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 4}
_QWEN = _SPARSE | {"num_experts": 4, "num_hidden_layers": 1}
_ROUTED = _SPARSE | {"n_shared_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "rope_theta": 10000.0}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "ernie4_5": {"head_dim": 4, "tie_word_embeddings": True},
    "ernie4_5_moe": _SPARSE | {"moe_num_experts": 4, "moe_num_shared_experts": 4, "moe_layer_start_index": 1},
    "gpt_oss": {"num_local_experts": 16, "num_experts_per_tok": 2, "head_dim": 4, "intermediate_size": 16}
    | {"num_hidden_layers": 1},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 8, "attention_bias": True},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _QWEN | {"head_dim": 4, "tie_word_embeddings": True},
    "glm4_moe": _ROUTED | {"n_routed_experts": 16, "head_dim": 4, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": _ROUTED | _LATENT | {"n_routed_experts": 4, "num_key_value_heads": 4, "rope_parameters": _YARN},
}


def main():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    for kind, options in MODELS.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON | options))
        for tensor in model.state_dict().values():
            torch.nn.init.normal_(tensor, std=0.5)  # biases and norms start as constants, which would hide a mix-up
        model.bfloat16().save_pretrained(FOLDER / kind)
        (FOLDER / kind / "generation_config.json").unlink()


if __name__ == "__main__":
    main()
