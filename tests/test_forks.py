"""A child that is forked at a bad moment goes on working, and the host's collector is left alone."""

import pytest
from checkpoints import QWEN_MOE, arrays, model, run_python, write

PRELUDE = """
import os, signal, sys, threading, time, traceback, numpy as np, fd_loader as fd

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

reached = threading.Event()
def dawdle():
    if not reached.is_set():
        reached.set()
        time.sleep(0.3)
"""
CAST = """
def cast():
    matrix = np.resize(np.arange(1 << 16, dtype="f4") / 64, (4096, 2304))
    assert np.array_equal(fd.Weights(dict(w=matrix), dtype="float16").tensor("w").numpy(), matrix.astype("f2"))

threading.Thread(target=cast).start()
assert reached.wait(60)
in_child(cast)
"""
IMPORTING = 'sys.addaudithook(lambda event, given: event == "import" and given[0] == "llvmlite" and dawdle())'
COMPILING = """
from fd_loader.kernels.simd.compiling import _OptionalCache
load = _OptionalCache.load_overload
_OptionalCache.load_overload = lambda *given: dawdle() or load(*given)
"""


@pytest.mark.parametrize("moment", [IMPORTING, COMPILING], ids=["importing", "compiling"])
def test_while_another_thread_starts_numba(moment):
    run_python("-c", PRELUDE + moment + CAST)


def test_while_a_store_fetches_an_expert(tmp_path):
    script = """
store = fd.ExpertStore(sys.argv[1], 1 << 20, framework="numpy")
expected = fd.open_checkpoint(sys.argv[1])["model.layers.0.mlp.experts.1.up_proj.weight"].numpy()
fadvise = os.posix_fadvise
os.posix_fadvise = lambda *given: dawdle() or fadvise(*given)  # under the reader's lock
store.prefetch(0, [1, 2])
assert reached.wait(60)

def use():
    assert np.array_equal(store.get(0, 1)["up_proj.weight"], expected)
    store.prefetch(0, [3])
    store.wait()
    assert store.stats.resident_bytes == sum(store.sizes[key] for key in store.resident)
    store.close()

in_child(use)
use()
"""
    run_python("-c", PRELUDE + script, write(tmp_path, model(QWEN_MOE), QWEN_MOE))


def test_while_another_thread_works_out_a_cached_property(tmp_path):
    script = """
class Slow(list):
    def __len__(self):
        dawdle()
        return 1

checkpoint = fd.open_checkpoint(sys.argv[1])
slow = fd.Checkpoint(checkpoint.folder, checkpoint.config, Slow(checkpoint.ranks))
threading.Thread(target=lambda: slow.tensors).start()
assert reached.wait(60)
in_child(lambda: fd.open_checkpoint(sys.argv[1])["w"].numpy())
"""
    run_python("-c", PRELUDE + script, write(tmp_path, arrays({"w": (9,)})))


def test_while_another_thread_repairs_the_cache(tmp_path):
    script = """
tensors = fd.cached(sys.argv[1], quantization=None, progress=False)
threading.Thread(target=tensors._cache._lock.acquire).start()
time.sleep(0.05)
in_child(lambda: tensors._cache._lock.acquire())
"""
    run_python("-c", PRELUDE + script, write(tmp_path, model(QWEN_MOE), QWEN_MOE))


def test_in_the_middle_of_a_stream(tmp_path):
    script = """
pairs = fd.stream(fd.open_checkpoint(sys.argv[1]), framework="numpy", memory_limit=1)
next(pairs)

def go_on():
    try:
        list(pairs)
    except fd.LoaderError as error:
        print(error, flush=True)

in_child(go_on)
in_child(pairs.close)
assert len(list(pairs)) == 3
"""
    assert "start another stream" in run_python(
        "-c", PRELUDE + script, write(tmp_path, arrays(dict.fromkeys("abcd", (9,))))
    )


def test_the_collector_is_never_set(tmp_path):
    script = """
import gc, sys
gc.disable = gc.enable = gc.freeze = gc.set_threshold = None
from fd_loader.cli import main
assert main(["convert", sys.argv[1], sys.argv[1] + "/out"]) == 0
"""
    run_python("-c", script, write(tmp_path, model(QWEN_MOE), QWEN_MOE))
