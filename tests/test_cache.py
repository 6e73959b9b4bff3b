import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import assert_same, kv_scales, loaded, nbytes, read_back, values, watch_reads, write_json
from recorded_runs import digests, flags, placement, run_of
from test_sampling import watch_samples

import fd_loader as fd
from fd_loader.cache.checksums import in_blocks, tiles
from fd_loader.checkpoint.hashing import hash_value
from fd_loader.cli import main
from fd_loader.pipeline.pieces import slabs
from fd_loader.tensor.lazy import from_array

NAME = "qwen3_moe"
WHOLE = run_of(NAME, quantization="wint8", tp=1, dp=1)
BUILD = [sys.executable, str(Path(__file__).parents[1] / "tools" / "build_cache.py")]


@pytest.fixture
def folder(recorded, tmp_path):
    return Path(shutil.copytree(recorded(NAME), tmp_path / "model", ignore=shutil.ignore_patterns(".cache")))


def of_source(reads):
    return [read for read in reads if not read.path.parent.name.startswith("entry-")]


def cached(folder, rank=fd.Placement(), **options):
    return fd.cached(folder, rank, **{"quantization": "wint8", "arch": 80, "progress": False, **options})


def planned(folder, rank=fd.Placement()):
    return loaded(fd.plan(folder, rank, layout="fastdeploy", quantization="wint8", arch=80))


def entries(folder):
    return sorted(path for path in (folder / ".cache" / "fd_loader").iterdir() if path.is_dir())


def flip(path, offset):
    """Change one bit, and keep the size and the modification time."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = stream.read(1)[0]
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit(folder, name):
    tensor = fd.open_checkpoint(folder)[name]
    flip(tensor.source.path, tensor.offset + tensor.nbytes // 2 + 1)


def command(capsys, *words):
    status = main(["cache", *map(str, words), "--json"])
    return status, json.loads(capsys.readouterr().out)["entries"]


def test_an_entry_is_an_ordinary_checkpoint(folder):
    cached(folder)
    assert_same(read_back(entries(folder)[0]), planned(folder))


def test_a_hit_reads_only_a_sample_of_the_source(folder, monkeypatch):
    cached(folder)
    reads, sampled = watch_reads(monkeypatch), watch_samples(monkeypatch)
    tensors = cached(folder)
    assert digests(tensors) == WHOLE["parameters"]
    assert tensors.hit and of_source(reads) == []
    assert 0 < sum(sampled) < nbytes(fd.open_checkpoint(folder)) / 20


def test_parts_of_cached_tensors(folder):
    name = "model.layers.1.mlp.experts.up_gate_proj_weight"
    part = cached(folder)[name].narrow(0, 3, 6).narrow(2, 5, 99).transpose()
    assert np.array_equal(part.numpy(), planned(folder)[name][3:6, :, 5:99].swapaxes(1, 2))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.experts.7.down_proj.weight"])
def test_an_edit_that_keeps_size_and_mtime_is_a_miss(folder, caplog, name):
    before = loaded(cached(folder))
    edit(folder, name)
    tensors = cached(folder)
    assert not tensors.hit and "the weights in model-0000" in caplog.text
    assert_same(after := loaded(tensors), planned(folder))
    assert any(not np.array_equal(before[key], after[key]) for key in before)
    assert len(entries(folder)) == 1 and cached(folder).hit


def test_an_edit_to_another_ranks_expert_is_a_hit(folder):
    first, second = (fd.Placement(ep_size=2, ep_rank=rank) for rank in (0, 1))
    assert not cached(folder, first).hit and not cached(folder, second).hit
    edit(folder, "model.layers.1.mlp.experts.7.down_proj.weight")
    assert cached(folder, first).hit and not cached(folder, second).hit


def test_a_changed_config_is_a_miss_that_names_the_key(folder, caplog):
    cached(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(config, sort_keys=True).encode())
    assert cached(folder).hit
    write_json(folder / "config.json", {**config, "rope_theta": 5})
    assert not cached(folder).hit and "config.json differs in rope_theta" in caplog.text


def test_names_swapped_in_a_header_are_a_miss(folder):
    cached(folder)
    path = fd.open_checkpoint(folder)["model.layers.1.mlp.experts.7.up_proj.weight"].source.path
    data = path.read_bytes()
    path.write_bytes(
        data.replace(b"s.7.up_", b"s.X.up_").replace(b"s.6.up_", b"s.7.up_").replace(b"s.X.up_", b"s.6.up_")
    )
    tensors = cached(folder)
    assert not tensors.hit
    assert_same(loaded(tensors), planned(folder))


def test_changed_kv_scales_are_a_miss(folder):
    mix = {"dense_quant_type": "wint8", "kv_cache_quant_type": "float8_e4m3fn"}
    for value in (0.5, 0.25):
        write_json(folder / "kv_cache_scale.json", kv_scales(2, value))
        tensors = cached(folder, quantization=mix)
        assert not tensors.hit
        assert tensors["model.layers.0.self_attn.attn.cache_k_scale"].numpy().tolist() == [1 / value] * 2


def test_whatever_changes_the_bytes_has_its_own_entry(folder):
    requests = [
        {},
        {"quantization": "wint4"},
        {"quantization": None},
        {"arch": 90},
        {"dtype": "float16"},
        {"lm_head_fp32": True},
        {"moe_gate_fp32": True},
        {"rank": fd.Placement(tp_size=2)},
        {"rank": fd.Placement(tp_size=2, tp_rank=1)},
        {"rank": fd.Placement(tp_size=2, ep_size=2)},
        {"rank": fd.Placement(tp_size=2, ep_size=2, sequence_parallel=True)},
        {"rank": fd.Placement(expert_map=[1, 0, 2, 3, 4, 5, 6, 7])},
        {"rank": fd.Placement(expert_map=[2, 1, 0, 3, 4, 5, 6, 7])},
    ]
    assert not any(cached(folder, **request).hit for request in requests)
    assert all(cached(folder, **request).hit for request in requests)
    assert cached(folder, arch=86).hit and cached(folder, fd.Placement(expert_map=list(range(8)))).hit


@pytest.mark.parametrize("no", [0, np.False_])
def test_a_flag_that_equals_false_shares_its_entry(folder, no):
    cached(folder)
    assert cached(folder, fd.Placement(draft=no, sequence_parallel=no)).hit


def test_a_copied_model_hits_and_is_hashed_once(folder, tmp_path, monkeypatch):
    reads = watch_reads(monkeypatch)
    cached(folder)
    copy = Path(shutil.copytree(folder, tmp_path / "另一台 机器"))
    reads.clear()
    assert cached(copy).hit and of_source(reads)
    reads.clear()
    assert cached(copy).hit and not of_source(reads)
    edit(copy, "lm_head.weight")
    assert not cached(copy).hit and len(entries(copy)) == 1


def test_models_that_share_a_cache_folder_keep_their_own_entries(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FD_LOADER_CACHE_DIR", str(tmp_path / "shared"))
    other = Path(shutil.copytree(folder, tmp_path / "other"))
    edit(other, "lm_head.weight")
    assert [cached(each).hit for each in (folder, other, folder, other)] == [False, False, True, True]
    assert command(capsys, "prune", folder) == (0, [])
    assert sorted(row["status"] for row in command(capsys, "list", folder)[1]) == ["ok", "other model"]
    assert not (folder / ".cache").exists()


def test_data_parallel_ranks_get_their_own_experts(folder, capsys):
    layout = ["--quantization", "wint8", "--arch", 80, "--data-parallel-size", 4, "--enable-expert-parallel"]
    assert [row["status"] for row in command(capsys, "build", folder, *layout, "--ranks", "1-2")[1]] == ["built"] * 2
    _, rows = command(capsys, "build", folder, *layout)
    assert [row["status"] for row in rows] == ["built", "present", "present", "built"]
    name = "model.layers.1.mlp.experts.down_proj_weight"
    for rank in range(4):
        tensors = cached(folder, fd.Placement(ep_size=4, ep_rank=rank))
        assert tensors.hit and np.array_equal(tensors[name].numpy(), planned(folder)[name][2 * rank : 2 * rank + 2])


DAMAGE = {
    "a flipped weight": lambda entry: flip(entry / "model.safetensors", -1_000_000),
    "a flipped header": lambda entry: flip(entry / "model.safetensors", 60),
    "a flipped manifest": lambda entry: flip(entry / "manifest.json", -300),
    "a cut file": lambda entry: os.truncate(entry / "model.safetensors", 1_000_000),
    "a missing file": lambda entry: (entry / "model.safetensors").unlink(),
    "a missing manifest": lambda entry: (entry / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_never_served_and_is_replaced(folder, damage, no_leaks):
    cached(folder)
    DAMAGE[damage](damaged := entries(folder)[0])
    tensors = cached(folder)
    assert digests(tensors) == WHOLE["parameters"]
    assert not tensors.hit and not damaged.exists()
    assert digests(again := cached(folder)) == WHOLE["parameters"] and again.hit


def test_an_entry_pruned_before_its_load_still_gives_the_weights(folder, capsys):
    tensors = cached(folder)
    command(capsys, "prune", folder, "--all")
    assert digests(tensors) == WHOLE["parameters"]


def test_list_verify_and_prune(folder, capsys):
    for rank in range(3):
        cached(folder, fd.Placement(ep_size=4, ep_rank=rank))
    by_expert = {row["experts"][0]: Path(row["path"]) for row in command(capsys, "list", folder)[1]}
    assert command(capsys, "verify", folder)[0] == 0
    edit(folder, "model.layers.1.mlp.experts.2.up_proj.weight")
    flip(by_expert[4] / "model.safetensors", -5)
    root = by_expert[0].parent
    foreign = [by_expert[4] / "notes.txt", root / "notes.txt", root / "entry-mine" / "model.safetensors"]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    status, rows = command(capsys, "verify", folder)
    assert status == 1 and {row["experts"][0]: row["status"] for row in rows} == {0: "ok", 2: "stale", 4: "damaged"}
    assert len(command(capsys, "prune", folder)[1]) == 2
    assert main(["cache", "list", str(folder)]) == 0 and capsys.readouterr().out.count("wint8") == 1
    assert [path.read_text() for path in foreign] == ["mine"] * 3


def rewrite_manifest(entry, change):
    manifest = json.loads((entry / "manifest.json").read_text())
    del manifest["checksum"]
    change(manifest)
    write_json(entry / "manifest.json", {**manifest, "checksum": hash_value(manifest)})


MALFORMED = {
    "no version": lambda manifest: manifest.pop("version"),
    "no source": lambda manifest: manifest.pop("source"),
    "a list of tensors": lambda manifest: manifest.update(tensors=[]),
    "no blocks": lambda manifest: manifest["tensors"]["model.norm.weight"].update(blocks=[]),
    "no files": lambda manifest: manifest["source"].update(files=None),
    "an unknown option": lambda manifest: manifest["options"]["recipe"].update(colour=1),
    "an empty block": lambda manifest: manifest["tensors"]["model.norm.weight"]["blocks"].insert(0, [0, ""]),
    "blocks that cut a value": lambda m: m["tensors"]["model.norm.weight"].update(blocks=[[1, ""], [767, ""]]),
    "half a range": lambda manifest: next(iter(manifest["source"]["files"].values()))["ranges"].pop(),
    "a time without a date": lambda manifest: manifest.update(created=2**63),
    "an unknown type": lambda manifest: manifest["options"]["recipe"].update(dtype="F32"),
    "a number for its code": lambda manifest: manifest.update(code=1),
    "a stray Machete mark": lambda manifest: manifest["machete"].update(w={"state": "plain", "groups": 0}),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_manifest_is_damage(folder, capsys, fault):
    rewrite_manifest(damaged := cached(folder).entry.path, MALFORMED[fault])
    assert [row["status"] for row in command(capsys, "list", folder)[1]] == ["damaged"]
    tensors = cached(folder)
    assert not tensors.hit and digests(tensors) == WHOLE["parameters"] and not damaged.exists()


@pytest.mark.parametrize("shape", [(), (24,), (4, 6), (2, 1, 3, 4), (3, 2, 1)])
def test_blocks_of_any_size_that_a_build_writes_are_read_back(shape):
    array = values("w", *shape)
    for most in range(1, array.nbytes + 2):
        sizes = [slab.nbytes for slab in slabs(from_array(array), most)]
        assert tiles(from_array(array), sizes)
        blocks = [(size, "") for size in sizes]
        tensor = in_blocks(from_array(array), blocks, lambda block, _, __, filler, out: filler.fill(block, out))
        assert [view.nbytes for view in tensor.views()] == sizes and np.array_equal(tensor.numpy(), array)


def test_a_later_format_is_left_alone(folder, capsys):
    cached(folder)
    rewrite_manifest(path := entries(folder)[0], lambda manifest: manifest.update(version=99))
    assert not cached(folder).hit and command(capsys, "prune", folder)[1] == [] and path.exists()


def test_machete_codes_are_marked_plain(folder):
    marks = cached(folder, arch=90).entry.manifest["machete"]
    assert marks["model.layers.0.mlp.down_proj.weight"] == {"state": "plain", "groups": 8}


def test_a_cache_that_cannot_be_written_does_not_stop_a_load(folder, tmp_path, caplog, capsys):
    (folder / ".cache").write_text("in the way, as permissions would be for anyone but root")
    tensors = cached(folder)
    assert digests(tensors) == WHOLE["parameters"] and not tensors.hit and "--cache-dir" in caplog.text
    assert main(["cache", "build", str(folder), *flags(WHOLE)]) == 1 and "--cache-dir" in capsys.readouterr().err
    assert [cached(folder, cache_dir=tmp_path / "elsewhere").hit for _ in range(2)] == [False, True]


def test_free_space_is_checked_for_all_ranks_first(folder, monkeypatch, capsys):
    one_rank = sum(array.nbytes for array in planned(folder, fd.Placement(tp_size=2)).values())
    usage = shutil.disk_usage(folder)._replace(free=one_rank + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert main(["cache", "build", str(folder), "--quantization", "wint8", "--arch", "80", "-tp", "2"]) == 1
    assert "GB free" in capsys.readouterr().err and entries(folder) == []


def test_a_write_that_fails_leaves_nothing(folder):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))

    done = subprocess.run([*BUILD, folder, *flags(WHOLE)], preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot be written" in done.stderr and "Traceback" not in done.stderr
    assert entries(folder) == [] and not cached(folder).hit


KILLED_AT = """
import os, signal, sys
from fd_loader.cli import main
name, survived = sys.argv[1], int(sys.argv[2])
real, calls = getattr(os, name), iter(range(survived))
setattr(os, name, lambda *a: real(*a) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[3:])
"""


@pytest.mark.parametrize(
    ("call", "survived"), [("pwrite", 0), ("pwrite", 2), ("fsync", 0), ("fsync", 3), ("rename", 0)]
)
def test_a_killed_build_is_never_used_and_its_remains_are_cleared(folder, call, survived):
    words = [sys.executable, "-c", KILLED_AT, call, str(survived), "cache", "build", folder, *flags(WHOLE)]
    assert subprocess.run(words, capture_output=True).returncode == -signal.SIGKILL
    assert [path.suffix for path in entries(folder)] == [".partial"]
    tensors = cached(folder)
    assert not tensors.hit and digests(tensors) == WHOLE["parameters"]
    assert entries(folder) == [tensors.entry.path]


def test_of_several_processes_one_builds_and_the_rest_use_it(folder):
    words = [*BUILD, folder, *flags(WHOLE), "--json"]
    running = [subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(4)]
    rows = [json.loads(process.communicate(timeout=120)[0])["entries"][0] for process in running]
    assert sorted(row["status"] for row in rows) == ["built", "present", "present", "present"]
    assert {row["path"] for row in rows} == set(map(str, entries(folder)))
    assert digests(cached(folder, placement(WHOLE))) == WHOLE["parameters"]


def test_load_reports_the_cache_status(folder, capsys):
    for cache_status in ("miss", "hit"):
        assert main(["load", str(folder), *flags(WHOLE), "--framework", "numpy", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["ranks"][0]["cache"] == cache_status
