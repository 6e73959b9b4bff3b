import functools
import os
import threading
from pathlib import Path

import pytest
from checkpoints import run_python
from make_checkpoint import make_checkpoint
from recorded_runs import CASES

import fd_loader as fd


@pytest.fixture(autouse=True)
def outside_a_server(monkeypatch):
    for name in ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("FD_LOADER_CACHE_DIR", "FD_LOADER_IO", "FD_LOADER_ROUTE", "FD_ENABLE_MODEL_LOAD_CACHE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Gives the folder of the checkpoint that a recorded case was loaded from. Tests must not change it."""

    @functools.cache
    def folder(name):
        make_checkpoint(CASES[name], path := tmp_path_factory.mktemp(name))
        return path

    return folder


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A folder of tiny checkpoints saved by transformers, one for each entry of `transformers_models.MODELS`."""
    folder = tmp_path_factory.mktemp("families")
    run_python(Path(__file__).with_name("transformers_models.py"), folder)
    return folder


@pytest.fixture(scope="session")
def from_hub():
    """Opens a hub id. The test is skipped if the model is not cached and the hub is out of reach."""
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

    def unreachable(cause):
        # By name, since the hub's client is httpx in one environment and httpx2 in the other.
        transport = any(kind.__name__ == "TransportError" for kind in type(cause).__mro__)
        return transport or isinstance(cause, LocalEntryNotFoundError | OfflineModeIsEnabled)

    def opened(name):
        try:
            return fd.open_checkpoint(name)
        except fd.LoaderError as error:
            if unreachable(error.__cause__):
                pytest.skip(f"the hub cannot be reached for {name}: {error.__cause__}")
            raise

    return opened


@pytest.fixture
def no_leaks(tmp_path):
    """Fails a test that leaves a loader's thread running, or one of its files open or mapped."""

    def check():
        assert [thread for thread in threading.enumerate() if thread.name == "fd_loader"] == []
        links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        assert [link for link in links if link.startswith(str(tmp_path))] == []
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    yield check
    check()
