"""Small checkpoints written by the formats' own writers, and what a rank should hold of them, in eager NumPy."""

import json
import os
import pickle
import subprocess
import sys
import threading
import zlib
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

import fd_loader as fd

BF16 = np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
INDEX = "model.safetensors.index.json"
DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}

# No matrix is square, so each shows its orientation, and a head is not hidden_size / heads wide.
LLAMA = {
    "model_type": "llama",
    "torch_dtype": "float32",
    "vocab_size": 100,
    "hidden_size": 40,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
}
QWEN_MOE = LLAMA | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 24}
ERNIE_MOE = LLAMA | {
    "model_type": "ernie4_5_moe",
    "moe_num_experts": 4,
    "moe_intermediate_size": 24,
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": 1,
}


def values(name, *shape, dtype=np.float32):
    """Random numbers that depend on the name alone."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return np.asarray(rng.random(shape, np.float32) * 100).astype(dtype)


def arrays(shapes, dtype=np.float32):
    return {name: values(name, *shape, dtype=dtype) for name, shape in shapes.items()}


def mlp_shapes(prefix, hidden, inner):
    return {
        f"{prefix}.gate_proj.weight": (inner, hidden),
        f"{prefix}.up_proj.weight": (inner, hidden),
        f"{prefix}.down_proj.weight": (hidden, inner),
    }


def layer_shapes(config, prefix, experts=0):
    hidden = config["hidden_size"]
    q, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    shapes = {
        f"{prefix}.input_layernorm.weight": (hidden,),
        f"{prefix}.post_attention_layernorm.weight": (hidden,),
        f"{prefix}.self_attn.q_proj.weight": (q, hidden),
        f"{prefix}.self_attn.k_proj.weight": (kv, hidden),
        f"{prefix}.self_attn.v_proj.weight": (kv, hidden),
        f"{prefix}.self_attn.o_proj.weight": (hidden, q),
    }
    if not experts:
        return shapes | mlp_shapes(f"{prefix}.mlp", hidden, config["intermediate_size"])
    inner = config["moe_intermediate_size"]
    shapes[f"{prefix}.mlp.gate.weight"] = (experts, hidden)
    for number in range(experts):
        shapes |= mlp_shapes(f"{prefix}.mlp.experts.{number}", hidden, inner)
    if config.get("moe_num_shared_experts"):
        shapes |= mlp_shapes(f"{prefix}.mlp.shared_experts", hidden, inner)
    return shapes


def draft_shapes(config, prefix, experts=0):
    """A multi-token-prediction block: a layer, and what joins it to the main model."""
    hidden, (root, kind, number) = config["hidden_size"], prefix.rsplit(".", 2)
    if kind == "mtp_block":
        *norms, joining = (f"{root}.mtp_{name}.{number}" for name in ("emb_norm", "hidden_norm", "linear_proj"))
    else:
        *norms, joining = (f"{prefix}.{name}" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj"))
    shapes = {f"{name}.weight": (hidden,) for name in norms} | {f"{joining}.weight": (hidden, 2 * hidden)}
    return layer_shapes(config, prefix, experts) | shapes


def model(config, root="model"):
    """A decoder's tensors in PyTorch's form: unfused and `[out, in]`."""
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {f"{root}.embed_tokens.weight": table, f"{root}.norm.weight": table[1:]}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    experts = config.get("num_experts") or config.get("moe_num_experts", 0)
    for layer in range(config["num_hidden_layers"]):
        sparse = layer >= config.get("moe_layer_start_index", 0)
        shapes |= layer_shapes(config, f"{root}.layers.{layer}", experts if sparse else 0)
    return arrays(shapes)


def transposed(tensors):
    return {name: a if a.ndim != 2 or "embed_tokens" in name else a.T for name, a in tensors.items()}


def paddle_form(tensors):
    """The same model as ERNIE's Paddle releases store it: fused and `[in, out]`."""
    fused = dict(tensors)
    for whole, parts in {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}.items():
        for name in tensors:
            if f".{parts[0]}." in name:
                pieces = [fused.pop(name.replace(parts[0], part)) for part in parts]
                fused[name.replace(parts[0], whole)] = np.concatenate(pieces)
    return transposed(fused)


def expert_of(name):
    number = name.partition(".experts.")[2].partition(".")[0]
    return int(number) if number.isdecimal() else None


def with_experts(tensors, experts):
    return {name: array for name, array in tensors.items() if expert_of(name) in (None, *experts)}


def tp_share(tensors, size, rank, kv_heads=2, whole=()):
    """A rank's part of tensors in PyTorch's form. Names that hold one of the words in `whole` are not cut."""
    share = {}
    for name, array in tensors.items():
        module, part = name.split(".")[-2:]
        module = "eh_proj" if "mtp_linear_proj" in name else module
        if any(word in name for word in whole):
            share[name] = array
        elif module in ("k_proj", "v_proj") and kv_heads < size:
            share[name] = np.split(array, kv_heads)[rank // (size // kv_heads)]
        elif module in ("o_proj", "down_proj") and part != "bias":
            share[name] = np.split(array, size, axis=1)[rank]
        elif module in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "eh_proj", "embed_tokens", "lm_head"):
            share[name] = np.array_split(array, size)[rank]
        else:
            share[name] = array
    return share


def kv_scales(layers, value=0.0123, prefix="ernie.layers"):
    names = (f"{prefix}.{n}.self_attn.cache{side}_matmul.activation_scale" for n in range(layers) for side in "kv")
    return dict.fromkeys(names, value)


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def write_file(path, tensors):
    """Safetensors, or the pickle that `paddle.save` makes of a flat dict, by the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
    if path.suffix == ".pdparams":
        path.write_bytes(pickle.dumps(tensors, protocol=4))
    else:
        safetensors.numpy.save_file(tensors, path)
    return path


def write(folder, tensors, config=None, shards=1, index=True):
    """A checkpoint folder. Tensors are dealt to the shards in turn, so every layer is scattered."""
    names = [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    weight_map = {tensor: names[n % shards] for n, tensor in enumerate(tensors)}
    for name in names:
        write_file(folder / name, {key: array for key, array in tensors.items() if weight_map[key] == name})
    if shards > 1 and index:
        write_json(folder / INDEX, {"metadata": {}, "weight_map": weight_map})
    if config is not None:
        write_json(folder / "config.json", config)
    return folder


def framed(header, data=b""):
    """A safetensors file with any header at all."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def read_back(folder):
    """A folder's tensors, by the safetensors package."""
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for path in Path(folder).glob("*.safetensors")
        for name, entry in safetensors.deserialize(path.read_bytes())
    }


def streamed(tensors, **options):
    """The tensors as arrays, and the bytes that were asked of storage for them."""
    reads = []
    pairs = fd.stream(
        tensors, framework="numpy", progress=False, observer=lambda _, __, data: reads.append(len(data)), **options
    )
    return dict(pairs), sum(reads)


Read = namedtuple("Read", "path size thread")


def watch_reads(monkeypatch):
    """A list that gains every request for weights that the kernel answers from now on."""
    reads, preadv = [], os.preadv

    def watched(descriptor, buffers, offset):
        size = preadv(descriptor, buffers, offset)
        reads.append(Read(Path(os.readlink(f"/proc/self/fd/{descriptor}")), size, threading.current_thread()))
        return size

    monkeypatch.setattr(os, "preadv", watched)
    return reads


def loaded(tensors):
    return fd.load(tensors, framework="numpy", progress=False)


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def assert_same(actual, expected):
    """The same names, shapes, types and bits."""
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
        assert actual[name].tobytes() == array.tobytes(), name


def assert_reads_only(tensors, expected):
    """The right tensors, for their own bytes and at most the gaps of 256 that neighbours in a file may share."""
    actual, count = streamed(tensors)
    assert_same(actual, expected)
    assert count <= nbytes(expected) + 256 * len(expected)


def run_python(*arguments, timeout=300):
    """What a fresh interpreter prints."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
