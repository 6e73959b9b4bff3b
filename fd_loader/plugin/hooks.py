"""Putting our loading in place of FastDeploy's. It has no loader registry, so methods are replaced on its classes."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import logging
import sys
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fd_loader.checkpoint.config import Config
from fd_loader.errors import logger
from fd_loader.families import family_of

if TYPE_CHECKING:
    from fd_loader.plugin.rank_load import RankLoad

log = logger(__name__)

_LOADERS = "fastdeploy.model_executor.model_loader"
_LOAD_MODEL = ["self", "fd_config"]
_current: ContextVar[RankLoad | None] = ContextVar("rank_load", default=None)


def install() -> None:
    _show_logs()
    try:
        v1 = import_module(f"{_LOADERS}.default_loader_v1")
        v0 = import_module(f"{_LOADERS}.default_loader")
        if hasattr(v1.DefaultModelLoaderV1.load_model, "stock"):
            return
        _check_signatures(v1.DefaultModelLoaderV1, ["self", "model", "fd_config", "enable_cache"])
        for name in ("is_weight_cache_enabled", "process_final_after_loading"):
            getattr(v1, name)
    except (ImportError, AttributeError, TypeError) as error:
        log.warning("this FastDeploy's loader is not one that we know (%s); leaving the stock loader in place", error)
        return
    _replace_v1(v1)
    _remember_load_choice()
    if hasattr(v0, "DefaultModelLoader"):
        _replace_v0(v0, v1, v0.DefaultModelLoader)
        return

    # That module's own imports fired the hook, so its class does not exist yet.
    def on_definition(cls: type) -> None:
        if cls.__module__ == v0.__name__:
            _replace_v0(v0, v1, cls)

    v1.BaseModelLoader.__init_subclass__ = classmethod(on_definition)


def _check_signatures(loader: Any, load_weights: list[str]) -> None:
    for name, expected in (("load_model", _LOAD_MODEL), ("load_weights", load_weights)):
        if (found := list(inspect.signature(getattr(loader, name)).parameters)) != expected:
            raise TypeError(f"{loader.__name__}.{name} takes {found}")


def _replace_v1(module: Any) -> None:
    loader = module.DefaultModelLoaderV1
    stock = loader.load_model

    @functools.wraps(stock)
    def load_model(self: Any, fd_config: Any) -> Any:
        from fd_loader.plugin.rank_load import RankLoad, RebuildModel

        if fd_config.load_config.dynamic_load_weight:  # a trainer will send the weights
            return stock(self, fd_config)

        def attempt() -> Any:
            try:
                return stock(self, fd_config)
            except Exception as error:
                if load.building:
                    load.failed_to_build(error)
                raise

        token = _current.set(load := RankLoad(fd_config, builds=True))
        try:
            while True:
                with contextlib.suppress(RebuildModel):
                    return attempt()
                gc.collect()  # the discarded model holds device memory, and is full of cycles
                self.clean_memory_fragments()
        finally:
            _current.reset(token)

    def is_weight_cache_enabled(fd_config: Any) -> tuple[bool, None, contextlib.AbstractContextManager[None]]:
        from fd_loader.plugin.settings import with_final_shapes

        return (True, None, with_final_shapes(fd_config)) if _is_direct() else (False, None, contextlib.nullcontext())

    def load_weights(self: Any, model: Any, fd_config: Any, enable_cache: bool = False) -> None:
        from fd_loader.plugin.rank_load import RankLoad

        load = _current.get() or RankLoad(fd_config, builds=False)
        load.load_v1(model, module.process_final_after_loading)
        self.clean_memory_fragments()

    load_model.stock = stock  # type: ignore[attr-defined]
    loader.load_model, loader.load_weights = load_model, load_weights
    module.is_weight_cache_enabled = is_weight_cache_enabled
    # FastDeploy moves DeepSeek to the host and back, to close gaps in GPU memory that only its own loading leaves.
    if fragmented := getattr(module, "need_memory_reconstruction", None):
        module.need_memory_reconstruction = lambda fd_config: not _is_direct() and fragmented(fd_config)


def _is_direct() -> bool:
    load = _current.get()
    return bool(load and load.is_direct)


def _replace_v0(module: Any, v1: Any, loader: Any) -> None:
    try:
        _check_signatures(loader, ["self", "model", "fd_config", "architectures"])
    except (AttributeError, TypeError) as error:
        log.warning("this FastDeploy's v0 loader is not one that we know (%s); leaving it in place", error)
        return
    stock = loader.load_model

    @functools.wraps(stock)
    def load_model(self: Any, fd_config: Any) -> Any:
        if _on_v0_only_for_rank_folders(fd_config):
            fd_config.load_config.load_choices = "default_v1"
            return v1.DefaultModelLoaderV1(fd_config.load_config).load_model(fd_config)
        return stock(self, fd_config)

    def load_weights(self: Any, model: Any, fd_config: Any, architectures: str) -> None:
        from fd_loader.plugin.rank_load import RankLoad

        RankLoad(fd_config, builds=False).load_v0(model, lambda: module.ModelRegistry.get_pretrain_cls(architectures))
        self.clean_memory_fragments({})

    loader.load_model, loader.load_weights = load_model, load_weights


def _remember_load_choice() -> None:
    """The worker overwrites `load_choices` when it drops to v0, which hides whether the user asked for that."""
    config = getattr(sys.modules.get("fastdeploy.config"), "LoadConfig", None)
    if config is None:
        return
    stock = config.__init__

    @functools.wraps(stock)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.fd_loader_asked_for = getattr(self, "load_choices", None)

    config.__init__ = remembering


def _on_v0_only_for_rank_folders(fd_config: Any) -> bool:
    """Whether nothing but rank folders sent the worker to v0, where DeepSeek loads nothing and GLM refuses."""
    from fd_loader.plugin.settings import is_prequantized, overriding, setting

    utils: Any = import_module("fastdeploy.model_executor.utils")
    check = getattr(utils, "is_pre_sliced_weight", None)
    folder = Path(fd_config.model_config.model)
    if setting(fd_config, "load_config.fd_loader_asked_for") == "default" or not check or not check(folder):
        return False
    config = Config.read(folder / "config.json")
    # v1 has no names for the tensors of Paddle's other quantized formats.
    block_fp8 = all(config.stored_method(routed) == "block_wise_fp8" for routed in {False, bool(config.experts)})
    only_v0 = is_prequantized(fd_config) and fd_config.model_config.model_format == "paddle" and not block_fp8
    if only_v0 or not family_of(config):
        return False
    with overriding(utils, "is_pre_sliced_weight", lambda path: False):
        return bool(utils.v1_loader_support(fd_config))


def _show_logs() -> None:
    """Give our logger a handler, since a worker configures only FastDeploy's own loggers."""
    logger = logging.getLogger("fd_loader")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] [%(levelname)s] fd_loader: %(message)s"))
        logger.addHandler(handler)
