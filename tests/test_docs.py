"""The manual's commands, run on small models, and its links."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf_models
import pytest
from manual import ROOT, blocks, pages_with


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in headings, f"{page.name} links to {target}#{anchor}"
    assert [page.name for page in pages if f"docs/{page.name}" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("page", pages_with("sh"), ids=lambda page: page.stem)
def test_commands_run(recorded, tmp_path, page):
    model = shutil.copytree(recorded("qwen3_moe"), tmp_path / "model")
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
