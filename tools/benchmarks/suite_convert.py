"""`fd-loader convert` against the same steps in eager torch. Both sides end with their files synced to disk."""

from __future__ import annotations

import contextlib
import io
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, memory, race, warm
from fd_loader.cli import main
from fd_loader.storage.writer import sync

TP = 2
Tensors = dict[str, torch.Tensor]

V2_LITE: dict[str, Any] = {  # with a smaller vocabulary, as the other generated models have
    "model_type": "deepseek_v2",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 16384,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}


def results(workspace: Workspace) -> Iterator[Result]:
    config = {**V2_LITE, "num_hidden_layers": 1 + workspace.layers}
    source = models.write(workspace.folder / f"deepseek-v2-lite-{workspace.layers}", config, _shards(config))
    pickles, output = _as_pickles(source), workspace.folder / "converted"
    nbytes = sum(path.stat().st_size for path in models.shard_files(source))
    trtllm = ["--layout", "trtllm", "-tp", str(TP)]
    jobs = {
        f"Convert to trtllm, TP {TP}": (source, trtllm, partial(_eager_trtllm, config, torch.bfloat16)),
        f"Convert to trtllm, TP {TP}, as float16": (
            source,
            [*trtllm, "--dtype", "float16"],
            partial(_eager_trtllm, config, torch.float16),
        ),
        "Convert .bin to safetensors": (pickles, [], _eager_safetensors),
    }

    def reset(folder: Path) -> None:
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        warm(folder.iterdir())

    for job, (folder, flags, eager) in jobs.items():
        arguments = ["convert", str(folder), str(output), *flags]
        contenders = {OURS: partial(_quietly, arguments), "eager torch": partial(eager, folder, output)}
        yield race(workspace, job, nbytes, contenders, {"eager torch": 2}, partial(reset, folder))
        reset(folder)
        yield memory(job, "import torch; from fd_loader.cli import main", f"assert main({arguments!r}) == 0")
    shutil.rmtree(output)


def _quietly(arguments: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        assert main(arguments) == 0, errors.getvalue()


def _shards(config: Mapping[str, Any]) -> Iterator[models.Shapes]:
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]

    def mlp(prefix: str, inner: int) -> models.Shapes:
        up = (inner, hidden)
        return {f"{prefix}.gate_proj": up, f"{prefix}.up_proj": up, f"{prefix}.down_proj": up[::-1]}

    attention = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (heads * (plain + rotary), hidden),
        "self_attn.kv_a_proj_with_mqa": (latent + rotary, hidden),
        "self_attn.kv_a_layernorm": (latent,),
        "self_attn.kv_b_proj": (heads * (plain + value), latent),
        "self_attn.o_proj": (hidden, heads * value),
    }
    moe = {"mlp.gate": (config["n_routed_experts"], hidden)}
    moe |= mlp("mlp.shared_experts", config["n_shared_experts"] * config["moe_intermediate_size"])
    for expert in range(config["n_routed_experts"]):
        moe |= mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
    table = (config["vocab_size"], hidden)
    yield {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,), "lm_head.weight": table}
    for layer in range(config["num_hidden_layers"]):
        shapes = attention | (moe if layer else mlp("mlp", config["intermediate_size"]))
        yield {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}


def _as_pickles(source: Path) -> Path:
    folder = source.with_name(f"{source.name}-bin")
    if not (folder / "config.json").exists():
        folder.mkdir(exist_ok=True)
        for path in models.shard_files(source):
            torch.save({name: t.clone() for name, t in load_file(path).items()}, folder / f"pytorch_{path.stem}.bin")
        shutil.copy(source / "config.json", folder)
    return folder


def _save(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    sync(path)


def _eager_safetensors(source: Path, output: Path) -> None:
    for path in sorted(source.glob("*.bin")):
        _save(torch.load(path, weights_only=True, mmap=True), output / f"{path.stem}.safetensors")


def _eager_trtllm(config: Mapping[str, Any], dtype: torch.dtype, source: Path, output: Path) -> None:
    """Torch at its best: the source is mapped, and each tensor is cut before it is cast or copied."""
    stored = {name: tensor for path in models.shard_files(source) for name, tensor in load_file(path).items()}
    for rank in range(TP):
        tensors = {
            "transformer.vocab_embedding.weight": stored["model.embed_tokens.weight"].to(dtype),
            "transformer.ln_f.weight": stored["model.norm.weight"].to(dtype),
            "lm_head.weight": stored["lm_head.weight"].chunk(TP)[rank].to(dtype),
        }
        for layer in range(config["num_hidden_layers"]):
            converted = _eager_layer(config, stored, layer, rank, dtype)
            tensors |= {f"transformer.layers.{layer}.{name}": tensor for name, tensor in converted.items()}
        _save(tensors, output / f"rank{rank}.safetensors")


def _eager_layer(config: Mapping[str, Any], stored: Tensors, layer: int, rank: int, dtype: torch.dtype) -> Tensors:
    def take(name: str, axis: int | None = None) -> torch.Tensor:
        whole = stored[f"model.layers.{layer}.{name}.weight"]
        return (whole if axis is None else whole.chunk(TP, axis)[rank]).to(dtype)

    heads, plain = config["num_attention_heads"] // TP, config["qk_nope_head_dim"]
    q, kv = (take(f"self_attn.{name}", 0).unflatten(0, (heads, -1)) for name in ("q_proj", "kv_b_proj"))
    absorbed = (kv[:, :plain].float().mT @ q[:, :plain].float()).to(dtype)  # most CPUs multiply halves slowly
    tensors = {
        "input_layernorm.weight": take("input_layernorm"),
        "post_layernorm.weight": take("post_attention_layernorm"),
        "attention.fused_a.weight": take("self_attn.kv_a_proj_with_mqa"),
        "attention.kv_a_layernorm.weight": take("self_attn.kv_a_layernorm"),
        "attention.q_b_proj": q.flatten(0, 1),
        "attention.kv_b_proj": torch.cat([kv[:, :plain].flatten(0, 1), kv[:, plain:].flatten(0, 1)]),
        "attention.fused_q_proj": torch.cat([absorbed, q[:, plain:]], 1).flatten(0, 1),
        "attention.dense.weight": take("self_attn.o_proj", 1),
    }
    if layer < config["first_k_dense_replace"]:
        dense = {"fc": take("mlp.gate_proj", 0), "gate": take("mlp.up_proj", 0), "proj": take("mlp.down_proj", 1)}
        return tensors | {f"mlp.{name}.weight": tensor for name, tensor in dense.items()}
    experts, halves = [f"mlp.experts.{n}" for n in range(config["n_routed_experts"])], ("up_proj", "gate_proj")
    fc = torch.cat([take(f"{expert}.{half}", 0) for expert in experts for half in halves])
    return tensors | {
        "mlp.router.weight": stored[f"model.layers.{layer}.mlp.gate.weight"].float(),
        "mlp.fc.weight": fc.unflatten(0, (len(experts), -1)),
        "mlp.proj.weight": torch.stack([take(f"{expert}.down_proj", 1) for expert in experts]),
        "mlp.shared_expert.fc.weight": torch.cat([take(f"mlp.shared_experts.{half}", 0) for half in halves]),
        "mlp.shared_expert.proj.weight": take("mlp.shared_experts.down_proj", 1),
    }
