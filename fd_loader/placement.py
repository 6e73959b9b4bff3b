"""Where one rank stands in a parallel layout."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

from fd_loader.errors import LoaderError

Role = Literal["all", "attention", "ffn"]
MOST_RANKS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One rank's coordinates. The default is the whole main model.

    A layer has a slot for each expert and `redundant_experts` more. Slot s holds expert s mod E, unless
    `expert_map` (one list, or one for each layer) says otherwise, and EP ranks take consecutive slots. With
    `ep_size` above 1, experts are whole unless `moe_tp_size` cuts them; otherwise they follow TP.
    """

    tp_size: int = 1
    tp_rank: int = 0
    ep_size: int = 1
    ep_rank: int = 0
    pp_size: int = 1
    pp_rank: int = 0
    moe_tp_size: int = 1
    moe_tp_rank: int = 0
    redundant_experts: int = 0
    expert_map: Sequence[int] | Sequence[Sequence[int]] | None = None
    sequence_parallel: bool = False
    role: Role = "all"
    draft: bool = False

    def __post_init__(self) -> None:
        for axis in ("tp", "ep", "pp", "moe_tp"):
            size = self._normalize(f"{axis}_size", 1, MOST_RANKS)
            self._normalize(f"{axis}_rank", 0, size - 1)
        self._normalize("redundant_experts", 0, MOST_RANKS)
        for name in ("sequence_parallel", "draft"):
            if getattr(self, name) not in (True, False):
                raise LoaderError(f"{name} must be True or False, not {getattr(self, name)!r}")
            object.__setattr__(self, name, bool(getattr(self, name)))  # 1 and NumPy's True must give one cache key
        if self.role not in get_args(Role):
            raise LoaderError(f"role must be one of {', '.join(get_args(Role))}, not {self.role!r}")
        if self.ep_size == 1 and self.moe_tp_size > 1 and (self.moe_tp_size, self.moe_tp_rank) != self.expert_tp:
            raise LoaderError("with ep_size 1 experts follow TP, so moe_tp_size and moe_tp_rank must be TP's or unset")
        if self.expert_map is not None:
            object.__setattr__(self, "expert_map", _frozen_map(self.expert_map))

    @property
    def expert_tp(self) -> tuple[int, int]:
        """The size and rank by which each routed expert is cut."""
        return (self.moe_tp_size, self.moe_tp_rank) if self.ep_size > 1 else (self.tp_size, self.tp_rank)

    @classmethod
    def of_rank(
        cls,
        rank: int,
        *,
        tensor_parallel_size: int = 1,
        data_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
        **options: Any,
    ) -> Placement:
        """A global rank as FastDeploy places it: TP groups are consecutive ranks, and EP spans them all."""
        world = _size("tensor_parallel_size", tensor_parallel_size) * _size("data_parallel_size", data_parallel_size)
        if not _is_whole(rank) or not 0 <= rank < world:
            raise LoaderError(f"there is no rank {rank!r} in TP {tensor_parallel_size} x DP {data_parallel_size}")
        experts: dict[str, Any] = {"ep_size": world, "ep_rank": rank} if enable_expert_parallel else {}
        return cls(tp_size=tensor_parallel_size, tp_rank=rank % tensor_parallel_size, **experts, **options)

    @classmethod
    def from_env(
        cls, *, tensor_parallel_size: int | None = None, data_parallel_size: int | None = None, **options: Any
    ) -> Placement:
        """This process's rank under `paddle.distributed.launch`; other keywords are those of `of_rank`.

        The size that is left out takes up the remaining processes. With neither, all ranks are data-parallel.
        """
        rank, world = launched() or (0, 1)
        for name, size in (("tensor_parallel_size", tensor_parallel_size), ("data_parallel_size", data_parallel_size)):
            if size is not None:
                _size(name, size)
        tp = tensor_parallel_size or (max(1, world // data_parallel_size) if data_parallel_size else 1)
        dp = data_parallel_size or max(1, world // tp)
        if tp * dp != world:
            raise LoaderError(f"TP {tp} x DP {dp} needs {tp * dp} processes, and the launcher started {world}")
        return cls.of_rank(rank, tensor_parallel_size=tp, data_parallel_size=dp, **options)

    def _normalize(self, name: str, least: int, most: int) -> int:
        number = _whole_number(name, getattr(self, name), least, most)
        object.__setattr__(self, name, number)
        return number


def launched() -> tuple[int, int] | None:
    """This process's global rank and the number of processes, if Paddle's launcher started it."""
    values = [os.environ.get(name) for name in ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")]
    if not any(values):
        return None
    if not all(value and value.isdecimal() for value in values):
        raise LoaderError(f"PADDLE_TRAINER_ID and PADDLE_TRAINERS_NUM must both be whole numbers, not {values}")
    rank, world = (int(str(value)) for value in values)
    return rank, world


def divide(count: int, size: int, rank: int) -> range:
    """A rank's consecutive share of `count` things. The first ranks take one more where they do not divide."""
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _is_whole(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _whole_number(name: str, value: Any, least: int, most: int) -> int:
    if not _is_whole(value) or not least <= value <= most:
        raise LoaderError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def _size(name: str, value: int) -> int:
    return _whole_number(name, value, 1, MOST_RANKS)


def _expert_id(value: Any) -> int:
    if _is_whole(value) or (isinstance(value, float) and value.is_integer()):  # `numpy.loadtxt` gives floats
        return int(value)
    raise LoaderError(f"expert_map holds {value!r:.80}, and an expert id is a whole number")


def _frozen_map(table: Any) -> tuple[Any, ...]:
    try:
        rows = list(table.tolist() if hasattr(table, "tolist") else table[:])
        if isinstance(rows[0], Iterable) and not isinstance(rows[0], str):
            return tuple(tuple(map(_expert_id, row)) for row in rows)
        return tuple(map(_expert_id, rows))
    except (TypeError, LookupError):
        raise LoaderError("expert_map must be a list of expert ids, or one such list for each layer") from None
