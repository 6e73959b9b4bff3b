"""The `paddleformers` layout: the state dict of PaddleFormers' model of a family, as `from_pretrained` fills it."""

from __future__ import annotations

from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.layouts.paddleformers.parameters import Parameters
from fd_loader.layouts.paddleformers.quirks import QUIRKS
from fd_loader.placement import Placement
from fd_loader.planning.share import share_of
from fd_loader.tensor.dtypes import float_dtype
from fd_loader.tensor.lazy import LazyTensor


def tensors(checkpoint: Checkpoint, placement: Placement, *, dtype: object = None) -> dict[str, LazyTensor]:
    """Without a `dtype`, the type is the one that PaddleFormers builds the model in: the config's, or float32."""
    if chosen := [name for name, usual in vars(Placement()).items() if getattr(placement, name) != usual]:
        raise LoaderError(f"the paddleformers layout is for whole models; leave {listing(chosen)} out of the placement")
    share, config = share_of(rank_inputs(checkpoint, placement)), checkpoint.config
    family = share.index.family or ""
    if share.index.no_rules or family not in QUIRKS:
        reason = share.index.no_rules or f"it is of the {family} family"
        raise LoaderError(f"the paddleformers layout covers {listing(QUIRKS, 20)}, and not this model: {reason}")
    if config.flag("fd_fallback"):
        raise LoaderError(f"the paddleformers layout does not stack experts as fd_fallback in {config.origin} asks")
    wanted = float_dtype(dtype or config.text("dtype") or config.text("torch_dtype") or "float32")
    quirks = QUIRKS[family]
    planned = Parameters(share, quirks, wanted).named()
    if quirks.draft and share.has_draft and config.get("num_nextn_predict_layers") != 0:
        planned |= Parameters(share_of(rank_inputs(checkpoint, Placement(draft=True))), quirks, wanted).named()
    return planned
