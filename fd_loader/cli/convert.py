"""`fd-loader convert`."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

from fd_loader.checkpoint.order import in_order
from fd_loader.checkpoint.rank_inputs import DRAFT_FOLDER, rank_inputs
from fd_loader.checkpoint.rank_writing import Place, rank_folder, write_rank_set
from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.checkpoint.ties import tied_duplicates
from fd_loader.checkpoint.writing import copy_companions, stage_companions, staging, write_file, write_shards
from fd_loader.cli.options import Commands, add_command, checkpoint_of, count
from fd_loader.cli.output import print_json, print_rows
from fd_loader.cli.signals import unwinding_on_signals
from fd_loader.errors import LoaderError, printable
from fd_loader.families import ties_by_default
from fd_loader.families.purposes import cast
from fd_loader.formats import safetensors
from fd_loader.formats.jsonfile import read_object, write_json
from fd_loader.layouts import trtllm
from fd_loader.layouts.trtllm_config import engine_config
from fd_loader.placement import Placement
from fd_loader.planning.model_index import ModelIndex
from fd_loader.planning.share import holds_weights, share_of
from fd_loader.tensor.dtypes import float_dtype
from fd_loader.tensor.lazy import LazyTensor

_Outputs = dict[Path, dict[str, LazyTensor]]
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


@unwinding_on_signals()
def run(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    dropped: dict[str, str] = {}
    if options.layout == "trtllm":
        outputs = _for_trtllm(checkpoint, options)
    else:
        outputs, dropped = _as_safetensors(checkpoint, options)
    reports = [
        {"path": str(options.output / name), "tensors": len(tensors), "bytes": _total(tensors)}
        for name, tensors in outputs.items()
    ]
    if options.json:
        print_json({"written": reports, "dropped": dropped})
        return
    print_rows(reports, "path", "tensors", "bytes", bytes="size")
    for name, kept in dropped.items():
        print(printable(f"dropped {name}, which is tied to {kept}"))


def _as_safetensors(checkpoint: Checkpoint, options: argparse.Namespace) -> tuple[_Outputs, dict[str, str]]:
    sizes = (options.tensor_parallel_size, options.pipeline_parallel_size, options.expert_parallel_size or 1)
    if max(sizes) > 1 or options.enable_expert_parallel or options.embedding_axis is not None:
        raise LoaderError("the parallel flags are for --layout trtllm; `fd-loader shard` writes rank folders")
    dtype = None if options.dtype is None else float_dtype(options.dtype)
    models = {Path(): checkpoint}
    if (checkpoint.folder / DRAFT_FOLDER).is_dir() and not os.path.isfile(options.model):
        models[Path(DRAFT_FOLDER)] = open_checkpoint(checkpoint.folder / DRAFT_FOLDER)
    rank_folders: dict[Path, Path] = {}
    ranks: dict[Place, dict[str, LazyTensor]] = {}
    outputs: _Outputs = {}
    dropped: dict[str, str] = {}
    for place, model in models.items():
        for number, rank in enumerate(model.ranks):
            _check_complete(model, number, checkpoint)
            tied = model.config.flag("tie_word_embeddings", ties_by_default(model.config))
            dropped |= (duplicates := tied_duplicates(rank.tensors, tied))
            folder = rank_folder((place, number)) if model.cut_ahead else place
            outputs[folder] = {name: cast(name, rank.tensors, dtype) for name in rank.tensors if name not in duplicates}
            if model.cut_ahead:
                ranks[place, number] = outputs[folder]
            if rank.folder != model.folder:
                rank_folders[folder] = rank.folder
    stamp = _stamp(checkpoint.ranks[0].files[0])
    with staging(options.output, _total(*outputs.values()), "Converting") as (stage, filler, advance):
        for folder in outputs:
            (stage / folder).mkdir(parents=True, exist_ok=True)
        for place, model in models.items():
            stage_companions(model, stage / place, options.output / place)
        for folder, source in rank_folders.items():
            copy_companions(source, stage / folder, options.output / folder)
        if dtype is not None:
            for folder in (*models, *rank_folders):
                _restate_dtype(stage / folder / "config.json", options.output / folder / "config.json", dtype.name)
        for place, model in models.items():
            if not model.cut_ahead:
                write_shards(in_order(outputs[place]), stage / place, filler, advance, stamp=stamp)
        write_rank_set(ranks, stage, options.output, filler, advance, stamp)
    return outputs, dropped


def _check_complete(model: Checkpoint, rank: int, main: Checkpoint) -> None:
    """Its main model and its draft block, whichever it holds. A draft in `mtp/` may rely on the main config."""
    model = model if model.config.values else replace(model, config=main.config)
    inputs = rank_inputs(model, Placement(tp_size=len(model.ranks), tp_rank=rank))
    index = ModelIndex(inputs.tensors, model.config)
    for draft, submodel in ((False, index.main), (True, index.draft)):
        if holds_weights(submodel):
            share_of(replace(inputs, placement=replace(inputs.placement, draft=draft)))


def _stamp(source: Path) -> str | None:
    """The output is for the framework that the source was for."""
    if source.suffix in (".bin", ".gguf"):
        return "pt"
    return "np" if source.suffix == ".pdparams" else safetensors.stamp_of(source)


def _restate_dtype(staged: Path, existing: Path, dtype: str) -> None:
    """Loaders cast weights to the type that the config names, which would undo the conversion."""
    if not (path := next(filter(Path.exists, (staged, existing)), None)):
        return
    config = read_object(path)
    before = json.dumps(config)
    for section in (config, *config.values()):
        if isinstance(section, dict) and (section is config or "model_type" in section):
            section.update({key: dtype for key in ("dtype", "torch_dtype") if section.get(key)})
    if json.dumps(config) == before:
        return
    if path == existing:
        raise LoaderError(f"{existing} names another type than {dtype} and is not overwritten; choose another folder")
    staged.write_text(json.dumps(config, indent=2) + "\n")  # unlike orjson, this keeps an Infinity


def _for_trtllm(checkpoint: Checkpoint, options: argparse.Namespace) -> _Outputs:
    tp, pp = options.tensor_parallel_size, options.pipeline_parallel_size
    ep = options.expert_parallel_size or (tp if options.enable_expert_parallel else 1)
    outputs: _Outputs = {}
    dtype = options.dtype
    for rank in range(tp * pp):
        share = share_of(rank_inputs(checkpoint, trtllm.placement_of(rank, tp_size=tp, pp_size=pp, ep_size=ep)))
        dtype = trtllm.engine_dtype(share, dtype)
        tensors = trtllm.tensors(share, dtype=dtype, embedding_axis=options.embedding_axis)
        outputs[Path(f"rank{rank}.safetensors")] = tensors
    config = engine_config(checkpoint.config, share.placement, dtype, options.embedding_axis)
    with staging(options.output, _total(*outputs.values()), "Converting") as (stage, filler, advance):
        if os.path.lexists(options.output / "config.json"):
            raise LoaderError(
                f"{options.output} has a config.json already, which is not overwritten; choose another folder"
            )
        write_json(stage / "config.json", config)
        for name, tensors in outputs.items():
            filler.expect(tensors.values())
            write_file(in_order(tensors), stage / name, filler, advance)
    return outputs


def _total(*outputs: dict[str, LazyTensor]) -> int:
    return sum(tensor.nbytes for tensors in outputs for tensor in tensors.values())
