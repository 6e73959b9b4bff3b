"""The blocks that models are built from. Each maps names within a layer to what they are.

A block lists every way in which checkpoints store it, fused and apart, so that a family need not say which.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fd_loader.checkpoint.config import Config
from fd_loader.sharding.modules import ANY, Kind, Module, Span
from fd_loader.sharding.placement import Role

Modules = dict[str, Module]
NORM = Module(Kind.WHOLE)


@dataclass(frozen=True)
class Model:
    layer: Modules
    top: Modules = field(default_factory=dict)
    """What lies outside the layers, with `*` for any number."""
    sequence_parallel_from: int = 0


def column(inputs: Span, *outputs: Span) -> Module:
    return Module(Kind.LINEAR, outputs, inputs, "out")


def row(inputs: Span, output: Span) -> Module:
    return Module(Kind.LINEAR, (output,), inputs, "in")


def replicated(inputs: Span = ANY, *outputs: Span) -> Module:
    return Module(Kind.LINEAR, outputs or (ANY,), inputs)


def under(prefix: str, modules: Modules, role: Role = "all", **changes: bool) -> Modules:
    return {f"{prefix}.{name}": replace(module, role=role, **changes) for name, module in modules.items()}  # type: ignore[arg-type]


def hidden(config: Config) -> Span:
    return Span(config.size("hidden_size"))


def decoder(config: Config, layer: Modules, top: Modules | None = None, sequence_parallel_from: int = 0) -> Model:
    """A language model around its layers: vocabulary, norms, and the parts of a multi-token-prediction block."""
    width = hidden(config)
    vocabulary = (Span(config.size("vocab_size"), noun="vocabulary rows", surplus="spread"),)
    embedding = Module(Kind.EMBEDDING, vocabulary, width, "out", input_first=False)
    head = Module(Kind.HEAD, vocabulary, width, "out")
    joining = column(Span(2 * width.size), width)
    norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm", "enorm", "hnorm", "shared_head.norm"], NORM)
    return Model(
        {**norms, "eh_proj": joining, "embed_tokens": embedding, "shared_head.head": head, **layer},
        {
            "embed_tokens": embedding,
            "norm": NORM,
            "lm_head": head,
            "mtp_emb_norm.*": NORM,
            "mtp_hidden_norm.*": NORM,
            "mtp_linear_proj.*": joining,
            **(top or {}),
        },
        sequence_parallel_from,
    )


def attention(config: Config) -> Modules:
    """Multi-head or grouped-query attention."""
    width, heads = hidden(config), config.size("num_attention_heads")
    head_size = config.size("head_dim", width.size // heads)
    kv_heads = heads if config.get("num_key_value_heads") == -1 else config.size("num_key_value_heads", heads)
    q = Span(heads, head_size, "attention heads", "q_proj")
    k, v = (Span(kv_heads, head_size, "KV heads", name, "repeat") for name in ("k_proj", "v_proj"))
    modules = {
        **{span.name: column(width, span) for span in (q, k, v)},
        "qkv_proj": column(width, q, k, v),
        "o_proj": _output_projection(q, width),
        "q_norm": NORM,
        "k_norm": NORM,
        "sinks": Module(Kind.PER_HEAD, (q,), cut="out"),
        "cachek_matmul": Module(Kind.PER_HEAD, (k,), cut="out"),
        "cachev_matmul": Module(Kind.PER_HEAD, (v,), cut="out"),
    }
    return under("self_attn", modules, "attention")


def latent_attention(config: Config) -> Modules:
    """DeepSeek's MLA: every rank projects down to the latents, and up to its own heads."""
    width, heads = hidden(config), config.size("num_attention_heads")
    plain, rotary, value = (config.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_latent, kv_latent = Span(config.size("q_lora_rank", 0)), Span(config.size("kv_lora_rank"))
    q, kv, v = (Span(heads, size, "attention heads") for size in (plain + rotary, plain + value, value))
    modules = {
        "q_proj": column(width, q),
        "q_a_proj": replicated(width, q_latent),
        "q_a_layernorm": NORM,
        "q_b_proj": column(q_latent, q),
        "kv_a_proj_with_mqa": replicated(width, Span(kv_latent.size + rotary)),
        "kv_a_layernorm": NORM,
        "kv_b_proj": column(kv_latent, kv),
        "o_proj": _output_projection(v, width),
        "indexer.wq_b": replicated(q_latent),
        "indexer.wk": replicated(width),
        "indexer.weights_proj": replicated(width),
        "indexer.k_norm": NORM,
    }
    return under("self_attn", modules, "attention")


def factorized_attention(config: Config) -> Modules:
    """Step3's MFA: every rank computes one narrow query and the one KV head, and widens the query to its own heads."""
    width, head_size = hidden(config), config.size("head_dim")
    heads = Span(config.size("num_attention_heads"), head_size, "attention heads")
    q = Span(config.size("share_q_dim", 0) or head_size, name="q_proj")
    k, v = (Span(head_size, name=name) for name in ("k_proj", "v_proj"))
    modules = {
        **{span.name: replicated(width, span) for span in (q, k, v)},
        "qkv_proj": replicated(width, q, k, v),
        "inter_norm": NORM,
        "wq": column(q, heads),
        "o_proj": _output_projection(heads, width),
    }
    return under("self_attn", modules, "attention")


def _output_projection(heads: Span, width: Span) -> Module:
    return replace(row(heads, width), whole_with_sequences=True)


def gated(config: Config, inner: int, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")) -> Modules:
    """The three matrices of a gated MLP. Fused, the gate comes first whatever the name says."""
    width = hidden(config)
    gate, up = (Span(inner, noun="intermediate features", name=name) for name in names[:2])
    return {
        gate.name: column(width, gate),
        up.name: column(width, up),
        "up_gate_proj": column(width, gate, up),
        "gate_up_proj": column(width, gate, up),
        names[2]: row(gate, width),
    }


def mlp(config: Config, prefix: str = "mlp", inner: int | None = None, whole_with_sequences: bool = False) -> Modules:
    """A dense MLP or a shared expert; nothing if the model gives it no width."""
    inner = config.size("intermediate_size", 0) if inner is None else inner
    return under(prefix, gated(config, inner), "ffn", whole_with_sequences=whole_with_sequences) if inner else {}


def router(config: Config, name: str, input_first: bool | None = None) -> Modules:
    return {name: Module(Kind.ROUTER, inputs=hidden(config), role="ffn", input_first=input_first)}


def experts(prefix: str, modules: Modules, group: int = 0) -> Modules:
    """Routed experts with tensors of their own, `<prefix>.experts.<n>.<module>`."""
    return under(f"{prefix}.experts.#{group}", modules, "ffn", routed=True)


def stacked(prefix: str, modules: Modules) -> Modules:
    """Routed experts that share tensors, whose first axis is the expert."""
    return under(prefix, modules, "ffn", routed=True, stacked=True)


def moe(config: Config, inner: int) -> Modules:
    """A router and its experts under their commonest names."""
    modules = gated(config, inner)
    return router(config, "mlp.gate") | experts("mlp", modules) | stacked("mlp.experts", modules)
