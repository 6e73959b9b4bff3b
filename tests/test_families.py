"""Checkpoints that others wrote are rebuilt exactly from their ranks."""

import json

import numpy as np
import pytest
from checkpoints import assert_same, expert_of, loaded, nbytes, read_back, streamed
from safetensors import safe_open
from transformers_models import EXPERTS, MODELS, SPARSE

import fd_loader as fd

KV = {"k_proj", "v_proj"}
GATE_AND_UP = {"gate_up_proj", "input_linear"}
BY_OUTPUT = {"embed_tokens", "lm_head", "q_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "w1", "w3"}
BY_INPUT = {"o_proj", "down_proj", "w2", "output_linear"}


def one_of(copies):
    assert all(copy.tobytes() == copies[0].tobytes() for copy in copies)
    return copies[0]


def joined(name, parts, kv_heads):
    """A tensor from its tensor-parallel parts, as an engine's collectives would combine them."""
    module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if module in KV:
        repeats = max(1, len(parts) // kv_heads)
        return np.concatenate([one_of(parts[n : n + repeats]) for n in range(0, len(parts), repeats)])
    if module in GATE_AND_UP:
        return np.concatenate([np.split(part, 2, 1)[half] for half in range(2) for part in parts], 1)
    if module in BY_OUTPUT:
        return np.concatenate(parts)
    if module in BY_INPUT and not name.endswith("bias"):
        return np.concatenate(parts, -1)
    return one_of(parts)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("family", MODELS)
def test_tensor_parallel_ranks_rebuild_the_model(families, family, size):
    folder = families / family
    kv_heads = json.loads((folder / "config.json").read_text())["num_key_value_heads"]
    ranks = [loaded(fd.plan(folder, fd.Placement(tp_size=size, tp_rank=rank))) for rank in range(size)]
    assert_same({name: joined(name, [rank[name] for rank in ranks], kv_heads) for name in ranks[0]}, read_back(folder))


@pytest.mark.parametrize("family", SPARSE)
def test_expert_and_tensor_parallel_ranks_rebuild_the_model(families, family):
    folder, whole = families / family, read_back(families / family)
    kv_heads = json.loads((folder / "config.json").read_text())["num_key_value_heads"]
    layout = {"tensor_parallel_size": 2, "data_parallel_size": EXPERTS // 2, "enable_expert_parallel": True}
    ranks = [loaded(fd.plan(folder, fd.Placement.of_rank(rank, **layout))) for rank in range(EXPERTS)]
    rebuilt = {}
    for name, array in whole.items():
        if (expert := expert_of(name)) is not None:
            rebuilt[name] = ranks[expert].pop(name)
        elif array.ndim == 3:
            rebuilt[name] = np.concatenate([rank.pop(name) for rank in ranks])
        else:
            parts = [one_of([rank.pop(name) for rank in ranks[tp_rank::2]]) for tp_rank in range(2)]
            rebuilt[name] = joined(name, parts, kv_heads)
    assert_same(rebuilt, whole)
    assert not any(ranks)


def test_the_ranks_of_granite_equal_what_safetensors_reads(from_hub):
    checkpoint = from_hub("ibm-granite/granite-3.1-1b-a400m-instruct")
    plans = [fd.plan(checkpoint, fd.Placement(ep_size=4, ep_rank=rank)) for rank in range(4)]
    with safe_open(checkpoint.folder / "model.safetensors", "np") as file:
        assert all(sorted(plan) == file.keys() for plan in plans)
        for pairs in zip(*(fd.stream(plan, framework="numpy", progress=False) for plan in plans), strict=True):
            (name,), parts = {name for name, _ in pairs}, [array for _, array in pairs]
            whole = file.get_tensor(name)
            for part, expected in zip(parts, np.split(whole, 4) if whole.ndim == 3 else [whole] * 4, strict=True):
                assert part.dtype == expected.dtype and np.array_equal(part.view("u2"), expected.view("u2")), name
    assert streamed(plans[2])[1] <= 1.001 * nbytes(plans[2])
