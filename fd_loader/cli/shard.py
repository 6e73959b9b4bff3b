"""`fd-loader shard`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fd_loader.checkpoint.kv_scales import find_scales
from fd_loader.checkpoint.rank_inputs import DRAFT_FOLDER, rank_inputs
from fd_loader.checkpoint.rank_writing import Place, rank_folder, write_rank_set
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.checkpoint.writing import stage_companions, staging
from fd_loader.cli.options import Commands, add_command, add_parallelism, checkpoint_of
from fd_loader.cli.output import print_json, print_rows
from fd_loader.cli.signals import unwinding_on_signals
from fd_loader.errors import LoaderError
from fd_loader.layouts import checkpoint as layout
from fd_loader.placement import Placement
from fd_loader.planning.share import Share, share_of
from fd_loader.tensor.lazy import LazyTensor


def register(commands: Commands) -> None:
    parser = add_command(commands, "shard", run, "write a rank<N> folder for each tensor-parallel rank")
    parser.add_argument("output", type=Path, help="a new folder, or one that holds no weights")
    add_parallelism(parser, ranks=False)


@unwinding_on_signals()
def run(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    if len(checkpoint.ranks) > 1:
        raise LoaderError(f"{checkpoint.folder} is cut into {len(checkpoint.ranks)} ranks already")
    models: dict[Path, Checkpoint] = {}
    outputs: dict[Place, dict[str, LazyTensor]] = {}
    for rank in range(options.tensor_parallel_size):
        for share in _shares(checkpoint, options, rank):
            # A draft block that has a folder keeps it, since its config may differ from the main model's.
            place = Path() if share.checkpoint is checkpoint else Path(DRAFT_FOLDER)
            models[place] = share.checkpoint
            outputs.setdefault((place, rank), {}).update(_tensors(share))
    sizes = {key: sum(tensor.nbytes for tensor in tensors.values()) for key, tensors in outputs.items()}
    with staging(options.output, sum(sizes.values()), "Sharding") as (stage, filler, advance):
        for place, model in models.items():
            (stage / place).mkdir(exist_ok=True)
            stage_companions(model, stage / place, options.output / place)
        write_rank_set(outputs, stage, options.output, filler, advance)
    reports = [
        {"rank": key[1], "path": str(options.output / rank_folder(key)), "tensors": len(tensors), "bytes": sizes[key]}
        for key, tensors in outputs.items()
    ]
    if options.json:
        print_json({"ranks": reports})
    else:
        print_rows(reports, "path", "tensors", "bytes", path="folder", bytes="size")


def _shares(checkpoint: Checkpoint, options: argparse.Namespace, rank: int) -> Iterator[Share]:
    """The main model and any draft block. For expert parallelism, every folder holds all experts, whole."""
    placement = Placement(
        tp_size=options.tensor_parallel_size, tp_rank=rank, sequence_parallel=options.sequence_parallel
    )
    yield (main := share_of(rank_inputs(checkpoint, placement), whole_experts=options.enable_expert_parallel))
    if main.has_draft:
        yield share_of(
            rank_inputs(checkpoint, replace(placement, draft=True)), whole_experts=options.enable_expert_parallel
        )


def _tensors(share: Share) -> dict[str, LazyTensor]:
    """Without the scales of a file that is copied: FastDeploy reads the file."""
    copied = share.inputs.file_scales if find_scales(share.checkpoint.folder) else {}
    return {name: tensor for name, tensor in layout.tensors(share).items() if name not in copied}
