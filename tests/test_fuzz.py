"""Damaged inputs give a `LoaderError` or the right result. Set `FUZZ_ROUNDS` to dig deeper."""

import contextlib
import copy
import json
import os
import pickle
import random

import numpy as np
import pytest
import safetensors
from checkpoints import (
    BF16,
    ERNIE_MOE,
    INDEX,
    arrays,
    assert_same,
    framed,
    kv_scales,
    loaded,
    model,
    nbytes,
    paddle_form,
    write,
    write_json,
)

import fd_loader as fd

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
NUMBERS = [0, 1, -1, 2, 3, 4, 6, 24, 1.0, 2.0, 24.0, 0.5, 65536, 2**31, 2**39, 2**63, 2**64, 1e300, float("nan")]
TEXTS = ["", ".", "1", "F32", "I32", "BF16", "fp8", "mixtral", "deepseek_v3", "ernie4_5_moe_vl", "\0", "\ud800"]
ODDITIES = [*NUMBERS, *TEXTS, "9" * 5000, None, True, False, [], {}, [[]], [0], [1, 2], [0, 4], [2**40] * 3, {"a": 1}]
TINY = arrays({"a": (2, 3), "b": (2, 3), "one": (1,), "two": (1,), "scalar": (), "other": (), "empty": (0, 2)})


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(rng, value):
    """JSON with a few values replaced, removed or exchanged."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (spots := list(places(value))):
            break
        (parent, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
        if (chance := rng.random()) < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(other[other_key] if chance < 0.3 else rng.choice(ODDITIES))
    return value


def scrambled(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        new = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(data)]), b"\xff" * 4, b" "])
        data[at : at + rng.choice([0, len(new), len(new), 1])] = new
    return bytes(data)


def test_we_agree_with_safetensors_on_what_is_valid(tmp_path):
    rng, path = random.Random(0), write(tmp_path, TINY) / "model.safetensors"
    original = path.read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    header, body = json.loads(original[8:end]) | {"__metadata__": {"format": "np"}}, original[end:]
    for _ in range(4 * ROUNDS):
        if (chance := rng.random()) < 0.6:
            data = framed(mutated(rng, header), body)
        else:
            data = framed(scrambled(rng, original[8:end]), body) if chance < 0.9 else scrambled(rng, original)
        path.write_bytes(data)
        theirs = ours = None
        with contextlib.suppress(safetensors.SafetensorError):
            theirs = {name: (tuple(entry["shape"]), entry["data"]) for name, entry in safetensors.deserialize(data)}
        with contextlib.suppress(fd.LoaderError):
            ours = {name: (array.shape, array.tobytes()) for name, array in loaded(fd.open_checkpoint(path)).items()}
        beyond_numpy = theirs and any(max(shape, default=0) >= 2**59 for shape, _ in theirs.values())
        assert ours == theirs or (ours is None and beyond_numpy), data[: -len(body)]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickles(tmp_path, protocol):
    rng, path = random.Random(protocol), tmp_path / "model.pdparams"
    original = pickle.dumps(TINY | {"half": np.ones((2, 2), BF16).T}, protocol)
    for _ in range(2 * ROUNDS):
        path.write_bytes(data := scrambled(rng, original))
        with contextlib.suppress(fd.LoaderError):
            assert all(
                array.tobytes("A") in data for array in loaded(fd.open_checkpoint(path)).values() if array.ndim < 2
            )


def test_the_index(tmp_path):
    rng, path = random.Random(0), write(tmp_path, TINY, shards=3) / INDEX
    original = path.read_bytes()
    for number in range(ROUNDS):
        damaged = scrambled(rng, original) if number % 2 else json.dumps(mutated(rng, json.loads(original))).encode()
        path.write_bytes(damaged)
        try:
            tensors = loaded(fd.plan(tmp_path))
        except fd.LoaderError:
            continue
        assert_same(tensors, {name: TINY[name] for name in json.loads(damaged)["weight_map"]})


CONFIG = ERNIE_MOE | {
    "architectures": ["Ernie4_5_MoeForCausalLM"],
    "dtype": "float32",
    "transformers_version": "4.56.0",
    "remove_tail_layer": 0,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8], "kv_cache_quant_type": None},
    "text_config": {},
    "vision_config": {"num_heads": 2, "embed_dim": 8},
}


@pytest.mark.parametrize("name", ["config.json", "kv_cache_scale.json"])
def test_the_config_and_the_kv_scales(tmp_path, name):
    rng, tensors = random.Random(0), paddle_form(model(ERNIE_MOE, "ernie"))
    write_json(write(tmp_path, tensors, CONFIG) / "kv_cache_scale.json", kv_scales(2, [1, 2]))
    original = (tmp_path / name).read_bytes()
    placements = [{}, {"tp_size": 2}, {"tp_size": 4, "ep_size": 2, "sequence_parallel": True}, {"pp_size": 2}]
    choices = [{}, {"unfuse": True, "pad_vocab": True}, {"orientation": "torch", "dtype": "float16"}]
    for number in range(ROUNDS):
        damaged = json.dumps(mutated(rng, json.loads(original))).encode() if number % 4 else scrambled(rng, original)
        (tmp_path / name).write_bytes(damaged)
        with contextlib.suppress(fd.LoaderError):
            planned = fd.plan(tmp_path, fd.Placement(**rng.choice(placements)), **rng.choice(choices))
            assert nbytes(planned) < 2 * nbytes(tensors), damaged
            assert all(np.isfinite(array).all() for array in loaded(planned).values()), damaged
