"""The main model and the draft: their layers, and what lies before and after those."""

from __future__ import annotations

from fd_loader.errors import LoaderError
from fd_loader.layouts.fastdeploy.attention import add_attention
from fd_loader.layouts.fastdeploy.ffn import add_ffn
from fd_loader.layouts.fastdeploy.parameters import Parameters
from fd_loader.layouts.fastdeploy.towers import add_towers
from fd_loader.tensor.dtypes import BFLOAT16, FLOAT32


def add_main_model(out: Parameters) -> None:
    root, supply = out.quirks.root, out.supply
    add_towers(out)
    out[f"{root}.embed_tokens.embeddings.weight"] = supply.plain(supply.take(None, "embed_tokens", dtype=out.dtype))
    out.add_norm(f"{root}.norm", None, "norm")
    for layer in out.share.stage_layers:
        _add_layer(out, f"{root}.layers.{layer}", layer)
    (_add_reward_head if out.quirks.scores else _add_head)(out)


def _add_head(out: Parameters) -> None:
    dtype = FLOAT32 if out.recipe.lm_head_fp32 else out.dtype
    if out.share.tied:  # the head is copied from the embedding parameter, and so has been rounded like it
        head = out.supply.prepared(out.share.tied_head(), out.dtype)
    else:
        head = out.supply.take(None, "lm_head", dtype=dtype)
    out["lm_head.linear.weight"] = out.supply.plain(head).astype(dtype).transpose()


def _add_reward_head(out: Parameters) -> None:
    supply = out.supply
    if supply.has(None, "lm_head"):  # left from the model that it was trained from
        supply.take(None, "lm_head", dtype=None)
    if out.quirks.root == "ernie":
        out.add_linear("rm_head.up_gate_proj", None, "rm_head.gate_proj", "rm_head.up_proj")
        out.add_unquantized("rm_head.down_proj", supply.take(None, "rm_head.down_proj", dtype=BFLOAT16))
    else:
        for name in ("score.0", "score.2"):
            out.add_unquantized(name, supply.take(None, name, dtype=FLOAT32))


def add_draft(out: Parameters) -> None:
    root, supply = out.quirks.root, out.supply
    if out.quirks.flat_draft and len(out.share.stage_layers) > 1:
        raise LoaderError(
            f"FastDeploy's model has room for one draft block, and {out.share.checkpoint.folder} has more"
        )
    for position, layer in enumerate(out.share.stage_layers):
        if out.quirks.flat_draft:
            prefix, block = root, f"{root}.mtp_block.{layer}"
        else:
            prefix, block = f"{root}.layers.{position}", f"{root}.layers.{position}.mtp_block"
            out.add_norm(f"{prefix}.shared_head.norm", layer, "shared_head.norm")
        for shared in ("embed_tokens", "shared_head.head"):  # the server gives the draft the main model's own
            if supply.has(layer, shared):
                supply.take(layer, shared, dtype=None)
        for norm in ("enorm", "hnorm"):
            out.add_norm(f"{prefix}.{norm}", layer, norm)
        out[f"{prefix}.eh_proj.linear.weight"] = supply.plain(
            supply.take(layer, "eh_proj", dtype=out.dtype)
        ).transpose()
        _add_layer(out, block, layer)


def _add_layer(out: Parameters, prefix: str, layer: int) -> None:
    for norm in ("input_layernorm", "post_attention_layernorm"):
        out.add_norm(f"{prefix}.{norm}", layer, norm, fp32=out.quirks.layer_norms_fp32)
    add_attention(out, f"{prefix}.self_attn", layer)
    add_ffn(out, prefix, layer)
