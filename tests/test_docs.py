"""The manual's examples, run on a small MoE. Blocks marked `text` need a server or several machines."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNABLE = ["api", "cache", "commands", "formats", "multi-node"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", RUNNABLE)
def test_examples_run(recorded, tmp_path, name):
    page, model = ROOT / "docs" / f"{name}.md", shutil.copytree(recorded("qwen3_moe"), tmp_path / "model")
    assert blocks(page, "(?:python|sh)")
    exec("\n".join(blocks(page, "python")), {"model_path": model, "output_path": tmp_path / "saved"})
    variables = {"MODEL": str(model), "OUTPUT": str(tmp_path / "output")}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for script in blocks(page, "sh"):
        subprocess.run(["bash", "-ec", script], cwd=ROOT, env=os.environ | variables, check=True)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in headings, f"{page.name} links to {target}#{anchor}"
    assert [page.name for page in pages if f"docs/{page.name}" not in (ROOT / "README.md").read_text()] == []
