"""Junk of any size is refused within two seconds and 512 MiB."""

import itertools
import struct
import zipfile

import pytest
from checkpoints import arrays, run_python, write

MB = 1_000_000
MEASURE = """
import sys, time, fd_loader as fd
for path in sys.argv[1:]:
    began = time.process_time()  # which other work on the machine does not add to
    try:
        fd.open_checkpoint(path)
        sys.exit(f"{path} was opened")
    except fd.LoaderError as error:
        seconds = time.process_time() - began
        peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        assert seconds < 2 and peak < 512 and len(str(error)) < 1000, (path, seconds, peak)
"""


def refuse(paths):
    run_python("-c", MEASURE, *paths)


def files(folder, suffix, contents):
    for number, content in enumerate(contents):
        (path := folder / f"{number}{suffix}").write_bytes(content)
        yield path


def repeated(unit, size):
    return unit * (size // len(unit))


def texts():
    yield b"[" + repeated(b"[],", 60 * MB) + b"[]]"
    yield b"[" + repeated(b"{},", 3 * MB) + b"NaN]"
    yield b'["' + repeated(b"a", 60 * MB) + "😀".encode() + b'"]'
    yield repeated(b"[", 2 * MB)


def test_json(tmp_path):
    scattered = b'{"weight_map":{%s}}' % b",".join(b'"%d":"%d"' % (n, n) for n in range(200_000))
    paths = list(files(tmp_path, ".index.json", itertools.chain(texts(), [scattered])))
    folder = write(tmp_path / "model", arrays({"w": (2,)}))
    with (folder / "config.json").open("wb") as file:
        file.truncate(250 * MB)
    refuse([*paths, folder])


def test_safetensors_headers(tmp_path):
    shape = b'{"w":{"dtype":"U8","data_offsets":[0,0],"shape":[' + repeated(b"[],", 3 * MB) + b"0]}}"
    headers = itertools.chain(texts(), [shape])
    refuse(files(tmp_path, ".safetensors", (struct.pack("<Q", len(text)) + text for text in headers)))


def pickles():
    for opcode in (b"N", b"(", b"}", b"\x94", b"\x85"):
        yield b"\x80\4]" + repeated(opcode, 20 * MB)
    yield b"\x80\4]" + repeated(b"ccollections\nOrderedDict\n)Ra", 20 * MB)


def test_pdparams(tmp_path):
    refuse(files(tmp_path, ".pdparams", pickles()))


def test_pytorch_files(tmp_path):
    paths = list(files(tmp_path, ".bin", itertools.islice(pickles(), 4)))
    with zipfile.ZipFile(packed := tmp_path / "packed.bin", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", repeated(b"N", 40 * MB))
    count = 500_000
    members = (b"PK\1\2" + bytes(42)) * count
    end = struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, len(members), 4, 0)
    refuse([*paths, packed, *files(tmp_path, ".zip.bin", [b"PK\3\4" + members + end])])


def test_gguf_headers(tmp_path):
    def header(tensors, keys, rest):
        return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys) + rest

    def array(key, kind, count):
        return struct.pack("<Q8sIIQ", 8, b"%8d" % key, 9, kind, count)

    contents = [
        header(0, 2, array(0, 8, 7 * MB) + bytes(56 * MB)),
        header(0, 2, array(0, 9, 2 * MB) + bytes(24 * MB)),
        header(0, 20_001, b"".join(array(key, 6, 256) + bytes(1024) for key in range(20_000))),
        header(MB, 0, bytes(24 * MB)),
        header(1 << 16, 0, bytes(24 << 16)),
    ]
    refuse(files(tmp_path, ".gguf", contents))


@pytest.fixture(autouse=True)
def leaving_no_large_files(tmp_path):
    yield
    for path in tmp_path.glob("*.*"):
        path.unlink()
