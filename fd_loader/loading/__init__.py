"""Delivering planned tensors to NumPy and Paddle."""

from __future__ import annotations

from functools import cache
from typing import Any

from fd_loader.host.forks import postponing_forks


@cache
def paddle_side() -> Any:
    """The module `paddle_tensors`, on first use: NumPy loads must neither need Paddle nor wait for it."""
    with postponing_forks:
        from fd_loader.loading import paddle_tensors

    return paddle_tensors
