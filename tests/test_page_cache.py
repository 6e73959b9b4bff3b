"""What a load from slow storage leaves in the page cache: all of its own bytes, and none of its neighbours'."""

import errno
import os

import numpy as np
import pytest
from checkpoints import assert_same, loaded, streamed, values, write

import fd_loader as fd
from fd_loader.host.libc import PAGE, Mapping
from fd_loader.pipeline.footprint import Footprint
from fd_loader.storage import huge_cache, reader
from fd_loader.storage.huge_cache import HUGE_PAGE, cache_huge_page
from fd_loader.storage.speedometer import Speedometer

pytestmark = pytest.mark.usefixtures("no_leaks")

TENSORS = {name: values(name, 1536, 2048, dtype=np.uint8) for name in "abcdef"}


def cached_pages(path):
    with path.open("rb") as stream:
        mapping = Mapping(stream.fileno(), size := path.stat().st_size)
    pages = {offset // PAGE for offset in range(0, size, PAGE) if mapping.holds(offset)}
    mapping.close()
    return pages


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """A checkpoint that has been opened and then evicted, and a list of the huge pages that are fetched from it."""
    checkpoint = fd.open_checkpoint(write(tmp_path, TENSORS))
    with (path := tmp_path / "model.safetensors").open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(path):
        pytest.skip("this file system keeps its files in memory")
    fetched = []
    monkeypatch.setattr(Speedometer, "fast", False)
    monkeypatch.setattr(reader, "cache_huge_page", lambda *given: (fetched.append(given[-1]), cache_huge_page(*given)))
    return checkpoint, path, fetched


def saved(tensors):
    fd.save(tensors, folder := tensors["b"].source.path.with_name("saved"), progress=False)
    return loaded(fd.open_checkpoint(folder))


@pytest.mark.parametrize("load", [loaded, lambda tensors: streamed(tensors)[0], saved])
def test_huge_pages_stay_within_the_wanted_bytes(cold, load):
    checkpoint, path, fetched = cold
    wanted = {name: checkpoint[name] for name in "bce"}
    assert_same(load(wanted), {name: TENSORS[name] for name in wanted})
    spans = [(view.offset, view.offset + view.nbytes - 1) for view in wanted.values()]
    assert cached_pages(path) == {page for first, last in spans for page in range(first // PAGE, last // PAGE + 1)}
    assert {2 * HUGE_PAGE, 3 * HUGE_PAGE} <= set(fetched)  # the first lies across b and c


def test_a_file_cut_short_under_a_huge_page_is_an_error(cold, monkeypatch):
    checkpoint, path, _ = cold
    monkeypatch.setattr(reader, "cache_huge_page", lambda *given: (os.truncate(path, PAGE), cache_huge_page(*given)))
    with pytest.raises(fd.LoaderError, match="cut short"):
        loaded(checkpoint)


def test_a_load_does_without_huge_pages_when_descriptors_are_short(cold, monkeypatch):
    def exhausted(device):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(huge_cache, "_read_ahead", exhausted)
    assert_same(loaded(cold[0]), TENSORS)


def test_a_footprint_is_the_union_of_its_tensors(tmp_path):
    rng = np.random.default_rng(0)
    stored = fd.open_checkpoint(write(tmp_path, {"w": values("w", 40, dtype=np.uint8)}))["w"]
    for _ in range(50):
        spans = np.sort(rng.integers(0, 41, (3, 2))).tolist()
        read = {byte for span in spans for byte in range(*span)}
        footprint = Footprint([stored.narrow(0, *span) for span in spans])
        for start in range(40):
            for stop in range(start + 1, 41):
                covered = footprint.covers(stored.source, stored.offset + start, stored.offset + stop)
                assert covered == read.issuperset(range(start, stop))


def test_a_footprint_has_short_gaps_and_not_long_ones(tmp_path):
    stored = fd.open_checkpoint(write(tmp_path, {"w": values("w", 2, 1 << 19, dtype=np.uint8)}))["w"]
    gap = stored.source, stored.offset + (1 << 19) - 1, stored.offset + (1 << 19)
    assert Footprint([stored.narrow(1, 0, 3 << 17)]).covers(*gap)
    assert not Footprint([stored.narrow(1, 0, 1 << 17)]).covers(*gap)
