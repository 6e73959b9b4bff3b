"""What the sample of a model's content reaches, and what it costs."""

import os

import numpy as np
import pytest
from checkpoints import QWEN_MOE, arrays, model, values, write, write_file

import fd_loader as fd
from fd_loader.checkpoint.sampling import sample

# As many layers and experts as Qwen3-30B-A3B.
LARGE = QWEN_MOE | {"num_hidden_layers": 48, "num_experts": 128, "hidden_size": 8, "moe_intermediate_size": 2}


def watch_samples(monkeypatch):
    """A list that gains the size of every short read from now on."""
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda descriptor, size, at: sizes.append(size) or pread(descriptor, size, at))
    return sizes


def sampled(folder):
    return sample(fd.open_checkpoint(folder))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large"), model(LARGE), LARGE, shards=193)


def test_it_reaches_every_file_and_every_kind_of_tensor_in_every_layer(large, monkeypatch):
    def kinds(names):
        return {(head, rest.partition(".")[2]) for head, _, rest in (name.partition(".experts.") for name in names)}

    checkpoint, reads = fd.open_checkpoint(large), watch_samples(monkeypatch)
    names = sample(checkpoint)
    assert kinds(names) == kinds(checkpoint)
    assert {checkpoint[name].source.path for name in names} == set(large.glob("*.safetensors"))
    assert len({name.split(".")[5] for name in names if ".experts." in name}) > 32
    assert len(reads) < 1500


def test_a_small_model_is_sampled_in_every_tensor(tmp_path):
    assert sampled(write(tmp_path, model(QWEN_MOE))).keys() == model(QWEN_MOE).keys()


def test_files_and_formats_do_not_count(tmp_path):
    tensors = arrays({"a": (300, 200), "b": (7,), "c": (0, 3), "d": ()})
    write_file(tmp_path / "pickled" / "model_state.pdparams", tensors)
    expected = sampled(write(tmp_path / "one", tensors))
    assert sampled(write(tmp_path / "three", tensors, shards=3)) == sampled(tmp_path / "pickled") == expected


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("part", [slice(0, 512), slice(512, 576), slice(576, 640)], ids="qkv")
def test_an_adapter_on_one_part_of_a_fused_matrix_shows(tmp_path, axis, part):
    base = values("qkv", 640, 512)
    tuned = base.copy()
    tuned[part] += values("b", 640, 2)[part] @ values("a", 2, 512) / 1e6
    first, second = (write(tmp_path / str(n), {"w": w.swapaxes(0, axis)}) for n, w in enumerate((base, tuned)))
    assert sampled(first) != sampled(second)


def test_the_same_bits_of_another_type_differ(tmp_path):
    bits = values("w", 8).astype(np.float16)
    assert sampled(write(tmp_path / "a", {"w": bits})) != sampled(write(tmp_path / "b", {"w": bits.view(np.int16)}))


def test_a_file_that_changed_since_it_was_opened_is_refused(tmp_path):
    checkpoint = fd.open_checkpoint(write(tmp_path, arrays({"w": (4,)})))
    write(tmp_path, arrays({"w": (5,)}))
    with pytest.raises(fd.LoaderError, match="model.safetensors"):
        sample(checkpoint)


def test_a_few_new_tokens_show(tmp_path):
    table = values("table", 32_000, 256)
    tuned = table.copy()
    tuned[31_900:31_990] += 1
    first, second = (write(tmp_path / str(n), {"model.embed_tokens.weight": a}) for n, a in enumerate((table, tuned)))
    assert sampled(first) != sampled(second)
