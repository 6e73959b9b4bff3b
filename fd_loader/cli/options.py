"""The flags that commands share, spelled as FastDeploy spells them."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fd_loader.cache.rank_cache import RankCache
from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_json
from fd_loader.launch import Claim, agreed, claim
from fd_loader.placement import MOST_RANKS, Placement, launched
from fd_loader.planning.share import Share
from fd_loader.quantize.recipe import METHODS, Recipe
from fd_loader.storage.routes import IO_CHOICES

Commands = Any  # argparse gives its subparsers no public type
_T = TypeVar("_T")


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int | None], summary: str
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("model", help="a folder, a file or a Hugging Face id")
    parser.add_argument("--revision", help="the hub branch, tag or commit")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    parser.add_argument(
        "--io", choices=IO_CHOICES, help="past the page cache, or through it (default: $FD_LOADER_IO, or auto)"
    )
    return parser


def add_parallelism(parser: argparse.ArgumentParser, *, ranks: bool = True) -> None:
    group = parser.add_argument_group("parallel layout")
    group.add_argument("--tensor-parallel-size", "-tp", type=count, default=1, metavar="N")
    group.add_argument(
        "--data-parallel-size", "-dp", type=count, metavar="N", help="default: 1, or the launcher's rest"
    )
    group.add_argument("--enable-expert-parallel", action="store_true", help="share the experts among TP x DP ranks")
    group.add_argument("--sequence-parallel", action="store_true", help="MoE layers cut tokens instead of o_proj")
    if ranks:
        group.add_argument("--redundant-experts", type=int, default=0, metavar="N", help="extra slots in each layer")
        group.add_argument("--expert-map", type=Path, metavar="FILE", help="JSON: each slot's expert, or by layer")
        group.add_argument("--draft", action="store_true", help="the MTP block instead of the main model")
        group.add_argument("--ranks", type=_ranks, nargs="+", metavar="LIST", help="such as 0,2-3 (default: all)")


def add_cache_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", type=Path, help="default: $FD_LOADER_CACHE_DIR, or the model's .cache")


def add_server(parser: argparse.ArgumentParser, *, required: bool) -> None:
    server = parser.add_argument_group("the server's settings")
    server.add_argument("--quantization", required=required, help=f"{', '.join(METHODS)}, none, or a mix_quant as JSON")
    server.add_argument("--arch", type=int, help="the GPU's compute capability, such as 90 (default: the local one)")
    server.add_argument("--dtype", choices=["bfloat16", "float16"], help="default: the config's dtype, or bfloat16")
    server.add_argument("--no-machete", action="store_true", help="as with FD_USE_MACHETE=0")
    server.add_argument("--lm-head-fp32", "--lm_head-fp32", action="store_true")
    server.add_argument("--moe-gate-fp32", action="store_true")


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MOST_RANKS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MOST_RANKS}")
    return int(text)


def checkpoint_of(options: argparse.Namespace) -> Checkpoint:
    return open_checkpoint(options.model, revision=options.revision)


def cache_of(options: argparse.Namespace, checkpoint: Checkpoint, placement: Placement) -> RankCache:
    recipe = Recipe.of(
        checkpoint.config,
        options.quantization,
        options.arch,
        dtype=options.dtype,
        machete=not options.no_machete and os.environ.get("FD_USE_MACHETE", "1") == "1",
        lm_head_fp32=options.lm_head_fp32,
        moe_gate_fp32=options.moe_gate_fp32,
    )
    return RankCache(checkpoint, placement, recipe, options.cache_dir)


def placements_of(options: argparse.Namespace) -> dict[int, Placement]:
    """The chosen global ranks."""
    _, processes = launched() or (0, 1)
    data_parallel_size = options.data_parallel_size or max(1, processes // options.tensor_parallel_size)
    world = options.tensor_parallel_size * data_parallel_size
    if world > MOST_RANKS:
        raise LoaderError(f"TP x DP is {world} ranks; the limit is {MOST_RANKS}")
    ranks = sorted({rank for group in options.ranks for rank in group}) if options.ranks else range(world)
    expert_map = _read_expert_map(options.expert_map) if options.expert_map else None
    return {
        rank: Placement.of_rank(
            rank,
            tensor_parallel_size=options.tensor_parallel_size,
            data_parallel_size=data_parallel_size,
            enable_expert_parallel=options.enable_expert_parallel,
            sequence_parallel=options.sequence_parallel,
            redundant_experts=options.redundant_experts,
            expert_map=expert_map,
            draft=options.draft,
        )
        for rank in ranks
    }


def own_ranks(
    options: argparse.Namespace, prepare: Callable[[Checkpoint, Placement], tuple[Share, _T]]
) -> dict[int, _T]:
    """What `prepare` makes for each rank that falls to this process: all, or under the launcher its share.

    Launched processes first agree on the checkpoint, and one's refusal ends them all.
    """

    def step() -> tuple[dict[int, _T], Claim]:
        process, processes = launched() or (0, 1)
        checkpoint = checkpoint_of(options)
        own = list(placements_of(options).items())[process::processes]
        prepared = {rank: prepare(checkpoint, placement) for rank, placement in own}
        shares = [share for share, _ in prepared.values()]
        return {rank: result for rank, (_, result) in prepared.items()}, claim(checkpoint, shares)

    return agreed(step, coverage=not options.ranks)


def _ranks(text: str) -> list[int]:
    ranks: list[int] = []
    for item in filter(None, text.replace(" ", "").split(",")):
        first, dash, last = item.partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < MOST_RANKS):
            raise argparse.ArgumentTypeError(f"{item!r} is not a rank, or a range of ranks such as 0-3")
        ranks += range(int(first), int(last) + 1)
    return ranks


def _read_expert_map(path: Path) -> Any:
    """A bare list, or the table that FastDeploy's balancer writes to `rearrange-experts.json`."""
    table = read_json(path)
    table = table.get("ep_rank_to_expert_id_list") if isinstance(table, dict) else table
    if not isinstance(table, list):
        raise LoaderError(f"{path} must hold a list of expert ids, or an object with ep_rank_to_expert_id_list")
    return table
