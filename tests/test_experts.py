"""Which experts a rank holds, and that it reads no others."""

import numpy as np
import pytest
from checkpoints import (
    ERNIE_MOE,
    QWEN_MOE,
    arrays,
    assert_reads_only,
    assert_same,
    draft_shapes,
    expert_of,
    kv_scales,
    loaded,
    mlp_shapes,
    model,
    paddle_form,
    tp_share,
    values,
    with_experts,
    write,
    write_json,
)

import fd_loader as fd


def ep(size, rank, **options):
    return fd.Placement(ep_size=size, ep_rank=rank, **options)


def stacked_model(config, input_first=False):
    tensors = with_experts(model(config), [])
    for layer in range(2):
        for module, shape in {"gate_up_proj": (48, 40), "down_proj": (40, 24)}.items():
            name = f"model.layers.{layer}.mlp.experts.{module}"
            tensors[name] = values(name, config["num_experts"], *(shape[::-1] if input_first else shape))
    return tensors


def with_slots(tensors, slots):
    return {name: array[slots] if array.ndim == 3 else array for name, array in tensors.items()}


@pytest.mark.parametrize("root", ["ernie", "model", "model.language_model"])
@pytest.mark.parametrize("config", [QWEN_MOE, None], ids=["known family", "no config"])
def test_ownership_follows_the_expert_id_alone(tmp_path, root, config):
    tensors = model(QWEN_MOE, root)
    for name in [name for name in tensors if expert_of(name) is not None]:
        parts = ("bias", "weight_scale_inv", "code_zp")
        tensors |= arrays({name.removesuffix("weight") + part: tensors[name].shape[:1] for part in parts})
    write(tmp_path, tensors, config, shards=3)
    for rank in range(4):
        assert_reads_only(fd.plan(tmp_path, ep(4, rank)), with_experts(tensors, [2 * rank, 2 * rank + 1]))


@pytest.mark.parametrize("input_first", [False, True])
def test_stacked_experts_are_cut_by_slot_and_by_tp_in_either_orientation(tmp_path, input_first):
    tensors = stacked_model(QWEN_MOE, input_first)
    write(tmp_path, tensors, QWEN_MOE)
    assert_reads_only(fd.plan(tmp_path, ep(4, 1)), with_slots(tensors, [2, 3]))

    cut = loaded(fd.plan(tmp_path, ep(4, 1, moe_tp_size=2, moe_tp_rank=1)))
    gate_up, down = (f"model.layers.1.mlp.experts.{module}" for module in ("gate_up_proj", "down_proj"))
    out, into = (2, 1) if input_first else (1, 2)
    np.testing.assert_array_equal(cut[gate_up], tensors[gate_up][2:4].take(np.r_[12:24, 36:48], out))
    np.testing.assert_array_equal(cut[down], tensors[down][2:4].take(np.r_[12:24], into))


def test_stacked_experts_need_no_experts_in_their_name(tmp_path):
    tensors = {name: array for name, array in model(QWEN_MOE).items() if ".mlp." not in name}
    for module, shape in {"input_linear": (8, 96, 40), "output_linear": (8, 40, 48), "router.layer": (8, 40)}.items():
        tensors |= arrays({f"model.layers.{layer}.block_sparse_moe.{module}.weight": shape for layer in range(2)})
    write(tmp_path, tensors, QWEN_MOE | {"model_type": "granitemoe"})
    assert_reads_only(fd.plan(tmp_path, ep(4, 3)), with_slots(tensors, [6, 7]))

    write_json(tmp_path / "config.json", QWEN_MOE | {"model_type": "novel"})
    with pytest.raises(fd.LoaderError, match="no rule says whether it stacks the experts"):
        fd.plan(tmp_path, ep(4, 3))


@pytest.mark.parametrize(
    ("count", "options", "slots"),
    [
        (10, {}, [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]),
        (8, {"redundant_experts": 4}, [[0, 1, 2], [3, 4, 5], [6, 7, 0], [1, 2, 3]]),
        (8, {"redundant_experts": 8}, [[rank % 8] for rank in range(16)]),
        (4, {"redundant_experts": 2, "expert_map": [3, 3, 0, 2, 1, 0]}, [[3, 3, 0], [2, 1, 0]]),
        (4, {"expert_map": np.array([3, 2, 1, 0])}, [[3, 2, 1, 0]]),
    ],
)
def test_slots(tmp_path, count, options, slots):
    config = QWEN_MOE | {"num_experts": count}
    apart, stacked = model(config), stacked_model(config)
    write(tmp_path / "apart", apart, config)
    write(tmp_path / "stacked", stacked, config)
    for rank, held in enumerate(slots):
        placement = ep(len(slots), rank, **options)
        assert_reads_only(fd.plan(tmp_path / "apart", placement), with_experts(apart, held))
        assert_reads_only(fd.plan(tmp_path / "stacked", placement), with_slots(stacked, held))


@pytest.mark.parametrize("dense_rows", [[], [[0, 1, 2, 3]]], ids=["MoE layers", "all layers"])
def test_each_layer_may_have_its_own_map(tmp_path, dense_rows):
    config = ERNIE_MOE | {"num_hidden_layers": 3}
    write(tmp_path, model(config), config)
    planned = fd.plan(tmp_path, ep(2, 0, expert_map=[*dense_rows, [3, 1, 0, 2], [2, 0, 1, 3]]))
    held = [{expert_of(name) for name in planned if f".layers.{layer}." in name} - {None} for layer in range(3)]
    assert held == [set(), {1, 3}, {0, 2}]


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (16, {}, "8 expert slots .* 16 ranks.* 8 redundant experts"),
        (2, {"expert_map": [0, 1, 2, 3, 4, 5, 6, 6]}, "leaves out expert 7"),
        (2, {"expert_map": [*range(7), 8]}, "names expert 8"),
        (2, {"expert_map": [*range(7), -1]}, "names expert -1"),
        (2, {"expert_map": [*range(8), 0, 1]}, "set redundant_experts to 2"),
        (2, {"expert_map": [list(range(8))]}, "has 1 rows"),
        (2, {"expert_map": [list(range(8)), [0] * 8]}, "leaves out expert 1"),
    ],
)
def test_impossible_slots_are_refused(tmp_path, size, options, message):
    write(tmp_path, model(QWEN_MOE), QWEN_MOE)
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(tmp_path, ep(size, 0, **options))


@pytest.mark.parametrize("build", [model, stacked_model])
@pytest.mark.parametrize(
    "stated",
    [{"num_experts": [8, 4]}, {"per_layer_config": {"1": {"num_experts": 4}}}, {"model_type": "novel"}],
    ids=["a list", "per_layer_config", "only the router"],
)
def test_layers_may_have_different_numbers_of_experts(tmp_path, build, stated):
    def of_layer(tensors, layer):
        return {name: array for name, array in tensors.items() if (".layers.1." in name) == layer}

    first, second = of_layer(build(QWEN_MOE), 0), of_layer(build(QWEN_MOE | {"num_experts": 4}), 1)
    assert_same(loaded(fd.plan(write(tmp_path, first | second, QWEN_MOE | stated))), first | second)
    keep = with_experts if build is model else with_slots
    for placement, held in [(ep(2, 1), ([4, 5, 6, 7], [2, 3])), (ep(3, 2, redundant_experts=1), ([6, 7, 0], [0]))]:
        assert_reads_only(fd.plan(tmp_path, placement), keep(first, held[0]) | keep(second, held[1]))
    with fd.ExpertStore(tmp_path, budget=1 << 20, framework="numpy") as store:
        assert list(store.sizes) == [(0, n) for n in range(8)] + [(1, n) for n in range(4)]


@pytest.mark.parametrize("scale", ["activation_scale", "input_scale"])
def test_every_rank_gets_all_activation_scales(tmp_path, scale):
    tensors = paddle_form(model(ERNIE_MOE, "ernie"))
    scales = arrays({f"ernie.layers.1.mlp.experts.{n}.down_proj.{scale}": (1,) for n in range(4)})
    scales |= arrays({f"ernie.layers.1.mlp.experts.up_gate_proj.{scale}": (1,)})
    write(tmp_path, tensors | scales, ERNIE_MOE)
    assert_reads_only(fd.plan(tmp_path, ep(2, 1)), with_experts(tensors, [2, 3]) | scales)
    cut = loaded(fd.plan(tmp_path, ep(2, 1, tp_size=2, moe_tp_size=2)))
    assert_same({name: cut[name] for name in scales}, scales)


@pytest.mark.parametrize("absent", ["experts.5.", "experts.5.up_proj", "experts.7.", "layers.1.mlp.experts."])
def test_an_absent_expert_is_refused_by_the_rank_that_owns_it(tmp_path, absent):
    write(tmp_path, {name: array for name, array in model(QWEN_MOE).items() if absent not in name}, QWEN_MOE)
    with pytest.raises(fd.LoaderError, match=r"lacks .*experts\.[57]\.|layer 1 .* none of its experts"):
        fd.plan(tmp_path, ep(2, 1))


@pytest.mark.parametrize("spelled", ["03", "\N{ARABIC-INDIC DIGIT THREE}"])
def test_an_expert_number_in_another_spelling_is_refused(tmp_path, spelled):
    tensors = {name.replace("experts.3.", f"experts.{spelled}."): array for name, array in model(QWEN_MOE).items()}
    with pytest.raises(fd.LoaderError, match=f"spells expert 3 as {spelled}"):
        fd.plan(write(tmp_path, tensors, QWEN_MOE))


def test_a_layer_in_two_spellings_is_refused(tmp_path):
    tensors = model(QWEN_MOE)
    tensors |= {name.replace("layers.1.", "layers.01."): array for name, array in tensors.items()}
    with pytest.raises(fd.LoaderError, match=r"both model\.layers\.0?1 and model\.layers\.0?1"):
        fd.plan(write(tmp_path, tensors, QWEN_MOE), layout="fastdeploy")


@pytest.mark.parametrize(
    ("name", "twin"), [("model.layers.0.mlp.experts.down_proj", "{}.weight"), ("model.norm.weight", "tower.{}")]
)
def test_two_tensors_for_one_parameter_are_refused(tmp_path, name, twin):
    tensors = stacked_model(QWEN_MOE)
    with pytest.raises(fd.LoaderError, match=r"both .*down_proj.* hold|no parameter for tower.model.norm"):
        fd.plan(write(tmp_path, tensors | {twin.format(name): tensors[name]}, QWEN_MOE), layout="fastdeploy")


@pytest.mark.parametrize("build", [model, stacked_model])
def test_more_experts_than_the_config_states_are_refused(tmp_path, build):
    write(tmp_path, build(QWEN_MOE), QWEN_MOE | {"num_experts": 6})
    with pytest.raises(fd.LoaderError, match="6 experts"):
        fd.plan(tmp_path, ep(2, 0))


@pytest.mark.parametrize("form", [dict, paddle_form])
def test_ep_and_tp_together(tmp_path, form):
    tensors = model(ERNIE_MOE)
    write(tmp_path, form(tensors), ERNIE_MOE)
    for rank in range(4):
        placement = fd.Placement.of_rank(
            rank, tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True
        )
        expected = tp_share(with_experts(tensors, [rank]), 2, rank % 2, whole=[".experts."])
        assert_same(loaded(fd.plan(tmp_path, placement)), form(expected))
    placement = ep(2, 1, tp_size=2, tp_rank=1, moe_tp_size=2, moe_tp_rank=1)
    assert_same(loaded(fd.plan(tmp_path, placement)), form(tp_share(with_experts(tensors, [2, 3]), 2, 1)))


@pytest.mark.parametrize("where", ["mtp_block", "mtp folder", "extra layer"])
def test_the_draft_block_loads_apart_with_its_own_experts_and_scales(tmp_path, where):
    main = model(ERNIE_MOE, "ernie")
    block = "ernie.layers.2" if where == "extra layer" else "ernie.mtp_block.0"
    draft = arrays(draft_shapes(ERNIE_MOE, block, experts=6))
    main_scales = kv_scales(2, 0.5)
    draft_scales = {f"{block}.self_attn.cache{side}_matmul.activation_scale": 0.25 for side in "kv"}
    if where == "mtp folder":
        write_json(write(tmp_path, main, ERNIE_MOE) / "kv_cache_scale.json", main_scales)
        write_json(write(tmp_path / "mtp", draft) / "kv_cache_scale.json", draft_scales)
    else:
        write_json(write(tmp_path, main | draft, ERNIE_MOE) / "kv_cache_scale.json", main_scales | draft_scales)
    main |= dict.fromkeys(main_scales, np.float32(224))
    draft |= dict.fromkeys(draft_scales, np.float32(112))

    assert_reads_only(fd.plan(tmp_path, ep(2, 1)), with_experts(main, [2, 3]))
    assert_reads_only(fd.plan(tmp_path, ep(2, 1, draft=True)), with_experts(draft, [3, 4, 5]))
    expected = tp_share(draft, 2, 1)
    assert_same(loaded(fd.plan(tmp_path, fd.Placement(tp_size=2, tp_rank=1, draft=True))), expected)


@pytest.mark.parametrize("scales", [{}, kv_scales(1, prefix="ernie.mtp_block")], ids=["nothing", "only its scales"])
def test_a_draft_that_is_not_there_is_refused(tmp_path, scales):
    write_json(write(tmp_path, model(ERNIE_MOE), ERNIE_MOE) / "kv_cache_scale.json", scales)
    with pytest.raises(fd.LoaderError, match="holds no draft"):
        fd.plan(tmp_path, fd.Placement(draft=True))


ERNIE_VL = ERNIE_MOE | {
    "model_type": "ernie4_5_moe_vl",
    "moe_num_experts": [4, 4],
    "moe_intermediate_size": [24, 12],
    "moe_layer_start_index": [1, 1],
    "pixel_hidden_size": 8,
    "spatial_conv_size": 2,
    "vision_config": {"embed_dim": 8, "hidden_size": 8, "num_heads": 2, "mlp_ratio": 4, "depth": 1},
}
BLOCK, RESAMPLER = "vision_model.blocks.0", "model.resampler_model"


def ernie_vl():
    """Its tensors in PyTorch's form, and its routers, which are the same in both forms."""
    shapes = {
        "vision_model.patch_embed.proj.weight": (8, 12),
        "vision_model.ln.weight": (8,),
        f"{BLOCK}.norm1.weight": (8,),
        f"{RESAMPLER}.spatial_linear.3.weight": (32,),
    }
    linears = {
        f"{BLOCK}.attn.qkv": (24, 8),
        f"{BLOCK}.attn.proj": (8, 8),
        f"{BLOCK}.mlp.fc1": (32, 8),
        f"{BLOCK}.mlp.fc2": (8, 32),
        f"{RESAMPLER}.spatial_linear.0": (32, 32),
        f"{RESAMPLER}.temporal_linear.0": (32, 64),
        f"{RESAMPLER}.mlp": (40, 32),
    }
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for number in range(4, 8):
        shapes |= mlp_shapes(f"model.layers.1.mlp.experts.{number}", 40, 12)
    routers = {"gate.weight": (40, 4), "gate.weight_1": (40, 4), "moe_statics.e_score_correction_bias": (2, 4)}
    return model(ERNIE_MOE) | arrays(shapes), arrays({f"model.layers.1.mlp.{n}": s for n, s in routers.items()})


@pytest.mark.parametrize("form", [dict, paddle_form])
def test_ernie_vl_shares_out_text_and_image_experts(tmp_path, form):
    tensors, routers = ernie_vl()
    write(tmp_path, form(tensors) | routers, ERNIE_VL)
    for rank, held in enumerate([[0, 1, 4, 5], [2, 3, 6, 7]]):
        assert_reads_only(fd.plan(tmp_path, ep(2, rank)), with_experts(form(tensors), held) | routers)


@pytest.mark.parametrize("form", [dict, paddle_form])
def test_ernie_vl_cuts_its_vision_tower(tmp_path, form):
    tensors, routers = ernie_vl()
    write(tmp_path, form(tensors) | routers, ERNIE_VL)
    expected = tp_share(tensors, 2, 1)
    for part in ("weight", "bias"):
        expected[f"{BLOCK}.attn.qkv.{part}"] = tensors[f"{BLOCK}.attn.qkv.{part}"][np.r_[4:8, 12:16, 20:24]]
        expected[f"{BLOCK}.mlp.fc1.{part}"] = tensors[f"{BLOCK}.mlp.fc1.{part}"][16:]
    for name in (f"{BLOCK}.attn.proj", f"{BLOCK}.mlp.fc2", f"{RESAMPLER}.spatial_linear.0"):
        expected[f"{name}.weight"] = np.hsplit(tensors[f"{name}.weight"], 2)[1]
    assert_same(loaded(fd.plan(tmp_path, fd.Placement(tp_size=2, tp_rank=1))), form(expected) | routers)


def test_ernie_vl_turns_to_paddles_form(tmp_path):
    tensors, routers = ernie_vl()
    write(tmp_path / "torch", tensors | routers, ERNIE_VL)
    turned = {name: array if "embed_tokens" in name else array.T for name, array in tensors.items()}
    assert_same(loaded(fd.plan(tmp_path / "torch", orientation="paddle")), turned | routers)
