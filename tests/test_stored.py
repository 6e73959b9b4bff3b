"""What version 1 wrote must open for ever. Never write `stored/` again: a new format gets folders of its own.

| Folder | Content |
| --- | --- |
| `model` | `checkpoints.model` of its config, less 50, in bfloat16 |
| `cache` | Its entry for `RANK`. Blocks are of 256 bytes at most, so that tensors have several. |
| `ranks` | `fd-loader shard model ranks -tp 2` |
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoints import assert_same, loaded, read_back, tp_share
from reference_quantizers import per_channel

import fd_loader as fd
from fd_loader.cli import main

STORED = Path(__file__).with_name("stored")
RANK = fd.Placement(tp_size=2, tp_rank=1, ep_size=2, ep_rank=1)
LAYER = "model.layers.0"


def parameters(whole):
    """FastDeploy's for `RANK` under wfp8afp8, in eager NumPy."""
    own = tp_share(whole, 2, 1, whole=[".experts."])

    def quantized(block, *projections):
        return per_channel(np.vstack([own[f"{LAYER}.{block}.{name}_proj.weight"] for name in projections]))

    def experts(*projections):
        return map(np.stack, zip(*(quantized(f"mlp.experts.{n}", *projections) for n in (2, 3)), strict=True))

    made = {name: array for name, array in own.items() if name.endswith("norm.weight")}
    embedding = whole["model.embed_tokens.weight"]
    made["model.embed_tokens.embeddings.weight"] = np.pad(embedding, [(0, 64 - len(embedding)), (0, 0)])[32:]
    made["lm_head.linear.weight"] = own["lm_head.weight"].T
    made[f"{LAYER}.mlp.gate.weight"] = own[f"{LAYER}.mlp.gate.weight"].T
    for name, pair in {
        "self_attn.qkv_proj.weight": quantized("self_attn", "q", "k", "v"),
        "self_attn.o_proj.weight": quantized("self_attn", "o"),
        "mlp.experts.up_gate_proj_weight": experts("gate", "up"),
        "mlp.experts.down_proj_weight": experts("down"),
    }.items():
        made[f"{LAYER}.{name}"], made[f"{LAYER}.{name}_scale"] = pair
    return made


def copy_of_model(folder):
    """The model with its cache inside, in new inodes with new times, as a checkout leaves them."""
    shutil.copytree(STORED / "model", folder, copy_function=shutil.copyfile)
    shutil.copytree(STORED / "cache", folder / ".cache" / "fd_loader", copy_function=shutil.copyfile)
    return folder


def cached(folder):
    return fd.cached(folder, RANK, quantization="wfp8afp8", progress=False)


def test_an_entry_of_format_1_is_a_hit(tmp_path):
    folder = copy_of_model(tmp_path / "model")
    (entry,) = (folder / ".cache" / "fd_loader").iterdir()
    for _ in ("by its hashes", "by its new stamps"):
        tensors = cached(folder)
        assert_same(loaded(tensors), parameters(read_back(folder)))
        assert tensors.hit and tensors.entry.path == entry and tensors.entry.manifest["version"] == 1
    assert main(["cache", "verify", str(folder)]) == 0


@pytest.mark.parametrize("rank", [0, 1])
def test_rank_folders(rank):
    planned = fd.plan(STORED / "ranks", fd.Placement(tp_size=2, tp_rank=rank))
    assert_same(loaded(planned), tp_share(read_back(STORED / "model"), 2, rank))
