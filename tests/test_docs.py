"""The manual's examples, run on small models. Blocks marked `text` need a GPU, a server or several machines."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import gguf_models
import paddle
import pytest
from checkpoints import arrays, write_file
from recorded_runs import CASES

ROOT = Path(__file__).parents[1]
CASE = "qwen3_moe"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page, language)]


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
    code = "\n".join(blocks(page, "python"))
    for name in re.findall(r'"(.*\.gguf)"', code):
        original = gguf_models.original(CASE, tmp_path / "original")
        gguf_models.convert(*original, tmp_path / name, gguf.GGMLQuantizationType.Q4_0)
    write_file(tmp_path / "merged-adapter.safetensors", arrays({"model.norm.weight": (384,)}))
    given = {"model_path": model, "output_path": tmp_path / "saved", "MyModel": MyModel, "tokens": paddle.arange(3)}
    exec(compile(code, page.name, "exec"), given)


@pytest.mark.parametrize("page", pages_with("sh"), ids=lambda page: page.stem)
def test_commands_run(model, tmp_path, page):
    # Left out are those that install, that run the benchmarks for minutes, and that start a server.
    scripts = [script for script in blocks(page, "sh") if "$MODEL" in script or "$DEEPSEEK" in script]
    for script in set(blocks(page, "sh")) - set(scripts):
        assert re.search(r"(?m)^make |tools/benchmark.py|api_server|pip install", script), "this would never be run"
    paths = {name: tmp_path / name for name in ("OUTPUT", "DEEPSEEK", "ENGINE_CHECKPOINT")} | {"MODEL": model}
    variables = os.environ | paths | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for script in scripts:
        if "$DEEPSEEK" in script:
            gguf_models.original("deepseek_v2", paths["DEEPSEEK"], num_attention_heads=4, num_key_value_heads=4)
        subprocess.run(["bash", "-ec", script], cwd=ROOT, env=variables, check=True)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in headings, f"{page.name} links to {target}#{anchor}"
    assert [page.name for page in pages if f"docs/{page.name}" not in (ROOT / "README.md").read_text()] == []
