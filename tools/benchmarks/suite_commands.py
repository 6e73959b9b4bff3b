"""Each command as a process of its own, start-up included, against a script on safetensors where one does the job."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, race, warm

PROMPT = 0.5  # seconds within which a command that reads no weights should answer
_SCRIPT = """
import ml_dtypes, os, pathlib, sys, safetensors.numpy as st
files = pathlib.Path(sys.argv[1]).glob("*.safetensors")
"""
_LOAD = """
for path in files:
    with st.safe_open(path, "numpy") as opened:
        for name in opened.offset_keys():
            opened.get_tensor(name)
"""
_SHARD = """
import numpy as np
for path in files:
    tensors = st.load_file(path)
    for rank in range(4):
        own = {}
        for name, array in tensors.items():
            axis = int("o_proj" in name or "down_proj" in name)
            whole = array.ndim < 2 or ".gate." in name
            own[name] = array if whole else np.ascontiguousarray(np.split(array, 4, axis)[rank])
        os.makedirs(folder := f"{sys.argv[2]}/rank{rank}", exist_ok=True)
        st.save_file(own, f"{folder}/{path.name}")
        with open(f"{folder}/{path.name}") as written:
            os.fsync(written)
"""


def results(workspace: Workspace) -> Iterator[Result]:
    # With bytecode, as after `pip install`, whatever this environment's habit. The discarded run writes it.
    os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(workspace.folder / "bytecode"))
    output, command = workspace.folder / "output", partial(_python, "-m", "fd_loader")
    yield _prompt(race(workspace, "`--help`", 0, {OURS: partial(command, "--help")}))
    for label, folder in {
        **models.small_and_large(workspace),
        "89,000 tensors": models.many_tensors(workspace),
    }.items():
        yield _prompt(
            race(workspace, f"`inspect` for TP 4, {label}", 0, {OURS: partial(command, "inspect", folder, "-tp", "4")})
        )

    for label, folder in models.small_and_large(workspace).items():
        before = partial(warm, models.shard_files(folder))

        def reset(before: partial[None] = before) -> None:
            shutil.rmtree(output, ignore_errors=True)
            before()

        for job, arguments, script in (
            ("`load`", ["load", folder, "--framework", "numpy"], _LOAD),
            ("`shard` for TP 4", ["shard", folder, output, "-tp", "4"], _SHARD),
        ):
            contenders = {
                OURS: partial(command, *arguments),
                "safetensors": partial(_python, "-c", _SCRIPT + script, folder, output),
            }
            yield race(workspace, f"{job}, {label}", 0, contenders, {"safetensors": 1}, reset)

        cache = [folder, "--cache-dir", output]
        recipe = ["--quantization", "wint4", "--arch", "80", "-dp", "8", "--enable-expert-parallel"]
        contenders = {
            OURS: partial(command, "cache", "build", *cache, *recipe),
            "`tools/build_cache.py`": partial(_python, Path(__file__).parents[1] / "build_cache.py", *cache, *recipe),
        }
        yield race(workspace, f"`cache build` of wint4 for EP 8, {label}", 0, contenders, before=reset)
        for job, arguments in {
            "`load` of those eight entries": ["load", *cache, *recipe, "--framework", "numpy"],
            "`cache verify`": ["cache", "verify", *cache],
            "`cache list`": ["cache", "list", *cache],
            "`cache prune`": ["cache", "prune", *cache],
        }.items():
            yield race(workspace, f"{job}, {label}", 0, {OURS: partial(command, *arguments)})
        shutil.rmtree(output)


def _python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def _prompt(result: Result) -> Result:
    result.note = f"target {PROMPT} s{', MISSED' * (result.seconds[OURS] > PROMPT)}"
    return result
