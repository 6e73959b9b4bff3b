"""Which files hold a checkpoint, and what is said of damaged ones."""

import json
import os
import pickle
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
from checkpoints import (
    BF16,
    ERNIE_MOE,
    FP8,
    INDEX,
    LLAMA,
    arrays,
    assert_reads_only,
    assert_same,
    draft_shapes,
    framed,
    kv_scales,
    loaded,
    model,
    paddle_form,
    tp_share,
    values,
    with_experts,
    write,
    write_file,
    write_json,
)

import fd_loader as fd

TENSORS = model(LLAMA)
STALE = {name: array + 1 for name, array in TENSORS.items()}
SECOND = "model-00002-of-00003.safetensors"


def assert_holds(path, expected=TENSORS):
    assert_reads_only(fd.open_checkpoint(path), expected)


def assert_refused(path, message):
    with pytest.raises(fd.LoaderError, match=message):
        fd.open_checkpoint(path)


def edit_index(folder, **changes):
    write_json(folder / INDEX, {"weight_map": json.loads((folder / INDEX).read_text())["weight_map"] | changes})


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"shards": 3, "index": False}])
@pytest.mark.parametrize("name", ["plain", "with spaces [v2]", "文心 模型"])
def test_folders(tmp_path, options, name):
    assert_holds(str(write(tmp_path / name, TENSORS, LLAMA, **options)))


@pytest.mark.parametrize("name", ["model.safetensors", "model_state.pdparams"])
def test_one_file_or_its_folder(tmp_path, name):
    assert_holds(write_file(tmp_path / name, TENSORS))
    assert_holds(tmp_path)


def test_a_hub_snapshot_of_links(tmp_path):
    blobs, snapshot = write(tmp_path / "blobs", TENSORS, LLAMA, shards=3), tmp_path / "snapshot"
    snapshot.mkdir()
    for number, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../blobs/{number}")
    assert_holds(snapshot)


@pytest.mark.parametrize("stray", ["optimizer.pdparams", "consolidated.safetensors", "model.safetensors"])
def test_the_index_decides(tmp_path, stray, caplog):
    write_file(write(tmp_path, TENSORS, shards=3) / stray, STALE)
    assert_holds(tmp_path)
    assert_reads_only(fd.plan(tmp_path), TENSORS)
    assert (f"using {INDEX}, not {stray}" in caplog.text) == (stray != "optimizer.pdparams")


def test_one_name_in_two_files_is_refused(tmp_path):
    write_file(tmp_path / "a.safetensors", TENSORS)
    write_file(tmp_path / "b.safetensors", STALE)
    assert_refused(tmp_path, "in both .*a.safetensors and .*b.safetensors")


def test_overrides_and_aliases(tmp_path):
    newer = {"model.norm.weight": STALE["model.norm.weight"]}
    checkpoint = fd.open_checkpoint(
        write(tmp_path / "model", TENSORS),
        overrides=[write_file(tmp_path / "newer.safetensors", newer)],
        aliases={"output": ["absent", "lm_head.weight"], "lm_head.weight": ["model.norm.weight"]},
    )
    assert_same(loaded(checkpoint), TENSORS | newer | {"output": TENSORS["lm_head.weight"]})


def test_a_file_for_each_rank(tmp_path):
    shares = [paddle_form(tp_share(TENSORS, 2, rank)) for rank in range(2)]
    for rank, share in enumerate(shares):
        write_file(tmp_path / f"model_state.tp{rank:02d}.pdparams", share)
    write_json(tmp_path / "config.json", LLAMA)
    for rank, share in enumerate(shares):
        assert_reads_only(fd.plan(tmp_path, fd.Placement(tp_size=2, tp_rank=rank)), share)


@pytest.mark.parametrize("count", [1, 12])
def test_only_rank_and_digits_is_a_rank_folder(tmp_path, count):
    for name in ["ranking", "rank_logs", *(f"rank{rank}" for rank in range(count))]:
        write(tmp_path / name, {"w": values(name, 4, 4)})
    for rank in range(count):
        planned = fd.plan(tmp_path, fd.Placement(tp_size=count, tp_rank=rank))
        assert_reads_only(planned, {"w": values(f"rank{rank}", 4, 4)})


@pytest.mark.parametrize(
    ("names", "size", "message"),
    [
        ("0 2", 2, "has rank2 but lacks rank1"),
        ("0 1", 4, "tp2 .* size 4"),
        ("0 1", 1, "tp2 .* size 1"),
        ("0", 2, "tp1 .* size 2"),
        ("0 1 01", 2, "rank1 and rank01"),
    ],
)
def test_the_wrong_rank_folders_are_refused_on_every_rank(tmp_path, names, size, message):
    for name in names.split():
        write(tmp_path / f"rank{name}", TENSORS)
    for rank in range(size):
        with pytest.raises(fd.LoaderError, match=message):
            fd.plan(tmp_path, fd.Placement(tp_size=size, tp_rank=rank))


def test_experts_are_filtered_within_a_rank_folder_unless_they_were_cut(tmp_path):
    tensors = model(ERNIE_MOE, "ernie")
    for kind, whole in {"whole": [".experts."], "cut": []}.items():
        for rank in range(2):
            write(tmp_path / kind / f"rank{rank}", paddle_form(tp_share(tensors, 2, rank, whole=whole)))
        write_json(tmp_path / kind / "config.json", ERNIE_MOE)
    placement = fd.Placement(tp_size=2, tp_rank=1, ep_size=4, ep_rank=3)
    expected = paddle_form(tp_share(with_experts(tensors, [3]), 2, 1, whole=[".experts."]))
    assert_reads_only(fd.plan(tmp_path / "whole", placement), expected)
    with pytest.raises(fd.LoaderError, match="experts.3.* was cut for tp2.*without expert parallelism"):
        fd.plan(tmp_path / "cut", placement)


@pytest.mark.parametrize(("index", "message"), [(True, f"missing: {SECOND}"), (False, "lacks shard 2 of the 3")])
def test_a_missing_shard_is_named(tmp_path, index, message):
    (write(tmp_path, TENSORS, shards=3, index=index) / SECOND).unlink()
    assert_refused(tmp_path, message)


def test_the_index_of_another_build_is_blamed(tmp_path):
    write(tmp_path, TENSORS, shards=2)
    write_json(tmp_path / INDEX, {"weight_map": dict.fromkeys(TENSORS, SECOND)})
    assert_refused(tmp_path, f"{INDEX} is of another build: it names {SECOND}.* has model-00001-of-00002")
    (tmp_path / INDEX).unlink()
    assert_holds(tmp_path)


@pytest.mark.parametrize("name", ["mtp.safetensors", "model-mtp-of-00003.safetensors"])
@pytest.mark.parametrize("prefix", ["model.layers.2", "model.mtp_block.0"])
def test_a_draft_that_the_index_leaves_out(tmp_path, name, prefix):
    draft = arrays(draft_shapes(LLAMA, prefix))
    config = LLAMA | {"model_type": "ernie4_5", "num_nextn_predict_layers": 1}
    write_file(write(tmp_path, TENSORS, config, shards=3) / name, STALE | draft)
    assert_holds(tmp_path, TENSORS | draft)
    assert_same(loaded(fd.plan(tmp_path)), TENSORS)
    assert fd.plan(tmp_path, fd.Placement(draft=True)).keys() >= draft.keys()


def test_a_stale_or_damaged_draft_file_changes_nothing(tmp_path, caplog):
    tensors = TENSORS | arrays({"mtp.fc.weight": (2, 2)})
    path = write_file(write(tmp_path, tensors, shards=3) / "mtp.safetensors", {"mtp.fc.weight": np.ones(3)})
    assert_holds(tmp_path, tensors)
    path.write_bytes(b"")
    assert_holds(tmp_path, tensors)
    assert "lists the draft elsewhere" in caplog.text and "mtp.safetensors is empty" in caplog.text


def test_tensors_that_their_shard_lacks_are_listed(tmp_path):
    edit_index(write(tmp_path, TENSORS, shards=3), one=SECOND, two=SECOND)
    assert_refused(tmp_path, f"{SECOND} that it lacks: one, two")


def test_an_index_cannot_climb_out_of_its_folder(tmp_path):
    outside = write_file(tmp_path / "outside.safetensors", arrays({"w": (2,)}))
    for path in ("../outside.safetensors", "sub/../../outside.safetensors", str(outside)):
        edit_index(write(tmp_path / "model", TENSORS, shards=3), w=path)
        assert_refused(tmp_path / "model", "outside its folder")


@pytest.mark.parametrize("name", ["model.safetensors", "model_state.pdparams"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: bytes(len(data)), "starts with zeros"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "is a Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><html><body>403 Forbidden</body></html>", "is an HTML"),
    ],
)
def test_a_failed_download_is_recognized(tmp_path, name, damage, message):
    path = write_file(tmp_path / name, TENSORS)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(tmp_path, f"{name} {message}")


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "U3"}, "at b: dtype U3 is not supported"),
        ({"dtype": []}, "at b: an entry needs"),
        ({"shape": [1.0]}, "at b: .1.0. is not a shape"),
        ({"shape": [True]}, "at b: .True. is not a shape"),
        ({"shape": [2]}, "at b: its bytes are at .1, 2., and should be at .1, 3."),
        ({"data_offsets": [True, 2]}, "at b: its bytes are at .True, 2."),
        ({"data_offsets": [1, 2.0]}, "at b: its bytes are at .1, 2.0."),
        ({"data_offsets": None}, "damaged header: an entry needs"),
    ],
)
def test_a_damaged_entry_is_named(tmp_path, order, change, message):
    header = {name: {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n, name in enumerate("abcd")}
    header["b"] |= change
    (tmp_path / "model.safetensors").write_bytes(framed(dict(order(header.items())), b"abcd"))
    assert_refused(tmp_path, message)


def test_sizes_that_add_up_to_more_than_64_bits(tmp_path):
    header = {name: {"dtype": "U8", "shape": [1 << 61], "data_offsets": [0, 1 << 61]} for name in "abcdefghi"}
    (tmp_path / "model.safetensors").write_bytes(framed(header))
    assert_refused(tmp_path, "at b: its bytes are at")


def test_paths_that_hold_no_checkpoint(tmp_path):
    assert_refused(tmp_path / "absent", "does not exist")
    assert_refused(tmp_path, "holds no weights")
    os.mkfifo(tmp_path / "model.safetensors")
    assert_refused(tmp_path, "not a regular file")


def test_nothing_in_a_pickle_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    array = np.ones(2)
    others = [MakesAFolder(), Fraction(1, 3), 1.5, "text", [array], {"nested": array}, array.astype(object)]
    for other in [*others, array.astype(">f4"), array.astype("U2")]:
        (tmp_path / "model.pdparams").write_bytes(pickle.dumps({"w": array, "other": other}, protocol=4))
        assert_refused(tmp_path, "model.pdparams cannot be loaded")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_arrays_of_every_layout(tmp_path, protocol):
    shared = values("shared", 3, 4, 5)
    tensors = {"a": shared, "b": shared, "fortran": shared.T, "scalar": np.array(7), "empty": np.ones((0, 3))}
    tensors |= {"bf16": shared.astype(BF16), "fp8": shared.astype(FP8)}
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps(OrderedDict(tensors), protocol=protocol))
    assert_same(loaded(fd.open_checkpoint(tmp_path)), tensors)


@pytest.mark.parametrize("name", ["model.safetensors", "model_state.pdparams"])
@pytest.mark.parametrize(("experts_are", "dtype"), [("block_wise_fp8", FP8), ("w4a8", np.int8)])
def test_paddles_stand_in_types(tmp_path, name, experts_are, dtype):
    half, codes = values("half", 4, 6, dtype=BF16), values("codes", 4, 6, dtype=FP8)
    dense, routed = "layers.0.mlp.down_proj.quant_weight", "layers.0.mlp.experts.0.down_proj.quant_weight"
    write_file(tmp_path / name, {"half": half.view(np.uint16), dense: codes.view(np.int8), routed: codes.view(np.int8)})
    methods = {"dense_quant_type": "block_wise_fp8", "moe_quant_type": experts_are}
    write_json(tmp_path / "config.json", {"quantization_config": methods})
    assert_holds(tmp_path, {"half": half, dense: codes, routed: codes.view(dtype)})


def test_a_tensor_above_2_gib(tmp_path):
    size = 2**31 + 4096
    header = framed({"w": {"dtype": "U8", "shape": [size // 4096, 4096], "data_offsets": [0, size]}})
    with (tmp_path / "model.safetensors").open("wb") as file:  # sparse, so it takes no disk
        file.write(header + b"first")
        file.seek(len(header) + size - 4)
        file.write(b"last")
    data = loaded(fd.plan(tmp_path))["w"].reshape(-1)
    assert (data[:5].tobytes(), data[-4:].tobytes(), np.count_nonzero(data.view(bool))) == (b"first", b"last", 9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    write_json(write(tmp_path, TENSORS, LLAMA, shards=3) / "kv_cache_scale.json", kv_scales(2, 1))
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    expected = tp_share(TENSORS, 2, 1) | kv_scales(2, np.float32(448))
    assert_same(loaded(fd.plan(tmp_path, fd.Placement(tp_size=2, tp_rank=1))), expected)


def test_a_null_in_text_config_hides_nothing(tmp_path):
    write(tmp_path, TENSORS, LLAMA | {"text_config": {"head_dim": None}})
    assert_same(loaded(fd.plan(tmp_path, fd.Placement(tp_size=2))), tp_share(TENSORS, 2, 0))


@pytest.mark.parametrize("depth", [70, 100_000])
def test_json_past_the_depth_limit(tmp_path, depth):
    (write(tmp_path, TENSORS) / "config.json").write_text('{"a":' * depth + "1" + "}" * depth)
    assert_refused(tmp_path, "config.json is nested deeper than the limit of 64")


def test_files_past_the_size_and_count_limits(tmp_path, monkeypatch):
    write(tmp_path, TENSORS, LLAMA)
    (tmp_path / "model.safetensors").write_bytes((10**8 + 1).to_bytes(8, "little") + b"{")
    os.truncate(tmp_path / "model.safetensors", 2 * 10**8)
    assert_refused(tmp_path, "header of 100000001 bytes, and the limit is 100000000")
    os.truncate(tmp_path / "config.json", 2**30)
    assert_refused(tmp_path, "the limit for a JSON file")
