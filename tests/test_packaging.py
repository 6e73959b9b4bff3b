"""What `pip install` delivers."""

import ast
import re
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from checkpoints import run_python
from installed_wheel import build_wheel

ROOT = Path(__file__).parents[1]
SOURCES = [path for path in (ROOT / "fd_loader").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
MODULES = {"paddlepaddle": "paddle", "cuda-bindings": "cuda", "paddlepaddle-gpu": "paddle"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    with zipfile.ZipFile(build_wheel(tmp_path_factory.mktemp("wheel"))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_holds_the_whole_package_and_no_more(wheel):
    assert {name for name in wheel if ".dist-info/" not in name} == {str(path.relative_to(ROOT)) for path in SOURCES}


def test_the_requirements_are_what_the_source_imports_and_paddle_is_optional(wheel):
    (metadata,) = (message_from_bytes(data) for name, data in wheel.items() if name.endswith("/METADATA"))
    requirements = metadata.get_all("Requires-Dist")
    assert [line for line in requirements if "paddle" in line and "extra ==" not in line] == []
    required = {re.match(r"[\w-]+", line)[0] for line in requirements}
    imported = set()
    for node in (node for path in SOURCES if path.suffix == ".py" for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            imported |= {name.partition(".")[0] for name in names}
    # Numba brings the llvmlite that it was built for, setuptools is for Paddle, and PaddleFormers is for callers.
    imported -= {*sys.stdlib_module_names, "fd_loader", "llvmlite"}
    assert {MODULES.get(name, name.replace("-", "_")) for name in required} == imported | {
        "paddleformers",
        "setuptools",
    }


WITHOUT_PADDLE = """
import sys, numpy, fd_loader
sys.modules["paddle"], sys.version_info = None, (3, int(sys.argv[1]), 0)
try:
    fd_loader.load({"w": numpy.ones(1)})
except fd_loader.LoaderError as error:
    print(error)
"""


def test_the_extra_is_advised_only_where_it_can_be_installed():
    supported, unsupported = (run_python("-c", WITHOUT_PADDLE, minor) for minor in (13, 14))
    assert "fd_loader[cpu]" in supported
    assert "Paddle does not support Python 3.14" in unsupported and "install" not in unsupported
