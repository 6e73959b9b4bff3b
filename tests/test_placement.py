import numpy as np
import pytest

import fd_loader as fd


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 0}, "tp_size"),
        ({"tp_size": 2, "tp_rank": 2}, "tp_rank .* 0 to 1, not 2"),
        ({"ep_rank": -1}, "ep_rank"),
        ({"pp_size": 2.0}, "pp_size"),
        ({"tp_size": "2"}, "tp_size"),
        ({"tp_size": True}, "tp_size"),
        ({"tp_size": np.array([1, 2])}, "tp_size"),
        ({"redundant_experts": -1}, "redundant_experts"),
        ({"role": "moe"}, "all, attention, ffn"),
        ({"draft": "false"}, "draft"),
        ({"moe_tp_size": 2}, "experts follow TP"),
        *(({"expert_map": table}, "expert_map") for table in ([], "01", [0.5], [[0], 1], {0: 1}, 3, [True, False])),
    ],
)
def test_bad_placements_are_refused(options, message):
    with pytest.raises(fd.LoaderError, match=message):
        fd.Placement(**options)


def test_placements_are_values():
    table = [[0, 1], [1, 0]]
    placement = fd.Placement(ep_size=2, expert_map=table)
    table[0][0] = 1
    assert {placement} == {fd.Placement(ep_size=np.int64(2), expert_map=np.array([[0.0, 1], [1, 0]]))}


@pytest.fixture
def rank_5_of_8(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "5")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "8")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"enable_expert_parallel": True}, {"ep_size": 8, "ep_rank": 5}),
        ({"tensor_parallel_size": 4}, {"tp_size": 4, "tp_rank": 1}),
        ({"data_parallel_size": 1, "draft": True}, {"tp_size": 8, "tp_rank": 5, "draft": True}),
        (
            {"data_parallel_size": 4, "enable_expert_parallel": True},
            {"tp_size": 2, "tp_rank": 1, "ep_size": 8, "ep_rank": 5},
        ),
    ],
)
def test_from_env(rank_5_of_8, options, expected):
    assert fd.Placement.from_env(**options) == fd.Placement(**expected)


@pytest.mark.parametrize("key", ["tensor_parallel_size", "data_parallel_size"])
@pytest.mark.parametrize("size", [3, 16, 0, -2, "2"])
def test_from_env_refuses_sizes_that_do_not_fit(rank_5_of_8, key, size):
    with pytest.raises(fd.LoaderError, match=f"launcher started 8|{key}"):
        fd.Placement.from_env(**{key: size})


def test_without_a_launcher_there_is_one_rank():
    assert fd.Placement.from_env() == fd.Placement()


@pytest.mark.parametrize(("rank", "world"), [("x", "8"), ("1", ""), ("8", "8"), ("0", "0")])
def test_bad_launcher_variables_are_refused(monkeypatch, rank, world):
    monkeypatch.setenv("PADDLE_TRAINER_ID", rank)
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", world)
    with pytest.raises(fd.LoaderError):
        fd.Placement.from_env()
