"""Filling a server's parameters from the layout, and the checks that send it to its own layers instead."""

import errno
import os
import threading

import numpy as np
import pytest
import reference_quantizers as reference
import small_host
from checkpoints import read_back, watch_reads
from test_plugin import LAYERS, NAME, changed, digests, host, named  # noqa: F401
from test_saved_live import build

import fd_loader as fd
from fd_loader.loading import paddle_tensors
from fd_loader.plugin import direct, probe, rank_load

# ruff: noqa: F811


def rounding_to_even(method, matrix, quantize=small_host.WeightOnlyMethod.quantize):
    """Differs only for values that lie half-way between two codes."""
    largest = np.abs(values := matrix.astype(np.float32)).max(axis=1, keepdims=True)
    scaled = values / largest * np.float32(127)
    return quantize(method, np.where(scaled % 1 == 0.5, np.rint(scaled) * largest / 127, values).astype(matrix.dtype))


def packing_backwards(method, matrix):
    codes, scales = reference.wint8(matrix)
    return codes[:, ::-1], scales


@pytest.mark.parametrize("from_cache", [False, True])
@pytest.mark.parametrize(
    ("step", "replacement", "difference"),
    [
        ("quantize", rounding_to_even, "bytes of a test matrix's weight differ"),
        ("quantize", packing_backwards, "WeightOnlyMethod makes wint8 otherwise than we do"),
        ("scale_name", "weight_factor", "missing from the checkpoint: model.layers.0.self_attn.qkv_proj.weight_factor"),
        ("create_weights", None, "WeightOnlyMethod failed on a test matrix"),
    ],
    ids=["rounds", "packs", "names", "cannot be asked"],
)
def test_a_server_that_differs_uses_its_own_layers(
    host, recorded, monkeypatch, from_cache, step, replacement, difference
):
    monkeypatch.setattr(small_host.WeightOnlyMethod, step, replacement)
    right = digests(host.load(quantization="wint8", extra=LAYERS))
    if from_cache:
        build(recorded)
        host.cache()
    assert digests(host.load(quantization="wint8")) == right
    assert host.route().startswith("layers (") and difference in host.route()
    if from_cache:
        assert digests(host.load(quantization="wint8")) == right and host.cache_status() == "hit"
        built = fd.cached(recorded(NAME), quantization="wint8", arch=80)
        assert built.hit and not built.entry.saved_live


def test_machete_is_checked_through_the_servers_prepacking(host, monkeypatch):
    right = digests(host.load(quantization="wint8", arch=90, extra=LAYERS))
    assert digests(host.load(quantization="wint8", arch=90)) == right and host.route() == "direct"
    quantize = small_host.MacheteWeightOnlyLinearMethod.quantize
    monkeypatch.setattr(small_host.MacheteWeightOnlyLinearMethod, "quantize", lambda self, m: quantize(self, m[::-1]))
    host.load(quantization="wint8", arch=90)
    assert "MacheteWeightOnlyLinearMethod makes wint8 otherwise" in host.route()


@pytest.mark.parametrize(("method", "dtype"), probe.KNOWN_ANSWERS)
def test_the_known_answers_are_those_of_our_quantizers(method, dtype):
    assert probe.digest(probe.ours(method, dtype)) == probe.KNOWN_ANSWERS[method, dtype]


def test_a_class_that_we_have_not_compared_loads_by_its_own_rules(host):
    class Qwen3MoeForCausalLM(small_host.Qwen3MoeForCausalLM):
        def load_weights(self, pairs):
            super().load_weights(pairs)

    for model_class in (named("Novel"), Qwen3MoeForCausalLM, named("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)):
        assert host.load(model_class=model_class).received and f"to be what {model_class.__name__} of" in host.route()


def test_a_model_that_cannot_be_built_with_its_final_shapes_is_built_for_its_layers(host):
    def picky(config):
        assert config.quant_config.is_checkpoint_bf16
        return small_host.Qwen3MoeForCausalLM(config)

    assert digests(host.load(quantization="wint8")) == digests(host.load(quantization="wint8", model_class=picky))
    assert "cannot be built with its final shapes" in host.route()


def test_a_paddle_whose_slices_are_copies_is_not_filled_in_slabs(host, monkeypatch):
    right, window = digests(host.load()), paddle_tensors._window
    monkeypatch.setattr(paddle_tensors, "_window", lambda *arguments: window(*arguments).clone())
    assert digests(host.load()) == right and "did not arrive" in host.route()


def test_float_weights_under_a_quantized_config_are_left_to_the_layers(monkeypatch, recorded, tmp_path):
    folder = changed(recorded, tmp_path, quantization_config={"quantization": "wint8", "is_quantized": True})
    small_host.install(monkeypatch)
    with pytest.raises(fd.LoaderError, match="quantized already"):
        direct.plan(small_host.make_config(folder), fd.open_checkpoint(folder), fd.Placement(), None)


@pytest.mark.parametrize(
    ("cores", "ranks", "quantization", "asked", "route"),
    [
        (16, 8, "wint8", "auto", "direct"),
        (12, 8, "wint8", "auto", "layers (this rank has 1.5 of the 2 cores that outpace a GPU)"),
        (12, 8, "wint8", "direct", "direct"),
        (1, 8, None, "auto", "direct"),
        (16, 1, None, "layers", "layers (it was asked for)"),
    ],
)
def test_a_rank_with_few_cores_lets_its_gpu_quantize(host, monkeypatch, cores, ranks, quantization, asked, route):
    monkeypatch.setattr(direct, "usable_cores", lambda: cores)
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", str(ranks))
    host.load(quantization=quantization, extra={"route": asked})
    assert host.route() == route


def test_an_unknown_route_is_refused(host):
    with pytest.raises(fd.LoaderError, match="one of auto, direct, layers, not 'fast'"):
        host.load(extra={"route": "fast"})


def test_a_miss_is_saved_from_the_pass_that_fills_the_model(host, recorded, monkeypatch):
    right = digests(host.load(quantization="wint8", extra=LAYERS))
    host.cache()
    reads, copiers, copy_in = watch_reads(monkeypatch), set(), paddle_tensors.copy_in
    monkeypatch.setattr(paddle_tensors, "copy_in", lambda *a: copiers.add(threading.current_thread()) or copy_in(*a))
    assert digests(host.load(quantization="wint8")) == right and host.cache_status().endswith("), saved")
    assert sum(read.size for read in reads) == sum(array.nbytes for array in read_back(recorded(NAME)).values())
    assert copiers == {threading.current_thread()}
    tensors = fd.cached(recorded(NAME), quantization="wint8", arch=80)
    assert tensors.hit and not tensors.entry.saved_live


def test_a_disk_that_fills_up_during_that_pass_stops_no_start(host, monkeypatch, tmp_path):
    right = digests(host.load(quantization="wint8"))
    host.cache()
    writes, pwrite = iter(range(3)), os.pwrite

    def filling_up(*arguments):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", filling_up)
    assert digests(host.load(quantization="wint8")) == right and "No space left" in host.cache_status()
    assert not list(tmp_path.glob("cache/*/"))


def test_a_failed_copy_ends_the_writing_too(host, monkeypatch, tmp_path, no_leaks):
    def copy_in(*arguments):
        raise KeyboardInterrupt

    host.cache()
    monkeypatch.setattr(paddle_tensors, "copy_in", copy_in)
    with pytest.raises(KeyboardInterrupt):
        host.load(quantization="wint8")
    assert not list(tmp_path.glob("cache/*/"))


def test_weights_that_are_not_finite_are_refused(host, recorded, tmp_path):
    matrix = read_back(recorded(NAME))[name := "model.layers.0.self_attn.o_proj.weight"].copy()
    matrix[3, 5] = np.nan
    with pytest.raises(fd.LoaderError, match="o_proj.weight cannot be quantized"):
        host.load(changed(recorded, tmp_path, {name: matrix}), quantization="wint8")


@pytest.mark.parametrize(("layout", "told"), [({"tp": 2}, ["MemoryError('no room')"]), ({"dp": 2, "ep": True}, [])])
def test_a_failure_to_build_is_told_unless_others_may_wait_in_a_collective(host, monkeypatch, layout, told):
    heard = []

    def agreed(step):
        try:
            return step()[0]
        except Exception as error:
            heard.append(repr(error))
            raise

    def failing(config):
        raise MemoryError("no room")

    monkeypatch.setattr(rank_load, "_agreed", agreed)
    with pytest.raises(MemoryError):
        host.load(model_class=failing, **layout)
    assert heard == told


def test_an_entry_that_appears_during_a_load_does_not_change_its_route(host, recorded):
    class Overtaken(small_host.Qwen3MoeForCausalLM):
        def load_weights(self, pairs):
            build(recorded)
            super().load_weights(pairs)

    host.cache()
    host.load(quantization="wint8", model_class=Overtaken, extra=LAYERS)
    assert host.cache_status().endswith("saved by another rank") and host.route() == "layers (it was asked for)"
