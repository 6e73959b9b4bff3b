"""FastDeploy's other model classes get the same parameters from the plugin as from the stock loader."""

# ruff: noqa: F401, F811  (fixtures are imported by name)
import json
import os

import cpu_host
import paddle
import pytest
import served_models as served
from checkpoints import write_json
from fastdeploy_scenarios import (
    PRE_SHARDS,
    by_stock,
    cache_status,
    digests,
    loaded,
    recent,
    rope_scaling,
    route,
    state_of,
    stock,
    vision_towers,
)
from served_models import (
    POOLING,
    TP,
    WHOLE,
    WINT8,
    decoder,
    paddleformers_llama,
    qwen2_5_vl,
    qwen3_vl,
    without,
    written,
)


def stock_model(folder, run):
    """With zeros for PaddleOCR-VL's idle parameters, which it leaves without storage."""
    try:
        with stock():
            model = cpu_host.load(folder, **run)
        for name, parameter in model.named_parameters():
            if ".head.attention." in name and not parameter._is_initialized():
                paddle.zeros(parameter.shape, parameter.dtype)._share_buffer_to(parameter)
        digests(model)  # fails if another parameter was left empty
    except Exception as error:
        if PRE_SHARDS:
            raise
        pytest.skip(f"this FastDeploy cannot load the run itself: {error!r:.100}")
    return model


@pytest.mark.parametrize(("model", "run"), served.RUNS)
def test_both_routes_and_the_cache_give_the_stock_loaders_model(
    tmp_path, monkeypatch, caplog, cache_status, vision_towers, model, run
):
    label, folder = served.label(model, run), written(tmp_path, *model())
    run = run | {"worker_args": POOLING * ("reward" in label)}
    right = served.comparable(model, digests(theirs := stock_model(folder, run)))
    record = json.loads(served.RECORD.read_text())
    if PRE_SHARDS and os.environ.get("RECORD_SERVED"):
        record[label] = served.summary(right)
        served.RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
    assert record[label] == served.summary(right) or not PRE_SHARDS

    monkeypatch.setenv("FD_LOADER_ROUTE", "layers")
    by_layers = loaded(folder, **run)
    assert served.comparable(model, by_layers) == right
    monkeypatch.setenv("FD_LOADER_ROUTE", "direct")
    ours = cpu_host.load(folder, **run)
    assert digests(ours) == by_layers
    if PRE_SHARDS:
        assert route(caplog) == "direct"
        found, wanted = (served.comparable(model, state_of(each, "", {}, set())) for each in (ours, theirs))
        # Making a config changes the next one's `max_prefill_batch`, and ERNIE-VL copies its config while it is built.
        compared = [path for path in wanted if not path.endswith(("config.max_prefill_batch", "config.enable_cache"))]
        assert [path for path in compared if found.get(path) != wanted[path]] == []
    if "quantization" in run:
        monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
        assert loaded(folder, **run) == right and cache_status().endswith("saved")
        assert loaded(folder, **run) == right and (cache_status() == "hit" or not PRE_SHARDS)


@recent
def test_deepseek_starts_from_fp8_as_it_is_published_although_stock_cannot(tmp_path, caplog, cache_status):
    folder = written(tmp_path, *served.block_fp8("deepseek_v3"))
    with pytest.raises((AssertionError, ValueError)):
        by_stock(folder, **TP)
    assert loaded(folder, **TP)["model.layers.0.self_attn.qkv_a_proj_with_mqa.weight_scale_inv"][1] == [4, 5]
    assert route(caplog) == "direct"


@recent
@pytest.mark.parametrize("run", [WHOLE, TP | WINT8], ids=["whole", "tp"])
def test_a_model_of_paddleformers_gets_the_stock_loaders_parameters(tmp_path, monkeypatch, cache_status, run):
    folder, run = written(tmp_path, *paddleformers_llama()), run | {"worker_args": ["--model-impl=paddleformers"]}
    right = by_stock(folder, **run)
    monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
    for ending in ("saved", "hit") if "quantization" in run else ("not quantized)",):
        assert loaded(folder, **run) == right and cache_status().endswith(ending)


@pytest.mark.parametrize("run", [WHOLE, TP | WINT8], ids=["whole", "tp"])
@pytest.mark.parametrize("writer", ["transformers", "sentence-transformers"])
def test_an_embedding_model_needs_no_head(tmp_path, writer, run):
    shapes, config = decoder("qwen3")
    shapes, run = without(shapes, "lm_head"), run | {"worker_args": [*POOLING, "--convert=embed"]}
    if writer == "sentence-transformers":
        shapes = {key.removeprefix("model."): shape for key, shape in shapes.items()}
        (tmp_path / "1_Pooling").mkdir()
        write_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode_lasttoken": True})
        write_json(tmp_path / "modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
        run.pop("quantization", None)  # FastDeploy does not find its layers under these names, to quantize them
    folder = written(tmp_path, shapes, config)
    assert loaded(folder, **run) == by_stock(folder, **run)


@pytest.mark.parametrize(
    ("model", "flags"),
    [(qwen2_5_vl, []), (qwen3_vl, []), pytest.param(paddleformers_llama, ["--model-impl=paddleformers"], marks=recent)],
)
def test_a_tied_model_takes_its_stored_head_and_else_the_embedding(tmp_path, vision_towers, model, flags):
    (shapes, config), run = model(), {"tp": 2, "rank": 1, "worker_args": flags}
    untied = by_stock(written(tmp_path / "untied", shapes, config), **run)
    config |= {"tie_word_embeddings": True}
    assert loaded(written(tmp_path / "stored", shapes, config), **run) == untied
    folder = written(tmp_path / "absent", without(shapes, "lm_head"), config)
    assert loaded(folder, **run) == by_stock(folder, **run) != untied


@recent
def test_a_tied_model_whose_embedding_is_padded_starts_although_stock_cannot(tmp_path, caplog, cache_status):
    shapes, config = decoder("qwen3", vocab_size=1000, tie_word_embeddings=True)
    model = cpu_host.load(
        written(tmp_path, without(shapes, "lm_head") | {"model.embed_tokens.weight": (1000, 384)}, config)
    )
    table = model.model.embed_tokens.embeddings.weight.numpy()
    assert (model.lm_head.linear.weight.numpy() == table[:1000].T).all() and route(caplog) == "direct"
