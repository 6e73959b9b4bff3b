"""Experts on demand: a miss against reading the same bytes, and opening a GGUF against the `gguf` package."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import fd_loader as fd
from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, disk_bytes, evict, race, warm
from fd_loader.storage.files import File
from fd_loader.tensor.lazy import stored_views

LIMIT = "raw reads"
MISSES = 64
_REQUEST = 1 << 20
_VOCABULARY = 151_936

Run = tuple[Path, int, int]


def results(workspace: Workspace) -> Iterator[Result]:
    folder, single = models.qwen3_moe(workspace), _qwen3_gguf(workspace)
    yield from _misses(workspace, "safetensors, bf16", folder, models.shard_files(folder))
    yield from _misses(workspace, "GGUF, Q4_K", single, [single])

    header = _qwen3_gguf(workspace, layers=48, hollow=True)
    contenders = {OURS: partial(fd.open_checkpoint, header), "gguf.GGUFReader": partial(gguf.GGUFReader, header)}
    yield race(workspace, "Open a GGUF of Qwen3-30B's shape, with its tokenizer", 0, contenders, {"gguf.GGUFReader": 1})


def _misses(workspace: Workspace, form: str, source: Path, files: Sequence[Path]) -> Iterator[Result]:
    """One expert after another, in random order, through a budget of two: every use is a miss."""
    checkpoint = fd.open_checkpoint(source)
    rng = np.random.default_rng(0)
    keys = [divmod(int(n), 128) for n in rng.permutation(workspace.layers * 128)[:MISSES]]
    runs = [_runs(checkpoint, *key) for key in keys]
    size = sum(length for _, _, length in runs[0])

    with fd.ExpertStore(checkpoint, 2 * size, framework="numpy") as store:

        def ours() -> None:
            for key in keys:
                store.get(*key)

        for state, before in (("warm", partial(warm, files)), ("cold", partial(evict, files))):
            with _RawReader(files, size, direct=state == "cold") as raw:
                contenders = {OURS: ours, LIMIT: partial(raw.read_each, runs)}
                result = race(
                    workspace, f"A missed expert ({form}), {state}", MISSES * size, contenders, {LIMIT: 0.9}, before
                )
            if state == "cold":
                before()
                result.note = f"reads {disk_bytes(ours) / result.nbytes:.3f}x its bytes"
            yield result


def _runs(checkpoint: fd.Checkpoint, layer: int, expert: int) -> list[Run]:
    names = [f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight" for part in ("gate", "up", "down")]
    return [
        (file.path, view.offset, view.nbytes) for file, view in stored_views((checkpoint[name] for name in names), File)
    ]


class _RawReader(ThreadPoolExecutor):
    """The limit: waiting threads read whole pages into one reused buffer. All cores if cached, else 16 in flight."""

    def __init__(self, files: Sequence[Path], size: int, direct: bool) -> None:
        super().__init__(16 if direct else len(os.sched_getaffinity(0)))
        self._descriptors = {path: os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0)) for path in files}
        memory = mmap.mmap(-1, 2 * size + 8 * _REQUEST, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self._buffer = memoryview(memory)

    def read_each(self, experts: Sequence[Sequence[Run]]) -> None:
        for runs in experts:
            requests, used = [], 0
            for path, offset, length in runs:
                end = offset + length + -(offset + length) % mmap.PAGESIZE
                for start in range(offset - offset % mmap.PAGESIZE, end, _REQUEST):
                    window = self._buffer[used : used + min(_REQUEST, end - start)]
                    requests.append(self.submit(os.preadv, self._descriptors[path], [window], start))
                    used += len(window)
            for request in requests:
                request.result()

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        for descriptor in self._descriptors.values():
            os.close(descriptor)


def _qwen3_gguf(workspace: Workspace, layers: int | None = None, hollow: bool = False) -> Path:
    """Random Q4_K blocks in Qwen3-30B-A3B's layer shapes. A hollow file has a hole where they would be."""
    layers = layers or workspace.layers
    path = workspace.folder / f"qwen3-moe-{layers}{'-hollow' * hollow}.gguf"
    if path.exists():
        return path
    rows = {
        "attn_q": (4096, 2048),
        "attn_k": (512, 2048),
        "attn_v": (512, 2048),
        "attn_output": (2048, 4096),
        "ffn_gate_inp": (128, 2048),
        "ffn_gate_exps": (128, 768, 2048),
        "ffn_up_exps": (128, 768, 2048),
        "ffn_down_exps": (128, 2048, 768),
    }
    kind = gguf.GGMLQuantizationType.Q4_K
    shapes = {
        f"blk.{layer}.{name}.weight": gguf.quant_shape_to_byte_shape(shape, kind)
        for layer in range(layers)
        for name, shape in rows.items()
    }
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "qwen3moe")
    writer.add_block_count(layers)
    writer.add_expert_count(128)
    writer.add_token_list([f"t{number}" for number in range(_VOCABULARY)])
    writer.add_token_types([1] * _VOCABULARY)
    writer.add_token_merges([f"t {number}" for number in range(_VOCABULARY)])
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for shape in () if hollow else shapes.values():
        writer.write_tensor_data(rng.integers(0, 256, shape, np.uint8))
    writer.close()
    if hollow:
        data = sum(int(np.prod(shape)) for shape in shapes.values())
        os.truncate(unfinished, unfinished.stat().st_size + gguf.GGUF_DEFAULT_ALIGNMENT + data)
    return unfinished.rename(path)
