"""Experts on demand give what resident experts give, within the budget."""

import gc
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from checkpoints import watch_reads
from gguf_models import convert, original
from safetensors.numpy import save_file

import fd_loader as fd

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
    with fd.ExpertStore(path, 3 * packed.nbytes, framework="numpy") as store:
        np.testing.assert_array_equal(store.get(1, 2)["up_proj.weight"].view(np.uint8), packed)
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
        store_of(qwen[0], 1).attach_expert(object(), 0, 0)
    assert not reads
