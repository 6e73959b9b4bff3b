"""Fast and slow storage are told apart, against a simulated clock."""

from types import SimpleNamespace

import pytest

from fd_loader.storage import speedometer

MB = 10**6


@pytest.fixture
def read(monkeypatch):
    """Reads megabytes at a speed in GB/s, and gives the share of them that came while storage counted as fast."""
    machine = SimpleNamespace(now=100.0, cpu=0.0, bytes=1)
    clock = SimpleNamespace(perf_counter=lambda: machine.now, process_time=lambda: machine.cpu)
    monkeypatch.setattr(speedometer, "time", clock)
    monkeypatch.setattr(speedometer, "usable_cores", lambda: 2)
    monkeypatch.setattr(speedometer, "_read_by_machine", lambda: machine.bytes)
    meter = speedometer.Speedometer()

    def read(megabytes, speed, *, ranks=1, busy=0.0, local=True):
        fast, seconds = 0, ranks * MB / (speed * 1e9)
        for _ in range(megabytes):
            fast += meter.fast
            with meter.timing(MB):
                machine.now += seconds
                machine.cpu += 2 * busy * seconds
                machine.bytes += ranks * MB * local
        return fast / megabytes

    return read


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize(("speed", "fast"), [(14, True), (3, True), (1, False), (0.1, False)])
def test_eight_ranks_judge_a_disk_as_one_does(read, ranks, speed, fast):
    share = read(2000, speed, ranks=ranks)
    assert share == 1 if fast else share < 0.05


@pytest.mark.parametrize(("speed", "fast"), [(3, True), (1, False)])
def test_network_storage_is_judged_by_the_ranks_own_bytes(read, speed, fast):
    assert (read(2000, speed, local=False) > 0.5) == fast


def test_busy_cores_are_not_held_against_storage(read):
    assert read(2000, 0.5, busy=0.9) == 1


def test_a_stall_is_forgotten(read):
    read(1, 0.0002)
    assert read(100, 5) < 0.1 < 0.7 < read(5000, 5)


def test_the_bursts_of_a_throttled_disk_do_not_pass_for_speed(read):
    shares = [(read(100, 4), read(1, 0.0133))[0] for _ in range(20)]
    assert max(shares[3:]) == 0
