"""The `fastdeploy` layout and its cache, against the same work in Paddle on this CPU."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import paddle

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Result, Workspace, memory, race, warm
from fd_loader.quantize.recipe import METHODS

_SAMPLE = 16  # Paddle would need minutes for the model, so it quantizes this many experts and its time is scaled


def results(workspace: Workspace) -> Iterator[Result]:
    cache = workspace.folder / "cache"
    for form, folder in (("PyTorch", models.qwen3_moe(workspace)), ("Paddle", models.ernie_moe(workspace))):
        reset = partial(_reset, folder, cache)
        size = sum(tensor.nbytes for tensor in fd.open_checkpoint(folder).values())
        stacked = fd.plan(folder, layout="fastdeploy")
        sample = [
            t.select(0, n) for name, t in stacked.items() if "layers.0.mlp.experts" in name for n in range(_SAMPLE)
        ]
        matrices = list(fd.load({str(n): tensor for n, tensor in enumerate(sample)}, progress=False).values())
        for method, arch in [*((method, 80) for method in METHODS), ("wint4", 90)]:
            mix = {"dense_quant_type": method, "moe_quant_type": method}
            build = partial(fd.cached, folder, quantization=mix, arch=arch, cache_dir=cache, progress=False)
            written = sum(tensor.nbytes for tensor in build().values())
            contenders = {
                OURS: build,
                "Paddle": partial(_quantize, matrices, method),
                "raw writes": partial(peers.raw_writes, cache / "raw", written),
            }
            job = f"Build a {method}{' (Machete)' * (arch == 90)} cache, synced, {form} format"
            result = race(workspace, job, size, contenders, {"Paddle": 25}, reset)
            result.seconds["Paddle"] *= size / sum(tensor.nbytes for tensor in sample)
            yield result

        targets = peers.allocate(stacked)
        contenders = {
            OURS: lambda folder=folder, targets=targets: fd.load_into(
                targets, fd.plan(folder, layout="fastdeploy"), progress=False
            ),
            "Paddle's ops": partial(_with_paddle_ops, folder, targets, form == "PyTorch"),
        }
        job, target = ("Fuse, stack and transpose", 5) if form == "PyTorch" else ("Stack, with no transpose", 1)
        yield race(workspace, f"{job}, {form} format, warm", size, contenders, {"Paddle's ops": target}, reset)
        del targets, contenders

        reset()
        work = f"fd.cached({str(folder)!r}, quantization='wint8', arch=80, cache_dir={str(cache)!r}, progress=False)"
        yield memory(f"build a cache, {form} format", "import fd_loader as fd", work)
    yield _hit(workspace, folder, cache)
    shutil.rmtree(cache)


def _reset(folder: Path, cache: Path) -> None:
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir()
    warm(models.shard_files(folder))


def _quantize(matrices: list[Any], method: str) -> None:
    """Paddle's own op for wint, and for FP8 the fewest of its ops that give codes and scales."""
    for matrix in matrices:
        if method.startswith("wint"):
            paddle.nn.quant.weight_quantize(matrix, algo=f"weight_only_int{method[-1]}", arch=80)
            continue
        values = matrix.T.cast("float32")
        shape, axes = (
            ([-1, 128, matrix.shape[0] // 128, 128], [1, 3]) if method == "block_wise_fp8" else (values.shape, [1])
        )
        values = values.reshape(shape)
        (values * (448 / values.abs().max(axes, keepdim=True))).cast("float8_e4m3fn")


def _with_paddle_ops(folder: Path, targets: peers.Targets, transposed: bool) -> None:
    """The experts alone, which are 96% of the bytes, by the quickest route that we found in Paddle's ops."""
    import safetensors.paddle

    stored = {}
    for path in models.shard_files(folder):
        stored |= safetensors.paddle.load_file(path)
    for name, target in targets.items():
        prefix, found, projection = name.removesuffix("_weight").partition(".experts.")
        apart = ["gate_proj", "up_proj"] if transposed and projection == "up_gate_proj" else [projection]
        for expert in range(target.shape[0] if found else 0):
            parts = [stored[f"{prefix}.experts.{expert}.{part}.weight"] for part in apart]
            matrix = paddle.concat(parts) if len(parts) > 1 else parts[0]
            target[expert].copy_(matrix.T.contiguous() if transposed else matrix, True)


def _hit(workspace: Workspace, folder: Path, cache: Path) -> Result:
    cached = partial(fd.cached, folder, quantization="wint8", arch=80, cache_dir=cache)
    tensors, stock = cached(), cache / "cache.pdparams"
    targets = peers.allocate(tensors)
    fd.load_into(targets, tensors, progress=False)
    paddle.save(targets, str(stock))

    def with_paddle() -> None:
        for name, tensor in paddle.load(str(stock)).items():
            targets[name].copy_(tensor, True)

    contenders = {OURS: lambda: fd.load_into(targets, cached(), progress=False), "paddle.load + copy_": with_paddle}
    size = sum(tensor.nbytes for tensor in tensors.values())
    before = partial(warm, [stock, *models.shard_files(tensors.entry.path)])
    return race(workspace, "Cache hit, verified, warm", size, contenders, {"paddle.load + copy_": 10}, before)
