"""The manual's Python examples, run on small models."""

import re
import shutil
from types import SimpleNamespace

import checkpoints
import gguf
import gguf_models
import paddle
import pytest
from checkpoints import arrays, run_python, write_file
from manual import blocks, pages_with
from recorded_runs import CASES
from saved_by_transformers import FOLDER

CASE = "qwen3_moe"


class MyModel(paddle.nn.Layer):
    """Stands in for the reader's model: it has the checkpoint's names, and runs one router and one expert."""

    def __init__(self):
        super().__init__()
        for name, (_, shape) in CASES[CASE]["tensors"].items():
            *path, leaf, _ = name.split(".")
            parent = self
            for step in path:
                if step not in dict(parent.named_children()):
                    parent.add_sublayer(step, Block())
                parent = getattr(parent, step)
            if len(shape) == 1:
                layer = paddle.nn.LayerNorm(shape, bias_attr=False)
            elif leaf == "embed_tokens":
                layer = paddle.nn.Embedding(*shape)
            else:
                layer = paddle.nn.Linear(*shape[::-1], bias_attr=False)
            parent.add_sublayer(leaf, layer)

    def forward(self, tokens):
        hidden, mlp = self.model.embed_tokens(tokens), self.model.layers[1].mlp
        return mlp.experts[int(mlp.gate(hidden)[0].argmax())](hidden)


class Block(paddle.nn.Layer):
    def __getitem__(self, key):
        return getattr(self, str(key))

    def forward(self, hidden):
        return self.down_proj(self.up_proj(hidden))


@pytest.fixture
def model(recorded, tmp_path):
    return shutil.copytree(recorded(CASE), tmp_path / "path/or/hub-id")


@pytest.mark.parametrize("page", pages_with("python"), ids=lambda page: page.stem)
def test_python_examples_run(model, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    apart = [block for block in blocks(page, "python") if "from paddleformers" in block]
    for block in apart:  # that import patches NumPy and Paddle
        run_python("-c", f"model_path = {str(FOLDER / 'ernie4_5')!r}\n{block}")
    code = "\n".join(block for block in blocks(page, "python") if block not in apart)
    for name in re.findall(r'"(.*\.gguf)"', code):
        config = checkpoints.QWEN_MOE | {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4}
        settings = SimpleNamespace(**CASES[CASE]["config"] | config)
        norms = {f"model.layers.{layer}.self_attn.{side}_norm.weight": (16,) for layer in range(2) for side in "qk"}
        tensors = checkpoints.model(config) | arrays(norms)
        gguf_models.convert(settings, tensors, tmp_path / name, gguf.GGMLQuantizationType.Q4_0)
    write_file(tmp_path / "merged-adapter.safetensors", arrays({"model.norm.weight": (384,)}))
    given = {"model_path": model, "output_path": tmp_path / "saved", "MyModel": MyModel, "tokens": paddle.arange(3)}
    exec(compile(code, page.name, "exec"), given)
