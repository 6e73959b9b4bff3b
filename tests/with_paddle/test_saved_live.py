"""When a server saves its parameters, and for how long they stay a hit."""

import errno
import fcntl
import json
import os
import sys

import paddle
import pytest
import small_host
from test_cache import rewrite_manifest
from test_plugin import LAYERS, NAME, digests, host  # noqa: F401

from fd_loader.cli import main


@pytest.fixture
def start(host, monkeypatch):  # noqa: F811
    """Gives the cache's status for a start by FastDeploy's layers, which must give what one without a cache does."""
    monkeypatch.setenv("FD_LOADER_ROUTE", "layers")
    right = {quantization: digests(host.load(quantization=quantization)) for quantization in ("wint8", None)}
    host.cache()

    def load(quantization="wint8"):
        assert digests(host.load(quantization=quantization)) == right[quantization]
        return host.cache_status()

    return load


def build(recorded):
    assert main(["cache", "build", str(recorded(NAME)), "--quantization", "wint8", "--arch", "80"]) == 0


def with_fastdeploy(monkeypatch, **members):
    install = small_host.install

    def installed(*arguments):
        modules = install(*arguments)
        vars(sys.modules["fastdeploy"]).update(members)
        return modules

    monkeypatch.setattr(small_host, "install", installed)


def test_an_unquantized_server_writes_nothing_but_uses_what_was_built(start, recorded, tmp_path):
    assert start(None).endswith("not saved (the weights are not quantized)") and not (tmp_path / "cache").exists()
    assert main(["cache", "build", str(recorded(NAME)), "--quantization", "none"]) == 0
    assert start(None) == "hit"


@pytest.mark.parametrize("made_by", ["server", "build"])
@pytest.mark.parametrize("change", ["Paddle", "FastDeploy's version", "FastDeploy's code"])
def test_another_engine_keeps_an_entry_of_the_same_bytes(start, monkeypatch, tmp_path, recorded, change, made_by):
    start() if made_by == "server" else build(recorded)
    assert start() == "hit"
    (manifest,) = tmp_path.glob("cache/*/manifest.json")
    if change == "Paddle":
        monkeypatch.setattr(paddle, "__version__", "99.0")
    elif change == "FastDeploy's version":
        with_fastdeploy(monkeypatch, __version__="99.0")
    else:
        (tmp_path / "model_executor").mkdir()
        (tmp_path / "model_executor" / "linear.py").write_text("INTERLEAVE = 8")
        with_fastdeploy(monkeypatch, __path__=[str(tmp_path)])
    cache_status = start()
    assert "may pack weights differently" in cache_status and "), kept" in cache_status and start() == "hit"
    assert list(tmp_path.glob("cache/*/manifest.json")) == [manifest]
    assert main(["cache", "verify", str(recorded(NAME))]) == 0


@pytest.mark.parametrize("made_by", ["server", "build"])
@pytest.mark.parametrize("packer", ["FastDeploy", "Paddle"])
def test_another_packing_in_the_same_shape_is_a_miss(host, monkeypatch, recorded, packer, made_by):  # noqa: F811
    def mirrored(quantize):
        def run(*arguments):
            codes, scales = quantize(*arguments)
            return codes[:, ::-1], scales

        return run

    with monkeypatch.context() as patch:
        patch.setattr(small_host.reference, "wint8", repacked := mirrored(small_host.reference.wint8))
        right = digests(host.load(quantization="wint8"))
    host.cache()
    if made_by == "build":
        build(recorded)
    if made_by == "server" or packer == "FastDeploy":
        assert digests(host.load(quantization="wint8")) != right
    monkeypatch.setattr(small_host.reference, "wint8", repacked)
    if packer == "Paddle":
        monkeypatch.setattr(paddle.nn.quant, "weight_quantize", mirrored(paddle.nn.quant.weight_quantize))
    else:
        with_fastdeploy(monkeypatch, __version__="99.0")
    for ending in ("), saved", "hit"):
        assert digests(host.load(quantization="wint8")) == right and host.cache_status().endswith(ending)


@pytest.mark.parametrize("arch", [80, 90])
def test_an_entry_that_names_no_maker_is_a_hit_by_its_bytes(host, tmp_path, arch):  # noqa: F811
    """As release 0.1.0 saved it. Only a server can make Machete's prepacked codes, which arch 90 has."""
    host.cache()
    right = digests(host.load(quantization="wint8", arch=arch, extra=LAYERS))
    (manifest,) = tmp_path.glob("cache/*/manifest.json")
    rewrite_manifest(manifest.parent, lambda keys: [keys.pop("code"), keys.pop("engine")])
    for ending in ("hit" if arch == 80 else "the same bytes)", "hit"):
        assert digests(host.load(quantization="wint8", arch=arch)) == right and host.cache_status().endswith(ending)
    assert "code" not in json.loads(manifest.read_text())


@pytest.mark.parametrize(("code", "ending"), [(errno.ENOSYS, "), saved"), (errno.EAGAIN, "with these options)")])
def test_the_cache_status_is_true_without_the_lock(start, monkeypatch, tmp_path, code, ending):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert start().endswith(ending) and any(tmp_path.glob("cache/*/manifest.json")) == (code == errno.ENOSYS)
