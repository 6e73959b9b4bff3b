"""A server of our own with FastDeploy's loading contract, so that the plugin is tested where FastDeploy is absent.

It has one model, whose layers cut, fuse and quantize with NumPy. `install` puts it under FastDeploy's module names.
"""

import contextlib
import json
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import reference_quantizers as reference

BF16 = ml_dtypes.bfloat16


def array(tensor):
    bits = tensor.detach().contiguous().numpy()
    return bits.view(BF16) if tensor.dtype == paddle.bfloat16 else bits


def tensor(values):
    values = np.ascontiguousarray(values)
    return paddle.to_tensor(values.view(np.uint16) if values.dtype == BF16 else values)


def prepack(codes, *names):
    return tensor(codes.numpy().T[::-1])


class WeightOnlyMethod:
    """A layer's `quant_method`. Tests replace its steps, to make a server that rounds, packs or names otherwise."""

    quant_config = SimpleNamespace(group_size=128, name=lambda: "wint8")
    scale_name = "weight_scale"

    def quantize(self, matrix):
        return reference.wint8(matrix)

    def create_weights(self, layer, **attributes):
        if not hasattr(layer, "num_local_experts"):
            Holder.declare(layer, "weight", layer.weight_shape)
            return
        count, hidden, inner = layer.num_local_experts, layer.hidden_size, layer.moe_intermediate_size
        Holder.declare(layer, "up_gate_proj_weight", [count, hidden, 2 * inner])
        Holder.declare(layer, "down_proj_weight", [count, inner, hidden])

    def process_weights_after_loading(self, layer):
        name, loaded = next((name, p) for name, p in layer.named_parameters() if hasattr(p, "tensor_track"))
        self.store(layer, name, array(loaded).swapaxes(-1, -2))

    def store(self, layer, name, matrices):
        """One `[out, in]` matrix, or a stack of them."""
        if matrices.ndim == 2:
            codes, scales = self.quantize(matrices)
        else:
            codes, scales = map(np.stack, zip(*map(self.quantize, matrices), strict=True))
        Holder.assign(layer, name, codes)
        Holder.assign(layer, name.replace("weight", self.scale_name), scales)


class MacheteWeightOnlyLinearMethod(WeightOnlyMethod):
    def quantize(self, matrix):
        codes, scales = reference.machete(matrix, 8, 128)
        return prepack(tensor(codes)).numpy(), scales.T


class Holder(paddle.nn.Layer):
    def declare(self, name, shape, dtype="bfloat16", loader=None):
        setattr(
            self, name, self.create_parameter(shape, dtype=dtype, default_initializer=paddle.nn.initializer.Constant())
        )
        if loader:
            getattr(self, name).weight_loader = loader
        return self

    def assign(self, name, values):
        Holder.declare(self, name, list(values.shape), tensor(values).dtype)
        getattr(self, name).copy_(tensor(values), True)


class Matrices(Holder):
    """Collects `[out, in]` pieces by shard id and expert, and finishes a parameter once all have come."""

    def __init__(self, config):
        super().__init__()
        self.config, self.pieces = config, {}

    def own(self, values, axis, shares):
        size, rank = self.config.parallel_config.tensor_parallel_size, self.config.parallel_config.tensor_parallel_rank
        if getattr(self.config.load_config, "is_pre_sharded", False):
            return values
        return np.split(values, min(size, shares), axis)[rank * min(size, shares) // size]


class Linear(Matrices):
    def __init__(self, config, outputs, inputs, cut, shards=(None,), quantized=True):
        super().__init__(config)
        self.cut, self.shards, self.quantized = cut, shards, quantized and config.quant_config is not None
        size = config.parallel_config.tensor_parallel_size
        outputs, inputs = outputs // (size if cut == 0 else 1), inputs // (size if cut == 1 else 1)
        self.machete = self.quantized and config.machete and outputs % 128 == 0 and inputs % 128 == 0
        self.quant_method = MacheteWeightOnlyLinearMethod() if self.machete else WeightOnlyMethod()
        if not self.quantized or config.quant_config.is_checkpoint_bf16:
            self.declare("weight", [inputs, outputs], loader=self.load)
        elif self.machete:
            self.declare("weight", [inputs // 4, outputs], "int32").declare("weight_scale", [inputs // 128, outputs])
        else:
            self.declare("weight", [outputs, inputs], "int8").declare(self.quant_method.scale_name, [outputs])

    def load(self, parameter, piece, shard_id=None):
        shares = self.config.model_config.num_key_value_heads if shard_id in ("k", "v") else 64
        self.pieces[shard_id] = array(piece) if self.cut is None else self.own(array(piece), self.cut, shares)
        if self.pieces.keys() != set(self.shards):
            return
        matrix = np.vstack([self.pieces[shard] for shard in self.shards])
        if not self.quantized:
            self.assign("weight", matrix.T)
            return
        self.quant_method.store(self, "weight", matrix)


class FusedMoE(Matrices):
    def __init__(self, config, layer):
        super().__init__(config)
        model, parallel = config.model_config, config.parallel_config
        self.layer_idx, self.num_experts, self.redundant_table_manger = layer, model.num_experts, config.balancer
        self.num_local_experts = (model.num_experts + config.spare_slots) // parallel.expert_parallel_size
        self.expert_id_offset = parallel.expert_parallel_rank * self.num_local_experts
        self.quant_method, self.whole = WeightOnlyMethod(), parallel.expert_parallel_size > 1
        inner = model.moe_intermediate_size // (1 if self.whole else parallel.tensor_parallel_size)
        count, hidden = self.num_local_experts, model.hidden_size
        for name, outputs, inputs in (("up_gate_proj_weight", 2 * inner, hidden), ("down_proj_weight", hidden, inner)):
            if config.quant_config is None or config.quant_config.is_checkpoint_bf16:
                self.declare(name, [count, inputs, outputs], loader=self.load)
            else:
                self.declare(name, [count, outputs, inputs], "int8")
                self.declare(name.replace("weight", self.quant_method.scale_name), [count, outputs])

    def load(self, parameter, piece, expert_id, shard_id):
        values = array(piece) if self.whole else self.own(array(piece), int(shard_id == "down"), 64)
        self.pieces[expert_id - self.expert_id_offset, shard_id] = values
        name, shards = ("down_proj_weight", ["down"]) if shard_id == "down" else ("up_gate_proj_weight", ["gate", "up"])
        slots = range(self.num_local_experts)
        if all((slot, shard) in self.pieces for slot in slots for shard in shards):
            matrices = [np.vstack([self.pieces[slot, shard] for shard in shards]) for slot in slots]
            if self.config.quant_config is None:
                self.assign(name, np.stack(matrices).swapaxes(1, 2))
                return
            self.quant_method.store(self, name, np.stack(matrices))


class Attention(Holder):
    """Declares its KV scales by channel, and keeps them as they come."""

    def __init__(self, config):
        super().__init__()
        sizes, tp = config.model_config, config.parallel_config.tensor_parallel_size
        for side in "kv":
            self.declare(
                f"cache_{side}_scale", [sizes.num_key_value_heads // tp * sizes.head_dim], "float32", self.load
            )

    def load(self, parameter, piece):
        parameter.set_value(piece)


class Qwen3MoeForCausalLM(paddle.nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.received, self.tie_word_embeddings = [], config.model_config.tie_word_embeddings
        sizes, tp = config.model_config, config.parallel_config.tensor_parallel_size
        hidden, q = sizes.hidden_size, sizes.num_attention_heads * sizes.head_dim
        kv = max(sizes.num_key_value_heads, tp) * sizes.head_dim
        table = self.place("model.embed_tokens.embeddings", Matrices(config))
        table.declare("weight", [sizes.vocab_size // tp, hidden])
        table.weight.weight_loader = lambda _, piece: table.assign("weight", table.own(array(piece), 0, 64))
        self.place("lm_head.linear", Linear(config, sizes.vocab_size, hidden, 0, quantized=False))
        self.place("model.norm", Holder().declare("weight", [hidden]))
        for layer in range(sizes.num_hidden_layers):
            prefix = f"model.layers.{layer}"
            for norm in ("input_layernorm", "post_attention_layernorm"):
                self.place(f"{prefix}.{norm}", Holder().declare("weight", [hidden]))
            for norm in ("q_norm", "k_norm"):
                self.place(f"{prefix}.self_attn.qk_norm.{norm}", Holder().declare("weight", [sizes.head_dim]))
            self.place(f"{prefix}.self_attn.qkv_proj", Linear(config, q + 2 * kv, hidden, 0, "qkv"))
            self.place(f"{prefix}.self_attn.o_proj", Linear(config, hidden, q, 1))
            if getattr(config.quant_config, "kv_cache_quant_type", None):
                self.place(f"{prefix}.self_attn.attn", Attention(config))
            if layer in sizes.mlp_only_layers:
                inner = sizes.intermediate_size
                self.place(f"{prefix}.mlp.up_gate_proj", Linear(config, 2 * inner, hidden, 0, ["gate", "up"]))
                self.place(f"{prefix}.mlp.down_proj", Linear(config, hidden, inner, 1))
            else:
                self.place(f"{prefix}.mlp.gate", Linear(config, sizes.num_experts, hidden, None, quantized=False))
                self.place(f"{prefix}.mlp.experts", FusedMoE(config, layer))

    def place(self, path, layer):
        *parents, last = path.split(".")
        parent = self
        for name in parents:
            parent = parent._sub_layers.get(name) or parent.add_sublayer(name, paddle.nn.Layer())
        return parent.add_sublayer(last, layer)

    def load_weights(self, pairs):
        parameters = dict(self.named_parameters())
        for name, piece in pairs:
            self.received.append((name, tuple(piece.shape)))
            if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.weight", name):
                parameter = parameters[f"{found[1]}.{'down' if found[3] == 'down' else 'up_gate'}_proj_weight"]
                parameter.weight_loader(parameter, piece, expert_id=int(found[2]), shard_id=found[3])
            elif found := re.fullmatch(r"(.*)\.(q|k|v|gate|up)_proj\.weight", name):
                parameter = parameters[f"{found[1]}.{'qkv' if len(found[2]) == 1 else 'up_gate'}_proj.weight"]
                parameter.weight_loader(parameter, piece, found[2])
            else:
                name = re.sub(r"([qk]_norm)", r"qk_norm.\1", name).replace("lm_head", "lm_head.linear")
                parameter = parameters.get(name.replace("embed_tokens", "embed_tokens.embeddings"))
                if parameter is not None:
                    getattr(parameter, "weight_loader", lambda p, value: p.copy_(value, True))(parameter, piece)
        if self.tie_word_embeddings:
            self.lm_head.linear.assign("weight", array(self.model.embed_tokens.embeddings.weight.T))


MODELS = Qwen3MoeForCausalLM.__module__ = Qwen3MoeForCausalLM.load_weights.__module__ = "fastdeploy.models"


def final_pass(model, config):
    for layer in model.sublayers():
        if isinstance(layer, Linear):
            layer.weight.transpose([1, 0])  # which raises for a matrix without storage


def install(monkeypatch, arch=80):
    """Returns the modules of the v1 and the v0 loader."""

    def module(name, **members):
        made = ModuleType(f"fastdeploy{name}")
        vars(made).update(members)
        monkeypatch.setitem(sys.modules, made.__name__, made)
        return made

    class LoadConfig:
        def __init__(self, args):
            vars(self).update(args)

    class BaseModelLoader:
        def __init__(self, load_config):
            self.load_config = load_config

        def clean_memory_fragments(self, *state):
            pass

    class DefaultModelLoaderV1(BaseModelLoader):
        def load_model(self, fd_config):
            hit, _, building = v1.is_weight_cache_enabled(fd_config)
            with building, paddle.LazyGuard():
                model = fd_config.model_class(fd_config)
            with paddle.no_grad():
                self.load_weights(model, fd_config, hit)
            return model

        def load_weights(self, model, fd_config, enable_cache=False):
            raise AssertionError("the stock loader ran")

    class DefaultModelLoader(BaseModelLoader):
        def load_model(self, fd_config):
            self.load_weights(model := fd_config.model_class(fd_config), fd_config, "architecture")
            return model

        def load_weights(self, model, fd_config, architectures):
            raise AssertionError("the stock loader ran")

    monkeypatch.setattr(paddle.device.cuda, "get_device_properties", lambda: SimpleNamespace(major=arch // 10, minor=0))
    module("")
    module(".config", LoadConfig=LoadConfig)
    module(".platforms", current_platform=SimpleNamespace(is_cuda=lambda: True))
    module(".model_executor.ops.gpu", machete_prepack_B=prepack)
    utils = module(".model_executor.utils", is_pre_sliced_weight=lambda path: (Path(path) / "rank1").is_dir())
    utils.v1_loader_support = lambda config: not utils.is_pre_sliced_weight(config.model_config.model)
    v1 = module(
        ".model_executor.model_loader.default_loader_v1",
        DefaultModelLoaderV1=DefaultModelLoaderV1,
        is_weight_cache_enabled=lambda config: (False, None, contextlib.nullcontext()),
        process_final_after_loading=final_pass,
    )
    return v1, module(".model_executor.model_loader.default_loader", DefaultModelLoader=DefaultModelLoader)


def make_config(
    folder, tp=1, dp=1, ep=False, rank=0, quantization=None, extra=None, redundant=0, asked="default_v1", **others
):
    """`asked` is the flag `--load-choices`."""
    stored = json.loads((folder / "config.json").read_text())
    quant = quantization and SimpleNamespace(name=lambda: quantization, is_checkpoint_bf16=True)
    if settings := stored.get("quantization_config"):
        online = not settings.get("is_quantized")
        quant = SimpleNamespace(name=lambda: settings["quantization"], is_checkpoint_bf16=online, **settings)
    load = {"load_choices": asked, "dynamic_load_weight": False, "is_pre_sharded": False}
    return SimpleNamespace(
        **{"model_class": Qwen3MoeForCausalLM, "balancer": None, "spare_slots": 0, "machete": False, **others},
        model_config=SimpleNamespace(
            **stored, model=str(folder), model_format="torch" if "torch_dtype" in stored else "paddle"
        ),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=tp,
            tensor_parallel_rank=rank % tp,
            expert_parallel_size=tp * dp if ep else 1,
            expert_parallel_rank=rank if ep else 0,
        ),
        eplb_config=SimpleNamespace(redundant_experts_num=redundant),
        quant_config=quant,
        load_config=sys.modules["fastdeploy.config"].LoadConfig({**load, "model_loader_extra_config": extra}),
    )
