"""Quantized weights of every format, written and dequantized by plain NumPy, and tiny checkpoints that hold them."""

import json
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import fd_loader as fd

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FP8 = ml_dtypes.float8_e4m3fn


def pack(codes, bits, axis):
    """Codes end to end in 32-bit words, lowest bit first."""
    stream = (np.moveaxis(codes, axis, -1)[..., None] >> np.arange(bits)) & 1
    data = np.packbits(stream.reshape(len(stream), -1).astype(np.uint8), axis=-1, bitorder="little")
    return np.ascontiguousarray(np.moveaxis(np.ascontiguousarray(data).view(np.int32), -1, axis))


def unpack(words, bits, axis):
    data = np.ascontiguousarray(np.moveaxis(words, axis, -1)).view(np.uint8)
    stream = np.unpackbits(data, axis=-1, bitorder="little").reshape(len(data), -1, bits)
    return np.moveaxis(stream @ (1 << np.arange(bits)), -1, axis)


@dataclass
class Gptq:
    bits: int = 4
    group_size: int = 32
    act_order: bool = False
    indexed: bool = True

    @property
    def settings(self):
        return {"quant_method": "gptq", "bits": self.bits, "group_size": self.group_size, "desc_act": self.act_order}

    def make(self, rng, outputs, inputs):
        groups = np.arange(inputs, dtype=np.int32) // (inputs if self.group_size == -1 else self.group_size)
        parts = {
            "qweight": pack(rng.integers(1 << self.bits, size=(inputs, outputs)), self.bits, 0),
            "qzeros": pack(rng.integers(1 << self.bits, size=(groups[-1] + 1, outputs)), self.bits, 1),
            "scales": rng.random((groups[-1] + 1, outputs)).astype(np.float16),
        }
        if self.indexed:  # projections of one input are ordered alike
            parts["g_idx"] = np.random.default_rng(inputs).permutation(groups) if self.act_order else groups
        return parts

    def dequantize(self, parts):
        codes, zeros = unpack(parts["qweight"], self.bits, 0), unpack(parts["qzeros"], self.bits, 1) + 1
        groups = parts.get("g_idx", np.arange(len(codes)) // (len(codes) // len(zeros)))
        return ((codes - zeros[groups]) * parts["scales"][groups]).T


@dataclass
class Awq:
    group_size: int = 32

    @property
    def settings(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.group_size, "version": "GEMM", "zero_point": True}

    def make(self, rng, outputs, inputs):
        def words(rows):
            return rng.integers(-(1 << 31), 1 << 31, (rows, outputs // 8), np.int32)

        groups = inputs // self.group_size
        scales = rng.random((groups, outputs)).astype(np.float16)
        return {"qweight": words(inputs), "qzeros": words(groups), "scales": scales}

    def dequantize(self, parts):
        def codes(words):
            return unpack(words, 4, 1).reshape(len(words), -1, 8)[..., np.argsort(AWQ_ORDER)].reshape(len(words), -1)

        zeros, scales = (each.repeat(self.group_size, 0) for each in (codes(parts["qzeros"]), parts["scales"]))
        return ((codes(parts["qweight"]) - zeros) * scales).T


@dataclass
class ScaledFp8:
    """One scale for the tensor, shaped `()` or `(1,)`, or for each output, shaped `(-1,)` or `(-1, 1)`."""

    shape: tuple
    settings: dict = field(default_factory=lambda: {"quant_method": "fp8"})

    def make(self, rng, outputs, inputs):
        scale = rng.random(outputs if -1 in self.shape else 1, np.float32).reshape(self.shape)
        weight = rng.standard_normal((outputs, inputs)).astype(FP8)
        return {"weight": weight, "weight_scale": scale, "input_scale": rng.random(1, np.float32)}

    def dequantize(self, parts):
        return parts["weight"].astype(np.float32) * parts["weight_scale"].reshape(-1, 1)


@dataclass
class BlockFp8:
    """DeepSeek's form, or ERNIE's: transposed, with the codes saved as int8."""

    ernie: bool = False

    @property
    def settings(self):
        method = {"dense_quant_type": "block_wise_fp8"} if self.ernie else {"quant_method": "fp8"}
        return {**method, "weight_block_size": [32, 32]}

    def make(self, rng, outputs, inputs):
        codes = rng.standard_normal((outputs, inputs)).astype(FP8)
        scale = rng.random((-(-outputs // 32), -(-inputs // 32)), np.float32)
        if self.ernie:
            return {"quant_weight": codes.T.copy().view(np.int8), "weight_scale": scale.T.copy()}
        return {"weight": codes, "weight_scale_inv": scale}

    def dequantize(self, parts):
        if self.ernie:
            codes, scale = parts["quant_weight"].view(FP8).T, parts["weight_scale"].T
        else:
            codes, scale = parts["weight"], parts["weight_scale_inv"]
        return codes.astype(np.float32) * scale.repeat(32, 0).repeat(32, 1)[: len(codes), : codes.shape[1]]


@dataclass
class ErnieW4a8:
    """Before packing: one code to a byte."""

    settings: dict = field(default_factory=lambda: {"dense_quant_type": "w4a8"})

    def make(self, rng, outputs, inputs):
        return {
            "quant_weight": rng.integers(-7, 8, (inputs, outputs), np.int8),
            "weight_scale": rng.random(outputs, np.float32),
            "activation_scale": rng.random(1, np.float32),
        }

    def dequantize(self, parts):
        return (parts["quant_weight"] * parts["weight_scale"]).T


@dataclass
class ErnieTwoBit:
    """A model of the form's dependencies, not of its arithmetic: four codes to a byte, two group scales to a byte."""

    settings: dict = field(default_factory=lambda: {"dense_quant_type": "w4w2"})

    def make(self, rng, outputs, inputs):
        return {
            "quant_weight": rng.integers(256, size=(inputs // 4, outputs), dtype=np.uint8),
            "weight_scale": rng.integers(256, size=(inputs // 128, outputs), dtype=np.uint8),
            **{part: rng.random(outputs, np.float32) for part in ("super_scales", "code_scale", "code_zp")},
        }

    def dequantize(self, parts):
        codes, scales = unpack(parts["quant_weight"], 2, 0), unpack(parts["weight_scale"], 4, 0).repeat(64, 0)
        return ((codes * parts["code_scale"] + parts["code_zp"]) * scales * parts["super_scales"]).T


FORMATS = {
    "gptq": Gptq(),
    "gptq-2-bit": Gptq(bits=2),
    "gptq-3-bit": Gptq(bits=3),
    "gptq-8-bit": Gptq(bits=8),
    "gptq-act-order": Gptq(group_size=128, act_order=True),
    "gptq-one-group": Gptq(group_size=-1),
    "gptq-no-index": Gptq(indexed=False),
    "awq": Awq(),
    "fp8-scalar": ScaledFp8(()),
    "fp8-tensor": ScaledFp8((1,)),
    "fp8-channel": ScaledFp8((-1,)),
    "fp8-column": ScaledFp8((-1, 1)),
    "fp8-block": BlockFp8(),
    "ernie-fp8": BlockFp8(ernie=True),
    "ernie-w4a8": ErnieW4a8(),
    "ernie-2-bit": ErnieTwoBit(),
}

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_hidden_layers": 1,
    "vocab_size": 16,
    "tie_word_embeddings": True,
}
LAYER = "model.layers.0."
LINEARS = {
    "self_attn.q_proj": (512, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 512),
    "mlp.gate_proj": (512, 256),
    "mlp.up_proj": (512, 256),
    "mlp.down_proj": (256, 512),
}


def llama_tensors(form):
    rng = np.random.default_rng(0)
    tensors = {"model.embed_tokens.weight": rng.random((16, 256), np.float32)}
    norms = ["model.norm", f"{LAYER}input_layernorm", f"{LAYER}post_attention_layernorm"]
    tensors |= {f"{name}.weight": np.ones(256, np.float32) for name in norms}
    for name, shape in LINEARS.items():
        tensors |= {f"{LAYER}{name}.{part}": array for part, array in form.make(rng, *shape).items()}
    return tensors


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def parts_of(tensors, prefix):
    return {name.removeprefix(f"{prefix}."): array for name, array in tensors.items() if name.startswith(f"{prefix}.")}


def arrays(tensors):
    return fd.load(tensors, framework="numpy")
