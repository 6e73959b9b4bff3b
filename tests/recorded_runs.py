"""Parameters recorded from FastDeploy's own v1 loader, run on a CPU as an SM80 server by `cpu_host.py`.

Each file in `recorded/` holds a config, its tensors' types and shapes, and for each run every parameter's type,
shape, and the first 16 digits of the SHA-256 of its bytes. They come from lizhenyun01/FastDeploy at 0b30335d9.
"""

import hashlib
import json
from pathlib import Path

import pytest

import fd_loader as fd

CASES = {
    path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("recorded").glob("*.json"))
}


def label(name, run):
    modes = "-ep" * run["ep"] + "-sp" * run["sequence_parallel"]
    return f"{name}-{run['quantization']}-tp{run['tp']}-dp{run['dp']}{modes}-rank{run['rank']}"


RUNS = [pytest.param(name, run, id=label(name, run)) for name, case in CASES.items() for run in case["runs"]]


def run_of(name, **wanted):
    return next(run for run in CASES[name]["runs"] if all(run[key] == value for key, value in wanted.items()))


def placement(run):
    return fd.Placement.of_rank(
        run["rank"],
        tensor_parallel_size=run["tp"],
        data_parallel_size=run["dp"],
        enable_expert_parallel=run["ep"],
        sequence_parallel=run["sequence_parallel"],
    )


def flags(run):
    """The run as `cache build` is told it."""
    quantization = run["quantization"] if not isinstance(run["quantization"], dict) else json.dumps(run["quantization"])
    words = ["--quantization", quantization or "none", "--arch", "80", "--ranks", run["rank"]]
    words += ["--tensor-parallel-size", run["tp"], "--data-parallel-size", run["dp"]]
    words += ["--enable-expert-parallel"] * run["ep"] + ["--sequence-parallel"] * run["sequence_parallel"]
    return list(map(str, words))


def digests(tensors):
    arrays = fd.load(tensors, framework="numpy", progress=False)
    return {n: [a.dtype.name, list(a.shape), hashlib.sha256(a.tobytes()).hexdigest()[:16]] for n, a in arrays.items()}
