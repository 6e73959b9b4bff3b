"""Any expression over lazy tensors equals the same steps in eager NumPy."""

import math
from contextlib import contextmanager

import numpy as np
import pytest
from checkpoints import BF16, FP8, assert_same, loaded, read_back, streamed, values, write_file
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fd_loader as fd
from fd_loader.kernels import copying
from fd_loader.pipeline import executor as pipeline
from fd_loader.pipeline import pieces, shared_reads
from fd_loader.storage.files import File
from fd_loader.tensor.lazy import compute, concat, from_array, pad, stack

FLOATS = [BF16, np.dtype("f2"), np.dtype("f4"), np.dtype("f8")]
DTYPES = [*FLOATS, FP8, np.dtype("i1"), np.dtype("i4")]
SMALL = [(), (0, 3), (1, 1), (7,), (6, 9), (4, 1, 5), (3, 8, 6), (2, 3, 4, 5)]
LARGE = [(300, 257), (3, 190, 210)]  # several times what the Numba kernels take over from


def examples(count):
    quiet = list(HealthCheck)
    return settings(max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=quiet)


@pytest.fixture(scope="module")
def leaves(tmp_path_factory):
    """For each shape and type, an array and the same values in a file."""
    keys = {f"{shape} {dtype}": (shape, dtype) for shape in SMALL + LARGE for dtype in DTYPES}
    eager = {name: values(name, *shape, dtype=dtype) for name, (shape, dtype) in keys.items()}
    stored = fd.open_checkpoint(write_file(tmp_path_factory.mktemp("leaves") / "model.safetensors", eager))
    return {key: (stored[name], eager[name]) for name, key in keys.items()}


@contextmanager
def scaled_down(piece, gap):
    """Sizes at which small tensors are split, and their gaps skipped, as large ones' are."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (pieces, pipeline):
            patch.setattr(module, "PIECE", piece)
        patch.setattr(pieces, "PANEL", 4 * piece)
        patch.setattr(pieces, "_JOINED_BELOW", piece // 4)
        patch.setattr(File, "request_size", piece)
        patch.setattr(File, "gap_size", gap)
        yield


def flipped(lazy):
    """Two outputs of one computation: the tensor reversed along every axis, and the tensor itself."""

    def run(filler, reverse, same):
        filler.fill(lazy, same)
        reverse[...] = np.flip(same)

    return compute(run, [lazy], [(lazy.shape, lazy.dtype)] * 2)


def step(draw, lazy, eager):
    anywhere = ["permute", "stack", "astype", "compute", "memory"]
    kind = draw(
        st.sampled_from(["narrow", "narrow", "concat", "concat", "pad", "select"] * bool(eager.ndim) + anywhere)
    )
    if kind not in anywhere:
        axis = draw(st.integers(-eager.ndim, eager.ndim - 1))
        size = eager.shape[axis]

    def narrowed():
        start = draw(st.integers(0, size))
        stop = size - draw(st.integers(0, size - start))
        return lazy.narrow(axis, start, stop), eager.take(range(start, stop), axis)

    match kind:
        case "narrow":
            return narrowed()
        case "concat":
            lazies, eagers = zip(*(narrowed() for _ in range(draw(st.integers(2, 3)))), strict=True)
            return concat(lazies, axis), np.concatenate(eagers, axis)
        case "pad":
            more = draw(st.integers(0, 3))
            zeros = np.zeros([more if a == axis % eager.ndim else n for a, n in enumerate(eager.shape)], eager.dtype)
            return pad(lazy, axis, size + more), np.concatenate([eager, zeros], axis)
        case "select" if size:
            index = draw(st.integers(0, size - 1))
            return lazy.select(axis, index), np.asarray(eager.take(index, axis))
        case "permute":
            order = draw(st.permutations(range(eager.ndim)))
            return lazy.permute(*order), eager.transpose(order)
        case "stack":
            return stack([lazy, lazy]), np.stack([eager, eager])
        case "astype":
            dtype = draw(st.sampled_from(FLOATS))
            return lazy.astype(dtype), eager.astype(dtype)
        case "compute":
            return stack(flipped(lazy)), np.stack([np.flip(eager), eager])
        case "memory":
            return from_array(eager), eager
    return lazy, eager


@st.composite
def expressions(draw, leaves, shapes):
    lazy, eager = leaves[draw(st.sampled_from(shapes)), draw(st.sampled_from(DTYPES))]
    for _ in range(draw(st.integers(1, 6))):
        lazy, eager = step(draw, lazy, eager)
        if eager.size > 16 * math.prod(shapes[-1]):
            break
    return lazy, eager


def assert_equal(lazy, eager, slab):
    assert (lazy.shape, lazy.dtype, lazy.nbytes) == (eager.shape, eager.dtype, eager.nbytes)
    assert_same({"x": lazy.numpy()}, {"x": eager})
    assert b"".join(part.numpy().tobytes() for part in pieces.slabs(lazy, slab)) == eager.tobytes()
    window = np.zeros(eager.shape[::-1], eager.dtype).T
    fd.load_into({"x": window}, {"x": lazy}, progress=False)
    assert_same({"x": window}, {"x": eager})


@examples(400)
@given(data=st.data(), piece=st.sampled_from([64, 256, 1 << 20]), gap=st.sampled_from([8, 32, 1 << 16]))
def test_small_expressions(leaves, data, piece, gap):
    with scaled_down(piece, gap):
        assert_equal(*data.draw(expressions(leaves, SMALL)), slab=piece)


@examples(80)
@given(data=st.data(), piece=st.sampled_from([1 << 17, 1 << 22]), gap=st.sampled_from([1 << 10, 1 << 16]))
def test_expressions_large_enough_for_the_kernels(leaves, data, piece, gap):
    assert min(map(math.prod, LARGE)) > 2 * copying._KERNELS_FROM
    with scaled_down(piece, gap):
        assert_equal(*data.draw(expressions(leaves, LARGE)), slab=piece)


@examples(25)
@given(data=st.data())
def test_saved_expressions(leaves, tmp_path_factory, data):
    pairs = {name: data.draw(expressions(leaves, SMALL + LARGE)) for name in "abc"}
    folder = tmp_path_factory.mktemp("saved")
    fd.save({name: lazy for name, (lazy, _) in pairs.items()}, folder, progress=False)
    assert_same(read_back(folder), {name: eager for name, (_, eager) in pairs.items()})


def test_neighbours_that_overlap_in_their_source(leaves):
    lazy, eager = leaves[(6, 9), np.dtype("f4")]
    with scaled_down(piece=200, gap=1 << 16):
        joined = concat([lazy.narrow(0, 0, 5), lazy.narrow(0, 1, 6)], 1)
        assert_equal(joined, np.hstack([eager[:5], eager[1:]]), slab=200)


def test_slabs_of_single_elements(leaves):
    lazy, eager = leaves[(1, 1), np.dtype("f4")]
    assert_equal(concat([concat([lazy, lazy])] * 2, 1), np.tile(eager, (2, 2)), slab=8)


def test_a_computation_runs_once_for_all_its_outputs():
    runs = []

    def run(filler, codes, scales):
        runs.append(1)
        codes[...], scales[...] = 1, 2

    codes, scales = compute(run, [], [((4, 4), np.dtype("i1")), ((4,), np.dtype("f4"))])
    tensors = loaded({"left": codes.narrow(1, 0, 2), "right": codes.narrow(1, 2, 4), "scales": scales})
    assert_same(tensors, {"left": np.ones((4, 2), "i1"), "right": np.ones((4, 2), "i1"), "scales": np.full(4, 2, "f4")})
    assert runs == [1]


@pytest.mark.parametrize(("axis", "stop", "rows_read"), [(0, 1, 1), (1, 1 << 16, 1), (1, (1 << 18) - 1000, 4)])
def test_long_gaps_are_skipped_and_short_ones_read(tmp_path, axis, stop, rows_read):
    eager = values("wide", 4, 1 << 18)
    cut = fd.open_checkpoint(write_file(tmp_path / "model.safetensors", {"w": eager}))["w"].narrow(axis, 0, stop)
    tensors, count = streamed({"w": cut})
    assert_same(tensors, {"w": eager.take(range(stop), axis)})
    assert cut.nbytes <= count <= rows_read * eager[0].nbytes
    assert shared_reads.bytes_read([cut]) == count


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.narrow(2, 0, 1),
        lambda x: x.narrow(0, -1, 1),
        lambda x: x.narrow(0, 2, 1),
        lambda x: x.narrow(1, 0, 4),
        lambda x: x.permute(0, 0),
        lambda x: concat([x, x.transpose()]),
        lambda x: concat([x, x.astype(BF16)]),
        lambda x: pad(x, 0, 1),
        lambda x: loaded({"x": [1, 2]}),
        lambda x: loaded({"x": np.array([None])}),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(fd.LoaderError):
        misuse(from_array(values("x", 2, 3)))
