"""Cuts for tensor and pipeline parallelism, roles, and the options of the `checkpoint` layout."""

import numpy as np
import pytest
from checkpoints import (
    BF16,
    ERNIE_MOE,
    FP8,
    LLAMA,
    QWEN_MOE,
    arrays,
    assert_reads_only,
    assert_same,
    loaded,
    model,
    paddle_form,
    tp_share,
    transposed,
    values,
    with_experts,
    write,
)

import fd_loader as fd

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BLOCK_FP8 = LLAMA | {
    "hidden_size": 200,  # its last block is partial
    "intermediate_size": 512,
    "head_dim": 128,
    "num_hidden_layers": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def tp(size, rank, **options):
    return fd.Placement(tp_size=size, tp_rank=rank, **options)


def with_biases(tensors):
    return tensors | arrays({n.replace("weight", "bias"): a.shape[:1] for n, a in tensors.items() if "_proj" in n})


def block_fp8(config=BLOCK_FP8):
    tensors = model(config)
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = tensors[name].astype(FP8)
        tensors[f"{name}_scale_inv"] = values(f"{name}_scale", *(-(-size // 128) for size in tensors[name].shape))
    return tensors


def dequantized(tensors):
    dense = {name: array for name, array in tensors.items() if "scale" not in name}
    for name, codes in dense.items():
        if codes.dtype == FP8:
            scales = tensors[f"{name}_scale_inv"].repeat(128, 0).repeat(128, 1)
            dense[name] = codes.astype(np.float32) * scales[: codes.shape[0], : codes.shape[1]]
    return dense


@pytest.mark.parametrize("size", [1, 2, 4], ids=["whole", "one KV head each", "KV heads repeated"])
@pytest.mark.parametrize("form", [dict, transposed, paddle_form])
@pytest.mark.parametrize("claim", ["torch_dtype", "dtype"], ids=["config says PyTorch", "config says Paddle"])
def test_cuts_follow_the_shapes_and_the_head_size(tmp_path, size, form, claim):
    config = {key: value for key, value in ERNIE_MOE.items() if key != "torch_dtype"} | {claim: "float32"}
    tensors = with_biases(model(config))
    write(tmp_path, form(tensors), config, shards=2)
    for rank in range(size):
        assert_same(loaded(fd.plan(tmp_path, tp(size, rank))), form(tp_share(tensors, size, rank)))


def test_a_cut_of_whole_rows_reads_only_them(tmp_path):
    tensors = model(LLAMA)
    planned = fd.plan(write(tmp_path, tensors, LLAMA), tp(4, 2))
    rows = {name: a for name, a in tp_share(tensors, 4, 2).items() if "o_proj" not in name and "down" not in name}
    assert_reads_only({name: planned[name] for name in rows}, rows)


@pytest.mark.parametrize("form", [dict, transposed])
def test_square_matrices_follow_the_others(tmp_path, form):
    config = LLAMA | {"hidden_size": 64}
    tensors = model(config)
    write(tmp_path, form(tensors), config)
    assert_same(loaded(fd.plan(tmp_path, tp(2, 1))), form(tp_share(tensors, 2, 1)))


@pytest.mark.parametrize(
    ("changes", "size", "message"),
    [
        ({}, 3, "heads do not divide among 3 ranks. TP sizes that work: 1, 2, 4$"),
        ({}, 8, "4 attention heads do not divide among 8 ranks"),
        ({"intermediate_size": 50}, 4, "50 intermediate features .* work: 1, 2$"),
        ({"num_attention_heads": 12, "num_key_value_heads": 4}, 6, "4 KV heads .* work: 1, 2, 4, 12$"),
    ],
)
def test_what_does_not_divide_is_refused_on_every_rank(tmp_path, changes, size, message):
    write(tmp_path, model(LLAMA | changes), LLAMA | changes)
    for rank in range(size):
        with pytest.raises(fd.LoaderError, match=message):
            fd.plan(tmp_path, tp(size, rank))


def test_shapes_that_fit_neither_orientation_are_refused(tmp_path):
    write(tmp_path, model(LLAMA), LLAMA | {"intermediate_size": 64})
    with pytest.raises(fd.LoaderError, match=r"mlp\..*\(40, 48\).*64"):
        fd.plan(tmp_path, tp(2, 0))


@pytest.mark.parametrize("config", [LLAMA, LLAMA | {"model_type": "novel"}, None])
def test_a_matrix_that_no_rule_covers_loads_whole_and_is_never_cut(tmp_path, config):
    tensors = model(LLAMA) | arrays({"model.layers.0.mixer.weight": (8, 6)})
    write(tmp_path, tensors, config)
    assert_reads_only(fd.plan(tmp_path), tensors)
    with pytest.raises(fd.LoaderError, match=r"weight: no rule says how to cut it.*tp_size 1"):
        fd.plan(tmp_path, tp(2, 0))


def test_block_scales_are_cut_with_their_weights(tmp_path):
    tensors = block_fp8()
    write(tmp_path, tensors, BLOCK_FP8)
    for size, rank in [(2, 0), (2, 1), (4, 1), (4, 2)]:
        cut = loaded(fd.plan(tmp_path, tp(size, rank)))
        assert_same(dequantized(cut), tp_share(dequantized(tensors), size, rank))


def test_ernie_fp8_stored_as_int8_is_cut_part_by_part(tmp_path):
    def stored(tensors, codes):
        renamed = {n.replace("weight_scale_inv", "weight_scale"): a for n, a in paddle_form(tensors).items()}
        quantized = {n.replace("weight", "quant_weight"): a.view(codes) for n, a in renamed.items() if a.dtype == FP8}
        return {name: array for name, array in renamed.items() if array.dtype != FP8} | quantized

    config = BLOCK_FP8 | {"model_type": "ernie4_5", "quantization_config": {"dense_quant_type": "block_wise_fp8"}}
    write(tmp_path, stored(block_fp8(), np.int8), config)
    assert_same(loaded(fd.plan(tmp_path, tp(2, 1))), stored(tp_share(block_fp8(), 2, 1), FP8))


def test_a_cut_through_a_scale_block_is_refused(tmp_path):
    config = BLOCK_FP8 | {"intermediate_size": 256}
    write(tmp_path, block_fp8(config), config)
    with pytest.raises(fd.LoaderError, match="down_proj.* scale block of 128. TP sizes that work: 1, 2$"):
        fd.plan(tmp_path, tp(4, 0))


def test_a_cut_through_packed_codes_is_refused(tmp_path):
    name = "ernie.layers.0.mlp.down_proj.quant_weight"
    config = LLAMA | {"model_type": "ernie4_5", "intermediate_size": 128, "num_hidden_layers": 1}
    codes = values(name, 32, 40, dtype=np.uint8)
    others = {other: array for other, array in paddle_form(model(config, "ernie")).items() if "down" not in other}
    write(tmp_path, others | {name: codes}, config)
    assert_reads_only({name: fd.plan(tmp_path, tp(2, 1))[name]}, {name: codes[16:]})
    with pytest.raises(fd.LoaderError, match="2-bit codes of 64. TP sizes that work: 1, 2$"):
        fd.plan(tmp_path, tp(4, 0))


@pytest.mark.parametrize("form", [dict, transposed])
def test_a_stored_head_is_the_head_and_the_flag_decides_only_without_one(tmp_path, form):
    tied = LLAMA | {"tie_word_embeddings": True}
    headless, tensors = model(tied), model(LLAMA)
    write(tmp_path / "headless", form(headless), tied)
    write(tmp_path / "stored head", form(tensors), tied)
    assert_same(loaded(fd.plan(tmp_path / "headless", tp(2, 1))), form(tp_share(headless, 2, 1)))
    assert_same(loaded(fd.plan(tmp_path / "stored head", tp(2, 1))), form(tp_share(tensors, 2, 1)))
    with pytest.raises(fd.LoaderError, match="no lm_head.weight.*tie_word_embeddings"):
        fd.plan(write(tmp_path / "untied", form(headless), LLAMA))


@pytest.mark.parametrize("form", [dict, transposed])
def test_a_tied_head_that_its_cut_made_square_keeps_its_orientation(tmp_path, form):
    config = LLAMA | {"tie_word_embeddings": True, "vocab_size": 2 * LLAMA["hidden_size"]}
    tensors = model(config)
    ranks = [form(tp_share(tensors | {HEAD: tensors[EMBEDDING]}, 2, rank)) for rank in range(2)]
    for rank, share in enumerate(ranks):
        write(tmp_path / f"rank{rank}", share, config)
    assert_same(loaded(fd.plan(tmp_path, fd.Placement(tp_size=2, tp_rank=1))), ranks[1])


@pytest.mark.parametrize("outer", [False, True])
def test_the_outer_configs_flag_wins(tmp_path, outer):
    config = {"tie_word_embeddings": outer, "text_config": LLAMA | {"tie_word_embeddings": not outer}}
    tensors = model(LLAMA | {"tie_word_embeddings": True})
    write(tmp_path, tensors, config | {"model_type": "llama"})
    if outer:
        assert EMBEDDING in fd.plan(tmp_path, fd.Placement(pp_size=2, pp_rank=1))
    else:
        with pytest.raises(fd.LoaderError, match="no lm_head.weight"):
            fd.plan(tmp_path)


def test_the_first_ranks_take_the_rest_of_the_vocabulary(tmp_path):
    config = LLAMA | {"vocab_size": 102}
    tensors = model(config)
    write(tmp_path, tensors, config)
    ranks = [loaded(fd.plan(tmp_path, tp(4, rank))) for rank in range(4)]
    for name in (EMBEDDING, HEAD):
        assert [len(rank[name]) for rank in ranks] == [26, 26, 25, 25]
        np.testing.assert_array_equal(np.concatenate([rank[name] for rank in ranks]), tensors[name])


@pytest.mark.parametrize("form", [dict, paddle_form])
@pytest.mark.parametrize(("vocabulary", "padded"), [(100, [EMBEDDING]), (70, [EMBEDDING, HEAD]), (128, [])])
def test_pad_vocab(tmp_path, form, vocabulary, padded):
    config = LLAMA | {"vocab_size": vocabulary}
    tensors = model(config)
    write(tmp_path, form(tensors), config)
    tensors |= {name: np.pad(tensors[name], [(0, 128 - vocabulary), (0, 0)]) for name in padded}
    for rank in range(4):
        assert_same(loaded(fd.plan(tmp_path, tp(4, rank), pad_vocab=True)), form(tp_share(tensors, 4, rank)))


@pytest.mark.parametrize(
    ("config", "whole"),
    [(ERNIE_MOE, ["layers.1.self_attn.o_proj", "layers.1.mlp"]), (QWEN_MOE, ["o_proj", ".experts."])],
)
def test_sequence_parallel_layers_keep_their_output_whole(tmp_path, config, whole):
    tensors = model(config)
    write(tmp_path, tensors, config)
    count = config.get("num_experts", 4)
    expected = tp_share(with_experts(tensors, range(count // 2, count)), 2, 1, whole=whole)
    assert_same(loaded(fd.plan(tmp_path, tp(2, 1, ep_size=2, ep_rank=1, sequence_parallel=True))), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_pipeline_stages(tmp_path, tied):
    config = QWEN_MOE | {"num_hidden_layers": 4, "tie_word_embeddings": tied}
    tensors = model(config)
    write(tmp_path, tensors, config)
    stages = [
        [EMBEDDING, "layers.0", "layers.1"],
        ["layers.2"],
        ["layers.3", "model.norm", EMBEDDING if tied else HEAD],
    ]
    for rank, words in enumerate(stages):
        expected = {name: array for name, array in tensors.items() if any(word in name for word in words)}
        assert_reads_only(fd.plan(tmp_path, fd.Placement(pp_size=3, pp_rank=rank)), expected)
    with pytest.raises(fd.LoaderError, match="4 layers cannot be shared among 5"):
        fd.plan(tmp_path, fd.Placement(pp_size=5))


def test_layer_numbers_from_names_cost_nothing_however_large(tmp_path):
    tensors = arrays({"layers.0.weight": (2,), "layers.999999999.weight": (2,)})
    assert_reads_only(fd.plan(write(tmp_path, tensors)), tensors)


@pytest.mark.parametrize(("role", "other"), [("attention", ".mlp."), ("ffn", ".self_attn.")])
def test_roles(tmp_path, role, other):
    extras = [
        f"model.layers.{layer}.self_attn.{name}.weight" for layer in "01" for name in ("q_norm", "k_norm", "novel")
    ]
    tensors = model(ERNIE_MOE) | arrays(dict.fromkeys(extras, (16,)))
    write(tmp_path, tensors, ERNIE_MOE)
    expected = {name: array for name, array in tensors.items() if other not in name}
    assert_reads_only(fd.plan(tmp_path, fd.Placement(role=role)), expected)


@pytest.mark.parametrize("stored", [dict, transposed])
@pytest.mark.parametrize(("orientation", "form"), [("torch", dict), ("paddle", transposed)])
def test_orientation_and_dtype(tmp_path, stored, orientation, form):
    tensors = with_biases(model(ERNIE_MOE))
    write(tmp_path, stored(tensors), ERNIE_MOE)
    expected = {name: array.astype(BF16) for name, array in form(tp_share(tensors, 2, 1)).items()}
    assert_same(loaded(fd.plan(tmp_path, tp(2, 1), orientation=orientation, dtype="bfloat16")), expected)


def test_scales_turn_with_their_weights_and_keep_their_type(tmp_path):
    tensors = block_fp8()
    write(tmp_path, tensors, BLOCK_FP8)
    expected = {name: array if "_proj" in name else array.astype(np.float16) for name, array in tensors.items()}
    assert_same(loaded(fd.plan(tmp_path, orientation="paddle", dtype=np.float16)), transposed(expected))


@pytest.mark.parametrize("size", [1, 2, 4])
def test_unfuse(tmp_path, size):
    tensors = with_biases(model(ERNIE_MOE, "ernie"))
    write(tmp_path, paddle_form(tensors), ERNIE_MOE)
    expected = tp_share(tensors, size, size - 1)
    assert_same(loaded(fd.plan(tmp_path, tp(size, size - 1), unfuse=True)), transposed(expected))
    assert_same(loaded(fd.plan(tmp_path, tp(size, size - 1), unfuse=True, orientation="torch")), expected)


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"dtype": dict}, {"orientation": "row"}, {"layout": "onnx"}])
def test_unknown_options_are_refused(tmp_path, options):
    with pytest.raises(fd.LoaderError):
        fd.plan(write(tmp_path, model(LLAMA), LLAMA), **options)
