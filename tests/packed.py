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


def noise(rng, dtype, *shape):
    """Any bits at all."""
    return np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def spread(scale, shape):
    """A value for each block, group or row, repeated for each element. Bytes are powers of two."""
    scale = np.exp2(scale - 127.0) if scale.dtype == np.uint8 else scale.astype(np.float64)
    scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
    return scale.repeat(shape[0] // len(scale), 0).repeat(shape[1] // scale.shape[1], 1)


def compressed(*groups):
    """Each group is a format and the settings of its weights."""
    made = [{"targets": ["Linear"], "format": name, "weights": weights} for name, weights in groups]
    return {"quant_method": "compressed-tensors", "config_groups": {f"group_{n}": each for n, each in enumerate(made)}}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def quark(dtype, scheme, *stages, **more):
    first = {"dtype": dtype, "qscheme": scheme, "ch_axis": {"per_group": -1, "per_channel": 0}.get(scheme), **more}
    return {"quant_method": "quark", "global_quant_config": {"weight": [first, *stages] if stages else first}}


def auto_round(packing, **more):
    settings = {"quant_method": "auto-round", "packing_format": f"auto_round:{packing}", "bits": 4, "group_size": 32}
    return settings | more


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


@dataclass
class Declared:
    """A form under another quantizer's settings."""

    form: object
    settings: dict

    def make(self, rng, outputs, inputs):
        return self.form.make(rng, outputs, inputs)

    def dequantize(self, parts):
        return self.form.dequantize(parts)


@dataclass
class PackedIntegers:
    """compressed-tensors: codes packed along the inputs, and zero points along the outputs."""

    bits: int = 4
    group_size: int | None = 32
    symmetric: bool = True
    act_order: bool = False

    @property
    def group(self):
        strategy = "group" if self.group_size else "channel"
        return "pack-quantized", {"num_bits": self.bits, "strategy": strategy, "group_size": self.group_size}

    @property
    def settings(self):
        return compressed(self.group)

    def make(self, rng, outputs, inputs):
        groups = inputs // (self.group_size or inputs)
        parts = {
            "weight_packed": noise(rng, np.int32, outputs, inputs * self.bits // 32),
            "weight_scale": rng.random((outputs, groups)).astype(np.float16),
            "weight_shape": np.array([outputs, inputs]),
        }
        if not self.symmetric:
            parts["weight_zero_point"] = noise(rng, np.int32, outputs * self.bits // 32, groups)
        if self.act_order:
            parts["weight_g_idx"] = np.random.default_rng(inputs).permutation(inputs).astype(np.int32) % groups
        return parts

    def dequantize(self, parts):
        codes, scale = unpack(parts["weight_packed"], self.bits, 1), parts["weight_scale"].astype(np.float64)
        assert parts["weight_shape"].tolist() == list(codes.shape)
        inputs = codes.shape[1]
        groups = parts.get("weight_g_idx", np.arange(inputs) // (self.group_size or inputs))
        zeros = 1 << self.bits - 1 if self.symmetric else unpack(parts["weight_zero_point"], self.bits, 0)[:, groups]
        return (codes - zeros) * scale[:, groups]


@dataclass
class Floats:
    """Floats of 4, 6 or 8 bits in blocks. NVFP4's scales are FP8, and have a scale of their own, the `second`."""

    settings: dict
    bits: int = 4
    block: tuple = (1, 32)
    codes: str = "weight"
    scale: str = "weight_scale"
    second: str = ""
    four_axes: bool = False

    def make(self, rng, outputs, inputs):
        codes = noise(rng, np.uint8, outputs, inputs * self.bits // 8)
        shape = (outputs // self.block[0], inputs // self.block[1])
        if self.second or self.block[0] > 1:
            scale = rng.uniform(1, 9, shape).astype(FP8 if self.second else np.float32)
        else:
            scale = rng.integers(120, 130, shape, np.uint8)
        return {
            self.codes: (codes & 0xF7).view(FP8) if self.bits == 8 else codes,  # without NaN
            self.scale: scale[:, None, :, None] if self.four_axes else scale,
            **({self.second: np.array(inputs / 7, np.float32)} if self.second else {}),
        }

    def dequantize(self, parts):
        kind = {4: ml_dtypes.float4_e2m1fn, 6: ml_dtypes.float6_e2m3fn, 8: FP8}[self.bits]
        values = unpack(parts[self.codes], self.bits, 1).astype(np.uint8).view(kind).astype(np.float64)
        second = np.float64(parts[self.second].item() if self.second else 1)
        assert parts[self.scale].size * np.prod(self.block) == values.size
        return values * spread(parts[self.scale], values.shape) * (1 / second if "global" in self.second else second)


@dataclass
class ModeloptInt4:
    """Two outputs to a byte, and a factor for each input."""

    settings: dict = field(default_factory=lambda: modelopt("W4A16_AWQ", group_size=32))

    def make(self, rng, outputs, inputs):
        return {
            "weight": noise(rng, np.uint8, outputs // 2, inputs),
            "weight_scale": rng.random((outputs, inputs // 32), np.float32),
            "pre_quant_scale": np.random.default_rng(inputs).random(inputs, np.float32),
        }

    def dequantize(self, parts):
        codes = (unpack(parts["weight"], 4, 0) ^ 8) - 8
        return codes * spread(parts["weight_scale"], codes.shape) * parts["pre_quant_scale"].astype(np.float64)


class QuarkInt4(Awq):
    """AWQ's layout, under the names of a plain matrix and its scales."""

    NAMES = (("qweight", "weight"), ("scales", "weight_scale"), ("qzeros", "weight_zero_point"))

    @property
    def settings(self):
        return quark("uint4", "per_group", group_size=self.group_size)

    def make(self, rng, outputs, inputs):
        parts = super().make(rng, outputs, inputs)
        return {ours: parts[theirs] for theirs, ours in self.NAMES}

    def dequantize(self, parts):
        return super().dequantize({theirs: parts[ours] for theirs, ours in self.NAMES})


def _compressed_floats(name, bits, group_size, **more):
    settings = compressed((name, {"num_bits": bits, "type": "float", "group_size": group_size}))
    return Floats(settings, bits, (1, group_size), "weight" if bits == 8 else "weight_packed", **more)


_BLOCKS = {"num_bits": 8, "strategy": "block", "block_structure": [32, 64]}
_SCALED_SCALES = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True}
_NVFP4 = {"block": (1, 16), "second": "weight_scale_2"}
_DEEPSEEK_V4 = {"quant_method": "fp8", "weight_block_size": [32, 32]}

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
    "compressed-int4": PackedIntegers(),
    "compressed-int3-zeros": PackedIntegers(3, symmetric=False),
    "compressed-int8-channel": PackedIntegers(8, None, symmetric=False),
    "compressed-act-order": PackedIntegers(group_size=128, symmetric=False, act_order=True),
    "compressed-fp8-channel": ScaledFp8((-1, 1), compressed(("float-quantized", {"strategy": "channel"}))),
    "compressed-fp8-block": Floats(compressed(("float-quantized", _BLOCKS)), 8, (32, 64)),
    "compressed-nvfp4": _compressed_floats("nvfp4-pack-quantized", 4, 16, second="weight_global_scale"),
    "compressed-mxfp4": _compressed_floats("mxfp4-pack-quantized", 4, 32),
    "compressed-mxfp6": _compressed_floats("mxfp6-pack-quantized", 6, 32),
    "compressed-mxfp8": _compressed_floats("mxfp8-quantized", 8, 32),
    "modelopt-fp8": ScaledFp8((), modelopt("FP8")),
    "modelopt-fp8-block": Floats(modelopt("FP8_PB_WO", group_size=32), 8, (32, 32), four_axes=True),
    "modelopt-nvfp4": Floats(modelopt("NVFP4"), **_NVFP4),
    "modelopt-mxfp4": Floats(modelopt("W4A8_MXFP4_FP8")),
    "modelopt-mxfp8": Floats(modelopt("MXFP8"), 8),
    "modelopt-int4": ModeloptInt4(),
    "quark-fp8-channel": ScaledFp8((-1,), quark("fp8_e4m3", "per_channel")),
    "quark-fp8-block": Floats(quark("fp8_e4m3", "per_block", block_size=[32, 32]), 8, (32, 32)),
    "quark-nvfp4": Floats(quark("fp4", "per_group", _SCALED_SCALES, group_size=16), **_NVFP4),
    "quark-mxfp4": Floats(quark("fp4", "per_group", group_size=32)),
    "quark-mxfp6": Floats(quark("fp6_e2m3", "per_group", group_size=32), 6),
    "quark-int4": QuarkInt4(),
    "auto-round-gptq": Declared(Gptq(indexed=False), auto_round("auto_gptq")),
    "auto-round-awq": Declared(Awq(), auto_round("auto_awq")),
    "auto-round-mxfp4": Floats(auto_round("llm_compressor", data_type="mx_fp"), codes="weight_packed"),
    "auto-round-mxfp8": Floats(auto_round("llm_compressor", data_type="mx_fp", bits=8), 8),
    "auto-round-fp8-block": Declared(BlockFp8(), auto_round("fp8", data_type="fp", bits=8, group_size=[32, 32])),
    "deepseek-v4-fp8": Floats(_DEEPSEEK_V4, 8, (32, 32), scale="scale"),
    "deepseek-v4-fp4": Floats(_DEEPSEEK_V4, scale="scale"),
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


def llama_tensors(form, **others):
    """`others` gives some projections another form."""
    rng = np.random.default_rng(0)
    tensors = {"model.embed_tokens.weight": rng.random((16, 256), np.float32)}
    norms = ["model.norm", f"{LAYER}input_layernorm", f"{LAYER}post_attention_layernorm"]
    tensors |= {f"{name}.weight": np.ones(256, np.float32) for name in norms}
    for name, shape in LINEARS.items():
        parts = others.get(name.partition(".")[2], form).make(rng, *shape)
        tensors |= {f"{LAYER}{name}.{part}": array for part, array in parts.items()}
    return tensors


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check_cuts(source, form, stored, size, **others):
    """Every rank's projections dequantize to its share of the dequantized whole."""
    forms = {name: others.get(name.partition(".")[2], form) for name in LINEARS}
    wholes = {name: form.dequantize(parts_of(stored, LAYER + name)) for name, form in forms.items()}
    for rank in range(size):
        loaded = arrays(fd.plan(source, fd.Placement(tp_size=size, tp_rank=rank), dtype="bfloat16"))
        for name, whole in wholes.items():
            if name.endswith(("k_proj", "v_proj")) and size > 2:
                expected = np.split(whole, 2)[rank * 2 // size]
            else:
                expected = np.split(whole, size, axis=int(name.endswith(("o_proj", "down_proj"))))[rank]
            actual = forms[name].dequantize(parts_of(loaded, LAYER + name))
            np.testing.assert_array_equal(actual, expected, err_msg=name)


def parts_of(tensors, prefix):
    return {name.removeprefix(f"{prefix}."): array for name, array in tensors.items() if name.startswith(f"{prefix}.")}


def arrays(tensors):
    return fd.load(tensors, framework="numpy")
