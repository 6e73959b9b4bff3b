"""`fd-loader convert`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.checkpoint.ties import tied_duplicates
from fd_loader.checkpoint.writing import check_vacant, copy_companions, write_file, write_shards
from fd_loader.cli.options import Commands, add_command, checkpoint_of, count
from fd_loader.cli.output import print_json, print_table, printable, size
from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import write_json
from fd_loader.io.progress import reporting
from fd_loader.io.writer import publishing
from fd_loader.layouts import trtllm
from fd_loader.layouts.trtllm_config import engine_config
from fd_loader.planning.share import Share
from fd_loader.sharding.packing import cast
from fd_loader.tensor.dtypes import float_dtype
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor
from fd_loader.tensor.order import in_order

_Outputs = dict[str, dict[str, LazyTensor]]
"""Tensors by the file or folder that they go to, within the output."""


def register(commands: Commands) -> None:
    parser = add_command(commands, "convert", run, "rewrite a checkpoint as safetensors, or for TensorRT-LLM")
    parser.add_argument("output", type=Path, help="a new folder, or one that holds no weights")
    parser.add_argument("--layout", choices=["checkpoint", "trtllm"], default="checkpoint")
    parser.add_argument("--dtype", help="the weights' type, such as float16 (default: as stored)")
    group = parser.add_argument_group("with --layout trtllm")
    group.add_argument("--tensor-parallel-size", "-tp", type=count, default=1, metavar="N")
    group.add_argument("--pipeline-parallel-size", "-pp", type=count, default=1, metavar="N")
    group.add_argument("--enable-expert-parallel", action="store_true", help="share whole experts among the TP ranks")
    group.add_argument("--expert-parallel-size", "-ep", type=count, metavar="N", help="among N, each cut TP / N ways")
    group.add_argument("--embedding-axis", type=int, choices=[0, 1], help="cut the embedding by vocabulary or width")


def run(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    dropped: dict[str, str] = {}
    if options.layout == "trtllm":
        outputs = _for_trtllm(checkpoint, options)
    else:
        outputs, dropped = _as_safetensors(checkpoint, options)
    reports: list[dict[str, Any]] = [
        {"path": str(options.output / name), "tensors": len(tensors), "bytes": _total({name: tensors})}
        for name, tensors in outputs.items()
    ]
    if options.json:
        print_json({"written": reports, "dropped": dropped})
        return
    print_table([("path", "tensors", "size"), *[(r["path"], r["tensors"], size(r["bytes"])) for r in reports]])
    for name, kept in dropped.items():
        print(printable(f"dropped {name}, which is tied to {kept}"))


def _as_safetensors(checkpoint: Checkpoint, options: argparse.Namespace) -> tuple[_Outputs, dict[str, str]]:
    sizes = (options.tensor_parallel_size, options.pipeline_parallel_size, options.expert_parallel_size or 1)
    if max(sizes) > 1 or options.enable_expert_parallel or options.embedding_axis is not None:
        raise LoaderError("the parallel flags are for --layout trtllm; `fd-loader shard` writes rank folders")
    dtype = None if options.dtype is None else float_dtype(options.dtype)
    in_ranks = checkpoint.cut_ahead
    outputs: _Outputs = {}
    dropped: dict[str, str] = {}
    for number, rank in enumerate(checkpoint.ranks):
        dropped |= (duplicates := tied_duplicates(rank.tensors, checkpoint.config))
        outputs[f"rank{number}" if in_ranks else ""] = {
            name: cast(name.rpartition(".")[2], tensor, dtype)
            for name, tensor in rank.tensors.items()
            if name not in duplicates
        }
    total = _total(outputs)
    check_vacant(options.output, total)
    with publishing(options.output) as stage, reporting(None, "Converting", total) as advance, Filler() as filler:
        copy_companions(checkpoint.folder, stage, options.output)
        for rank, (name, tensors) in zip(checkpoint.ranks, outputs.items(), strict=True):
            (stage / name).mkdir(exist_ok=True)
            if rank.folder != checkpoint.folder:
                copy_companions(rank.folder, stage / name, options.output / name)
            write_shards(in_order(tensors), stage / name, filler, advance)
    return outputs, dropped


def _for_trtllm(checkpoint: Checkpoint, options: argparse.Namespace) -> _Outputs:
    tp, pp = options.tensor_parallel_size, options.pipeline_parallel_size
    ep = options.expert_parallel_size or (tp if options.enable_expert_parallel else 1)
    outputs: _Outputs = {}
    dtype = options.dtype
    for rank in range(tp * pp):
        share = Share(checkpoint, trtllm.placement_of(rank, tp_size=tp, pp_size=pp, ep_size=ep))
        dtype = trtllm.engine_dtype(share, dtype)
        outputs[f"rank{rank}.safetensors"] = trtllm.tensors(share, dtype=dtype, embedding_axis=options.embedding_axis)
    config = engine_config(checkpoint.config, share.placement, dtype, options.embedding_axis)
    total = _total(outputs)
    check_vacant(options.output, total)
    if os.path.lexists(options.output / "config.json"):
        raise LoaderError(
            f"{options.output} has a config.json already, which is not overwritten; choose another folder"
        )
    with publishing(options.output) as stage, reporting(None, "Converting", total) as advance, Filler() as filler:
        write_json(stage / "config.json", config)
        for name, tensors in outputs.items():
            write_file(in_order(tensors), stage / name, filler, advance)
    return outputs


def _total(outputs: _Outputs) -> int:
    return sum(tensor.nbytes for tensors in outputs.values() for tensor in tensors.values())
