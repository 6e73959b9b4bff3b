"""Install the built wheel as a user would, far from the checkout, and build and load a small cache with it.

python tests/installed_wheel.py 3.10 3.15
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from make_checkpoint import make_checkpoint
from recorded_runs import CASES, flags, run_of

ROOT = Path(__file__).parents[1]
LOAD = """
import hashlib, json, sys
import fd_loader as fd

assert fd.__file__.startswith(sys.prefix), fd.__file__
rank = fd.Placement.of_rank(**json.loads(sys.argv[1]))
tensors = fd.cached("model", rank, quantization="wint8", arch=80)
arrays = fd.load(tensors, framework="numpy", progress=False)
assert tensors.hit
print(json.dumps({name: hashlib.sha256(array.tobytes()).hexdigest()[:16] for name, array in arrays.items()}))
"""


def output(*words, cwd):
    return subprocess.run(list(map(str, words)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_wheel(folder):
    """From a copy, since a build leaves files behind that would reach the next one."""
    shutil.copytree(ROOT / "fd_loader", folder / "fd_loader", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, folder)
    output(sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('.')", cwd=folder)
    return next(folder.glob("*.whl"))


def check(version, wheel, folder):
    python = output(ROOT / "tools" / "find_python.sh", version, cwd=ROOT).strip()
    if not python:
        sys.exit(f"Python {version} was not found on PATH, under pyenv or under uv")
    make_checkpoint(CASES["qwen3_moe"], folder / "model")
    output(python, "-m", "venv", "venv", cwd=folder)
    output("venv/bin/pip", "install", "--quiet", "--no-compile", wheel, cwd=folder)

    run = run_of("qwen3_moe", quantization="wint8", ep=True, sequence_parallel=False)
    rank = {"rank": run["rank"], "tensor_parallel_size": run["tp"], "data_parallel_size": run["dp"]}
    output("venv/bin/fd-loader", "cache", "build", "model", *flags(run), cwd=folder)
    found = output("venv/bin/python", "-c", LOAD, json.dumps(rank | {"enable_expert_parallel": True}), cwd=folder)
    assert json.loads(found) == {name: digest for name, (_, _, digest) in run["parameters"].items()}
    print(f"Python {version}: the installed wheel builds a cache, and loads FastDeploy's recorded parameters from it")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build_wheel(Path(scratch, "source"))
        for version in sys.argv[1:]:
            check(version, wheel, Path(scratch, version))
