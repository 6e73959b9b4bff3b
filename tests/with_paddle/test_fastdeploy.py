"""The tests that need FastDeploy itself. Put its source tree on PYTHONPATH to run them."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from checkpoints import run_python

pytestmark = pytest.mark.skipif(not find_spec("fastdeploy"), reason="FastDeploy is not importable")
TESTS = Path(__file__).parent


@pytest.mark.parametrize("file", ["fastdeploy_scenarios.py", "fastdeploy_classes.py"])
def test_scenarios(file):
    words = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", TESTS / file]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:]


@pytest.mark.parametrize(
    ("plugins", "first"), [("fd_loader", "models"), ("fd_loader", "model_loader"), (None, "models")]
)
def test_only_fd_plugins_gives_us_both_loaders_whichever_is_imported_first(monkeypatch, plugins, first):
    monkeypatch.delenv("FD_PLUGINS", raising=False)
    if plugins:
        monkeypatch.setenv("FD_PLUGINS", plugins)
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}{os.pathsep}{TESTS.parent}", prepend=os.pathsep)
    script = (
        f"import fd_loader.plugin, cpu_host; cpu_host.install(); import fastdeploy.model_executor.{first}\n"
        "from fastdeploy.model_executor.model_loader import DefaultModelLoader as A, DefaultModelLoaderV1 as B\n"
        "print(A.load_weights.__module__, B.load_weights.__module__)"
    )
    modules = run_python("-c", script).split()[-2:]
    assert [name.partition(".")[0] for name in modules] == [plugins or "fastdeploy"] * 2


THEIR_TESTS = """
import sys, cpu_host, pytest
cpu_host.install()
from fastdeploy import model_executor
from fd_loader import load_weight_utils
model_executor.load_weight_utils = sys.modules["fastdeploy.model_executor.load_weight_utils"] = load_weight_utils
pytest.main(["-q", "--tb=no", "-rf", "-p", "no:cacheprovider", sys.argv[1]])
"""
THEIR_FAILURES = {
    "test_load_weights_from_cache": "patches KVBatchLinear, an import of their module",
    "test_weight_cache_lifecycle": "asserts that an empty folder is a hit",
    "test_save_model_bf16_cache": "asserts that the cache is a pickle written by paddle.save",
    "test_save_model_cache_branches": "patches envs, an import, and asserts the pickle too",
    "test_composite_checkpoint_tp": "patches load_tp_checkpoint, an import",
    "test_composite_checkpoint_empty_state_dict": "patches load_tp_checkpoint",
    "test_composite_checkpoint_kv_quant": "patches load_tp_checkpoint, and asserts that KV scales may be missing",
    "test_load_reordered_experts": "patches safetensors.safe_open in place of writing the file",
}


def test_fastdeploys_own_tests_of_load_weight_utils(tmp_path, monkeypatch):
    source = Path(find_spec("fastdeploy").origin).parents[1] / "tests" / "model_executor" / "test_load_weight_utils.py"
    if not source.exists():
        pytest.skip("this FastDeploy comes without those tests")
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}{os.pathsep}{TESTS.parent}", prepend=os.pathsep)
    output = run_python("-c", THEIR_TESTS, shutil.copy(source, tmp_path))
    assert set(re.findall(r"^FAILED \S*::(\w+)", output, re.MULTILINE)) == THEIR_FAILURES.keys(), output
