"""The manual's pages, and the examples in them. Blocks marked `text` need a GPU, a server or several machines."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page, language)]
