"""Damaged inputs give a `LoaderError` or the right result. `FUZZ_ROUNDS` and `FUZZ_SEED` dig deeper."""

import contextlib
import copy
import json
import os
import pickle
import random
import zipfile

import gguf
import gguf_models
import numpy as np
import pytest
import safetensors
from checkpoints import (
    BF16,
    ERNIE_MOE,
    INDEX,
    QWEN_MOE,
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
from fd_loader.cli import main

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
NUMBERS = [0, 1, -1, 2, 3, 4, 6, 24, 1.0, 2.0, 24.0, 0.5, 65536, 2**31, 2**39, 2**63, 2**64, 1e300, float("nan")]
TEXTS = ["", ".", "1", "F32", "I32", "BF16", "fp8", "mixtral", "deepseek_v3", "ernie4_5_moe_vl", "\0", "\ud800"]
ODDITIES = [*NUMBERS, *TEXTS, "9" * 5000, None, True, False, [], {}, [[]], [0], [1, 2], [0, 4], [2**40] * 3, {"a": 1}]
TINY = arrays({"a": (2, 3), "b": (2, 3), "one": (1,), "two": (1,), "scalar": (), "other": (), "empty": (0, 2)})


@pytest.fixture
def rng(request):
    return random.Random(f"{os.environ.get('FUZZ_SEED', 0)} {request.node.name}")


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


def test_we_agree_with_safetensors_on_what_is_valid(tmp_path, rng):
    path = write(tmp_path, TINY) / "model.safetensors"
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


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles(tmp_path, rng, protocol):
    path = tmp_path / "model.pdparams"
    original = pickle.dumps(TINY | {"half": np.ones((2, 2), BF16).T}, protocol)
    for _ in range(2 * ROUNDS):
        path.write_bytes(data := scrambled(rng, original))
        with contextlib.suppress(fd.LoaderError):
            for array in loaded(fd.open_checkpoint(path)).values():
                stored = array.tobytes()
                assert array.ndim > 1 or stored in data or stored.decode("latin-1").encode() in data


@pytest.mark.parametrize("damage", ["archive", "pickle", "before zip"])
def test_pytorch_pickles(tmp_path, rng, damage):
    import torch

    path, state = tmp_path / "model.bin", {name: torch.tensor(array) for name, array in TINY.items()}
    torch.save(state | {"window": state["a"][:, 1:]}, path, _use_new_zipfile_serialization=damage != "before zip")
    original = path.read_bytes()
    if damage == "pickle":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(ROUNDS):
        if damage == "pickle":  # packed again, or the archive's checksum would catch nearly everything
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, scrambled(rng, data) if name.endswith("data.pkl") else data)
        else:
            path.write_bytes(scrambled(rng, original))
        with contextlib.suppress(fd.LoaderError):
            data = path.read_bytes()
            for array in loaded(fd.open_checkpoint(path)).values():
                assert all(value.tobytes() in data for value in array.flat[:8]), data


@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # random bytes as scales
@pytest.mark.parametrize("architecture", ["llama", "deepseek2"])
def test_gguf_headers(tmp_path, rng, architecture):
    def describe(writer):
        writer.add_block_count(1)
        writer.add_head_count(2)
        writer.add_embedding_length(32)
        writer.add_feed_forward_length(4)
        writer.add_expert_count(2)
        writer.add_token_list(["a", "bc"])

    kind = gguf.GGMLQuantizationType.Q4_0
    shapes = {"attn_q": (32, 32), "ffn_up_exps": (2, 4, 32), "attn_k_b": (2, 32, 32), "attn_v_b": (2, 4, 32)}
    tensors = {f"blk.0.{name}.weight": (gguf.quantize(array, kind), kind) for name, array in arrays(shapes).items()}
    path = gguf_models.write(
        tmp_path / "m.gguf", architecture, arrays({"token_embd.weight": (2, 32)}) | tensors, describe
    )
    intact, length = path.read_bytes(), gguf.GGUFReader(path).data_offset
    opened = 0
    for _ in range(2 * ROUNDS):
        data = bytearray(intact)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(length)] = rng.choice([0, 1, 2, 8, 9, 255, rng.randrange(256)])
        path.write_bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)
        with contextlib.suppress(fd.LoaderError):
            checkpoint = fd.open_checkpoint(path)
            assert nbytes(loaded(fd.dequantize(checkpoint))) < 32 * len(intact)
            opened += 1
            fd.plan(checkpoint, fd.Placement(tp_size=2, ep_size=2))
    assert 0.05 < opened / (2 * ROUNDS) < 0.95


def test_expert_maps(tmp_path, rng, capsys):
    folder, path = write(tmp_path / "model", model(QWEN_MOE), QWEN_MOE), tmp_path / "map.json"
    rows = [[7, 6, 5, 4, 3, 2, 1, 0, 3, 3], [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]]
    layout = ["-dp", "2", "--enable-expert-parallel", "--redundant-experts", "2", "--expert-map", str(path)]
    for number in range(ROUNDS):
        table = rng.choice([rows[0], rows, {"ep_rank_to_expert_id_list": rows}])
        damaged = json.dumps(mutated(rng, table)).encode() if number % 4 else scrambled(rng, json.dumps(table).encode())
        path.write_bytes(damaged)
        status, printed = main(["inspect", str(folder), "--json", *layout]), capsys.readouterr()
        if status:
            assert printed.err.startswith("fd-loader: error:"), damaged
            continue
        table = json.loads(damaged)
        table = table["ep_rank_to_expert_id_list"] if isinstance(table, dict) else table
        held = [expert for rank in json.loads(printed.out)["ranks"] for expert in rank["experts"]]
        assert held in (table, table[0]) and set(held) == set(range(8)), damaged


def test_the_index(tmp_path, rng):
    path = write(tmp_path, TINY, shards=3) / INDEX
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
def test_the_config_and_the_kv_scales(tmp_path, rng, name):
    tensors = paddle_form(model(ERNIE_MOE, "ernie"))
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
            assert main(["inspect", str(tmp_path)]) in (0, 1)
