"""`Weights`, overrides and aliases."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from packed import FORMATS, LAYER, LLAMA, BlockFp8, Gptq, ScaledFp8, arrays, llama_tensors, parts_of, write
from safetensors.numpy import save_file

import fd_loader as fd

QKV = [f"{LAYER}self_attn.{name}_proj" for name in "qkv"]
DOWN = f"{LAYER}mlp.down_proj"
SECOND = fd.Placement(tp_size=2, tp_rank=1)
TABLE = np.arange(96, dtype=np.float32).reshape(8, 12)


def named(**layers):
    return {f"{prefix}.{part}": array for prefix, parts in layers.items() for part, array in parts.items()}


@pytest.mark.parametrize("family", [LLAMA, {}], ids=["llama", "unknown"])
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_column_row_and_replicated(tmp_path, form, family):
    stored = llama_tensors(form)
    weights = fd.Weights(write(tmp_path, stored, **family, quantization_config=form.settings), SECOND, dtype="bfloat16")
    *qkv, down = (form.dequantize(parts_of(stored, prefix)) for prefix in (*QKV, DOWN))
    assert_array_equal(form.dequantize(arrays(weights.column(*QKV))), np.vstack([np.split(w, 2)[1] for w in qkv]))
    assert_array_equal(form.dequantize(arrays(weights.replicated(*QKV))), np.vstack(qkv))
    assert_array_equal(form.dequantize(arrays(weights.row(DOWN))), down[:, 256:])


def test_tensors_and_shards_in_memory():
    weights = fd.Weights({"table": TABLE}, SECOND)
    assert "table" in weights and "other" not in weights
    assert_array_equal(weights.tensor("table").numpy(), TABLE)
    assert_array_equal(weights.shard("table", 0).numpy(), TABLE[4:])
    assert_array_equal(weights.shard("table", -1, 2, 10).numpy(), TABLE[:, 6:10])


def test_dtype_spares_scales_and_packed_data():
    stored = named(fc=Gptq().make(np.random.default_rng(0), 16, 64) | {"bias": np.ones(16, np.float16)})
    weights = fd.Weights(stored, dtype="float32", config={"quantization_config": Gptq().settings})
    types = {part: tensor.dtype.name for part, tensor in weights.column("fc").items()}
    assert types == {"qweight": "int32", "qzeros": "int32", "g_idx": "int32", "scales": "float16", "bias": "float32"}
    assert (weights.tensor("fc.scales").dtype, weights.tensor("fc.bias").dtype) == (np.float16, np.float32)


def test_a_layer_stored_fused_is_cut_part_by_part():
    weights = fd.Weights(named(qkv={"weight": TABLE, "bias": TABLE[0]}), SECOND, input_first=True)
    parts = arrays(weights.column("qkv", sizes=[8, 2, 2]))
    assert_array_equal(parts["weight"], TABLE[:, [4, 5, 6, 7, 9, 11]])
    assert_array_equal(parts["bias"], TABLE[0, [4, 5, 6, 7, 9, 11]])


def test_a_family_supplies_projections_orientation_and_kv_heads():
    fused = np.random.default_rng(0).random((256, 768), np.float32)
    weights = fd.Weights({f"{LAYER}self_attn.qkv_proj.weight": fused}, fd.Placement(tp_size=4, tp_rank=2), config=LLAMA)
    expected = np.hstack([fused[:, 256:384], fused[:, 576:640], fused[:, 704:768]])
    assert_array_equal(weights.column(f"{LAYER}self_attn.qkv_proj")["weight"].numpy(), expected)


def test_routed_experts_stay_whole_under_expert_parallelism():
    stored = {f"{LAYER}mlp.experts.3.w1.weight": TABLE}
    for ep_size, expected in ((1, TABLE[4:]), (2, TABLE)):
        weights = fd.Weights(stored, fd.Placement(tp_size=2, tp_rank=1, ep_size=ep_size))
        assert_array_equal(weights.column(f"{LAYER}mlp.experts.3.w1")["weight"].numpy(), expected)


def test_fusing_mixed_scales_keeps_each_value_and_the_largest_input_scale():
    rng, form = np.random.default_rng(0), ScaledFp8(())
    k, v = form.make(rng, 4, 8) | {"k_scale": np.array(2, np.float32)}, ScaledFp8((-1, 1)).make(rng, 6, 8)
    fused = arrays(fd.Weights(named(k=k, v=v)).column("k", "v"))
    assert_array_equal(form.dequantize(fused), np.vstack([form.dequantize(k), form.dequantize(v)]))
    assert_array_equal(fused["input_scale"], np.maximum(k["input_scale"], v["input_scale"]))
    assert fused["k_scale"] == 2


def test_fusing_stacked_experts_spreads_each_experts_scale():
    rng = np.random.default_rng(0)
    names = [f"{LAYER}mlp.experts.{name}_proj" for name in ("gate", "up")]
    layers = {name: {"weight": np.ones((3, 8, 256), "f4"), "weight_scale": rng.random(3, "f4")} for name in names}
    config = LLAMA | {"model_type": "qwen3_moe", "moe_intermediate_size": 8}
    fused = arrays(fd.Weights(named(**layers), SECOND, config=config).column(*names))
    assert_array_equal(fused["weight_scale"], np.stack([layers[n]["weight_scale"] for n in names], 1).repeat(4, 1))


def test_layers_that_cannot_be_fused():
    rng, gptq = np.random.default_rng(0), Gptq(act_order=True)
    first, second = gptq.make(rng, 16, 64), gptq.make(rng, 16, 64)
    cases = [
        (gptq, first, second | {"g_idx": second["g_idx"][::-1]}, "g_idx differ"),
        (gptq, first, second | {"bias": np.ones(16)}, "different tensors"),
        (gptq, first, gptq.make(rng, 16, 128), "64, 128 inputs"),
        (BlockFp8(), BlockFp8().make(rng, 48, 64), BlockFp8().make(rng, 32, 64), "48 outputs end inside a scale block"),
    ]
    for form, a, b, message in cases:
        with pytest.raises(fd.LoaderError, match=f"a, b cannot be fused: .*{message}"):
            fd.Weights(named(a=a, b=b), config={"quantization_config": form.settings}).column("a", "b")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.tensor("fc1.weight"), "no tensor fc1.weight; the closest is fc.weight"),
        (lambda w: w.row("absent"), "no layer absent"),
        (lambda w: w.row("norm"), "norm.weight.*shape"),
        (lambda w: w.shard("fc.weight", 2), "no axis 2"),
        (lambda w: w.shard("fc.weight", 0, 0, 9), "cannot take 0:9"),
        (lambda w: w.shard("fc.weight", 1, 0, 7), "7 indices along axis 1 do not divide among 2"),
        (lambda w: w.column("fc", sizes=[4, 2]), "has 8 outputs"),
        (lambda w: w.column("fc", sizes=[5, 3]), "5 outputs do not divide"),
        (lambda w: w.column("fc", "fc", sizes=[4, 4]), "one fused layer"),
        (lambda w: w.column("packed"), "cut through a packed word of 8"),
    ],
)
def test_refusals(call, message):
    stored = named(fc={"weight": TABLE}, norm={"weight": TABLE[0]}, packed=Gptq().make(np.random.default_rng(0), 8, 64))
    with pytest.raises(fd.LoaderError, match=message):
        call(fd.Weights(stored, SECOND, config={"quantization_config": Gptq().settings}))


def test_overrides_win_and_add(tmp_path):
    source = write(tmp_path / "model", {"a.weight": TABLE, "b.weight": TABLE})
    save_file({"a.weight": TABLE + 1, "c.weight": TABLE + 2}, merged := tmp_path / "merged.safetensors")
    weights = fd.Weights(fd.open_checkpoint(source, overrides=[merged]), SECOND)
    assert_array_equal(weights.column(*"abc")["weight"].numpy(), np.vstack([TABLE[4:] + n for n in (1, 0, 2)]))


def test_one_name_in_two_overrides(tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in ("first", "second")]
    for file in files:
        save_file({"a": TABLE}, file)
    with pytest.raises(fd.LoaderError, match="a is in both .*first.* and .*second"):
        fd.open_checkpoint(write(tmp_path / "model", {"a": TABLE}), overrides=files)


def test_aliases_take_the_first_stored_name_and_replace_nothing(tmp_path):
    aliases = {"wanted": ["absent", "b", "a"], "a": ["b"], "nowhere": ["absent"]}
    loaded = arrays(fd.open_checkpoint(write(tmp_path, {"a": TABLE, "b": TABLE + 1}), aliases=aliases))
    assert {name: array[0, 0] for name, array in loaded.items()} == {"a": 0, "b": 1, "wanted": 1}
