"""The GGUF container and its block types, against the `gguf` package."""

import struct
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_models import write

import fd_loader as fd
from fd_loader.formats import gguf_values
from fd_loader.formats.gguf import read_header
from fd_loader.tensor.block_types import BLOCK_TYPES

PACKED = [kind for kind, (values, _) in gguf.GGML_QUANT_SIZES.items() if values > 1]
DECODABLE = [kind for kind in PACKED if kind.name not in ("Q8_1", "Q8_K", "Q1_0")]

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # random bytes as scales


def blocks(kind, *shape):
    *rows, count = shape
    return np.random.default_rng(0).integers(0, 256, (*rows, count * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)


def one_tensor(folder, kind, *shape):
    data = blocks(kind, *shape)
    return data, fd.open_checkpoint(write(folder / "one.gguf", "other", {"w": (data, kind)}))["w"]


def test_block_types_are_the_packages():
    theirs = {(kind.name, kind.value, *gguf.GGML_QUANT_SIZES[kind]) for kind in PACKED}
    assert set(map(tuple, BLOCK_TYPES)) == theirs


@pytest.mark.parametrize("kind", DECODABLE, ids=lambda kind: kind.name)
def test_packed_and_dequantized_values_are_the_packages_however_they_are_cut(tmp_path, kind):
    data, packed = one_tensor(tmp_path, kind, 3, 6, 4)
    block, expected = fd.block_type(packed.dtype), gguf.dequantize(data, kind)
    assert (block.name, packed.shape) == (kind.name, (3, 6, 4))
    np.testing.assert_array_equal(packed.numpy().view(np.uint8), data)
    np.testing.assert_array_equal(fd.dequantize(packed).numpy(), expected)
    cut = packed.select(0, 1).narrow(0, 2, 5).narrow(1, 1, 3)
    np.testing.assert_array_equal(fd.dequantize(cut).numpy(), expected[1, 2:5, block.values : 3 * block.values])


@pytest.mark.parametrize("shape", [(3, 10, 4), (1, 50, 2), (5, 40), (70,)])
def test_large_tensors_are_dequantized_in_tiles(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(gguf_values, "_TILE", 512)
    data, packed = one_tensor(tmp_path, Type.Q4_0, *shape)
    values = fd.dequantize(packed, "bfloat16")  # random scales would overflow float16
    assert max(view.nbytes for view in values.views()) <= 2 * 512
    expected = gguf.dequantize(data, Type.Q4_0).astype(values.dtype)
    np.testing.assert_array_equal(values.numpy().astype(np.float32), expected.astype(np.float32))


def test_plain_types(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    tensors = {code: values.astype(code) for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    path = write(tmp_path / "m.gguf", "other", {**tensors, "bf16": (gguf.quantize(values, Type.BF16), Type.BF16)})
    loaded = fd.load(fd.dequantize(fd.open_checkpoint(path)), framework="numpy")
    assert {name: array.dtype.name for name, array in loaded.items()} == {
        "bf16": "bfloat16",
        **{code: np.dtype(code).name for code in tensors},
    }
    assert all((array == values).all() for array in loaded.values())


def test_what_cannot_be_dequantized_is_refused_before_reading(tmp_path, monkeypatch):
    _, packed = one_tensor(tmp_path, Type.Q8_K, 2, 2)
    with pytest.raises(fd.LoaderError, match="w: .* cannot dequantize Q8_K"):
        fd.dequantize({"w": packed})
    with pytest.raises(fd.LoaderError, match="dequantize it before transposing"):
        fd.dequantize(packed.transpose())
    with pytest.raises(fd.LoaderError, match="Q8_K cannot be cast"):
        packed.astype(np.dtype(np.float32))
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(fd.LoaderError, match=r"fd_loader\[gguf\]"):
        fd.dequantize(packed)
    assert fd.open_checkpoint(tmp_path)["w"].numpy().shape == (2, 2)


def test_metadata_after_a_large_tokenizer(tmp_path):
    def describe(writer):
        writer.add_token_list([f"tökén{number}" for number in range(20_000)])
        writer.add_token_scores([0.5] * 20_000)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_array("per_layer", [4, 2])
        writer.add_custom_alignment(256)
        writer.add_bool("flag", True)
        writer.add_float64("ratio", 0.1)
        writer.add_string("text", "größe")

    header = read_header(write(tmp_path / "m.gguf", "other", {"a": np.ones(3, "f4"), "b": np.ones(5, "f4")}, describe))
    kept = {key: header.metadata[key] for key in ("per_layer", "flag", "ratio", "text", "tokenizer.ggml.tokens")}
    assert list(kept.values()) == [[4, 2], True, 0.1, "größe", None]
    assert header.tensors["b"].numpy().tolist() == [1] * 5


@pytest.fixture
def parts(tmp_path):
    tensors = {f"t{number}": np.full(8, number, np.float32) for number in range(5)}
    write(tmp_path / "m.gguf", "other", tensors, split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_split_files_open_from_any_part_or_their_folder(parts):
    for path in (parts[0], parts[2], parts[0].parent):
        loaded = fd.load(fd.open_checkpoint(path), framework="numpy")
        assert {name: array[0] for name, array in loaded.items()} == {f"t{number}": number for number in range(5)}


def test_bad_sets_of_parts(parts):
    folder = parts[0].parent
    (folder / "other.gguf").write_bytes(parts[1].read_bytes())
    with pytest.raises(fd.LoaderError, match="several GGUF models"):
        fd.open_checkpoint(folder)
    with pytest.raises(fd.LoaderError, match="split.no 1 and split.count 4"):
        fd.open_checkpoint(folder / "other.gguf")
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(fd.LoaderError, match="00003-of-00004.gguf has split.no 1"):
        fd.open_checkpoint(parts[0])
    parts[2].unlink()
    with pytest.raises(fd.LoaderError, match="lacks m-00003-of-00004.gguf"):
        fd.open_checkpoint(parts[0])


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def entry(name="w", sizes=(32,), kind=2, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def handmade(*entries, keys=(), version=3, data=256):
    return b"".join([struct.pack("<4sIQQ", b"GGUF", version, len(entries), len(keys)), *keys, *entries, bytes(data)])


DAMAGED = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "not a GGUF file": b"ggjt" + bytes(40),
    "version 1": handmade(version=1),
    "big-endian": handmade(version=3 << 24),
    "w has the unknown block type 99": handmade(entry(kind=99)),
    "not whole Q4_0 blocks": handmade(entry(sizes=(48,))),
    "5 axes": handmade(entry(sizes=(32, 1, 1, 1, 1))),
    "not a shape": handmade(entry(sizes=(1 << 60, 1 << 60))),
    "tensor w twice": handmade(entry(), entry(offset=32)),
    "overlaps": handmade(entry(sizes=(64,)), entry("v", offset=32)),
    "misaligned": handmade(entry(offset=4)),
    "is truncated: it has": handmade(entry(), data=8),
    "header runs past": handmade(keys=[text("k") + struct.pack("<IIQ", 9, 8, 1 << 60)]),
    "unknown type 77": handmade(keys=[text("k") + struct.pack("<I", 77)]),
    "nest more than": handmade(keys=[text("k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 50]),
    "not a power of two": handmade(keys=[text("general.alignment") + struct.pack("<II", 4, 0)]),
    "tensors, and the limit": struct.pack("<4sIQQ", b"GGUF", 3, 1 << 40, 0),
}


@pytest.mark.parametrize("complaint", DAMAGED)
def test_damaged_files_are_named_with_their_fault(tmp_path, complaint):
    (tmp_path / "m.gguf").write_bytes(DAMAGED[complaint])
    with pytest.raises(fd.LoaderError, match=f"m.gguf.*{complaint}"):
        fd.open_checkpoint(tmp_path / "m.gguf")
