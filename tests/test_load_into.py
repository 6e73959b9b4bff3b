"""`load_into` with NumPy arrays as its target."""

import numpy as np
import pytest
from checkpoints import BF16, arrays

import fd_loader as fd


def test_everything_that_does_not_fit_is_one_error_before_any_byte_moves():
    target = {name: np.zeros((2, 3), "f4") for name in ("fits", "absent", "turned", "half", "frozen")} | {"list": [0]}
    target["frozen"].flags.writeable = False
    tensors = arrays(dict.fromkeys(["fits", "extra", "frozen", "list"], (2, 3)) | {"turned": (3, 2)})
    with pytest.raises(fd.LoaderError) as refusal:
        fd.load_into(target, tensors | arrays({"half": (2, 3)}, BF16))
    for words in [
        "1 missing from the checkpoint: absent",
        "1 unexpected: extra",
        "4 mismatched",
        "turned (float32[3, 2] into float32[2, 3])",
        "half (bfloat16[2, 3] into float32[2, 3])",
        "frozen (the target is read-only)",
    ]:
        assert words in str(refusal.value)
    assert not target["fits"].any()


def test_a_tied_parameter_is_refused_two_different_values(monkeypatch):
    monkeypatch.setattr("fd_loader.pipeline.eager._COMPARED", 16)
    table, stored = np.zeros(5), {"model.embed_tokens.weight": np.ones(5), "lm_head.weight": np.ones(5)}
    stored["lm_head.weight"][-1] = 7
    with pytest.raises(fd.LoaderError, match="embed_tokens.weight and lm_head.weight differ"):
        fd.load_into(dict.fromkeys(stored, table), stored)
    assert not table.any()
    fd.load_into(dict.fromkeys(stored, table), stored | {"lm_head.weight": np.ones(5)})
    assert table.tolist() == [1] * 5


def test_a_path_in_place_of_a_plan():
    with pytest.raises(fd.LoaderError, match="such as `plan` gives, not a str"):
        fd.load("path/to/model")
