"""PyTorch pickles, and `fd-loader convert` from pickles to safetensors."""

import collections
import datetime
import json
import pickle
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from packed import arrays
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.storage.files import File
from fd_loader.tensor.lazy import stored_views

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def state():
    base = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    return {
        "base": base,
        "window": base[1:5, 2::2],
        "transposed": base.T,
        "expanded": base[0].expand(3, 8),
        "parameter": torch.nn.Parameter(base + 1),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        **{str(t): base.to(t) for t in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.bool)},
    }


def check(source, state):
    loaded = arrays(fd.open_checkpoint(source))
    assert loaded.keys() == state.keys()
    for name, tensor in state.items():
        assert f"torch.{loaded[name].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(loaded[name].astype(np.float32), tensor.detach().float().numpy(), strict=True)


def test_tensors_are_views_of_the_file(tmp_path, state):
    torch.save(state, tmp_path / "pytorch_model.bin")
    check(tmp_path, state)
    assert len(list(stored_views(fd.open_checkpoint(tmp_path).values(), File))) == len(state)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [False, True])
def test_each_container_with_what_a_state_dict_carries(tmp_path, state, zipped, protocol):
    state = torch.nn.BatchNorm1d(3).state_dict() | state | {"uint16": torch.tensor([1, 65535], dtype=torch.uint16)}
    state._metadata = {"": {"version": 2}}
    state["parameter"].note = state["window"].note = {"rate": 0.5, "on": torch.device("cpu")}
    torch.save(state, tmp_path / "model.bin", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    check(tmp_path, state)
    assert len(list(stored_views(fd.open_checkpoint(tmp_path).values(), File))) == len(state)


def test_a_file_that_python_2_wrote(tmp_path, state):
    class Pickler(pickle._Pickler):
        def save(self, value, save_persistent_id=True):
            if type(value) is str:
                self.write(pickle.SHORT_BINSTRING + bytes([len(value)]) + value.encode())
            elif type(value) is collections.OrderedDict:
                self.save_reduce(type(value), ([list(item) for item in value.items()],))
            else:
                super().save(value, save_persistent_id)

    module = type("pickle", (), {"Pickler": Pickler, "dump": pickle.dump})
    ordered = collections.OrderedDict(state)
    torch.save(ordered, tmp_path / "model.bin", pickle_module=module, _use_new_zipfile_serialization=False)
    assert b"U\4base" in (tmp_path / "model.bin").read_bytes()
    check(tmp_path, state)


@pytest.mark.parametrize("zipped", [False, True])
def test_the_negative_and_conjugate_bits(tmp_path, zipped):
    z = torch.randn(4, 6, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    state = {"z": z, "conj": z.conj(), "imag": z.clone().conj().imag, "both": z.conj()._neg_view().T}
    state = state | {"half": z.real.bfloat16()._neg_view()}
    torch.save(state, tmp_path / "model.bin", _use_new_zipfile_serialization=zipped)
    checkpoint = fd.open_checkpoint(tmp_path)
    for name, tensor in state.items():
        expected = tensor.resolve_conj().resolve_neg().to(torch.complex64).numpy()
        np.testing.assert_array_equal(checkpoint[name].narrow(0, 1, 3).numpy().astype("c8"), expected[1:3])


def test_a_big_endian_archive(tmp_path, monkeypatch):
    values = np.arange(6, dtype="f4")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        torch.save({"w": torch.from_numpy(values.byteswap())}, tmp_path / "model.bin")
    check(tmp_path, {"w": torch.from_numpy(values)})


def test_a_storage_that_the_format_before_zip_lacks_is_refused(tmp_path):
    table, path = torch.ones(4), tmp_path / "model.bin"
    torch.save({"a": table, "b": table[1:]}, path, _use_new_zipfile_serialization=False)
    key = str(table.untyped_storage()._cdata).encode()
    path.write_bytes(path.read_bytes().replace(key, b"0" * len(key), 1))
    with pytest.raises(fd.LoaderError, match="needs 2 storages and holds 1"):
        fd.open_checkpoint(path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_another_tool_packed_again(tmp_path, state, compression):
    torch.save(state, tmp_path / "original")
    with zipfile.ZipFile(tmp_path / "original") as old, zipfile.ZipFile(tmp_path / "m.bin", "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    check(tmp_path, state)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"when": datetime.date(2020, 1, 1)}, "refers to datetime.date.*nothing in it was run"),
        ({"sparse": torch.eye(2).to_sparse()}, "refers to torch._utils._rebuild_sparse_tensor"),
        (pickle.dumps({}), "torch.save did not write"),
        ({"nested": {"a": torch.ones(1)}, "b": torch.ones(1)}, "nested is not a dense tensor"),
        ([torch.ones(1)], "no dict of tensors"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"PK\3\4 and no more", "truncated or damaged"),
    ],
)
def test_refusals(tmp_path, content, message):
    path = tmp_path / "pytorch_model.bin"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(fd.LoaderError, match=f"pytorch_model.bin.*{message}"):
        fd.open_checkpoint(tmp_path)


def test_without_torch(tmp_path, monkeypatch):
    torch.save({"w": torch.arange(3)}, tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert fd.open_checkpoint(tmp_path)["w"].numpy().tolist() == [0, 1, 2]


def convert(capsys, source, output, *flags):
    assert main(["convert", str(source), str(output), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["dropped"]


@pytest.mark.parametrize("shards", [1, 2])
def test_transformers_loads_a_converted_tied_model(tmp_path, capsys, shards):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", **sizes, num_attention_heads=2, tie_word_embeddings=True)
    )
    model.config.save_pretrained(source := tmp_path / "in")
    state = dict(reversed(model.state_dict().items()))
    files = {name: f"pytorch_model-{shards if name == HEAD else 1}-of-{shards}.bin" for name in state}
    for file in set(files.values()):
        torch.save({name: tensor for name, tensor in state.items() if files[name] == file}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert convert(capsys, source, tmp_path / "out") == {HEAD: EMBEDDING}
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), state, atol=0, rtol=0
    )


def test_only_exact_duplicates_are_dropped(tmp_path, capsys, state):
    torch.save(state | {"again": state["base"], "equal": state["base"].clone()}, tmp_path / "model.bin")
    assert convert(capsys, tmp_path / "model.bin", tmp_path / "out") == {"again": "base"}
    check(tmp_path / "out", state | {"equal": state["base"]})


@pytest.mark.parametrize(("tied", "same"), [(False, True), (True, False)])
def test_a_head_stays_unless_config_and_values_both_tie_it(tmp_path, capsys, tied, same):
    table = torch.ones(4, 2)
    torch.save({EMBEDDING: table, HEAD: table if same else table * 2}, tmp_path / "model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    assert convert(capsys, tmp_path, tmp_path / "out") == {}


@pytest.mark.parametrize(
    ("name", "save"), [("model.bin", torch.save), ("model.safetensors", partial(save_file, metadata={"format": "pt"}))]
)
def test_a_cast_model_says_what_it_is_and_keeps_its_draft_block(tmp_path, capsys, name, save):
    state = {"w": torch.ones(2), "rotary_emb.inv_freq": torch.rand(2), "w.absmax": torch.rand(2)}
    for folder in (tmp_path / "in", tmp_path / "in/mtp"):
        folder.mkdir()
        save(state, folder / name)
        (folder / "config.json").write_text(json.dumps({"torch_dtype": "float32", "limit": float("inf")}))
    convert(capsys, tmp_path / "in", tmp_path / "out", "--dtype", "bfloat16")
    for folder in (tmp_path / "out", tmp_path / "out/mtp"):
        assert json.loads((folder / "config.json").read_text()) == {"torch_dtype": "bfloat16", "limit": float("inf")}
        assert safe_open(folder / "model.safetensors", "pt").metadata() == {"format": "pt"}
        torch.testing.assert_close(load_file(folder / "model.safetensors"), state | {"w": state["w"].bfloat16()})


def test_a_cast_is_refused_if_the_outputs_own_config_would_undo_it(tmp_path, capsys):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    (output := tmp_path / "out").mkdir()
    for folder in (tmp_path, output):
        (folder / "config.json").write_text('{"torch_dtype": "float32"}')
    assert main(["convert", str(tmp_path), str(output), "--dtype", "float16"]) == 1
    assert "names another type than float16" in capsys.readouterr().err
    convert(capsys, tmp_path, output, "--dtype", "float32")
    assert (output / "config.json").read_text() == '{"torch_dtype": "float32"}'


def test_a_file_that_names_no_framework_stays_so(tmp_path, capsys):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    convert(capsys, tmp_path, tmp_path / "out")
    assert safe_open(tmp_path / "out/model.safetensors", "pt").metadata() is None


def test_parallel_flags_need_the_trtllm_layout(tmp_path, capsys, state):
    torch.save(state, tmp_path / "model.bin")
    assert main(["convert", str(tmp_path), str(tmp_path / "out"), "-tp", "2"]) == 1
    assert "fd-loader shard" in capsys.readouterr().err
