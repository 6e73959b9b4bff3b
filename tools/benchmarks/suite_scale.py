"""A checkpoint of 15 GB: the same speed and the same working memory as for an eleventh of it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Result, Workspace, evict, memory, race

SMALL = "the same on 1.4 GB"
_JOBS = {
    "stream": "for _ in fd.stream(fd.plan(model), framework='numpy', progress=False): pass",
    "save one rank of TP 4": "fd.save(fd.plan(model, fd.Placement(tp_size=4)), output, progress=False)",
    "build a wint4 cache": "fd.cached(model, quantization='wint4', arch=80, cache_dir=output, progress=False)",
}


def results(workspace: Workspace) -> Iterator[Result]:
    small, large = (models.qwen3_moe(replace(workspace, layers=layers)) for layers in (1, 12))
    files, output = models.shard_files(large), workspace.folder / "output"

    def reset() -> None:
        shutil.rmtree(output, ignore_errors=True)
        evict([*models.shard_files(small), *files])

    def names(model: Path) -> dict[str, str]:
        return {"model": str(model), "output": str(output)}

    for job, code in _JOBS.items():
        contenders = {
            name: partial(exec, code, {"fd": fd, **names(model)}) for name, model in ((OURS, large), (SMALL, small))
        }
        result = race(workspace, f"15 GB, cold: {job}", models.size(large), contenders, {SMALL: 1}, reset)
        result.seconds[SMALL] *= models.size(large) / models.size(small)
        yield result
        for label, model in (("1.4 GB", small), ("15 GB", large)):
            reset()
            yield memory(f"{job}, {label}", f"import fd_loader as fd; globals().update({names(model)})", code)

    contenders = {
        OURS: lambda: peers.consume(fd.stream(fd.plan(large), progress=False)),
        "safetensors": lambda: peers.consume(peers.mapped(files)),
    }
    job = "15 GB, cold: stream to a consumer that copies"
    yield race(workspace, job, models.size(large), contenders, {"safetensors": 1}, reset)
