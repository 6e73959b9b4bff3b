"""Hub ids, over a cache in the client's own layout and a stand-in for the hub. Nothing here uses the network."""

import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from packed import write

import fd_loader as fd

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Unreachable until it is given `files`."""
    repository, from_cache = tmp_path / "models--org--model", huggingface_hub.snapshot_download
    hub = SimpleNamespace(files=None, calls=[], fetched=None)

    def cache(revision):
        for name in ("refs", "snapshots"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(COMMITS[revision])
        return write(repository / "snapshots" / COMMITS[revision], {revision: np.ones(2)})

    def list_files(source, *, revision, token):
        hub.calls.append((source, revision, token))
        if hub.files is None:
            raise ConnectionError("no route")
        return hub.files

    def download(source, *, revision, allow_patterns, token=None, local_files_only=False):
        if local_files_only:
            return from_cache(source, revision=revision, allow_patterns=allow_patterns, local_files_only=True)
        hub.calls.append((source, revision, token))
        hub.fetched = allow_patterns
        return cache(revision or "main")

    hub.cache = cache
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


@pytest.mark.parametrize(("revision", "found"), [(None, "main"), ("v2", "v2"), (COMMITS["v2"], "v2")])
def test_a_cached_model_opens_offline_and_quietly(hub, capfd, caplog, revision, found):
    for name in COMMITS:
        hub.cache(name)
    assert list(fd.open_checkpoint("org/model", revision=revision)) == [found]
    assert (hub.calls, caplog.text, *capfd.readouterr()) == ([], "", "", "")


def test_an_unfinished_download_is_resumed_with_the_revision_and_token(hub):
    (hub.cache("v2") / "model.safetensors").unlink()
    hub.files = ["config.json", "model.safetensors"]
    assert list(fd.open_checkpoint("org/model", revision="v2", token="secret")) == ["v2"]
    assert hub.calls == [("org/model", "v2", "secret")] * 2


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (["model.safetensors"], ["pytorch_model.bin", "consolidated.safetensors", "original/model.safetensors"]),
        (["pytorch_model.bin.index.json", "pytorch_model-1.bin"], ["training_args.bin", "onnx/model.bin", "README.md"]),
        (["rank0/model_state.pdparams", "rank1/model_state.pdparams"], ["optimizer.pdparams"]),
    ],
)
def test_one_copy_of_the_weights_is_fetched(hub, wanted, others):
    hub.files = ["config.json", *wanted, *others]
    fd.open_checkpoint("org/model")
    assert hub.fetched == ["config.json", *wanted]


@pytest.mark.parametrize(("files", "message"), [(None, "no route"), (["README.md"], "holds no file ending in")])
def test_failures(hub, files, message):
    hub.files = files
    with pytest.raises(fd.LoaderError, match=f"org/model is neither a local path nor .*{message}"):
        fd.open_checkpoint("org/model")


def test_without_the_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(fd.LoaderError, match=r"fd_loader\[hub\]"):
        fd.open_checkpoint("org/model")


def test_a_timeout_that_means_for_ever_is_one_that_a_socket_can_wait_for(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    hub.files = ["model.safetensors"]
    fd.open_checkpoint("org/model")
    assert 86_400 < huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000
