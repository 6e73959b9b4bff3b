"""The schemes that a `quantization_config` declares, in each quantizer's words."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError, listing
from fd_loader.planning.schemes import Scheme

_Schemes = Iterator[Scheme | None]
"""None stands for one that has no rule."""

_GPTQ = Scheme(word=32, codes="qweight", scale="scales")
_AWQ = _GPTQ._replace(packs="out")
_GPTQ_BITS = (2, 3, 4, 8)
_PACKINGS = {"gptq": (_GPTQ, "checkpoint_format", ("gptq", "gptq_v2")), "awq": (_AWQ, "version", ("gemm",))}
"""For each method, the key that names its packing, and the packings that are not in a kernel's own order."""

_COMPRESSED_TENSORS = {
    "pack-quantized": Scheme(word=32, codes="weight_packed"),
    **{f"{name}-pack-quantized": Scheme(codes="weight_packed") for name in ("nvfp4", "mxfp4", "mxfp6")},
    **{f"{name}-quantized": Scheme() for name in ("float", "int", "naive", "mxfp8")},
}
_MODELOPT = {
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "W8A16", "W8A8_SQ_PER_CHANNEL"], Scheme()),
    **dict.fromkeys(["NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"], Scheme(4, group=16)),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], Scheme(4, group=32)),
    **dict.fromkeys(["W4A16_AWQ", "W4A8_AWQ"], Scheme(4, packs="out", group=128)),
    "MXFP8": Scheme(group=32),
    "INT8_PB_WO": Scheme(group=128),
    "FP8_PB_WO": Scheme(group=128, rows=128),
}
_QUARK = {
    **dict.fromkeys(["fp8_e4m3", "fp8_e5m2", "int8", "uint8"], Scheme()),
    **dict.fromkeys(["fp6_e2m3", "fp6_e3m2"], Scheme(6)),
    **dict.fromkeys(["int4", "uint4"], Scheme(4, word=32)),
    "fp4": Scheme(4),
}
_AUTO_ROUND = {
    **dict.fromkeys(["", "auto_round", "auto_gptq", "gptq", "gptqmodel"], _GPTQ),
    **dict.fromkeys(["auto_awq", "awq"], _AWQ),
}
_ROTATED = "its layers rotate their inputs or outputs as they run, and a cut may break that"


class Declared(NamedTuple):
    method: str
    schemes: tuple[Scheme, ...] = ()
    has_others: bool = False
    """Whether it may declare a scheme that has no rule."""
    obstacle: str = ""
    """Why none of its schemes can be cut. That does not stop a load that cuts nothing."""

    @property
    def rotates(self) -> bool:
        return self.obstacle == _ROTATED


def declared(config: Config) -> Declared:
    method = config.quantization.text("quant_method").lower()
    try:
        found = dict.fromkeys(_READERS[method](config) if method in _READERS else [None])
    except LoaderError as error:
        return Declared(method, has_others=method not in ("", *_PACKINGS), obstacle=str(error))
    return Declared(method, tuple(filter(None, found)), None in found)


def _gptq_or_awq(config: Config) -> _Schemes:
    settings = config.quantization
    method = settings.text("quant_method").lower()
    if not method or None in (settings.get("bits"), settings.get("group_size")):
        raise LoaderError(
            f"a qweight needs a quant_method, bits and a group_size, and {config.origin} does not give them; "
            "add a quantization_config to it, or restore quantize_config.json or quant_config.json"
        )
    scheme, key, known = _PACKINGS[method]
    packing = "marlin" if settings.flag("is_marlin_format") else settings.text(key).lower()
    if packing not in ("", *known):
        raise LoaderError(f"they are packed as {packing!r}; use GPTQ or AWQ's GEMM form")
    if (bits := settings.size("bits")) not in _GPTQ_BITS:
        raise LoaderError(f"{config.origin}: bits must be one of {listing(_GPTQ_BITS)}, not {bits}")
    layers = _with_overrides(settings, "dynamic")
    # Shapes do not show act-order, so if any layer may have it, all are cut as if they had.
    scheme = scheme._replace(sequential=not any(layer.flag("desc_act", default=True) for layer in layers))
    for layer in layers:
        yield _in_words(scheme, layer)


def _auto_round(config: Config) -> _Schemes:
    settings = config.quantization
    if settings.get("rotation_config") or settings.get("spinquant_config"):
        raise LoaderError(_ROTATED)
    for layer in _with_overrides(settings, "extra_config"):
        kind, bits = layer.text("data_type") or "int", layer.size("bits")
        if isinstance(layer.get("group_size"), list):
            yield _in_blocks(Scheme(scale="weight_scale_inv"), layer, "group_size")
        elif kind.startswith("int"):
            scheme = _AUTO_ROUND.get(layer.text("packing_format").rpartition(":")[2])
            yield scheme and _in_words(scheme, layer)
        elif bits in (4, 8):
            group = 0 if layer.get("group_size") == 0 else _group(layer)
            yield Scheme(bits, group=group, codes="weight_packed" if bits == 4 else "weight")


def _compressed_tensors(config: Config) -> _Schemes:
    settings = config.quantization
    for transform in _entries(settings.section("transform_config"), "config_groups"):
        if any(place.text("location") in ("input", "output") for place in _items(transform, "apply")):
            raise LoaderError(_ROTATED)
    for group in _entries(settings, "config_groups"):
        if not (weights := group.section("weights")).values:
            continue
        scheme = _COMPRESSED_TENSORS.get(group.text("format") or settings.text("format"))
        if scheme and scheme.codes == "weight_packed":  # the others keep even narrow codes in a byte each
            scheme = scheme._replace(bits=weights.size("num_bits"))
        if scheme and weights.text("strategy") == "block":
            yield _in_blocks(scheme, weights, "block_structure")
        else:
            yield scheme and scheme._replace(group=_group(weights))


def _modelopt(config: Config) -> _Schemes:
    for layer in (config.quantization, *_entries(config.quantization, "quantized_layers")):
        if (algorithm := layer.text("quant_algo").upper()) in ("", "MIXED_PRECISION"):
            continue
        scheme = _MODELOPT.get(algorithm)
        if scheme and scheme.group and (size := layer.size("group_size", 0)):
            scheme = scheme._replace(group=size, rows=size if scheme.rows > 1 else 1)
        yield scheme


def _quark(config: Config) -> _Schemes:
    settings = config.quantization
    layers = [*_entries(settings, "layer_quant_config"), *_entries(settings, "layer_type_quant_config")]
    for layer in (settings.section("global_quant_config"), *layers):
        # A second stage quantizes either the first one's scales, as in NVFP4, or its codes again.
        stages = [stage for stage in _items(layer, "weight") if not stage.flag("is_scale_quant")]
        if stages:
            yield _quark_stage(stages[0]) if len(stages) == 1 else None


def _quark_stage(stage: Config) -> Scheme | None:
    scheme, shared_by = _QUARK.get(stage.text("dtype")), stage.text("qscheme")
    usual = {"per_channel": (0,), "per_group": (1, -1)}.get(shared_by)
    if scheme and usual and stage.get("ch_axis", usual[0]) not in usual:  # a square matrix would not show it
        raise LoaderError(f"they are scaled {shared_by} along axis {stage.get('ch_axis')}")
    if scheme is None or shared_by not in ("per_group", "per_block"):
        return scheme
    if shared_by == "per_block":
        return _in_blocks(scheme, stage, "block_size")
    scheme = scheme._replace(group=_group(stage))
    return scheme._replace(packs="out", turned=True) if "int" in stage.text("dtype") else scheme


def _deepseek_fp8(config: Config) -> _Schemes:
    """DeepSeek-V4 calls its scales `scale`, and may have MXFP4 experts. Other FP8 is known by its parts' names."""
    for scale in ("scale", *["weight_scale_inv"] * (config.text("expert_dtype") == "fp4")):
        yield _in_blocks(Scheme(scale=scale), config.quantization, "weight_block_size", 128)
        yield Scheme(4, group=32, scale=scale)


_READERS: dict[str, Callable[[Config], _Schemes]] = {
    **dict.fromkeys(["", *_PACKINGS], _gptq_or_awq),
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _deepseek_fp8,
    "modelopt": _modelopt,
    "quark": _quark,
}


def _in_words(scheme: Scheme, settings: Config) -> Scheme | None:
    bits = settings.size("bits")
    return scheme._replace(bits=bits, group=_group(settings)) if bits in _GPTQ_BITS else None


def _in_blocks(scheme: Scheme, settings: Config, key: str, default: int | None = None) -> Scheme:
    rows, columns = (settings.sizes(key, default) * 2)[:2]
    return scheme._replace(rows=rows or 1, group=columns or 1)


def _group(settings: Config) -> int:
    return 0 if settings.get("group_size", -1) == -1 else settings.size("group_size")


def _with_overrides(settings: Config, key: str) -> list[Config]:
    """The model's settings, and those of each layer that changes some."""
    changes = [{k: v for k, v in layer.values.items() if v is not None} for layer in _entries(settings, key)]
    distinct = {repr(change): change for change in ({}, *changes)}  # thousands of experts may repeat one change
    return [Config({**settings.values, **change}, settings.origin) for change in distinct.values()]


def _entries(settings: Config, key: str) -> list[Config]:
    """The objects within an object."""
    return [Config(value, settings.origin) for value in settings.section(key).values.values() if type(value) is dict]


def _items(settings: Config, key: str) -> list[Config]:
    """One object, or those of a list."""
    values = value if isinstance(value := settings.get(key), list) else [value]
    return [Config(each, settings.origin) for each in values if type(each) is dict]
