"""The plugin inside FastDeploy's real models and loaders. `test_fastdeploy.py` runs this in a process of its own."""

import contextlib
import inspect
import json
import logging
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import cpu_host
import ml_dtypes
import numpy as np
import paddle
import pytest
import reference_quantizers as reference
from checkpoints import kv_scales, read_back, watch_reads, write, write_json
from make_checkpoint import make_tensor
from recorded_runs import CASES, RUNS, flags, run_of
from served_models import ernie_vl, paddleocr_vl, without, written

from fd_loader import LoaderError, Placement, load, plan
from fd_loader.cli import main

os.environ["FD_PLUGINS"] = ""
cpu_host.install()
from fastdeploy import config as fastdeploy_config  # noqa: E402, F401
from fastdeploy.model_executor.model_loader import default_loader, default_loader_v1  # noqa: E402

from fd_loader.plugin import register  # noqa: E402

HOOKS = [
    (default_loader_v1, "is_weight_cache_enabled"),
    *((default_loader_v1.DefaultModelLoaderV1, name) for name in ("load_model", "load_weights")),
    *((default_loader.DefaultModelLoader, name) for name in ("load_model", "load_weights")),
]
STOCK = [(owner, name, getattr(owner, name)) for owner, name in HOOKS]
register()

PRE_SHARDS = hasattr(default_loader_v1, "get_model_path")
recent = pytest.mark.skipif(not PRE_SHARDS, reason="this FastDeploy predates is_pre_sharded")


@contextlib.contextmanager
def stock():
    with pytest.MonkeyPatch.context() as patch:
        for hook in STOCK:
            patch.setattr(*hook)
        yield


def options(run):
    return {key: value for key, value in run.items() if key != "parameters"}


def digests(model):
    return {
        name: [dtype, list(shape), digest[:16]] for name, (shape, dtype, digest) in cpu_host.snapshot(model).items()
    }


def loaded(folder, **options):
    return digests(cpu_host.load(folder, **options))


def by_stock(folder, **options):
    with stock():
        return loaded(folder, **options)


def by_stock_without_cache(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FD_ENABLE_MODEL_LOAD_CACHE")
        return by_stock(folder, **options)


def expected(folder, run):
    """Another version of FastDeploy has other parameters than those recorded, so there its own loader says."""
    if PRE_SHARDS:
        return run["parameters"]
    try:
        return by_stock(folder, **options(run))
    except Exception as error:
        pytest.skip(f"this FastDeploy cannot load the run itself: {error!r:.100}")


def changed(recorded, folder, name, tensors=(), without=(), **config):
    stored = {key: array for key, array in read_back(recorded(name)).items() if key not in without}
    return write(folder, stored | dict(tensors), {**CASES[name]["config"], **config})


@pytest.fixture(autouse=True)
def rope_scaling(monkeypatch):
    """An older FastDeploy's DeepSeek takes it for granted."""
    if not PRE_SHARDS:
        from fastdeploy.model_executor.models.deepseek_v3 import DeepseekV3ForCausalLM as Model

        def build(self, fd_config, build=Model.__init__):
            fd_config.model_config.rope_scaling = {"factor": 40, "original_max_position_embeddings": 4096}
            build(self, fd_config)

        monkeypatch.setattr(Model, "__init__", build)


@pytest.fixture
def cache_status(caplog):
    caplog.set_level(logging.INFO, "fd_loader")
    return lambda: [message for message in caplog.messages if message.startswith("loaded ")][-1].partition("cache: ")[2]


def route(caplog):
    return re.findall("route: (.*); io: ", "\n".join(caplog.messages))[-1]


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    monkeypatch.setenv("FD_LOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(("name", "run"), RUNS)
def test_recorded_run(recorded, tmp_path, monkeypatch, cache_status, caplog, name, run):
    folder = recorded(name)
    parameters = expected(folder, run)
    monkeypatch.setenv("FD_LOADER_ROUTE", "layers")
    assert loaded(folder, **options(run)) == parameters
    monkeypatch.setenv("FD_LOADER_ROUTE", "direct")
    assert loaded(folder, **options(run)) == parameters and cache_status() == "off"
    assert route(caplog) == "direct" or not PRE_SHARDS
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    monkeypatch.setenv("FD_LOADER_CACHE_DIR", str(tmp_path / "live"))
    if run["quantization"]:
        assert loaded(folder, **options(run)) == parameters and cache_status().endswith("), saved")
        assert loaded(folder, **options(run)) == parameters and (cache_status() == "hit" or not PRE_SHARDS)
    if PRE_SHARDS:
        monkeypatch.setenv("FD_LOADER_CACHE_DIR", str(tmp_path / "built"))
        assert main(["cache", "build", str(folder), *flags(run)]) == 0
        assert loaded(folder, **options(run)) == parameters and cache_status() == "hit"
    shutil.rmtree(tmp_path)


def state_of(value, path, found, seen):
    """Every tensor and plain attribute that can be reached from a model, by its path."""
    if isinstance(value, paddle.Tensor):
        found[path] = (value.shape, value.dtype, value.strides, hash(cpu_host.raw_bytes(value)))
    elif isinstance(value, int | float | str | None):
        found[path] = value
    elif id(value) not in seen and (isinstance(value, paddle.nn.Layer) or not callable(value)):
        seen.add(id(value))
        members = dict(enumerate(value)) if isinstance(value, list | tuple) else getattr(value, "__dict__", {})
        for key, member in (value if isinstance(value, dict) else members).items():
            if key not in ("_full_name", "_helper"):  # Paddle numbers every layer that a process builds
                state_of(member, f"{path}.{key}", found, seen)
    return found


@recent
@pytest.mark.parametrize("quantization", [None, "wint4", "block_wise_fp8"])
@pytest.mark.parametrize("name", CASES)
def test_the_whole_model_is_the_same_by_the_direct_route(
    recorded, monkeypatch, caplog, cache_status, name, quantization
):
    monkeypatch.setenv("FD_LOADER_ROUTE", "direct")
    with stock():
        theirs = state_of(cpu_host.load(recorded(name), quantization=quantization, tp=2, rank=1), "", {}, set())
    ours = state_of(cpu_host.load(recorded(name), quantization=quantization, tp=2, rank=1), "", {}, set())
    assert route(caplog) == "direct"
    # The experts' method notes the type of their codes when it declares them, and the stock loader skips that step.
    pairs = {p: (theirs.get(p), ours.get(p)) for p in theirs | ours if not p.endswith("quant_method.weight_dtype")}
    differing = [f"{path}: {pair}" for path, pair in sorted(pairs.items()) if pair[0] != pair[1]]
    assert not differing, "\n".join(differing)


@pytest.mark.parametrize("quantization", ["wint8", "wint4"])
def test_a_paddle_that_rounds_otherwise_gets_its_own_bytes(recorded, monkeypatch, caplog, cache_status, quantization):
    from fastdeploy.model_executor.layers.moe import fused_moe_cutlass_backend as backend

    def nudged(x, **settings):
        return cpu_host.weight_quantize((x.cast("float32") + 2**-9).cast(x.dtype), **settings)

    monkeypatch.setenv("FD_LOADER_ROUTE", "direct")
    monkeypatch.setattr(backend, "weight_quantize", nudged)
    folder = recorded("qwen3_moe")
    assert loaded(folder, quantization=quantization) == by_stock(folder, quantization=quantization)
    assert "CutlassWeightOnlyMoEMethod makes" in route(caplog) or not PRE_SHARDS


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("quantization", [None, "wint8"])
@pytest.mark.parametrize("asked", ["direct", "layers"])
def test_rank_folders(recorded, tmp_path, monkeypatch, name, quantization, asked):
    monkeypatch.setenv("FD_LOADER_ROUTE", asked)
    assert main(["shard", str(recorded(name)), str(tmp_path / "cut"), "-tp", "2"]) == 0
    run = {"tp": 2, "rank": 1, "quantization": quantization}
    assert loaded(tmp_path / "cut", **run) == by_stock(recorded(name), **run)


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_stock_fastdeploy_reads_our_rank_folders(recorded, tmp_path, quantization):
    folder, run = recorded("ernie4_5_moe_paddle"), {"tp": 2, "rank": 1, "quantization": quantization}
    assert main(["shard", str(folder), str(tmp_path / "cut"), "-tp", "2"]) == 0
    assert by_stock(tmp_path / "cut", **run) == by_stock(folder, **run)


@pytest.mark.parametrize("run", [{}, {"tp": 2, "rank": 1}, {"tp": 2, "dp": 2, "ep": True, "rank": 3}])
def test_v0(recorded, run):
    folder, run = recorded("ernie4_5_moe_paddle"), {"quantization": "wint8", **run}
    assert loaded(folder, load_choices="default", **run) == by_stock(folder, **run)


def test_v0_loading_nothing_is_an_error(recorded):
    with pytest.raises(LoaderError, match="loads nothing with the v0 loader" if PRE_SHARDS else "lacks"):
        loaded(recorded("deepseek_v3"), load_choices="default")


@recent
def test_a_rank_reads_only_its_own_bytes(recorded, monkeypatch):
    reads = watch_reads(monkeypatch)
    model = cpu_host.load(recorded("qwen3_moe"), dp=4, ep=True, rank=2)
    held = sum(len(cpu_host.raw_bytes(parameter)) for parameter in model.parameters())
    assert sum(read.size for read in reads) == held


@recent
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "glm4_moe"])
def test_sequence_parallel_quantized_torch_models_load_although_stock_cannot(recorded, tmp_path, monkeypatch, name):
    run = {"tp": 2, "dp": 1, "ep": True, "rank": 1, "sequence_parallel": True, "quantization": "wint8"}
    monkeypatch.setenv("FD_LOADER_ROUTE", "layers")
    got = loaded(recorded(name), **run)
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    monkeypatch.setenv("FD_LOADER_CACHE_DIR", str(tmp_path))
    assert main(["cache", "build", str(recorded(name)), *flags(run)]) == 0
    assert loaded(recorded(name), **run) == got


@pytest.mark.parametrize("quantization", [None, "wint8"])
@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("qwen3", "model.layers.1.self_attn.k_proj.weight", "self_attn.k_proj.* layer 1"),
        ("qwen3", "model.layers.0.input_layernorm.weight", "input_layernorm.* layer 0"),
        ("qwen3_moe", "model.layers.1.mlp.experts.5.up_proj.weight", "experts.5.up_proj.weight"),
    ],
)
def test_a_missing_tensor_is_an_error_that_names_it(recorded, tmp_path, cache, name, tensor, message, quantization):
    with pytest.raises(LoaderError, match=message):
        loaded(changed(recorded, tmp_path / "m", name, without=[tensor]), quantization=quantization)
    assert not list(cache.glob("entry-*/"))


def test_a_model_that_we_do_not_know_loads_from_whole_tensors(recorded, monkeypatch):
    monkeypatch.setattr("fd_loader.plugin.feed.TESTED_CLASSES", set())
    run = {"tp": 2, "dp": 2, "ep": True, "rank": 3, "quantization": "wint8"}
    assert loaded(recorded("qwen3_moe"), **run) == by_stock(recorded("qwen3_moe"), **run)


def test_a_tied_model_whose_class_does_not_tie(recorded, tmp_path):
    folder = changed(recorded, tmp_path, "qwen3_moe", without=["lm_head.weight"], tie_word_embeddings=True)
    tensors = cpu_host.tensors(cpu_host.load(folder, tp=2, rank=1))
    table = read_back(folder)["model.embed_tokens.weight"]
    assert cpu_host.raw_bytes(tensors["lm_head.linear.weight"]) == table[512:].T.tobytes()


def test_a_damaged_entry_is_dropped_and_the_model_loaded_as_a_miss(recorded, cache, cache_status):
    folder, run = recorded("deepseek_v3"), {"quantization": "wint8"}
    right = loaded(folder, **run)
    (path,) = cache.glob("*/model.safetensors")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)
    assert loaded(folder, **run) == right and "damaged" in cache_status() and cache_status().endswith("saved")
    assert loaded(folder, **run) == right and cache_status() == "hit"


def test_redundant_experts_are_refused_where_the_layer_has_no_slots(recorded):
    eplb = ["--eplb_config", json.dumps({"enable_eplb": True, "redundant_experts_num": 4})]
    if not PRE_SHARDS:
        pytest.skip("this FastDeploy takes redundant experts from the model's config")
    with pytest.raises(LoaderError, match="has 4 expert slots.*need 6"):
        loaded(recorded("ernie4_5_moe_paddle"), dp=2, ep=True, rank=1, worker_args=eplb)


FP8_KV = {
    "quantization": "mix_quant",
    "dense_quant_type": "wint8",
    "moe_quant_type": "wint8",
    "kv_cache_quant_type": "float8_e4m3fn",
}


def divide(divisor, number):
    """A CPU has no 16-bit division."""
    return paddle.scale(divisor.cast("float32").reciprocal(), number).cast(divisor.dtype)


@pytest.mark.parametrize("load_choices", ["default_v1", "default"])
@pytest.mark.parametrize("value", [[0.5, 0.25], 0.25])
def test_each_rank_gets_its_own_kv_scales(recorded, tmp_path, monkeypatch, cache, cache_status, load_choices, value):
    monkeypatch.setattr(paddle.Tensor, "__rtruediv__", divide)
    folder = changed(recorded, tmp_path / "m", "ernie4_5_moe_paddle", quantization_config=FP8_KV)
    write_json(folder / "kv_cache_scale.json", kv_scales(2, value))
    model = cpu_host.load(folder, tp=2, rank=1, load_choices=load_choices)
    attention = model.ernie.layers[1].self_attn.attn
    assert attention.cache_v_scale.cast("float32").tolist() == [4, 4]
    assert attention.cache_v_out_scale.cast("float32").tolist() == [0.25, 0.25]
    if load_choices == "default_v1" and PRE_SHARDS:
        shutil.rmtree(cache)
        assert main(["cache", "build", str(folder), "--quantization", "none", "--arch", "80", "-tp", "2"]) == 0
        assert loaded(folder, tp=2, rank=1) == digests(model) and cache_status() == "hit"


def test_edited_kv_scales_among_the_weights_are_a_miss(recorded, tmp_path, monkeypatch, cache, cache_status):
    monkeypatch.setattr(paddle.Tensor, "__rtruediv__", divide)
    for magnitude in (224, 112):
        scales = dict.fromkeys(kv_scales(2, 1), np.full(2, magnitude, np.float32))
        folder = changed(recorded, tmp_path / "m", "ernie4_5_moe_paddle", scales, quantization_config=FP8_KV)
        attention = cpu_host.load(folder).ernie.layers[1].self_attn.attn
        assert attention.cache_v_scale.cast("float32").tolist() == [448 / magnitude] * 2
        assert cache_status().endswith("), saved")


def with_draft(recorded, folder, name):
    stored, hidden = read_back(recorded(name)), CASES[name]["config"]["hidden_size"]
    if name == "glm4_moe":
        block, source = "model.layers.2.", "model.layers.1."
        config = {"num_nextn_predict_layers": 1, "use_qk_norm": False}  # FastDeploy's draft class cannot load those
        extra = dict.fromkeys([f"{block}{key}" for key in ("enorm", "hnorm", "shared_head.norm")], (hidden,))
        extra[f"{block}eh_proj"] = (hidden, 2 * hidden)
    else:
        block, source, config = "ernie.mtp_block.0.", "ernie.layers.0.", {}
        extra = {"ernie.mtp_emb_norm.0": (hidden,), "ernie.mtp_hidden_norm.0": (hidden,)}
        extra["ernie.mtp_linear_proj.0"] = (2 * hidden, hidden)
    shapes = {key.replace(source, block): array.shape for key, array in stored.items() if key.startswith(source)}
    norms = [key for key in [*stored, *shapes] if key.endswith(("q_norm.weight", "k_norm.weight"))]

    shapes |= {f"{key}.weight": shape for key, shape in extra.items()}
    return changed(
        recorded,
        folder,
        name,
        {k: make_tensor(k, "bfloat16", s) for k, s in shapes.items() if k not in norms},
        norms,
        **config,
    )


def load_draft(folder, draft_folder=None, **run):
    """As FastDeploy's MTP proposer does, after the main model."""
    main_model, config = cpu_host.load(folder, **run), cpu_host.make_config(folder, **run)
    model = config.model_config
    model.model = str(draft_folder or folder)
    model.architectures[0] = model.architectures[0].replace("Moe", "MTP")
    model.start_layer_index, model.num_hidden_layers = model.num_hidden_layers, 1
    model.pretrained_config.prefix_name = "model"
    if "Ernie" in model.architectures[0]:
        model.pretrained_config.prefix_name, model.prefix_layer_name = "ernie.mtp_block", "mtp_block"
    config.speculative_config.sharing_model, config.speculative_config.model_type = main_model, "mtp"
    return digests(cpu_host.load_model(config))


@pytest.mark.parametrize("name", ["ernie4_5_moe_paddle", pytest.param("glm4_moe", marks=recent)])
def test_draft_models(recorded, tmp_path, monkeypatch, cache_status, name):
    folder, run = with_draft(recorded, tmp_path / "m", name), {"tp": 2, "rank": 1, "quantization": "wint8"}
    with stock():
        right = load_draft(folder, **run)
    assert load_draft(folder, **run) == right
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    assert load_draft(folder, **run) == right and cache_status().startswith("miss")
    assert load_draft(folder, **run) == right and cache_status() == "hit"
    if PRE_SHARDS:
        shutil.rmtree(folder / ".cache")
        assert (
            main(["cache", "build", str(folder), "--quantization", "wint8", "--arch", "80", "-tp", "2", "--draft"]) == 0
        )
        assert load_draft(folder, **run) == right and cache_status() == "hit"


@recent
@pytest.mark.parametrize("shared", [False, True], ids=["own cache", "shared cache"])
def test_a_draft_in_a_folder_of_its_own(recorded, tmp_path, monkeypatch, capsys, cache_status, shared):
    name, run = "ernie4_5_moe_paddle", {"quantization": "wint8"}
    mixed, folder = with_draft(recorded, tmp_path / "mixed", name), changed(recorded, tmp_path / "m", name)
    draft = {key: array for key, array in read_back(mixed).items() if ".mtp_" in key}
    write(folder / "mtp", draft, CASES[name]["config"])
    right = load_draft(mixed, **run)
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    monkeypatch.setenv("FD_LOADER_CACHE_DIR", str(tmp_path / "cache") if shared else "")
    assert main(["cache", "build", str(folder), "--quantization", "wint8", "--arch", "80", "--draft"]) == 0
    for given in (folder / "mtp", folder):
        assert load_draft(folder, given, **run) == right and cache_status() == "hit"

    write(folder / "mtp", {key: -array for key, array in draft.items()}, CASES[name]["config"])
    capsys.readouterr()
    assert main(["cache", "prune", str(folder), "--json"]) == 0
    assert [row["quantization"] for row in json.loads(capsys.readouterr().out)["entries"]] == ["wint8, draft"]


@pytest.fixture
def machete(monkeypatch):
    """An SM90 server whose prepacking is a stand-in: any rearrangement shows whether it was applied once."""
    from fastdeploy.model_executor.layers.quantization import weight_only
    from fastdeploy.model_executor.layers.quantization.ops import machete_mm

    calls = []

    def prepack(codes, *names):
        calls.append(names)
        return paddle.to_tensor(codes.numpy().T[::-1].copy())

    def quantize_and_pack(w, atype, quant_type, group_size):
        weight = np.frombuffer(cpu_host.raw_bytes(w), ml_dtypes.bfloat16).reshape(w.shape).T.copy()
        codes, scales = reference.machete(weight, 4 if quant_type == "uint4b8" else 8, group_size)
        return prepack(paddle.to_tensor(codes), atype, quant_type, ""), paddle.to_tensor(scales.T.copy().view("u2"))

    monkeypatch.setenv("FD_USE_MACHETE", "1")
    monkeypatch.setattr(paddle.device.cuda, "get_device_properties", lambda *_: SimpleNamespace(major=9, minor=0))
    monkeypatch.setattr(weight_only, "_ENABLE_MACHETE", True)
    monkeypatch.setattr(weight_only, "machete_quantize_and_pack", quantize_and_pack, raising=False)
    monkeypatch.setattr(sys.modules["fastdeploy.model_executor.ops.gpu"], "machete_prepack_B", prepack)
    assert machete_mm.MACHETE_PREPACKED_BLOCK_SHAPE == [64, 128]
    return calls


@recent
@pytest.mark.parametrize(
    ("name", "quantization", "tp"),
    [("qwen3", "wint4", 1), ("ernie4_5_moe_paddle", "wint4", 2), ("deepseek_v3", "wint8", 8)],
)
def test_machete_codes_are_prepacked_once(
    recorded, monkeypatch, caplog, cache, cache_status, machete, name, quantization, tp
):
    folder, run = recorded(name), {"quantization": quantization, "tp": tp}
    right = by_stock_without_cache(folder, **run)
    for first_route in ("layers", "direct"):
        monkeypatch.setenv("FD_LOADER_ROUTE", first_route)
        assert loaded(folder, **run) == right and route(caplog).startswith(first_route)
        assert loaded(folder, **run) == right and cache_status() == "hit"
        shutil.rmtree(cache)
    words = ["--quantization", quantization, "--arch", "90", "-tp", str(tp), "--ranks", "0"]
    assert main(["cache", "build", str(folder), *words]) == 0
    assert loaded(folder, **run) == right and cache_status() == "hit"
    assert set(machete) == {("bfloat16", "uint8b128" if name != "qwen3" else "uint4b8", "")}


@contextlib.contextmanager
def stock_on_our_functions():
    from fd_loader import load_weight_utils as ours

    loader = default_loader_v1.DefaultModelLoaderV1
    with stock(), pytest.MonkeyPatch.context() as patch:
        for function in ("get_model_path", "get_weight_iterator", "is_weight_cache_enabled", "load_weights_from_cache"):
            patch.setattr(default_loader_v1, function, getattr(ours, function))
        patch.setattr(loader, "load_weights", ours.save_model()(loader.load_weights.__wrapped__))
        yield


@recent
@pytest.mark.parametrize("name", ["qwen3", "ernie4_5_moe_paddle"])
def test_a_stored_head_is_the_head_with_our_load_weight_utils(recorded, tmp_path, cache, name):
    run, folder = (
        run_of(name, quantization="wint8", tp=2),
        changed(recorded, tmp_path / "m", name, tie_word_embeddings=True),
    )
    with stock_on_our_functions():
        assert loaded(folder, **options(run)) == loaded(folder, **options(run)) == run["parameters"]


@pytest.mark.parametrize("run", [{}, {"tp": 2, "rank": 1}], ids=["whole", "cut"])
def test_a_stored_head_is_the_head_with_our_load_weight_utils_under_v0(recorded, tmp_path, run):
    from fd_loader import load_weight_utils as ours

    name, loader = "ernie4_5_moe_paddle", default_loader.DefaultModelLoader
    folder = changed(recorded, tmp_path, name, tie_word_embeddings=True)
    with stock(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(default_loader, "load_composite_checkpoint", ours.load_composite_checkpoint)
        patch.setattr(
            loader, "load_weights", ours.measure_time()(inspect.getclosurevars(loader.load_weights).nonlocals["func"])
        )
        got = loaded(folder, load_choices="default", **run)
    assert got == by_stock(recorded(name), **run)


@recent
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_the_stock_loader_on_our_load_weight_utils(recorded, cache, name):
    run = run_of(name, quantization="wint8", tp=2)
    with stock_on_our_functions():
        assert loaded(recorded(name), **options(run)) == run["parameters"]
        (path,) = cache.glob("*/model.safetensors")
        assert loaded(recorded(name), **options(run)) == run["parameters"]
        path.write_bytes(path.read_bytes()[:-9] + b"destroyed")
        assert loaded(recorded(name), **options(run)) == run["parameters"] and not path.exists()


def test_load_weight_utils_has_every_public_function_with_its_signature():
    from fastdeploy.model_executor import load_weight_utils as theirs

    from fd_loader import load_weight_utils as ours

    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for name, function in inspect.getmembers(theirs, inspect.isfunction):
        if Path(function.__code__.co_filename) == Path(theirs.__file__):
            assert parameters(getattr(ours, name))[: len(parameters(function))] == parameters(function)


def resized(folder, name, vocab_size=1024, inner=512, dtype="bfloat16", **config):
    """A recorded model with another vocabulary, expert width or stored type."""
    config = {**CASES[name]["config"], "vocab_size": vocab_size, **config}
    if "moe_intermediate_size" in config:
        config["moe_intermediate_size"] = inner
    tensors = {}
    for key, (stored, shape) in CASES[name]["tensors"].items():
        if "embed_tokens" in key or "lm_head" in key:
            shape = [vocab_size, shape[1]] if shape[1] == config["hidden_size"] else [shape[0], vocab_size]
        elif "experts." in key:
            shape = [size if size == config["hidden_size"] else size * inner // 512 for size in shape]
        if "lm_head" not in key or not config["tie_word_embeddings"]:
            tensors[key] = make_tensor(key, dtype if stored == "bfloat16" else stored, shape)
    return write(folder, tensors, config)


@recent
@pytest.mark.parametrize("in_folders", [False, True], ids=["whole", "rank folders"])
@pytest.mark.parametrize(
    ("name", "sizes", "run"),
    [
        ("qwen3", {"vocab_size": 1000, "tie_word_embeddings": False}, {"tp": 8, "rank": 7, "quantization": "wint4"}),
        ("qwen2", {"vocab_size": 900, "tie_word_embeddings": False}, {"tp": 4, "rank": 2, "quantization": None}),
        ("qwen2", {"tie_word_embeddings": True, "dtype": "float16"}, {"tp": 4, "rank": 1, "quantization": "wfp8afp8"}),
        ("qwen3", {"vocab_size": 1000, "tie_word_embeddings": False}, {"tp": 1, "rank": 0, "quantization": "wint8"}),
        ("qwen3_moe", {"inner": 320}, {"tp": 4, "rank": 3, "quantization": "block_wise_fp8"}),
        ("glm4_moe", {"inner": 192, "vocab_size": 1000}, {"tp": 8, "rank": 5, "quantization": "block_wise_fp8"}),
        ("deepseek_v3", {"inner": 192, "dtype": "float16"}, {"tp": 2, "rank": 1, "quantization": "block_wise_fp8"}),
        ("ernie4_5_moe_paddle", {"vocab_size": 1000, "inner": 256}, {"tp": 4, "rank": 3, "quantization": "wint4"}),
        ("ernie4_5_moe_torch", {"inner": 128}, {"tp": 4, "dp": 2, "ep": True, "rank": 6, "quantization": "wint4"}),
    ],
)
def test_other_sizes_by_every_route(tmp_path, monkeypatch, cache_status, name, sizes, run, in_folders):
    folder = resized(tmp_path / "m", name, **sizes)
    right = by_stock(folder, **run)
    if in_folders:
        words = ["-tp", str(run["tp"]), *["--enable-expert-parallel"] * run.get("ep", False)]
        assert main(["shard", str(folder), str(tmp_path / "cut"), *words]) == 0
        folder = tmp_path / "cut"
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    assert loaded(folder, **run) == right and cache_status().endswith("), saved") == bool(run["quantization"])
    if run["quantization"]:
        assert loaded(folder, **run) == right and cache_status() == "hit"
        shutil.rmtree(folder / ".cache")
    assert main(["cache", "build", str(folder), *flags({"dp": 1, "ep": False, "sequence_parallel": False, **run})]) == 0
    assert loaded(folder, **run) == right and cache_status() == "hit"


@recent
@pytest.mark.parametrize("quantization", ["wint4", "block_wise_fp8"])
def test_a_float16_server(recorded, tmp_path, monkeypatch, cache_status, quantization):
    folder = changed(recorded, tmp_path, "ernie4_5_moe_paddle", dtype="float16")
    run = {"tp": 2, "dp": 1, "ep": False, "rank": 1, "sequence_parallel": False, "quantization": quantization}
    right = by_stock(folder, dtype="float16", **run)
    assert right["ernie.norm.weight"][0] == "float16" and loaded(folder, dtype="float16", **run) == right
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    assert main(["cache", "build", str(folder), *flags(run)]) == 0
    assert loaded(folder, dtype="float16", **run) == right and cache_status() == "hit"


@pytest.fixture
def vision_towers(monkeypatch):
    """They ask Paddle for their group and for fused kernels."""
    group = paddle.distributed.communication.group.Group(1, 0, [0, 1])
    groups = paddle.distributed.fleet.get_hybrid_communicate_group()
    groups.get_model_parallel_group = lambda: group
    monkeypatch.setattr(paddle.distributed.fleet, "get_hybrid_communicate_group", lambda: groups)
    for module in ("layers.mpu.mp_layers", "utils.sequence_parallel_utils"):
        monkeypatch.setattr(f"paddle.distributed.fleet.{module}.is_fused_matmul_bias_supported", lambda: True)


@recent
@pytest.mark.parametrize("run", [{}, {"tp": 2, "rank": 1}, {"dp": 4, "ep": True, "rank": 2, "quantization": "wint4"}])
def test_ernie_vl(recorded, tmp_path, monkeypatch, cache_status, vision_towers, run):
    folder = written(tmp_path, *ernie_vl())
    right = by_stock(folder, **run)
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    for ending in ("), saved", "hit") if "quantization" in run else ("not quantized)",):
        assert loaded(folder, **run) == right and cache_status().endswith(ending)


@pytest.mark.parametrize("run", [{}, {"tp": 2, "rank": 1}, {"tp": 2, "dp": 2, "ep": True, "rank": 2}])
def test_stacked_experts(recorded, tmp_path, run):
    stored, prefix = read_back(recorded("qwen3_moe")), "model.layers.1.mlp.experts"
    gate, up, down = (
        np.stack([stored.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(8)])
        for name in ("gate", "up", "down")
    )
    stored |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    folder = write(tmp_path, stored, CASES["qwen3_moe"]["config"])
    assert loaded(folder, quantization="wint8", **run) == by_stock(recorded("qwen3_moe"), quantization="wint8", **run)


@pytest.mark.parametrize("run", [{}, {"tp": 2, "rank": 1}], ids=["whole", "cut"])
def test_qkv_that_is_stored_by_kv_head(recorded, tmp_path, run):
    name, tensors = "ernie4_5_moe_paddle", {}
    for key, array in read_back(recorded(name)).items():
        if "qkv_proj" in key:  # four Q heads, then their K and V, twice
            array = array.reshape(384, 12, 128)[:, [0, 1, 2, 3, 8, 10, 4, 5, 6, 7, 9, 11]].reshape(array.shape)
        tensors[key.replace("ernie.", "model.")] = array
    folder = write(tmp_path, tensors, CASES[name]["config"] | {"paddleformers_version": "1.2.0"})
    assert loaded(folder, **run) == by_stock(recorded(name), **run)


@pytest.fixture(params=["tested", "other"])
def any_class(request, monkeypatch):
    """Models that are planned by their family's rules, and those that get whole tensors."""
    if request.param == "other":
        monkeypatch.setattr("fd_loader.plugin.feed.TESTED_CLASSES", set())


@pytest.mark.parametrize("quantization", [None, "wint8"])
@pytest.mark.parametrize("lost", ["1.self_attn.o_proj", "0.mlp.down_proj", "1.mlp.gate", "1.mlp.experts.5.down_proj"])
def test_a_missing_matrix_is_named_before_the_final_pass(recorded, tmp_path, any_class, lost, quantization):
    folder = changed(recorded, tmp_path, "qwen3_moe", without=[f"model.layers.{lost}.weight"])
    with pytest.raises(LoaderError, match=lost.rpartition(".")[2]):
        loaded(folder, quantization=quantization)


def test_a_missing_embedding_is_named_before_a_head_is_tied_to_it(recorded, tmp_path, any_class):
    lost = ["model.embed_tokens.weight", "lm_head.weight"]
    with pytest.raises(LoaderError, match="embed_tokens"):
        loaded(changed(recorded, tmp_path, "qwen3", without=lost, tie_word_embeddings=True))


def test_a_tensor_that_its_layer_refuses_is_named(recorded, tmp_path, any_class):
    router = "model.layers.1.mlp.gate.weight"
    with pytest.raises(LoaderError, match="mlp.gate"):
        loaded(changed(recorded, tmp_path, "qwen3_moe", {router: make_tensor(router, "bfloat16", (7, 384))}))


@pytest.mark.parametrize("lost", ["self_attn.o_proj", "mlp.experts.5.down_proj"])
def test_v0_names_what_is_missing(recorded, tmp_path, monkeypatch, lost):
    monkeypatch.setattr("fd_loader.planning.model_index.family_of", lambda config: None)
    folder = changed(recorded, tmp_path, "ernie4_5_moe_paddle", without=[f"ernie.layers.1.{lost}.weight"])
    with pytest.raises(LoaderError, match=lost):
        loaded(folder, load_choices="default")


@recent
def test_a_parameter_that_the_constructor_initializes_must_be_loaded_too(recorded, tmp_path, vision_towers):
    folder = written(tmp_path, *ernie_vl())
    write(folder, {name: array for name, array in read_back(folder).items() if "moe_statics" not in name})
    with pytest.raises(LoaderError, match=r"layers.1.mlp.gate_correction_bias \(never loaded"):
        loaded(folder)


@pytest.mark.parametrize("run", [{}, {"tp": 2, "rank": 1}], ids=["whole", "cut"])
@pytest.mark.parametrize(
    ("name", "load_choices", "stored_as"),
    [
        ("qwen2", "default_v1", "lm_head.weight"),
        ("qwen3", "default_v1", "model.lm_head.weight"),
        *(("ernie4_5_moe_paddle", loader, form) for loader in ("default_v1", "default") for form in ("", "turned")),
    ],
)
def test_a_stored_head_is_the_head(
    recorded, tmp_path, cache, cache_status, any_class, name, load_choices, stored_as, run
):
    head = read_back(recorded(name))["lm_head.weight"]
    stored = {stored_as if "." in stored_as else "lm_head.weight": head.T if stored_as == "turned" else head}
    folder = changed(recorded, tmp_path / "m", name, stored, ["lm_head.weight"], tie_word_embeddings=True)
    run = {"quantization": "wint8", **run}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FD_ENABLE_MODEL_LOAD_CACHE")
        right = by_stock(recorded(name), **run)
    assert loaded(folder, load_choices=load_choices, **run) == right
    if load_choices == "default_v1" and PRE_SHARDS:
        assert loaded(folder, **run) == right and cache_status() == "hit"


def with_kv_scales(recorded, folder, values, zero_points=None, **settings):
    scales = dict.fromkeys(kv_scales(2, 1), np.asarray(values, np.float32))
    if zero_points is not None:
        scales |= {name.replace("_scale", "_zero_point"): np.asarray(zero_points, np.float32) for name in scales}
    return changed(recorded, folder, "ernie4_5_moe_paddle", scales, quantization_config=FP8_KV | settings)


@pytest.mark.parametrize("load_choices", ["default_v1", "default"])
@pytest.mark.parametrize(
    ("stored", "run", "own"),
    [
        ([254, 508], {}, [2, 4]),
        ([254, 508], {"tp": 2, "rank": 1}, [4]),
        ([254], {}, [2, 2]),
        ([254, 508] * 64 + [1016] * 128, {"tp": 2, "rank": 0}, [2, 4] * 64),
    ],
    ids=["by head", "by head, cut", "one", "by channel, cut"],
)
def test_int8_kv_scales_are_never_repeated(
    recorded, tmp_path, monkeypatch, cache, cache_status, load_choices, stored, run, own
):
    monkeypatch.setattr(paddle.Tensor, "__rtruediv__", divide)
    folder = with_kv_scales(recorded, tmp_path / "m", stored, kv_cache_quant_type="int8")
    model = cpu_host.load(folder, load_choices=load_choices, **run)
    attention = model.ernie.layers[1].self_attn.attn
    assert attention.cache_k_out_scale.cast("float32").tolist() == own
    assert attention.cache_k_scale.cast("float32").tolist() == [1 / value for value in own]
    if load_choices == "default_v1" and PRE_SHARDS:
        assert loaded(folder, **run) == digests(model) and cache_status() == "hit"


@pytest.mark.parametrize("cause", ["speculative", "FLASH_ATTN"])
def test_int8_kv_scales_by_channel_are_refused_where_a_kernel_reads_by_head(recorded, tmp_path, monkeypatch, cause):
    def start(values):
        config = cpu_host.make_config(with_kv_scales(recorded, tmp_path, values, kv_cache_quant_type="int8"))
        config.speculative_config.method = "ngram" if cause == "speculative" else None
        return cpu_host.load_model(config)

    monkeypatch.setattr(paddle.Tensor, "__rtruediv__", divide)
    monkeypatch.setenv("FD_ATTENTION_BACKEND", "FLASH_ATTN" if cause == "FLASH_ATTN" else "APPEND_ATTN")
    assert start([2, 4]) and start([2] * 256)
    with pytest.raises(LoaderError, match=f"value for each channel.*{cause}"):
        start([2] * 128 + [4] * 128)


@pytest.mark.parametrize("load_choices", ["default_v1", "default"])
def test_int4_kv_scales_and_zero_points_reach_every_channel(recorded, tmp_path, monkeypatch, load_choices):
    monkeypatch.setattr(paddle.Tensor, "__rtruediv__", divide)
    folder = with_kv_scales(recorded, tmp_path, [2, 4], [3, -2], kv_cache_quant_type="int4_zp")
    attention = cpu_host.load(folder, load_choices=load_choices).ernie.layers[1].self_attn.attn
    assert attention.cache_v_out_scale.cast("float32").tolist() == [2] * 128 + [4] * 128
    assert attention.cache_v_zp.cast("float32").tolist() == [3] * 128 + [-2] * 128


def quantized_ahead(recorded, folder, **settings):
    """Rank folders of an ERNIE that was quantized offline. Codes and scales take the shapes that the layers declare."""
    name, rng = "ernie4_5_moe_paddle", np.random.default_rng(0)
    assert main(["shard", str(recorded(name)), str(folder / "floats"), "-tp", "2"]) == 0
    for rank in ("rank0", "rank1"):
        tensors = read_back(folder / "floats" / rank)
        for key in [key for key in tensors if "_proj" in key]:
            method = settings.get("moe_quant_type" if ".experts." in key else "dense_quant_type")
            if method:
                k, n = tensors.pop(key).shape
                codes, scales = {
                    "wint8": ((n, k), (n,)),
                    "wint4": ((n // 2, k), (n,)),
                    "w4afp8": ((k // 2, n), (n // 128, k // 128, 128)),
                    "block_wise_fp8": ((k, n), (k // 128, n // 128)),
                }[method]
                dtype = "bfloat16" if method.startswith("wint") else "float32"
                tensors[key.replace(".weight", ".quant_weight")] = rng.integers(0, 100, codes, np.int8)
                tensors[f"{key}_scale"] = make_tensor(rank + key, dtype, scales)
        write(folder / rank, tensors)
    shutil.rmtree(folder / "floats")
    settings = {"quantization": "mix_quant", "is_quantized": True, **settings}
    write_json(folder / "config.json", {**CASES[name]["config"], "quantization_config": settings})
    return folder


@pytest.mark.parametrize("load_choices", ["default_v1", "default"])
@pytest.mark.parametrize(
    "settings",
    [
        {"dense_quant_type": "wint8"},
        {"dense_quant_type": "wint4"},
        {"dense_quant_type": "wint8", "moe_quant_type": "w4afp8", "moe_dynamic_quant": True},
        {"dense_quant_type": "block_wise_fp8", "moe_quant_type": "w4afp8", "moe_dynamic_quant": True},
        {"dense_quant_type": "block_wise_fp8"},
        {"moe_quant_type": "w4afp8", "moe_dynamic_quant": True},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_rank_folders_quantized_offline(recorded, tmp_path, settings, load_choices):
    folder, run = quantized_ahead(recorded, tmp_path, **settings), {"tp": 2, "rank": 1, "load_choices": load_choices}
    assert loaded(folder, **run) == by_stock(folder, **run)


@pytest.mark.parametrize("method", ["w4a8", "w4afp8"])
def test_experts_with_activation_scales_under_v0(recorded, tmp_path, method):
    name, rng = "ernie4_5_moe_paddle", np.random.default_rng(0)
    tensors = read_back(recorded(name))
    for key in [key for key in tensors if ".experts." in key]:
        (k, n), stem = tensors.pop(key).shape, key.removesuffix("weight")
        tensors[f"{stem}quant_weight"] = rng.integers(0, 100, (k // 2, n), np.int8)
        tensors[f"{stem}weight_scale"] = make_tensor(key, "float32", (n,))
        tensors[f"{stem}activation_scale"] = rng.uniform(1, 2, 1).astype(np.float32)
    settings = {"quantization": "mix_quant", "moe_quant_type": method, "is_quantized": True}
    folder = write(tmp_path, tensors, CASES[name]["config"] | {"quantization_config": settings})
    write_json(folder / "model.safetensors.index.json", {"weight_map": dict.fromkeys(tensors, "model.safetensors")})
    run = {"dp": 2, "ep": True, "rank": 1, "load_choices": "default"}
    assert by_stock(folder, **run) == loaded(folder, **run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_two_bit_experts(recorded, tmp_path, ranks):
    name, rng = "ernie4_5_moe_paddle", np.random.default_rng(0)
    for rank in range(ranks):
        placement = Placement(tp_size=ranks, tp_rank=rank)
        tensors = load(plan(recorded(name), placement), framework="numpy", progress=False)
        for key in [key for key in tensors if "_proj" in key]:
            (k, n), stem = tensors.pop(key).shape, key.removesuffix("weight")
            if ".experts." not in key:
                tensors[f"{stem}quant_weight"] = rng.integers(0, 100, (n, k), np.int8)
                tensors[f"{stem}weight_scale"] = make_tensor(key, "bfloat16", (n,))
                continue
            tensors[f"{stem}quant_weight"] = rng.integers(0, 100, (k // 4, n), np.uint8)
            tensors[f"{stem}weight_scale"] = rng.integers(0, 100, (k // 128, n), np.uint8)
            for part, dtype in (("super_scales", "bfloat16"), ("code_scale", "float32"), ("code_zp", "float32")):
                tensors[stem + part] = make_tensor(stem + part, dtype, (n,))
        write(tmp_path / f"rank{rank}" if ranks > 1 else tmp_path, tensors)
    experts = {"quant_type": "w4w2", "moe_w4_quant_config": {"quant_end_layer": 0}}
    settings = {"quantization": "wint2", "dense_quant_type": "wint8", "moe_quant_config": experts}
    write_json(
        tmp_path / "config.json", CASES[name]["config"] | {"is_quantized": True, "quantization_config": settings}
    )
    assert loaded(tmp_path, tp=ranks, rank=ranks - 1) == by_stock(tmp_path, tp=ranks, rank=ranks - 1)


@pytest.mark.parametrize("asked", ["default_v1", "default"])
def test_rank_folders_are_loaded_by_the_loader_that_was_asked_for(recorded, tmp_path, asked):
    folder, run = recorded("ernie4_5_moe_paddle"), {"tp": 2, "rank": 1, "quantization": "wint8"}
    assert main(["shard", str(folder), str(tmp_path / "cut"), "-tp", "2"]) == 0
    config = cpu_host.make_config(tmp_path / "cut", load_choices=asked, **run)
    got = digests(cpu_host.load_model(config))
    assert config.load_config.load_choices == asked and got == by_stock(folder, **run)


def test_paddleocr_vl_starts_without_its_unused_attention_head(tmp_path, monkeypatch, cache_status):
    folder, run = written(tmp_path, *paddleocr_vl()), {"quantization": "wint8"}
    with stock():
        theirs = cpu_host.tensors(cpu_host.load(folder, **run))
    right = {name: cpu_host.raw_bytes(tensor) for name, tensor in theirs.items() if tensor._is_initialized()}
    assert len(theirs) - len(right) == 6
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    for ending in ("saved", "hit"):
        ours = cpu_host.tensors(cpu_host.load(folder, **run))
        assert {name: cpu_host.raw_bytes(ours[name]) for name in right} == right and cache_status().endswith(ending)
    with pytest.raises(LoaderError, match="1 parameter.*encoder.layers.0.self_attn.out_proj.bias"):
        shapes, config = paddleocr_vl()
        loaded(written(folder, without(shapes, "encoder.layers.0.self_attn.out_proj.bias"), config))
