"""Paddle layers that borrow their experts from a store."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors import safe_open
from safetensors.numpy import save_file

import fd_loader as fd

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class GraniteExpert(nn.Layer):
    def __init__(self, hidden, inner):
        super().__init__()
        self.input_linear = nn.Linear(hidden, 2 * inner, bias_attr=False)
        self.output_linear = nn.Linear(inner, hidden, bias_attr=False)

    def forward(self, tokens):
        gate, up = self.input_linear(tokens).chunk(2, axis=-1)
        return self.output_linear(nn.functional.silu(gate) * up)


class GraniteRouter(nn.Layer):
    def __init__(self, hidden, experts, chosen):
        super().__init__()
        self.layer, self.chosen = nn.Linear(hidden, experts, bias_attr=False), chosen

    def forward(self, tokens):
        logits, experts = self.layer(tokens).topk(self.chosen)
        return nn.functional.softmax(logits), experts


class GraniteMoe(nn.Layer):
    def __init__(self, config):
        super().__init__()
        hidden, count = config["hidden_size"], config["num_local_experts"]
        self.router = GraniteRouter(hidden, count, config["num_experts_per_tok"])
        self.experts = nn.LayerList([GraniteExpert(hidden, config["intermediate_size"]) for _ in range(count)])

    def forward(self, tokens):
        gates, experts = self.router(tokens)
        total = paddle.zeros_like(tokens)
        for number in np.unique(experts.numpy()).tolist():
            total += (gates * (experts == number).cast("float32")).sum(-1, keepdim=True) * self.experts[number](tokens)
        return total


def test_attaching_a_whole_model_and_a_forward_that_raises(tmp_path):
    config = {"model_type": "granitemoe", "hidden_size": 8, "intermediate_size": 6, "vocab_size": 4}
    config |= {"num_attention_heads": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
    shapes = {"router.layer": (4, 8), "input_linear": (4, 12, 8), "output_linear": (4, 8, 6)}
    rng = np.random.default_rng(0)
    stored = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    rest = {
        "embed_tokens": (4, 8),
        "norm": (8,),
        "layers.0.input_layernorm": (8,),
        "layers.0.post_attention_layernorm": (8,),
    }
    rest |= {f"layers.0.self_attn.{side}_proj": (8, 8) for side in "qkvo"}
    tensors = {f"{name}.weight": np.ones(shape, np.float32) for name, shape in rest.items()}
    tensors |= {f"layers.0.block_sparse_moe.{name}.weight": array for name, array in stored.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with paddle.LazyGuard():
        moe = GraniteMoe(config)
    layer = {name: nn.LayerNorm(8, bias_attr=False) for name in ("input_layernorm", "post_attention_layernorm")}
    layer["self_attn"] = nn.LayerDict({f"{side}_proj": nn.Linear(8, 8, bias_attr=False) for side in "qkvo"})
    ends = {"embed_tokens": nn.Embedding(4, 8), "norm": nn.LayerNorm(8, bias_attr=False)}
    model = nn.LayerDict(ends | {"layers": nn.LayerList([nn.LayerDict(layer | {"block_sparse_moe": moe})])})
    tokens = paddle.to_tensor(rng.standard_normal((5, 8), np.float32))

    with fd.ExpertStore(tmp_path, 18 * 8 * 4, orientation="paddle") as store, paddle.no_grad():
        with pytest.raises(fd.LoaderError, match="do not fit the target"):
            store.attach_expert(nn.Linear(2, 2), 0, 0)
        store.attach(model)
        with pytest.raises(ValueError):
            moe.experts[0](tokens[:, :3])
        np.testing.assert_array_equal(moe(tokens), resident_moe(config, stored)(tokens))
        assert not any(parameter._is_initialized() for parameter in moe.experts.parameters())

    with fd.ExpertStore(tmp_path, 1 << 20, orientation="paddle") as larger, ThreadPoolExecutor(4) as pool:
        larger.attach(model)
        expected = resident_moe(config, stored).experts[0](tokens)
        for result in pool.map(moe.experts[0], [tokens] * 200):
            np.testing.assert_array_equal(result, expected)


def resident_moe(config, stored):
    with paddle.LazyGuard():
        moe = GraniteMoe(config)
    weights = {"router.layer.weight": stored["router.layer"].T}
    for name in ("input_linear", "output_linear"):
        weights |= {f"experts.{number}.{name}.weight": matrix.T for number, matrix in enumerate(stored[name])}
    for name, parameter in moe.state_dict().items():
        paddle.to_tensor(np.ascontiguousarray(weights[name]))._share_buffer_to(parameter)
    return moe


def test_granite_with_a_quarter_of_its_experts_equals_the_resident_model(from_hub):
    checkpoint = from_hub(GRANITE)
    config = checkpoint.config.values
    layers = range(config["num_hidden_layers"])
    stacks = [tensor for name, tensor in checkpoint.items() if name.endswith("put_linear.weight")]
    budget = sum(tensor.astype(np.dtype(np.float32)).nbytes for tensor in stacks) // 4
    tokens = paddle.to_tensor(np.random.default_rng(0).standard_normal((2, config["hidden_size"]), np.float32))

    def stored(layer):
        found = {}
        for path in checkpoint.folder.glob("*.safetensors"):
            with safe_open(path, "np") as file:
                for name in ("router.layer", "input_linear", "output_linear"):
                    if (full := f"model.layers.{layer}.block_sparse_moe.{name}.weight") in set(file.keys()):
                        found[name] = file.get_tensor(full).astype(np.float32)
        return found

    with fd.ExpertStore(checkpoint, budget, dtype="float32", orientation="paddle") as store, paddle.no_grad():
        routers = fd.plan(checkpoint, dtype="float32", orientation="paddle")
        with paddle.LazyGuard():
            model = [GraniteMoe(config) for _ in layers]
        for layer, moe in enumerate(model):
            router = routers[f"model.layers.{layer}.block_sparse_moe.router.layer.weight"]
            fd.load_into(moe.router, {"layer.weight": router}, progress=False)
            store.attach_router(moe.router, layer, lambda output: output[1])
            for number, expert in enumerate(moe.experts):
                store.attach_expert(expert, layer, number)
        outputs = [moe(tokens).numpy() for moe in model]
        np.testing.assert_array_equal(model[0](tokens), outputs[0])  # fetched again after its eviction
        stats = store.stats
    assert stats.evictions and stats.prefetches and stats.peak_bytes <= budget

    for layer in layers:
        weights = stored(layer)
        expected = np.stack([in_numpy(weights, token, config["num_experts_per_tok"]) for token in tokens.numpy()])
        np.testing.assert_allclose(outputs[layer], expected, atol=1e-4 * np.abs(expected).max())
        if layer in (layers[0], layers[-1]):
            np.testing.assert_array_equal(outputs[layer], resident_moe(config, weights)(tokens).numpy())


def in_numpy(stored, token, chosen):
    """Granite's MoE block for one token."""
    logits = stored["router.layer"] @ token
    experts = np.argsort(logits)[-chosen:]
    gates = np.exp(logits[experts] - logits.max())
    total = 0
    for expert, share in zip(experts, gates / gates.sum(), strict=True):
        gate, up = np.split(stored["input_linear"][expert] @ token, 2)
        total += share * (stored["output_linear"][expert] @ (gate / (1 + np.exp(-gate)) * up))
    return total
