"""Experts on demand give what resident experts give, within the budget."""

import gc
import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import paddle
import pytest
from checkpoints import watch_reads
from gguf_models import convert, original
from paddle import nn
from safetensors.numpy import save_file

import fd_loader as fd

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARTS = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
EXPERT = 3 * 64 * 64 * 4


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, *original("qwen3_moe", folder)


def store_of(source, experts, *placement, **options):
    return fd.ExpertStore(source, experts * EXPERT, *placement, **{"framework": "numpy", **options})


def assert_expert(weights, tensors, layer, expert):
    assert set(weights) == set(PARTS)
    for part in PARTS:
        np.testing.assert_array_equal(weights[part], tensors[f"model.layers.{layer}.mlp.experts.{expert}.{part}"])


@pytest.fixture
def reads(monkeypatch):
    return watch_reads(monkeypatch)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_a_miss_reads_one_expert_and_the_least_recently_used_leaves(qwen, tmp_path, reads, form):
    folder, config, tensors = qwen
    with store_of(folder if form == "safetensors" else convert(config, tensors, tmp_path / "m.gguf"), 2) as store:
        assert not reads
        for key in [(0, 1), (1, 3), (0, 1), (0, 2), (0, 1)]:
            assert_expert(store.get(*key), tensors, *key)
        assert store.resident == [(0, 2), (0, 1)]
        stats = store.stats
        assert (stats.hits, stats.misses, stats.evictions, stats.peak_bytes) == (2, 3, 1, 2 * EXPERT)
        assert sum(read.size for read in reads) == stats.fetched_bytes == 3 * EXPERT
        assert store.dense.keys() == {name for name in tensors if ".experts." not in name}
        assert all((tensor == tensors[name]).all() for name, tensor in store.dense.items())


def test_gguf_experts_come_packed_or_dequantized(qwen, tmp_path):
    _, config, tensors = qwen
    kind = gguf.GGMLQuantizationType.Q4_0
    path = convert(config, tensors, tmp_path / "m.gguf", kind)
    packed = gguf.quantize(tensors["model.layers.1.mlp.experts.2.up_proj.weight"], kind)
    with fd.ExpertStore(path, 3 * packed.nbytes) as store:
        np.testing.assert_array_equal(store.get(1, 2)["up_proj.weight"].numpy(), packed)
    with store_of(fd.dequantize(fd.open_checkpoint(path)), 1, orientation="paddle") as store:
        np.testing.assert_array_equal(store.get(1, 2)["up_proj.weight"], gguf.dequantize(packed, kind).T)


def test_a_rank_knows_stacked_experts_by_their_number_in_the_model(tmp_path):
    stack = np.arange(4 * 6 * 2, dtype=np.float32).reshape(4, 6, 2)
    save_file({"model.layers.0.mlp.experts.down_proj": stack}, tmp_path / "model.safetensors")
    with store_of(tmp_path, 1, fd.Placement(ep_size=2, ep_rank=1, expert_map=[0, 2, 3, 1])) as store:
        assert list(store.sizes) == [(0, 1), (0, 3)]
        np.testing.assert_array_equal(store.get(0, 3)["down_proj"], stack[3])
        store.prefetch(0, range(4))
        store.wait()
        assert store.resident == [(0, 3), (0, 1)]
        with pytest.raises(fd.LoaderError, match="no expert 2 in layer 0"):
            store.get(0, 2)


def test_prefetching_runs_in_the_background_and_never_evicts_what_it_was_asked_for(qwen, reads):
    folder, _, tensors = qwen
    with store_of(folder, 2) as store:
        store.prefetch(1, [3, 0, 2, 1])
        store.wait()
        assert store.resident == [(1, 3), (1, 0)]
        for expert in (3, 0, 2, 1):
            assert_expert(store.get(1, expert), tensors, 1, expert)
            store.wait()
        assert (store.stats.hits, store.stats.misses, store.stats.prefetches) == (4, 0, 4)
    assert threading.current_thread() not in {read.thread for read in reads}


def test_experts_in_use_stay_and_evicted_ones_remain_valid(qwen):
    folder, _, tensors = qwen
    with store_of(folder, 2) as store, store.use(0, 0):
        kept = store.get(0, 1)
        store.get(0, 2)
        with store.use(0, 3), pytest.raises(fd.LoaderError, match="experts in use leave too little"):
            store.get(1, 0)
        assert store.resident == [(0, 0), (0, 3)]
    assert_expert(kept, tensors, 0, 1)
    with pytest.raises(fd.LoaderError, match="closed"):
        store.get(0, 0)


def test_a_miss_reuses_the_memory_of_the_expert_that_it_evicts(tmp_path):
    tensors = {f"model.layers.0.mlp.experts.{n}.w.weight": np.full((256, 256), n, np.float32) for n in range(6)}
    save_file(tensors, tmp_path / "model.safetensors")
    with fd.ExpertStore(tmp_path, 1 << 18, framework="numpy") as store:
        assert len({store.get(0, n)["w.weight"].ctypes.data for n in range(6)}) == 1


def test_many_threads_share_a_store(qwen):
    folder, _, tensors = qwen

    def work(seed):
        rng = random.Random(seed)
        for _ in range(150):
            layer, chosen = rng.randrange(2), rng.sample(range(4), 2)
            store.prefetch(layer, chosen)
            with store.use(layer, chosen[0]) as weights:
                assert_expert(weights, tensors, layer, chosen[0])

    with store_of(folder, 3) as store, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
        assert store.stats.hits + store.stats.misses == 450
        assert store.stats.peak_bytes == 3 * EXPERT


def test_a_failed_prefetch_is_reported_on_use_and_keeps_no_room(qwen, tmp_path):
    path = convert(*qwen[1:], tmp_path / "m.gguf")
    with store_of(path, 2) as store:
        store.get(0, 0)
        os.utime(path, ns=(0, 0))
        store.prefetch(0, [1])
        store.wait()
        with pytest.raises(fd.LoaderError, match="was changed"):
            store.get(0, 1)
        assert (store.resident, store.stats.resident_bytes) == ([(0, 0)], EXPERT)


def test_a_dropped_store_leaves_no_open_file(qwen):
    gc.collect()
    before = set(os.listdir("/proc/self/fd"))
    store_of(qwen[0], 1).get(0, 0)
    assert set(os.listdir("/proc/self/fd")) <= before


def test_bad_arguments(qwen, tmp_path, reads):
    with pytest.raises(fd.LoaderError, match=f"smaller than one expert; it must be at least {EXPERT}"):
        fd.ExpertStore(qwen[0], EXPERT - 1)
    with pytest.raises(fd.LoaderError, match="budget must be a positive whole number"):
        fd.ExpertStore(qwen[0], "1GB")
    with pytest.raises(fd.LoaderError, match="no routed experts"):
        store_of(qwen[0], 1, fd.Placement(role="attention"))
    with pytest.raises(fd.LoaderError, match='framework="paddle"'):
        store_of(qwen[0], 1).attach_expert(nn.Linear(2, 2), 0, 0)
    with pytest.raises(fd.LoaderError, match="do not fit the target"):
        store_of(qwen[0], 1, framework="paddle").attach_expert(nn.Linear(2, 2), 0, 0)
    assert not reads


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
    save_file({f"layers.0.block_sparse_moe.{k}.weight": v for k, v in stored.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with paddle.LazyGuard():
        moe = GraniteMoe(config)
    model = nn.LayerDict({"layers": nn.LayerList([nn.LayerDict({"block_sparse_moe": moe})])})
    tokens = paddle.to_tensor(rng.standard_normal((5, 8), np.float32))

    with fd.ExpertStore(tmp_path, 18 * 8 * 4, orientation="paddle") as store, paddle.no_grad():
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


def test_granite_with_a_quarter_of_its_experts_equals_the_resident_model():
    import huggingface_hub
    import torch
    from safetensors import safe_open
    from transformers import GraniteMoeConfig
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

    try:
        checkpoint = fd.open_checkpoint(GRANITE)
    except fd.LoaderError:
        try:
            huggingface_hub.list_repo_files(GRANITE)
        except Exception as error:
            pytest.skip(f"the hub cannot be reached: {error}")
        raise
    config = checkpoint.config.values
    layers = range(config["num_hidden_layers"])
    stacks = [tensor for name, tensor in checkpoint.items() if name.endswith("put_linear.weight")]
    budget = sum(tensor.astype(np.dtype(np.float32)).nbytes for tensor in stacks) // 4
    tokens = paddle.to_tensor(np.random.default_rng(0).standard_normal((2, config["hidden_size"]), np.float32))

    def stored(layer):
        found = {}
        for path in checkpoint.folder.glob("*.safetensors"):
            with safe_open(path, "torch") as file:
                for name in ("router.layer", "input_linear", "output_linear"):
                    if (full := f"model.layers.{layer}.block_sparse_moe.{name}.weight") in set(file.keys()):
                        found[name] = file.get_tensor(full).float()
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

    with torch.device("meta"):
        theirs = GraniteMoeMoE(GraniteMoeConfig.from_pretrained(checkpoint.folder))
    for layer in layers:
        weights = stored(layer)
        theirs.load_state_dict({f"{name}.weight": tensor for name, tensor in weights.items()}, assign=True)
        with torch.no_grad():
            expected = theirs(torch.tensor(tokens.numpy())[None])[0].numpy()
        np.testing.assert_allclose(outputs[layer], expected, atol=1e-4 * np.abs(expected).max())
        if layer in (layers[0], layers[-1]):
            resident = resident_moe(config, {name: tensor.numpy() for name, tensor in weights.items()})
            np.testing.assert_array_equal(outputs[layer], resident(tokens).numpy())
