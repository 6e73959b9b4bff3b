"""`fd-loader inspect`, `load` and `shard`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from checkpoints import (
    ERNIE_MOE,
    INDEX,
    LLAMA,
    arrays,
    assert_same,
    draft_shapes,
    kv_scales,
    loaded,
    model,
    nbytes,
    paddle_form,
    read_back,
    tp_share,
    with_experts,
    write,
    write_json,
)

import fd_loader as fd
from fd_loader.cli import main

TENSORS = model(ERNIE_MOE, "ernie")
EP4 = ["--data-parallel-size", 4, "--enable-expert-parallel"]


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", paddle_form(TENSORS), ERNIE_MOE, shards=2)


@pytest.fixture
def run(capsys):
    """What a command prints: its report, or its error if it should fail."""

    def command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        if status:
            assert not out and "fd-loader: error: " in err
            return err
        return json.loads(out) if "--json" in arguments else out

    return command


def test_inspect(source, run):
    report = run("inspect", source, *EP4, "--json")
    facts = {"family": "ernie4_5_moe", "files": 2, "layers": 2, "experts": [4], "bytes": nbytes(TENSORS)}
    facts |= {"tp_sizes": [1, 2, 4], "ep_sizes": [1, 2, 4], "draft": False}
    assert {key: report[key] for key in facts} == facts
    for number, rank in enumerate(report["ranks"]):
        size = nbytes(with_experts(TENSORS, [number]))
        assert (rank["experts"], rank["bytes"], rank["bytes_read"]) == ([number], size, size)
    assert "TP sizes 1, 2, 4" in " ".join(run("inspect", source).split())


@pytest.mark.parametrize("table", [[3, 2, 1, 0], {"ep_rank_to_expert_id_list": [[0, 1, 2, 3], [3, 2, 1, 0]]}])
def test_an_expert_map_file(source, run, tmp_path, table):
    path = write_json(tmp_path / "map.json", table)
    report = run("inspect", source, *EP4, "--expert-map", path, "--ranks", "0,2-3", "--json")
    assert [rank["experts"] for rank in report["ranks"]] == [[3], [1], [0]]


@pytest.mark.parametrize(("tp", "ep"), [(1, False), (2, False), (2, True)])
def test_inspect_counts_what_a_load_moves_when_experts_differ(tmp_path, run, tp, ep):
    tensors = {name: array.astype(np.float16) if ".experts.1." in name else array for name, array in TENSORS.items()}
    flags = [write(tmp_path, tensors, ERNIE_MOE), "-tp", tp, *["--enable-expert-parallel"] * ep, "--json"]
    described, measured = run("inspect", *flags)["ranks"], run("load", *flags, "--framework", "numpy")["ranks"]
    assert [(r["tensors"], r["bytes"]) for r in described] == [(r["tensors"], r["bytes"]) for r in measured]


def test_inspect_escapes_what_a_checkpoint_says(tmp_path, run):
    write(tmp_path, arrays({"w": (2,)}), {"model_type": "red\x1b[31m"})
    assert "red\\x1b[31m\nloads uncut  model_type" in run("inspect", tmp_path)


def test_load(source, run):
    (rank,) = run("load", source, *EP4, "--ranks", 2, "--framework", "numpy", "--json")["ranks"]
    size = nbytes(with_experts(TENSORS, [2]))
    assert (rank["rank"], rank["bytes"]) == (2, size)
    assert size <= rank["bytes_read"] <= 1.05 * size
    assert "GB/s" in run("load", source)


@pytest.mark.parametrize(("flags", "whole"), [([], []), (["--enable-expert-parallel"], [".experts."])])
def test_shard(source, run, tmp_path, flags, whole):
    output = tmp_path / "output"
    write_json(source / "kv_cache_scale.json", kv_scales(2, [1, 2]) | kv_scales(1, prefix="ernie.mtp_block"))
    run("shard", source, output, "--tensor-parallel-size", 2, *flags)
    assert sorted(os.listdir(output)) == ["config.json", "kv_cache_scale.json", "rank0", "rank1"]
    for rank in range(2):
        share = paddle_form(tp_share(TENSORS, 2, rank, whole=whole))
        assert sorted(os.listdir(output / f"rank{rank}")) == ["model.safetensors", INDEX]
        assert_same(read_back(output / f"rank{rank}"), share)
        expected = paddle_form(tp_share(TENSORS, 2, rank)) | kv_scales(2, np.float32([448 * (rank + 1)]))
        assert_same(loaded(fd.plan(output, fd.Placement(tp_size=2, tp_rank=rank))), expected)
    assert len(run("inspect", output, "--json")["ranks"]) == 2
    assert "cut into 2 ranks already" in run("shard", output, tmp_path / "again", "-tp", 2, status=1)


def test_rank_folders_can_be_unfused_and_padded(source, run, tmp_path):
    run("shard", source, tmp_path / "output", "-tp", 4)
    name = "ernie.embed_tokens.weight"
    padded = TENSORS | {name: np.pad(TENSORS[name], [(0, 28), (0, 0)])}
    for rank in range(4):
        placement = fd.Placement(tp_size=4, tp_rank=rank)
        planned = fd.plan(tmp_path / "output", placement, unfuse=True, pad_vocab=True, orientation="torch")
        assert_same(loaded(planned), tp_share(padded, 4, rank))


@pytest.mark.parametrize("folder", [".", "mtp"])
def test_shard_keeps_the_draft_block(tmp_path, run, folder):
    draft = arrays(draft_shapes(ERNIE_MOE, "ernie.mtp_block.0"))
    write(tmp_path / "source", TENSORS, ERNIE_MOE)
    write(tmp_path / "source" / folder, draft if folder == "mtp" else TENSORS | draft)
    run("shard", tmp_path / "source", tmp_path / "output", "-tp", 2)
    placement = fd.Placement(tp_size=2, tp_rank=1, draft=True)
    assert_same(loaded(fd.plan(tmp_path / "output", placement)), tp_share(draft, 2, 1))


def test_shard_keeps_a_draft_folders_own_config(source, tmp_path, run):
    config = ERNIE_MOE | {"intermediate_size": 32}
    write(source / "mtp", draft := arrays(draft_shapes(config, "ernie.mtp_block.0")), config)
    run("shard", source, tmp_path / "output", "-tp", 2)
    placement = fd.Placement(tp_size=2, tp_rank=1, draft=True)
    assert_same(loaded(fd.plan(tmp_path / "output", placement)), tp_share(draft, 2, 1))


def test_shard_keeps_stored_scales_that_the_scale_file_does_not_replace(tmp_path, run):
    config = LLAMA | {"quantization_config": {"kv_cache_quant_type": "int8"}}
    source = write(tmp_path / "source", model(LLAMA, "ernie") | kv_scales(2, np.float32([1, 2])), config)
    write_json(source / "kv_cache_scale.json", kv_scales(2))
    run("shard", source, tmp_path / "output", "-tp", 2)
    expected = tp_share(model(LLAMA, "ernie"), 2, 1) | kv_scales(2, np.float32([2]))
    assert_same(read_back(tmp_path / "output" / "rank1"), expected)


def test_shard_overwrites_nothing(source, run, tmp_path):
    output = tmp_path / "output"
    output.mkdir()
    mine = write_json(output / "config.json", {"mine": True})
    assert "is not overwritten" in run("shard", source, output, "-tp", 2, status=1)
    assert os.listdir(output) == ["config.json"]
    mine.rename(output / "notes.json")
    run("shard", source, output, "-tp", 2)
    assert json.loads((output / "notes.json").read_text()) == {"mine": True}
    for taken in (output, source):
        assert "holds weights already" in run("shard", source, taken, "-tp", 2, status=1)


@pytest.mark.parametrize("command", ["inspect", "load", "shard"])
def test_refusals(source, run, tmp_path, command):
    output = [tmp_path / "output"] * (command == "shard")
    assert "does not exist" in run(command, tmp_path / "absent", *output, status=1)
    assert "TP sizes that work: 1, 2, 4" in run(command, source, *output, "-tp", 3, status=1)
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--tensor-parallel-size", "0"], 2)])
def test_errors_have_no_traceback(tmp_path, flags, status):
    (tmp_path / "model.safetensors").touch()
    command = [sys.executable, "-m", "fd_loader", "load", str(tmp_path), *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (status, "")
    assert "error: " in result.stderr and "Traceback" not in result.stderr
