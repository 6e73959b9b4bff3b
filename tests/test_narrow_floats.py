"""safetensors' F4 and F6, whose values share bytes."""

import numpy as np
import pytest
import safetensors
import torch
from checkpoints import framed, loaded
from safetensors.torch import save_file

import fd_loader as fd

CODES = np.arange(48, dtype="u1").reshape(4, 12)


@pytest.mark.parametrize(("kind", "columns"), [("F4", 24), ("F6_E2M3", 16), ("F6_E3M2", 16)])
def test_they_load_packed_and_are_saved_as_they_were(tmp_path, kind, columns):
    path = tmp_path / "model.safetensors"
    if kind == "F4":
        save_file({"w": torch.from_numpy(CODES).view(torch.float4_e2m1fn_x2)}, path)
    else:  # no framework has these yet
        entry = {"dtype": kind, "shape": [4, columns], "data_offsets": [0, 48]}
        path.write_bytes(framed({"w": entry}, CODES.tobytes()))
    tensor = fd.open_checkpoint(path)["w"]
    assert tensor.shape == (4, columns // fd.block_type(tensor.dtype).values)
    half = tensor.narrow(1, 0, tensor.shape[1] // 2)
    assert loaded({"w": half})["w"].tobytes() == CODES[:, :6].tobytes()
    fd.save({"w": tensor}, tmp_path / "out")
    saved = (tmp_path / "out/model.safetensors").read_bytes()
    assert safetensors.deserialize(saved) == safetensors.deserialize(path.read_bytes())
    for wrong in (lambda: fd.dequantize(tensor), lambda: fd.save({"w": tensor.transpose()}, tmp_path / "turned")):
        with pytest.raises(fd.LoaderError, match=kind):
            wrong()


def test_rows_that_end_within_a_byte_are_unsupported_and_not_damaged(tmp_path):
    data = framed({"w": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}, b"abc")
    assert safetensors.deserialize(data)
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(fd.LoaderError, match=r"safetensors has a tensor that cannot be read, at w: F4 of shape \(2, 3"):
        fd.open_checkpoint(tmp_path)
