"""The tests that need FastDeploy itself. Put its source tree on PYTHONPATH to run them."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from checkpoints import run_python

pytestmark = pytest.mark.skipif(not find_spec("fastdeploy"), reason="FastDeploy is not importable")
TESTS = Path(__file__).parent


def test_scenarios():
    words = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", TESTS / "fastdeploy_scenarios.py"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:]


@pytest.mark.parametrize("first", ["fastdeploy.model_executor.models", "fastdeploy.model_executor.model_loader"])
def test_the_entry_point_takes_both_loaders_whichever_is_imported_first(monkeypatch, first):
    monkeypatch.setenv("FD_PLUGINS", "fd_loader")
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    script = (
        f"import fd_loader.server, cpu_host; cpu_host.install(); import {first}\n"
        "from fastdeploy.model_executor.model_loader import DefaultModelLoader as A, DefaultModelLoaderV1 as B\n"
        "print(A.load_weights.__module__, B.load_weights.__module__)"
    )
    assert run_python("-c", script).split()[-2:] == ["fd_loader.server.hooks"] * 2
