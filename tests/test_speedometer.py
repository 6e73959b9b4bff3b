"""Which reads go past the page cache, on storage that is simulated with a clock."""

from types import SimpleNamespace

import pytest

from fd_loader.storage import speedometer

REQUEST = 4 << 20


@pytest.fixture
def direct_share(monkeypatch):
    """The share of a 100 GB load that is read direct, where request number n takes `seconds(n)`.

    Through the page cache it takes `buffered` seconds longer.
    """
    clock = SimpleNamespace(now=100.0, used=0.0)
    monkeypatch.setattr(
        speedometer, "time", SimpleNamespace(perf_counter=lambda: clock.now, process_time=lambda: clock.used)
    )
    monkeypatch.setattr(speedometer, "os", SimpleNamespace(sched_getaffinity=lambda _: range(4)))

    def load(seconds, busy_cores=0, buffered=0):
        storage, direct = speedometer.Speedometer(), 0
        for number in range(25_000):
            fast = storage.fast
            with storage.timing(REQUEST):
                clock.now += seconds(number) + (0 if fast else buffered)
                clock.used += seconds(number) * busy_cores
            direct += fast
        return direct / 25_000

    return load


def test_a_fast_disk_is_read_direct(direct_share):
    assert direct_share(lambda _: REQUEST / 5e9) == 1


def test_slow_storage_is_left_in_the_page_cache(direct_share):
    assert direct_share(lambda _: REQUEST / 1e9) < 0.01


@pytest.mark.parametrize(("burst", "most"), [(25, 0.01), (250, 0.1)])
def test_so_is_storage_that_allows_bursts(direct_share, burst, most):
    assert direct_share(lambda number: REQUEST / 10e9 if (number + 1) % burst else burst * 0.0036) < most


@pytest.mark.parametrize("buffered", [0, 0.004], ids=["disproved", "lapsed"])
def test_a_stall_is_forgiven(direct_share, buffered):
    share = direct_share(lambda number: 0.5 if number in (10, 9000) else REQUEST / 5e9, buffered=buffered)
    assert (0.98 if buffered else 0.99) < share < 1


def test_waiting_for_a_core_is_not_held_against_the_disk(direct_share):
    assert direct_share(lambda _: REQUEST / 1e9, busy_cores=3) == 1
