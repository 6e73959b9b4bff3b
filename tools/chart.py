"""Draw the README's chart from the benchmark's table: python tools/chart.py docs/benchmarks.md > docs/speed.svg"""

from __future__ import annotations

import math
import re
import sys
from pathlib import Path

STARTS = [("Qwen3-MoE", "PyTorch format, EP 8"), ("ERNIE-4.5-MoE", "Paddle format, TP 4")]
HEADLINES = [
    ("Whole model, warm", "safetensors threaded"),
    ("Whole model, cold", "safetensors threaded"),
    ("Whole model, cold", "fastsafetensors"),
    ("Whole model, cold", "Run:ai"),
    ("One rank of EP 8, cold", "safetensors"),
    ("One rank of EP 8, cold", "Run:ai"),
    ("One rank of TP 4 as a dict, Paddle format, warm", "PaddleFormers"),
    ("Build a wint8 cache, synced, PyTorch format", "Paddle"),
    ("Cache hit, verified, warm", "paddle.load + copy_"),
]
_LEFT, _WIDTH, _ROW = 440, 300, 26


def cold_start(table: str, family: str, column: str) -> float:
    heads, cells = (
        re.findall(rf"(?m)^\| {re.escape(first)} \|.*", table)[0].split("|") for first in ("Family", family)
    )
    return float(re.findall(r"[\d.]+", cells[heads.index(f" {column} ")])[1])


def main(path: str) -> None:
    table = Path(path).read_text()
    rows = (rf"\| {re.escape(job)} \|.*[|;] {re.escape(peer)} [\d.]+ \S+ \(\*\*([\d.]+)x" for job, peer in HEADLINES)
    ratios = [cold_start(table, *start) for start in STARTS] + [float(re.findall(row, table)[0]) for row in rows]
    labels = [(f"Start {family}, {column}, cold", "stock") for family, column in STARTS] + HEADLINES
    scale, height = _WIDTH / math.ceil(max(ratios)), _ROW * (len(ratios) + 2)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" style="font:13px sans-serif">')
    print('<rect width="100%" height="100%" fill="white"/>')
    print(f'<text x="{_LEFT}" y="18" font-weight="bold">Our speed over the peer\'s</text>')
    for number, ((job, peer), ratio) in enumerate(zip(labels, ratios, strict=True), 1):
        y = _ROW * number + 20
        print(f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{job} <tspan fill="#666">/ {peer}</tspan></text>')
        print(f'<rect x="{_LEFT}" y="{y - 14}" width="{ratio * scale:.0f}" height="18" fill="#2b6cb0"/>')
        print(f'<text x="{_LEFT + ratio * scale + 6:.0f}" y="{y}">{ratio:.1f}x</text>')
    print("</svg>")


if __name__ == "__main__":
    main(sys.argv[1])
