"""What it costs to know a model by its content, beside the load that this protects."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import fd_loader as fd
from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, evict, race, warm
from fd_loader.cache.identity import Identity
from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.launch import fingerprint
from fd_loader.planning.share import share_of
from fd_loader.quantize.recipe import Recipe

RANK = fd.Placement(ep_size=8, ep_rank=3)
LOAD = "the rank's load"


def results(workspace: Workspace) -> Iterator[Result]:
    """The models have the real numbers of tensors and files, which decide the sample's cost, but narrow matrices.

    The load is timed on a few layers of full width, and scaled to the bytes that the real model's rank holds.
    """
    narrow = {"hidden_size": 128, "moe_intermediate_size": 40, "head_dim": 16, "vocab_size": 256}
    subjects = {
        "Qwen3-30B's 18,867 tensors": (models.qwen3_moe(workspace, "narrow", 16, num_hidden_layers=48, **narrow), 10e9),
        "89,000 tensors": (
            models.qwen3_moe(workspace, "deep", 163, num_hidden_layers=58, num_experts=509, **narrow),
            100e9,
        ),
    }
    wide = models.qwen3_moe(workspace)
    planned = fd.plan(wide, RANK)
    size = sum(tensor.nbytes for tensor in planned.values())
    for label, (folder, real_size) in subjects.items():
        checkpoint = fd.open_checkpoint(folder)
        share = share_of(rank_inputs(checkpoint, RANK))
        jobs = {
            "Agreement": partial(fingerprint, checkpoint),
            "A cache hit's sample": lambda share=share: Identity(share, Recipe()).file_states([]),
        }
        files = [*models.shard_files(folder), *models.shard_files(wide)]
        for state, prepare in (("warm", warm), ("cold", evict)):
            for job, work in jobs.items():
                contenders = {OURS: work, LOAD: partial(_stream, planned)}
                title = f"{job}, {label}, one rank of EP 8 ({real_size / 1e9:.0f} GB), {state}"
                result = race(workspace, title, 0, contenders, {LOAD: 100}, partial(prepare, files))
                result.seconds[LOAD] *= real_size / size
                yield result


def _stream(tensors: dict[str, fd.LazyTensor]) -> None:
    for _ in fd.stream(tensors, framework="numpy", progress=False):
        pass
