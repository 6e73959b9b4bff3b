"""What version 1 wrote must open for ever. Never write `stored/` again: a new format gets folders of its own.

| Folder | Content |
| --- | --- |
| `model` | `checkpoints.model` of its config, less 50, in bfloat16 |
| `cache` | Its entry for `RANK`. Blocks are of 256 bytes at most, so that tensors have several. |
| `ranks` | `fd-loader shard model ranks -tp 2` |
| `cache-tied` | The entry for `RANK` of `tied_model`, by release 0.1.0, which took the embedding for the head |
| `cache-with-code` | As `cache`, with the hash of the code that made it, its stamps and its receipt |
| `ranks-marked` | As `ranks`, with a mark in each file and a `kv_cache_scale.json` of 0.5 |
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoints import assert_same, kv_scales, loaded, read_back, tp_share, watch_reads, write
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


def copy_of_model(folder, cache="cache"):
    """The model with its cache inside, in new inodes with new times, as a checkout leaves them."""
    shutil.copytree(STORED / "model", folder, copy_function=shutil.copyfile)
    shutil.copytree(STORED / cache, folder / ".cache" / "fd_loader", copy_function=shutil.copyfile)
    return folder


def cached(folder):
    return fd.cached(folder, RANK, quantization="wfp8afp8", progress=False)


def tied_model(folder, change=0):
    """The model with the tie flag set, and a stored head that is its embedding but for `change` in one value."""
    tensors = dict(sorted(read_back(STORED / "model").items()))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["lm_head.weight"][-1, -1] += change
    config = json.loads((STORED / "model" / "config.json").read_text()) | {"tie_word_embeddings": True}
    return write(folder, tensors, config, shards=2)


@pytest.mark.parametrize("cache", ["cache", "cache-with-code"])
def test_an_entry_of_format_1_is_a_hit(tmp_path, monkeypatch, cache):
    folder = copy_of_model(tmp_path / "model", cache)
    (entry,) = folder.glob(".cache/fd_loader/*/manifest.json")
    reads = watch_reads(monkeypatch)
    for by_its_bytes in (True, False):
        reads.clear()
        tensors = cached(folder)
        assert bool(reads) == by_its_bytes
        assert_same(loaded(tensors), parameters(read_back(folder)))
        assert tensors.hit and tensors.entry.path == entry.parent and tensors.entry.manifest["version"] == 1
    assert main(["cache", "verify", str(folder)]) == 0


def test_a_stored_receipt_shows_that_its_entry_was_deleted(tmp_path, capsys):
    folder = copy_of_model(tmp_path / "model", "cache-with-code")
    shutil.rmtree(cached(folder).entry.path)
    assert main(["cache", "verify", str(folder)]) == 1 and "TP rank 1 of 2, EP rank 1 of 2" in capsys.readouterr().out


@pytest.mark.parametrize("changes", [[0, 0, 8], [8]])
def test_an_entry_that_was_planned_otherwise_is_a_hit_only_while_its_bytes_are_right(tmp_path, changes):
    shutil.copytree(STORED / "cache-tied", tmp_path / ".cache" / "fd_loader")
    for change in changes:
        tensors = cached(tied_model(tmp_path, change))
        assert_same(loaded(tensors), parameters(read_back(tmp_path)))
        assert tensors.hit == (not change)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", ["ranks", "ranks-marked"])
def test_rank_folders(name, rank):
    planned = fd.plan(STORED / name, fd.Placement(tp_size=2, tp_rank=rank))
    scales = kv_scales(1, np.float32(224), "model.layers") if name == "ranks-marked" else {}
    assert_same(loaded(planned), tp_share(read_back(STORED / "model"), 2, rank) | scales)


def test_stored_marks_are_understood(tmp_path):
    root = shutil.copytree(STORED / "ranks-marked", tmp_path / "cut")
    shutil.copy(root / "rank0" / "model.safetensors", root / "rank1")
    with pytest.raises(fd.LoaderError, match="holds rank 0 of 2"):
        fd.open_checkpoint(root)
