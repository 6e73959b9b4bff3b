"""The blocks that models are built from. Each maps names within a layer to what they are.

A block lists every way in which checkpoints store it, fused and apart, so that a family need not say which. What a
module holds is named alike in all of them, which is how a model is known to be complete.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.kv_scales import attention_parts, fastdeploy_module
from fd_loader.families.modules import ANY, Kind, Module, Span
from fd_loader.families.purposes import ROUTING_BIAS
from fd_loader.placement import Role

Modules = dict[str, Module]
_Kind = TypeVar("_Kind", bound=Hashable)

WHOLE = Module(Kind.WHOLE)
"""A tensor of any shape that is never cut, and that a model may or may not have."""

NORMS = ("input_layernorm", "post_attention_layernorm")

TOGETHER = (
    {(f"self_attn.{side}_norm", "weight") for side in "qk"},
    {(f"self_attn.{side}_proj", "bias") for side in "qkv"},
    {(f"mlp.{side}_proj", "bias") for side in ("gate", "up")},
)
"""Parts of which a model has all or none, whatever its config says."""


@dataclass(frozen=True)
class Model:
    layer: Modules
    top: Modules = field(default_factory=dict)
    """What lies outside the layers, with `*` for any number."""
    sequence_parallel_from: int = 0
    sparse_layers: Container[int] = ()
    """Those in which the config places experts. Of the others, their tensors tell."""
    towers: tuple[str, ...] = ()
    """The names of the encoders that feed the first layer."""
    tower_parts: tuple[str, ...] = ()
    """Pieces of names that must occur if the config has a `vision_config`."""
    whole_towers: bool = False
    """Every rank of the first stage holds the towers whole, whatever they are made of."""
    tail: tuple[str, ...] = ()
    """How the keys in `top` begin that follow the last layer, besides the final norm and the head."""
    varying: Sequence[Modules] = ()
    """If layers differ in more than being dense or sparse, what each has instead of `layer`. Peers share one."""

    def of_layer(self, number: int | None) -> Modules:
        return self.varying[number] if number is not None and number < len(self.varying) else self.layer


def by_layer(model: Model, kinds: Sequence[_Kind], block: Callable[[_Kind], Modules]) -> Model:
    """Each layer also has the block of its kind."""
    forms = {kind: model.layer | block(kind) for kind in set(kinds)}
    return replace(model, varying=[forms[kind] for kind in kinds])


def with_whole_towers(model: Model, *towers: str) -> Model:
    return replace(model, towers=towers, whole_towers=True)


def also_as(modules: Modules, spellings: Mapping[str, str]) -> Modules:
    """The modules, and again under other names: each spelling stands for a usual beginning of theirs."""
    for other, usual in spellings.items():
        found = {name: module for name, module in modules.items() if f"{name}.".startswith(f"{usual}.")}
        modules = modules | {other + name.removeprefix(usual): module for name, module in found.items()}
    return modules


def column(inputs: Span, *outputs: Span) -> Module:
    return Module(Kind.LINEAR, outputs, inputs, "out", needs=("weight",))


def row(inputs: Span, output: Span) -> Module:
    return Module(Kind.LINEAR, (output,), inputs, "in", needs=("weight",))


def replicated(inputs: Span = ANY, *outputs: Span) -> Module:
    return Module(Kind.LINEAR, outputs or (ANY,), inputs, needs=("weight",))


def norm(size: int = 0) -> Module:
    return Module(Kind.WHOLE, (Span(size),), needs=("weight",))


def channels(*outputs: Span) -> Module:
    return Module(Kind.CHANNELS, outputs, cut="out", needs=("weight",))


def needed(module: Module, condition: object) -> Module:
    """A module that only some configs call for. Without that, a layer needs it only if its peers have it."""
    return module if condition else replace(module, needs=())


def biased(modules: Modules, condition: object = True) -> Modules:
    return {name: replace(m, needs=(*m.needs, "bias")) if condition else m for name, m in modules.items()}


def under(prefix: str, modules: Modules, role: Role = "all", alias_of: str = "", **changes: Any) -> Modules:
    """Modules within a block. `alias_of` is the block's usual name, if this is another spelling of it."""
    return {
        f"{prefix}.{name}": replace(
            module, role=role, holds=tuple(f"{alias_of or prefix}.{each}" for each in module.holds or [name]), **changes
        )
        for name, module in modules.items()
    }


def hidden(config: Config) -> Span:
    return Span(config.size("hidden_size"))


def decoder(config: Config, layer: Modules, norms: Sequence[str] = NORMS, **facts: Any) -> Model:
    """A language model around its layers: vocabulary, norms, and the parts of a multi-token-prediction block."""
    width = hidden(config)
    vocabulary = (Span(config.size("vocab_size"), noun="vocabulary rows", surplus="spread"),)
    embedding = Module(Kind.EMBEDDING, vocabulary, width, "out", input_first=False, needs=("weight",))
    head = Module(Kind.HEAD, vocabulary, width, "out")
    plain = norm(width.size)
    draft = {
        "enorm": plain,
        "hnorm": plain,
        "eh_proj": column(Span(2 * width.size), width),
        "shared_head.norm": plain,
        "shared_head.head": head,
        "embed_tokens": needed(embedding, False),
    }
    draft = {name: replace(module, holds=(name,), layers="draft") for name, module in draft.items()}
    between = {name: replace(plain, holds=(name,)) for name in norms}
    ends = {"embed_tokens": embedding, "norm": plain, "lm_head": head}
    return Model(
        {**between, **draft, **layer},
        {
            **{name: replace(module, holds=(name,)) for name, module in ends.items()},
            "mtp_emb_norm.*": draft["enorm"],
            "mtp_hidden_norm.*": draft["hnorm"],
            "mtp_linear_proj.*": draft["eh_proj"],
        },
        **facts,
    )


def head_spans(config: Config) -> tuple[Span, Span]:
    """The queries and the keys."""
    heads = config.size("num_attention_heads")
    head_size = config.size("head_dim", hidden(config).size // heads)
    kv_heads = heads if config.get("num_key_value_heads") == -1 else config.size("num_key_value_heads", heads)
    return Span(heads, head_size, "attention heads", "q_proj"), Span(
        kv_heads, head_size, "KV heads", "k_proj", "repeat"
    )


def attention(
    config: Config, *, qkv_bias: bool = False, o_bias: bool = False, qk_norm: bool = False, value_size: int = 0
) -> Modules:
    """Multi-head or grouped-query attention. A head's values are as wide as its keys, unless `value_size` differs."""
    width, (q, k) = hidden(config), head_spans(config)
    v = replace(k, name="v_proj", unit=value_size or k.unit)
    projections = {span.name: column(width, span) for span in (q, k, v)}
    projections["qkv_proj"] = replace(column(width, q, k, v), holds=tuple(projections))
    modules = {
        **biased(projections, qkv_bias),
        **biased({"o_proj": _output_projection(replace(q, unit=v.unit), width)}, o_bias),
        **dict.fromkeys(["q_norm", "k_norm"], needed(norm(q.unit), qk_norm)),
        "sinks": _per_head(q),
    }
    # KV-cache scales hold nothing of the model's, and may be stored twice. They have checks of their own.
    scales = {fastdeploy_module("k"): _per_head(k), fastdeploy_module("v"): _per_head(v)}
    for side, span in zip("qkv", (q, k, v), strict=True):
        scales |= dict.fromkeys(attention_parts(side), _per_head(span))
    return under("self_attn", modules, "attention") | scales


def latent_attention(config: Config, *, indexer: bool = False) -> Modules:
    """DeepSeek's MLA: every rank projects down to the latents, and up to its own heads."""
    width, heads = hidden(config), config.size("num_attention_heads")
    plain, rotary, value = (config.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_latent, kv_latent = Span(config.size("q_lora_rank", 0)), Span(config.size("kv_lora_rank"))
    q, kv, v = (Span(heads, size, "attention heads") for size in (plain + rotary, plain + value, value))
    with_bias = {
        "q_a_proj": replicated(width, q_latent),
        "kv_a_proj_with_mqa": replicated(width, Span(kv_latent.size + rotary)),
        "o_proj": _output_projection(v, width),
    }
    modules = biased(with_bias, config.flag("attention_bias")) | {
        "q_proj": needed(column(width, q), not q_latent.size),
        "q_a_layernorm": norm(q_latent.size),
        "q_b_proj": column(q_latent, q),
        "kv_a_layernorm": norm(kv_latent.size),
        "kv_b_proj": column(kv_latent, kv),
    }
    modules |= {name: needed(modules[name], q_latent.size) for name in ("q_a_proj", "q_a_layernorm", "q_b_proj")}
    index = {"wq_b": replicated(q_latent), "wk": replicated(width), "weights_proj": replicated(width)}
    index |= biased({"k_norm": norm()})
    modules |= {f"indexer.{name}": needed(module, indexer) for name, module in index.items()}
    return under("self_attn", modules, "attention")


def factorized_attention(config: Config) -> Modules:
    """Step3's MFA: every rank computes one narrow query and the one KV head, and widens the query to its own heads."""
    width, head_size = hidden(config), config.size("head_dim")
    heads = Span(config.size("num_attention_heads"), head_size, "attention heads")
    q = Span(config.size("share_q_dim", 0) or head_size, name="q_proj")
    k, v = (Span(head_size, name=name) for name in ("k_proj", "v_proj"))
    projections = {span.name: replicated(width, span) for span in (q, k, v)}
    modules = {
        **projections,
        "qkv_proj": replace(replicated(width, q, k, v), holds=tuple(projections)),
        "inter_norm": norm(q.size),
        "wq": column(q, heads),
        "o_proj": _output_projection(heads, width),
    }
    return under("self_attn", modules, "attention")


def _output_projection(heads: Span, width: Span) -> Module:
    return replace(row(heads, width), whole_with_sequences=True)


def _per_head(heads: Span) -> Module:
    return Module(Kind.PER_HEAD, (heads,), cut="out", role="attention")


def gated(config: Config, inner: int, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")) -> Modules:
    """The three matrices of a gated MLP. Fused, the gate comes first whatever the name says."""
    width = hidden(config)
    gate, up = (Span(inner, noun="intermediate features", name=name) for name in names[:2])
    fused = replace(column(width, gate, up), holds=("gate_proj", "up_proj"))
    return {
        gate.name: replace(column(width, gate), holds=("gate_proj",)),
        up.name: replace(column(width, up), holds=("up_proj",)),
        "up_gate_proj": fused,
        "gate_up_proj": fused,
        names[2]: replace(row(gate, width), holds=("down_proj",)),
    }


def mlp(config: Config, prefix: str = "mlp", inner: int | None = None, whole_with_sequences: bool = False) -> Modules:
    """A dense MLP, or under any other prefix a shared expert; nothing if the model gives it no width."""
    inner = config.size("intermediate_size", 0) if inner is None else inner
    layers = "dense" if prefix == "mlp" else "sparse"
    modules = gated(config, inner) if inner else {}
    return under(prefix, modules, "ffn", layers=layers, whole_with_sequences=whole_with_sequences)


def router(config: Config, name: str, *extras: str, group: int = 0, input_first: bool | None = None) -> Modules:
    """`extras` are the parts that it needs besides its matrix."""
    module = Module(Kind.ROUTER, inputs=hidden(config), input_first=input_first, needs=("weight", *extras))
    return {name: replace(module, role="ffn", layers="sparse", group=group, holds=(_of_group("mlp.gate", group),))}


def routing_bias(name: str, *groups: int) -> Modules:
    """ERNIE stores it apart from the router, with a row for each group of experts."""
    holds = tuple(_of_group("mlp.moe_statics", group) for group in groups)
    return {name: Module(Kind.ROUTER, role="ffn", layers="sparse", holds=holds, needs=(ROUTING_BIAS,))}


def choice_bias(*names: str) -> Modules:
    """A routing bias that is a tensor of its own, under any of these names."""
    return dict.fromkeys(names, replace(norm(), role="ffn", layers="sparse", holds=(f"mlp.{ROUTING_BIAS}",)))


def experts(prefix: str, modules: Modules, group: int = 0) -> Modules:
    """Routed experts with tensors of their own, `<prefix>.experts.<n>.<module>`."""
    return _routed(f"{prefix}.experts.#{group}", modules, group)


def stacked(prefix: str, modules: Modules, group: int = 0) -> Modules:
    """Routed experts that share tensors, whose first axis is the expert."""
    return _routed(prefix, modules, group, stacked=True)


def moe(config: Config, inner: int, *router_extras: str) -> Modules:
    """A router and its experts under their commonest names."""
    modules = gated(config, inner)
    return router(config, "mlp.gate", *router_extras) | experts("mlp", modules) | stacked("mlp.experts", modules)


def _routed(prefix: str, modules: Modules, group: int, **changes: bool) -> Modules:
    usual = _of_group("mlp.experts", group)
    return under(prefix, modules, "ffn", usual, routed=True, layers="sparse", group=group, **changes)


def _of_group(name: str, group: int) -> str:
    return name.replace("mlp.", "mlp.vision_moe.") if group else name
