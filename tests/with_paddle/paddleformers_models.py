"""Compares the `paddleformers` layout with `from_pretrained`, in the folder given, for the families given.

It runs as a script because importing PaddleFormers patches NumPy and Paddle.
"""

import importlib
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle

import fd_loader as fd

STORED = Path(__file__).parents[1] / "transformers_files"
CLASSES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "ernie4_5": "Ernie4_5ForCausalLM",
    "ernie4_5_moe": "Ernie4_5_MoeForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLMDeprecated",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLMDeprecated",
    "qwen2_moe": "Qwen2MoeForCausalLMDeprecated",
    "qwen3": "Qwen3ForCausalLMDeprecated",
    "qwen3_moe": "Qwen3MoeForCausalLMDeprecated",
}
SETTINGS = {
    "deepseek_v3": {"topk_method": "noaux_tc", "num_nextn_predict_layers": 0, "seq_length": 6},
    "ernie4_5_moe": {"moe_group": "dummy", "num_nextn_predict_layers": 0},
    "glm4_moe": {"num_nextn_predict_layers": 0},
    "qwen3_moe": {"num_experts": 4},
}
"""What PaddleFormers does not make out of transformers' configs, or needs to run as one process."""
FORMS = {
    "exported": {},
    "pickled": {"save_to_hf": False, "save_checkpoint_format": ""},
    "turned in part": {"safe_serialization": True, "save_checkpoint_format": "unified_checkpoint"},
}


def do_without_paddlefleet():
    """Most families' modules import this GPU library, which the classes above never call."""
    provider = type("GPTModelProvider", (), {"transform_rules": {}})
    sys.modules["paddleformers.transformers.gpt_provider"] = SimpleNamespace(GPTModelProvider=provider)
    sys.modules["paddlefleet_ops"] = SimpleNamespace(is_deep_ep_available=lambda: False)


def state(model):
    return {name: (t.dtype, t.astype("float32").numpy().tolist()) for name, t in model.state_dict().items()}


def logits(model):
    with paddle.no_grad():
        return model.eval()(input_ids=paddle.to_tensor([[3, 9, 4, 15, 7, 11]]), return_dict=True).logits.numpy()


def check(family, work):
    cls = getattr(importlib.import_module(f"paddleformers.transformers.{family}.modeling"), CLASSES[family])

    def config(folder, **changes):
        made = cls.config_class.from_pretrained(str(folder))
        made.update({"fuse_rms_norm": False, **SETTINGS.get(family, {}), **changes})  # that norm has no CPU kernel
        return made

    def assert_loads_as(theirs, folder, dtype=None, **changes):
        with paddle.LazyGuard():
            ours = cls.from_config(config(folder, **changes), dtype=dtype)
        fd.load_into(ours, fd.plan(folder, layout="paddleformers", dtype=dtype), progress=False)
        actual, expected = state(ours), state(theirs)
        assert actual.keys() == expected.keys()
        wrong = [name for name in expected if actual[name] != expected[name]]
        assert not wrong, (folder, wrong)
        return ours

    source = shutil.copytree(STORED / family, work / "transformers")  # from_pretrained writes into the folder
    theirs = cls.from_pretrained(str(source), config=config(source), dtype="float32")
    ours = assert_loads_as(theirs, source, "float32")
    if family != "ernie4_5_moe":  # its routing has no CPU kernel
        expected = logits(theirs)
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(logits(ours), expected)

    theirs = cls.from_pretrained(str(source), config=config(source))
    assert theirs.lm_head.weight.dtype == paddle.bfloat16
    assert_loads_as(theirs, source)
    changes = {}
    if family == "ernie4_5_moe":  # with the draft block that transformers leaves out
        changes = {"num_nextn_predict_layers": 1}
        theirs = cls.from_config(config(source, **changes))
        for parameter in theirs.parameters():
            parameter.set_value(paddle.randn(parameter.shape).astype(parameter.dtype))
    for form, options in FORMS.items():
        theirs.save_pretrained(str(work / form), **options)
        assert_loads_as(theirs, work / form, **changes)


if __name__ == "__main__":
    importlib.import_module("paddleformers")
    do_without_paddlefleet()
    paddle.seed(0)
    for name in sys.argv[2:]:
        check(name, Path(sys.argv[1], name))
