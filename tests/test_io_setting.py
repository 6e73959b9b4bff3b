"""The `io` setting, through each way of giving it, and the report of the route taken."""

import fcntl
import json
import os

import pytest
from checkpoints import QWEN_MOE, assert_same, model, write

import fd_loader as fd
from fd_loader.cli import main

CONFIG = QWEN_MOE | {"hidden_size": 256, "vocab_size": 1000}
TENSORS = model(CONFIG)
CALLS = {
    "stream": lambda folder, **io: dict(fd.stream(fd.plan(folder), framework="numpy", progress=False, **io)),
    "load": lambda folder, **io: fd.load(fd.plan(folder), framework="numpy", progress=False, **io),
    "load_into": lambda folder, **io: fd.load_into({n: 0 * a for n, a in TENSORS.items()}, fd.plan(folder), **io),
    "save": lambda folder, **io: fd.save(fd.plan(folder), folder / "saved", **io),
    "cached": lambda folder, **io: fd.cached(folder, quantization=None, **io),
    "ExpertStore": lambda folder, **io: fd.ExpertStore(folder, 1 << 20, framework="numpy", **io).get(0, 1),
}


@pytest.fixture
def folder(tmp_path):
    try:
        os.close(os.open(write(tmp_path, TENSORS, CONFIG) / "model.safetensors", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the file system of the temporary folder has no direct I/O")
    return tmp_path


@pytest.fixture
def routes(monkeypatch):
    """The ways in which the kernel is asked for weights."""
    seen, preadv = set(), os.preadv

    def watched(descriptor, *request):
        seen.add("direct" if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT else "buffered")
        return preadv(descriptor, *request)

    monkeypatch.setattr(os, "preadv", watched)
    return seen


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("keyword", "variable"), [("direct", "buffered"), ("buffered", "direct"), (None, "direct")])
def test_the_keyword_outranks_the_variable(folder, routes, monkeypatch, call, keyword, variable):
    monkeypatch.setenv("FD_LOADER_IO", variable)
    result = CALLS[call](folder, io=keyword)
    assert routes == {keyword or variable}
    if call in ("stream", "load"):
        assert_same(result, TENSORS)


@pytest.mark.parametrize("call", CALLS)
def test_another_value_is_refused(folder, monkeypatch, call):
    with pytest.raises(fd.LoaderError, match="io must be .* not 'mmap'"):
        CALLS[call](folder, io="mmap")
    monkeypatch.setenv("FD_LOADER_IO", "mmap")
    with pytest.raises(fd.LoaderError, match="FD_LOADER_IO must be"):
        CALLS[call](folder)


@pytest.mark.parametrize(("choice", "route"), [("direct", "direct"), ("buffered", "buffered"), ("auto", "buffered")])
def test_the_command_reports_the_route(folder, routes, capsys, choice, route):
    assert main(["load", str(folder), "--io", choice, "--framework", "numpy", "--json"]) == 0
    assert [rank["io"] for rank in json.loads(capsys.readouterr().out)["ranks"]] == [f"{route} 100%"]
    assert routes == {route}
