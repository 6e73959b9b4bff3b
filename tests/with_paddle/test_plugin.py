"""The plugin in `small_host`. `fastdeploy_scenarios.py` has the same and more with FastDeploy's own models."""

import contextlib
import hashlib
import logging
import re
import shutil
from importlib.metadata import entry_points
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import reference_quantizers as reference
import small_host
from checkpoints import assert_same, kv_scales, read_back, run_python, write, write_json
from recorded_runs import CASES, flags

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.plugin import direct, rank_load, register

NAME = "qwen3_moe"
RUNS = [r for r in CASES[NAME]["runs"] if r["quantization"] in (None, "wint8") and not r["sequence_parallel"]]
EXPERTS = "model.layers.1.mlp.experts.down_proj_weight"
LAYERS = {"route": "layers"}


@pytest.fixture
def host(monkeypatch, caplog, tmp_path, recorded):
    logger = logging.getLogger("fd_loader")
    monkeypatch.setattr(logger, "handlers", [logging.NullHandler()])
    monkeypatch.setenv("FD_LOADER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(direct, "usable_cores", lambda: 8)
    caplog.set_level(logging.INFO, "fd_loader")

    def load(folder=None, arch=80, v0=False, without=None, **options):
        modules = small_host.install(monkeypatch, arch)
        register()
        config = small_host.make_config(folder or recorded(NAME), machete=arch == 90, **options)
        if without:
            delattr(config.load_config, without)
        loader = modules[1].DefaultModelLoader if v0 else modules[0].DefaultModelLoaderV1
        return loader(config.load_config).load_model(config)

    def logged(pattern):
        return re.search(pattern, [line for line in caplog.messages if line.startswith("loaded ")][-1])[1]

    return SimpleNamespace(
        load=load,
        cache=lambda: monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1"),
        cache_status=lambda: logged("cache: (.*)"),
        route=lambda: logged("route: (.*); io: "),
    )


def digests(model):
    arrays = {name: small_host.array(parameter) for name, parameter in model.named_parameters()}
    return {n: [a.dtype.name, list(a.shape), hashlib.sha256(a.tobytes()).hexdigest()[:16]] for n, a in arrays.items()}


def options(run):
    return {key: run[key] for key in ("tp", "dp", "ep", "rank", "quantization")}


def changed(recorded, folder, tensors=(), without=(), **config):
    stored = {name: array for name, array in read_back(recorded(NAME)).items() if name not in without}
    return write(folder / "model", stored | dict(tensors), {**CASES[NAME]["config"], **config})


def named(name, base=small_host.Qwen3MoeForCausalLM):
    return type(name, (base,), {"__module__": small_host.MODELS})


any_class = pytest.mark.parametrize("model_class", [named("Qwen3MoeForCausalLM"), named("Novel")])


class Popping(paddle.nn.Layer):
    """A v0 model that takes whatever it is given."""

    def __init__(self, config):
        super().__init__()

    def set_state_dict(self, state):
        self.got = {name: small_host.array(state.pop(name)) for name in reversed(list(state))}


def test_the_entry_point_is_cheap_to_import():
    (point,) = entry_points(group="fastdeploy.model_register_plugins", name="fd_loader")
    assert point.load() is register
    script = "import sys, fd_loader.plugin.hooks; print({'paddle', 'numba', 'fastdeploy'} & set(sys.modules))"
    assert run_python("-c", script).strip() == "set()"


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(map(str, options(run).values())))
def test_recorded_parameters_by_every_route(host, recorded, tmp_path, run):
    assert digests(host.load(**options(run))) == run["parameters"] and host.cache_status() == "off"
    assert host.route() == "direct"
    for without in (None, "is_pre_sharded"):
        assert digests(host.load(**options(run), extra=LAYERS, without=without)) == run["parameters"]
    host.cache()
    if run["quantization"]:
        assert digests(host.load(**options(run))) == run["parameters"] and host.cache_status().endswith("), saved")
        assert digests(host.load(**options(run))) == run["parameters"] and host.cache_status() == "hit"
        shutil.rmtree(tmp_path / "cache")
    assert main(["cache", "build", str(recorded(NAME)), *flags(run)]) == 0
    assert digests(model := host.load(**options(run))) == run["parameters"] and host.cache_status() == "hit"
    assert model.received == []


def test_layers_get_only_the_ranks_bytes_in_layer_order(host, capsys):
    received = host.load(tp=2, dp=2, ep=True, rank=3, extra=LAYERS).received
    assert {name.split(".")[5] for name, _ in received if ".experts." in name} == {"6", "7"}
    assert dict(received)["model.layers.0.self_attn.q_proj.weight"] == (512, 384)
    layers = [name.split(".")[2] for name, _ in received if ".layers." in name]
    assert layers == sorted(layers)
    percents = list(map(int, re.findall(r"Loading safetensors checkpoint shards: (\d+)%\n", capsys.readouterr().out)))
    assert len(percents) > 1 and percents == sorted(percents) and percents[-1] == 100


def test_an_unknown_model_gets_whole_tensors_and_its_own_experts(host):
    layout = {"tp": 2, "dp": 2, "ep": True, "rank": 3}
    model = host.load(model_class=named("Novel"), **layout)
    assert dict(model.received)["model.layers.0.self_attn.q_proj.weight"] == (1024, 384)
    assert digests(model) == digests(host.load(**layout))


@pytest.mark.parametrize("without", [None, "is_pre_sharded"])
def test_rank_folders_leave_v0(host, recorded, tmp_path, without):
    assert main(["shard", str(recorded(NAME)), str(tmp_path / "cut"), "-tp", "4"]) == 0
    assert digests(host.load(tmp_path / "cut", v0=True, without=without, extra=LAYERS, tp=4, rank=3)) == digests(
        host.load(tp=4, rank=3)
    )


def test_v0_layers_pop_the_ranks_tensors(host, recorded):
    got, stored = host.load(v0=True, tp=2, rank=1, model_class=Popping).got, read_back(recorded(NAME))
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    assert got.keys() == stored.keys() and np.array_equal(got[name], stored[name][:, 256:])


def test_a_miss_says_what_differed_and_damage_is_repaired(host, recorded, tmp_path):
    folder = shutil.copytree(recorded(NAME), tmp_path / "model")
    host.cache()
    right = digests(host.load(folder, quantization="wint8"))
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("10000", "20000"))
    assert digests(host.load(folder, quantization="wint8")) == right and "differs in rope_theta" in host.cache_status()
    (path,) = tmp_path.glob("cache/*/model.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert digests(host.load(folder, quantization="wint8")) == right and "damaged" in host.cache_status()
    assert (
        digests(host.load(folder, quantization="wint8")) == right and host.cache_status() == "hit" and not path.exists()
    )
    assert fd.cached(folder, quantization="wint8", arch=80).hit


def test_an_entry_that_does_not_fit_the_live_model_is_a_miss(host):
    class Wider(small_host.Qwen3MoeForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.norm.declare("weight", [384], "float32", lambda p, t: p.copy_(t.cast("float32"), True))

    host.cache()
    host.load(quantization="wint8")
    assert host.load(model_class=Wider, quantization="wint8").model.norm.weight.dtype == paddle.float32
    assert re.match(r"miss .*model.norm.weight \(bfloat16\[384\] into float32\[384\]\)", host.cache_status())


def test_a_cache_that_cannot_be_written_never_stops_a_start(host, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    right = digests(host.load(quantization="wint8"))
    host.cache()
    assert digests(host.load(quantization="wint8")) == right and "cannot be written" in host.cache_status()
    host.load(quantization="wint8", extra={"cache_dir": str(tmp_path / "other")})
    assert host.cache_status().endswith("), saved")


def test_machete_codes_are_prepacked_once(host, recorded, tmp_path):
    host.cache()
    right = digests(host.load(arch=90, quantization="wint8", extra=LAYERS))
    assert right["model.layers.0.mlp.down_proj.weight"][0] == "int32"
    assert digests(host.load(arch=90, quantization="wint8")) == right and host.cache_status() == "hit"
    assert b'"prepacked"' in next(tmp_path.glob("cache/*/manifest.json")).read_bytes()
    assert not fd.cached(recorded(NAME), quantization="wint8", arch=90).hit
    assert digests(host.load(arch=90, quantization="wint8")) == right and host.cache_status() == "hit"


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("layers.0.self_attn.v_proj", r"0.self_attn.qkv_proj.weight \(lacks v\)"),
        ("layers.1.mlp.experts.5.down_proj", r"down_proj_weight \(lacks expert 5\)"),
        *(
            (f"layers.{name}", rf"{name}.weight \(never")
            for name in ("1.self_attn.o_proj", "0.mlp.down_proj", "1.mlp.gate")
        ),
        ("norm", r"norm.weight \(never loaded"),
        ("embed_tokens", r"embeddings.weight \(never loaded"),
    ],
)
def test_an_unfilled_parameter_is_an_error_that_names_it(host, recorded, tmp_path, lost, message):
    folder = changed(recorded, tmp_path, without=[f"model.{lost}.weight", "lm_head.weight"], tie_word_embeddings=True)
    with pytest.raises(fd.LoaderError, match=message):
        host.load(folder, model_class=named("Novel"))


def test_a_tensor_that_its_layer_refuses_is_named(host, recorded, tmp_path):
    name = "model.layers.0.self_attn.o_proj.weight"
    folder = changed(recorded, tmp_path, {name: read_back(recorded(NAME))[name][:, 1:]})
    with pytest.raises(fd.LoaderError, match=rf"cannot take {name} of shape \[384, 1023\]"):
        host.load(folder, tp=2, model_class=named("Novel"))


@pytest.mark.parametrize("v0", [False, True])
@pytest.mark.parametrize(
    ("start", "stored", "lost"),
    [(0, [], "0.extra"), (0, [0, 1], None), (1.7, [], None), (1.7, [0], "1.extra")],
    ids=["absent", "stored zeros", "constant", "absent from one layer"],
)
def test_a_parameter_that_has_storage_from_the_start_is_audited(host, recorded, tmp_path, v0, start, stored, lost):
    class Eager(paddle.nn.Layer):
        def __init__(self, config):
            super().__init__()
            self.layers = paddle.nn.LayerList(small_host.Holder().declare("extra", [4], "float32") for _ in range(2))
            for layer in self.layers:
                layer.extra.set_value(paddle.full([4], start, "float32"))

        def load_weights(self, pairs):
            parameters = dict(self.named_parameters(prefix="model"))
            for name, piece in pairs:
                if name in parameters:
                    parameters[name].copy_(piece, True)

        def set_state_dict(self, state):
            self.load_weights(state.items())

    folder = changed(recorded, tmp_path, {f"model.layers.{n}.extra": np.zeros(4, np.float32) for n in stored})
    with pytest.raises(fd.LoaderError, match=rf"{lost} \(never loaded") if lost else contextlib.nullcontext():
        host.load(folder, v0=v0, model_class=Eager)


def test_only_blocks_that_are_known_to_be_unused_may_stay_empty(host):
    class WithTower(small_host.Qwen3MoeForCausalLM):
        block = "head"

        def __init__(self, config):
            super().__init__(config)
            self.place(f"visual.vision_model.{self.block}.attention.q_proj", small_host.Holder().declare("bias", [8]))

    right = digests(host.load(quantization="wint8"))
    host.cache()
    ocr = named("PaddleOCRVLForConditionalGeneration", WithTower)
    for cache_status in ("saved", "hit"):
        assert digests(host.load(model_class=ocr, quantization="wint8")).items() > right.items()
        assert host.cache_status().endswith(cache_status)
    with pytest.raises(fd.LoaderError, match="head.attention.q_proj.bias"):
        host.load(model_class=WithTower)
    ocr.block = "encoder"
    with pytest.raises(fd.LoaderError, match="encoder.attention.q_proj.bias"):
        host.load(model_class=ocr)


@pytest.mark.parametrize("case", ["plain", "cached", "unreadable"])
def test_the_plugin_stands_aside_for_a_model_that_loads_itself(host, recorded, tmp_path, caplog, monkeypatch, case):
    class Independent(small_host.Holder):
        def __init__(self, config):
            super().__init__()
            self.assign("weight", np.arange(3, dtype=np.float32))

        def load_weights(self, pairs):
            pass

    folder = changed(recorded, tmp_path)
    if case == "cached":
        host.cache()
        host.load(folder, quantization="wint8")
    if case == "unreadable":
        (folder / "model.safetensors").rename(folder / "0_0.distcp")
    caplog.clear()
    assert host.load(folder, model_class=Independent, quantization="wint8").weight.tolist() == [0, 1, 2]
    assert caplog.messages == ["Independent loads its own weights, so the plugin and its cache stand aside"]
    if case == "unreadable":
        with pytest.raises(fd.LoaderError):
            host.load(folder)


@any_class
@pytest.mark.parametrize("stored_as", ["lm_head.weight", "model.lm_head.weight", "turned"])
def test_a_stored_head_is_the_head(host, recorded, tmp_path, model_class, stored_as):
    head = read_back(recorded(NAME))["lm_head.weight"]
    stored = {"lm_head.weight": head.T} if stored_as == "turned" else {stored_as: head}
    folder = changed(recorded, tmp_path, stored, ["lm_head.weight"], tie_word_embeddings=True)
    host.cache()
    for cache_status in ("saved", "hit"):
        model = host.load(folder, tp=2, rank=1, quantization="wint8", model_class=model_class)
        assert np.array_equal(small_host.array(model.lm_head.linear.weight), head[512:].T)
        assert host.cache_status().endswith(cache_status)


def test_a_v0_model_with_a_stored_head_is_untied(host, recorded, tmp_path):
    class Tied(Popping):
        tie_word_embeddings = True
        lm_head = SimpleNamespace(linear=SimpleNamespace(weight="a parameter"))

    model = host.load(changed(recorded, tmp_path, tie_word_embeddings=True), v0=True, model_class=Tied)
    assert not model.tie_word_embeddings and "lm_head.weight" in model.got


@any_class
def test_a_tensor_that_the_model_ignores_does_not_stop_a_start(host, recorded, tmp_path, model_class):
    folder = changed(recorded, tmp_path, {"model.layers.0.self_attn.observer.amax": np.ones(8, np.float32)})
    assert digests(host.load(folder, tp=2, rank=1, model_class=model_class)) == digests(host.load(tp=2, rank=1))


def with_kv_scales(recorded, folder, kind, values):
    scales = dict.fromkeys(kv_scales(2, prefix="model.layers"), np.array(values, np.float32))
    if kind.endswith("_zp"):
        scales |= {name.replace("_scale", "_zero_point"): np.zeros_like(scale) for name, scale in scales.items()}
    settings = {"quantization": "wint8", "kv_cache_quant_type": kind, "is_channel_wise": True}
    return changed(recorded, folder, scales, quantization_config=settings)


@any_class
@pytest.mark.parametrize(
    ("kind", "stored", "tp", "own"),
    [
        ("int8", [2, 4], 1, [2, 4]),
        ("int8", [2, 4], 2, [4]),
        ("int8", range(1, 257), 2, list(range(129, 257))),
        ("float8_e4m3fn", [2, 4], 1, [2, 4]),
        ("int4_zp", [2, 4], 1, [2] * 128 + [4] * 128),
    ],
)
def test_kv_scales_take_the_form_that_every_kernel_reads(host, recorded, tmp_path, model_class, kind, stored, tp, own):
    folder = with_kv_scales(recorded, tmp_path, kind, stored)
    model = host.load(folder, tp=tp, rank=tp - 1, model_class=model_class)
    assert dict(model.named_parameters())["model.layers.1.self_attn.attn.cache_v_scale"].tolist() == own


@pytest.mark.parametrize(("kind", "count"), [("int8", 3), ("float8_e4m3fn", 256)])
def test_kv_scales_that_no_form_suits_are_refused(host, recorded, tmp_path, kind, count):
    with pytest.raises(fd.LoaderError, match=f"activation_scale has {count} values"):
        host.load(with_kv_scales(recorded, tmp_path, kind, [1] * count), model_class=named("Novel"))


def test_int8_kv_scales_by_channel_are_refused_where_a_kernel_reads_by_head(host, recorded, tmp_path, monkeypatch):
    for name, value in {"cache_quant_type_str": "cache_int8", "kv_num_heads": 2, "use_neox_rotary_style": True}.items():
        monkeypatch.setattr(small_host.Attention, name, value, raising=False)
    host.load(with_kv_scales(recorded, tmp_path, "int8", [2, 4]))
    with pytest.raises(fd.LoaderError, match="value for each channel.*neox"):
        host.load(with_kv_scales(recorded, tmp_path, "int8", [2] * 128 + [4] * 128))


@pytest.mark.parametrize("reason", ["asked for", "quantized offline"])
def test_rank_folders_stay_on_v0(host, recorded, tmp_path, reason):
    name, cut = "ernie4_5_moe_paddle", tmp_path / "cut"
    assert main(["shard", str(recorded(name)), str(cut), "-tp", "2"]) == 0
    if reason == "quantized offline":
        for rank in (cut / "rank0", cut / "rank1"):
            tensors = read_back(rank)
            for key in [key for key in tensors if "_proj" in key and ".experts." not in key]:
                codes, scales = reference.wint8(np.ascontiguousarray(tensors.pop(key).T))
                tensors |= {key.replace(".weight", ".quant_weight"): codes, f"{key}_scale": scales}
            shutil.rmtree(rank)
            write(rank, tensors)
        settings = {"quantization": "mix_quant", "dense_quant_type": "wint8", "is_quantized": True}
        write_json(cut / "config.json", {**CASES[name]["config"], "quantization_config": settings})
    asked = "default" if reason == "asked for" else "default_v1"
    assert_same(host.load(cut, v0=True, tp=2, rank=1, asked=asked, model_class=Popping).got, read_back(cut / "rank1"))


@pytest.mark.parametrize(
    ("extra", "message"), [({"num_thread": 2}, "no option num_thread;"), ({"upload": "rung"}, "rung"), ([1], "object")]
)
@pytest.mark.parametrize("v0", [False, True])
def test_an_unknown_option_is_refused(host, extra, message, v0):
    with pytest.raises(fd.LoaderError, match=message):
        host.load(extra=extra, v0=v0)


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "Novel"])
def test_redundant_experts_follow_the_live_table(host, name):
    table = paddle.to_tensor([7, 6, 5, 4, 3, 2, 1, 0, 3, 3, 0, 5])
    balancer = SimpleNamespace(get_ep_rank_to_expert_id_list_by_layer=lambda layer: (table, None, None, None))
    layout = {"dp": 2, "ep": True, "rank": 1, "redundant": 4, "balancer": balancer}
    layout["model_class"] = named(name)
    whole = small_host.array(dict(host.load(quantization="wint8").named_parameters())[EXPERTS])
    host.cache()
    for cache_status in ("saved", "hit"):
        model = host.load(**layout, spare_slots=4, quantization="wint8")
        assert np.array_equal(small_host.array(dict(model.named_parameters())[EXPERTS]), whole[[1, 0, 3, 3, 0, 5]])
        assert host.cache_status().endswith(cache_status)
    with pytest.raises(fd.LoaderError, match="has 4 expert slots.*need 6"):
        host.load(**layout)


@pytest.mark.parametrize(
    ("extra", "threads"),
    [
        (None, None),
        ({"enable_multithread_load": True, "num_threads": 3, "disable_mmap": True}, 3),
        ({"enable_multithread_load": False}, 1),
    ],
)
def test_the_extra_config_keeps_its_meaning(host, monkeypatch, extra, threads):
    asked, stream, fill = [], rank_load.stream, rank_load.fill
    monkeypatch.setattr(rank_load, "fill", lambda *a: asked.append(a[2]) or fill(*a))
    monkeypatch.setattr(rank_load, "stream", lambda *a, **k: asked.append(k["threads"]) or stream(*a, **k))
    host.load(extra=extra)
    host.load(extra={**(extra or {}), **LAYERS})
    assert asked == [threads] * 2


def test_an_unknown_loader_is_left_in_place(host, monkeypatch, caplog):
    v1, _ = small_host.install(monkeypatch)
    v1.DefaultModelLoaderV1.load_weights = theirs = lambda self, model, sources: None
    register()
    assert v1.DefaultModelLoaderV1.load_weights is theirs and "leaving the stock loader" in caplog.text


def test_a_discarded_model_gives_its_memory_back(host, tmp_path):
    built = []

    class Kept(small_host.Qwen3MoeForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            built.append(self)

    host.cache()
    host.load(quantization="wint8")
    (path,) = tmp_path.glob("cache/*/model.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    host.load(model_class=named("Qwen3MoeForCausalLM", Kept), quantization="wint8")
    assert [any(parameter._is_initialized() for parameter in model.parameters()) for model in built] == [False, True]


def test_the_io_option_decides_the_route_that_the_log_line_reports(host, caplog):
    host.load(extra={"io": "buffered"})
    assert "; io: buffered 100%;" in caplog.messages[-1]
