"""Several processes under Paddle's launcher, on the loopback address."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import read_back, values

import fd_loader as fd

TESTS = Path(__file__).parent


def launch(logs, per_node, *jobs):
    """One node for each job. Returns their exit statuses, and all that their ranks printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    nodes = []
    for node, job in enumerate(jobs):
        words = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nnodes", len(jobs)]
        words += ["--master", f"127.0.0.1:{port}", "--rank", node, "--nproc_per_node", per_node]
        words += ["--start_port", 21000 + port % 1000 * 10 + node * 5, "--log_dir", logs / f"node{node}", *job]
        nodes.append(subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, start_new_session=True))
    try:
        statuses = [node.wait(timeout=90) for node in nodes]
    finally:
        for node in nodes:
            if node.poll() is None:
                os.killpg(node.pid, signal.SIGTERM)
    return statuses, [path.read_text() for path in sorted(logs.glob("node*/workerlog.*"))]


def test_two_nodes_of_two_ranks_run_a_moe_layer_with_redundant_experts(recorded, tmp_path):
    folder, tokens = recorded("qwen3_moe"), values("tokens", 16, 384)
    np.save(tmp_path / "tokens.npy", tokens)
    statuses, printed = launch(tmp_path, 2, *[[TESTS / "launched_moe.py", folder, tmp_path]] * 2)
    assert statuses == [0, 0], printed

    stored = {name.removeprefix("model.layers.1.mlp."): a.astype(np.float64) for name, a in read_back(folder).items()}
    scores = np.exp(tokens @ stored["gate.weight"].T)
    expected = np.zeros(tokens.shape)
    for token, (x, row) in enumerate(zip(tokens, scores / scores.sum(1, keepdims=True), strict=True)):
        for expert in np.argsort(row)[-2:]:
            gate, up, down = (stored[f"experts.{expert}.{n}_proj.weight"] for n in ("gate", "up", "down"))
            expected[token] += row[expert] * (down @ (gate @ x / (1 + np.exp(-gate @ x)) * (up @ x)))
    rounding = 1e-4 * np.abs(expected).max()  # in float32, an output near zero is the difference of large terms
    for rank in range(4):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), expected, atol=rounding)
    assert sum("Loading" in text for text in printed) == 2


def test_each_process_builds_its_share_of_the_ranks(recorded, tmp_path):
    job = [
        TESTS.parents[1] / "tools/build_cache.py",
        recorded("qwen3_moe"),
        "--quantization",
        "wint8",
        "--arch",
        80,
    ]
    job += ["--data-parallel-size", 4, "--enable-expert-parallel", "--cache-dir", tmp_path / "cache"]
    statuses, printed = launch(tmp_path, 2, job)
    assert statuses == [0] and [text.count(" built ") for text in printed] == [2, 2]
    ranks = [fd.Placement(ep_size=4, ep_rank=rank) for rank in range(4)]
    assert all(fd.cached(job[1], rank, quantization="wint8", arch=80, cache_dir=job[-1]).hit for rank in ranks)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda data: data[:-9], "is truncated"), (lambda data: data[:9000] + data[:8999:-1], "differ")],
)
def test_one_nodes_trouble_ends_every_rank_with_its_message(recorded, tmp_path, spoil, message):
    other = shutil.copytree(recorded("qwen3_moe"), tmp_path / "other")
    shard = other / "model-00002-of-00003.safetensors"
    shard.write_bytes(spoil(shard.read_bytes()))
    jobs = [
        [Path(sys.executable).with_name("fd-loader"), "load", folder, "--enable-expert-parallel"]
        for folder in (recorded("qwen3_moe"), other)
    ]
    statuses, printed = launch(tmp_path, 1, *jobs)
    assert all(statuses) and [message in text for text in printed] == [True, True], printed


SERVER = """
import pathlib, sys
import paddle, pytest, small_host
from fd_loader.plugin import register
paddle.distributed.init_parallel_env()
loader = small_host.install(pytest.MonkeyPatch())[0].DefaultModelLoaderV1
register()
layout = {"tp": 2} if sys.argv[3:4] == ["tp"] else {"dp": 2, "ep": True}
config = small_host.make_config(pathlib.Path(sys.argv[1]), rank=int(sys.argv[2]), **layout)
if sys.argv[4:] == ["build"]:
    config.model_class = lambda config: bytearray(1 << 62)
if sys.argv[3:] == ["slots"]:
    config.eplb_config.redundant_experts_num = 2
if sys.argv[3:] == ["load"]:
    config.model_class.load_weights = lambda self, pairs: None
loader(config.load_config).load_model(config)
print("serving")
"""


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([0], [1], "serving"),
        ([0], [0], "no rank holds expert 4, 5"),
        ([0], [1, "slots"], "expert slots"),
        ([0], [1, "load"], "incomplete"),
        ([0, "tp"], [1, "tp", "build"], "MemoryError"),
    ],
)
def test_a_servers_ranks_start_or_end_together(recorded, tmp_path, monkeypatch, first, second, message):
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}{os.pathsep}{TESTS.parent}", prepend=os.pathsep)
    (script := tmp_path / "server.py").write_text(SERVER)
    statuses, printed = launch(tmp_path, 1, *([script, recorded("qwen3_moe"), *words] for words in (first, second)))
    assert [bool(status) for status in statuses] == [message != "serving"] * 2, printed
    assert [message in text for text in printed] == [True, True], printed
