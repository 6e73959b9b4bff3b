"""Tiny transformers models, and what a rank should hold of them, worked out from the model in memory.

Every value of a model is given a number of its own before it is saved. Whatever the writer then renames, splits,
stacks or transposes, the numbers in its files say which values they hold.
"""

import dataclasses
import importlib
import re

import numpy as np
import torch
from checkpoints import read_back
from transformers import PreTrainedConfig

EXPERTS = 6


def _each(value, keys):
    return dict.fromkeys(keys.split(), value)


SIZES = {
    **_each(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok moe_k moe_topk top_k_experts num_key_value_heads swa_num_key_value_heads depth"),
    **_each(2, "n_shared_experts num_shared_experts moe_num_shared_experts num_layers num_decoder_layers"),
    **_each(1, "n_group topk_group first_k_dense_replace num_dense_layers bos_token_id"),
    **_each(4, "num_hidden_layers num_attention_heads num_heads swa_num_attention_heads linear_num_key_heads o_groups"),
    **_each(4, "encoder_layers decoder_layers encoder_attention_heads decoder_attention_heads index_n_heads"),
    **_each(8, "qk_rope_head_dim linear_num_value_heads linear_key_head_dim linear_head_dim"),
    **_each(12, "v_head_dim linear_value_head_dim o_lora_rank"),
    **_each(16, "qk_nope_head_dim kv_lora_rank num_position_embeddings"),
    **_each(24, "head_dim swa_head_dim index_head_dim"),
    **_each(20, "moe_intermediate_size expert_ffn_hidden_size"),
    **_each(40, "q_lora_rank shared_expert_intermediate_size shared_intermediate_size share_expert_dim"),
    **_each(64, "hidden_size d_model out_hidden_size text_hidden_size moe_hidden_size max_position_embeddings"),
    **_each(88, "intermediate_size ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp"),
    **_each(102, "vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
    **_each(64, "adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size output_dim decoder_dim"),
    **_each(64, "first_dense_intermediate_size dense_intermediate_size mlp_only_intermediate_size mlp_dim"),
    **_each(64, "projection_intermediate_size projection_hidden_dim projector_hidden_size thinker_hidden_size"),
    **_each(64, "moe_shared_expert_intermediate_size ngram_vocab_size_base mel_vocab_size codebook_size"),
    "pad_token_id": 0,
    "eos_token_id": 2,
}
"""Each applies to the configs that have such a field."""


def tiny_config(default, options):
    fields = {field.name for field in dataclasses.fields(default)}
    values = {key: value for key, value in SIZES.items() if key in fields}
    if "kv_lora_rank" in fields:
        values["num_key_value_heads"] = values["num_attention_heads"]
    sections = {key: value for key, value in vars(default).items() if isinstance(value, PreTrainedConfig)}
    values |= options | {key: tiny_config(section, options.get(key, {})) for key, section in sections.items()}
    return type(default)(**values)


def tiny_model(package, ending="", config_class=None, **options):
    """The widest class of one of transformers' model packages, or the one whose name has this ending."""
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    endings = [ending] if ending else ["ForConditionalGeneration", "ForCausalLM"]
    names = next(found for end in endings if (found := [name for name in module.__all__ if name.endswith(end)]))
    model_class = getattr(module, min(names, key=len))
    config = tiny_config((config_class or model_class.config_class)(), options)
    config._attn_implementation = config._experts_implementation = "eager"
    torch.manual_seed(0)
    return model_class(config).eval()


class Numbered:
    """A model whose values count up from 1, saved into `original` and `own` under a folder."""

    def __init__(self, model, folder):
        self.model, self.count = model, 1
        for tensor in {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values():
            tensor.copy_(torch.arange(self.count, self.count + tensor.numel()).view(tensor.shape))
            self.count += tensor.numel()
        assert self.count < 1 << 24  # float32 tells them apart
        self.folders = [folder / "original", folder / "own"]
        for path in self.folders:
            model.save_pretrained(path, save_original_format=path.name == "original")
        self._stored = {path: read_back(path) for path in self.folders}

    def expected(self, folder, part_of):
        """What is left of a folder's tensors if `part_of(model, name, array)` is kept of each tensor in memory."""
        held = np.zeros(self.count, bool)
        for name, tensor in self.model.state_dict().items():
            held[part_of(self.model, name, tensor.numpy()).astype(int)] = True
        kept = {}
        for name, array in self._stored[folder].items():
            if (mask := held[array.astype(int)]).all():
                kept[name] = array
            elif mask.any():
                kept[name] = array[np.ix_(*map(np.unique, mask.nonzero()))]
                assert kept[name].size == mask.sum(), name
        return kept


_STACK = re.compile(
    r"\.experts\.((gate_up|up|down)_proj(_bias)?|mlp\.[wv][12])$|\.mlp\.((in|out)put_linear|(up|down)_embed)\.weight$"
)


def expert_part(size, rank):
    def part_of(model, name, array):
        if found := re.match(r".*\.experts\.(?:expert_)?(\d+)\.", name):
            return array if int(found[1]) * size // EXPERTS == rank else array[:0]
        stacked = _STACK.search(name) or (".experts.post_expert_norm." in name and array.ndim == 2)
        return np.split(array, size)[rank] if stacked else array

    return part_of


_WHOLE_TOWERS = ("glm4v_moe", "kimi_k25", "step3p7", "paddleocr_vl")
_UNPLANNED = {
    r".*(\.compressor|\.indexer)\..*": "whole",
    r".*\.(gate_up_proj|input_linear)": "packed_colwise",
    r".*\.((down|o|o_b|out)_proj|output_linear|attn\.proj|(linear_|mlp\.)fc2|spatial_linear\.fc1)": "rowwise",
    r".*\.([qkv]|q_b|kv_b|o_a|gate|up)_proj|.*\.(linear_|mlp\.)fc1|.*(embed_tokens|lm_head)": "colwise",
    r".*\.(sinks|A_log|dt_bias|in_proj_(qkvz|ba|z|b|a))": "colwise",
    r".*\.attn\.qkv": "thirds",
    r".*\.linear_attn\.(conv1d|in_proj_qkv)": "keys_and_values",
}
"""How engines cut what a `tp_plan` leaves whole. `assert_ranks_add_up` checks these against the model's arithmetic."""


def _style(model, module):
    # For its recurrent blocks, transformers gathers each projection's outputs, so its cuts need not follow the heads.
    if ".linear_attn." not in module and (style := model.tp_plan.get(re.sub(r"\.\d+(?=\.)", ".*", module))):
        return style
    if model.config.model_type in _WHOLE_TOWERS and re.search("vis(ual|ion)|projector", module):
        return "whole"
    return next((style for pattern, style in _UNPLANNED.items() if re.fullmatch(pattern, module)), "whole")


def tensor_part(size, rank):
    def cut(array, axis, widths=(1,), pieces=size):
        """The rank's part of each projection. `widths` are in proportion to those."""
        runs = np.split(array, np.cumsum(widths)[:-1] * array.shape[axis] // sum(widths), axis)
        return np.concatenate([np.array_split(run, pieces, axis)[rank * pieces // size] for run in runs], axis)

    def part_of(model, name, array):
        module = name.removesuffix(".weight").removesuffix(".bias")
        parent, _, last = module.rpartition(".")
        block, style = model.get_submodule(parent), _style(model, module)
        if model.config.model_type == "gpt_oss" and parent.endswith(".experts"):
            # Stacks are [expert, in, out], gate and up alternate, and one rank adds the bias for all.
            return (
                array[: None if rank == 0 else 0]
                if last == "down_proj_bias"
                else cut(array, 1 if "down" in last else -1)
            )
        if last in ("q_norm", "k_norm") and hasattr(block, "q_proj") and array.size > block.head_dim:
            style = "colwise"
        if style == "keys_and_values":
            return cut(array, 0, (block.key_dim, block.key_dim, block.value_dim))
        if style == "thirds":
            return cut(array, 0, (1, 1, 1))
        if "colwise" in style or style == "embedding_rowwise":
            heads = block.k_proj.out_features // block.head_dim if last in ("k_proj", "v_proj", "k_norm") else size
            return cut(array, max(0, array.ndim - 2), (1, 1) if "packed" in style else (1,), min(heads, size))
        if "rowwise" in style and array.ndim > 1:
            return cut(array, -1, (1, 1) if "packed" in style else (1,))
        return array

    return part_of


@torch.no_grad()
def assert_ranks_add_up(model, size):
    """With zeros for all that a rank does not hold, the outputs of each block's ranks add up to the block's own."""
    for parameter in model.parameters():
        parameter.normal_(std=0.2)
    calls, hooks = [], []
    for name, block in model.named_modules():
        if re.search(r"layers\.\d+\.(self_attn|linear_attn|mlp|feed_forward)$", name):
            hooks.append(
                block.register_forward_hook(lambda *call, name=name: calls.append((name, *call)), with_kwargs=True)
            )
    model(input_ids=torch.arange(3, 19)[None], use_cache=False)
    for hook in hooks:
        hook.remove()

    def own(name, parameter, rank):
        places = np.arange(parameter.numel()).reshape(parameter.shape)
        return parameter * torch.from_numpy(np.isin(places, tensor_part(size, rank)(model, name, places)))

    def first(output):
        return output[0] if isinstance(output, tuple) else output

    assert calls
    for name, block, args, kwargs, output in calls:
        ranks = [
            {key: own(f"{name}.{key}", each, rank) for key, each in block.named_parameters()} for rank in range(size)
        ]
        total = sum(first(torch.func.functional_call(block, held, args, kwargs)) for held in ranks)
        torch.testing.assert_close(total, first(output), rtol=1e-3, atol=1e-4, msg=name)
