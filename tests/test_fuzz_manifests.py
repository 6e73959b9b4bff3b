"""Whatever is done to a manifest or its stamps, a load gives the right weights and the commands report on the entry.

`FUZZ_ROUNDS` and `FUZZ_SEED` dig deeper.
"""

import contextlib
import json
import os
import random
import resource
import shutil
import signal

import pytest
from checkpoints import assert_same, loaded, read_back
from test_fuzz import NUMBERS, ROUNDS, mutated, places, scrambled
from test_stored import cached, copy_of_model, parameters

from fd_loader.checkpoint.hashing import hash_value
from fd_loader.cli import main

CASES = ROUNDS // 25
SECTIONS = ["options", "placement", "source", "tensors"]


class Trial:
    """The stored entry, put back for each case with one file replaced."""

    def __init__(self, root, capsys):
        self.root, self.capsys = root, capsys
        self.model = copy_of_model(root / "model")
        self.cache = self.model / ".cache" / "fd_loader"
        self.entry = cached(self.model).entry.path
        self.files = {path.name: path.read_bytes() for path in self.entry.iterdir()}
        (self.cache / "notes.txt").write_text("not ours")
        os.mkfifo(root / "pipe")  # whoever opens it hangs
        self.paths = ["../notes.txt", "../../../config.json", "../../../../pipe", str(root / "pipe"), "..", "a\0b"]

    def run(self, rng, name, data):
        self.entry.mkdir(exist_ok=True)
        for each, content in (self.files | {name: data}).items():
            (self.entry / each).write_bytes(content)
        before, expected = self.outside(), parameters(read_back(self.model))
        with bounded(data):
            action = rng.choice(["list", "verify", "prune", None])
            if action:
                status = main(["cache", action, str(self.model), *rng.choice([[], ["--json"]])])
                assert status in (0, action == "verify") and "error:" not in self.capsys.readouterr().err
            tensors = cached(self.model)
            assert_same(loaded(tensors), expected)
        assert self.outside() == before, data
        for path in self.cache.glob("entry-*"):
            if path.is_dir():
                shutil.rmtree(path)
        return tensors.hit

    def outside(self):
        stats = {path: path.stat() for path in self.root.rglob("*") if not path.is_dir()}
        ours = str(self.cache / "entry-")
        return {path: (s.st_ino, s.st_ctime_ns) for path, s in stats.items() if not str(path).startswith(ours)}


@contextlib.contextmanager
def bounded(data):
    """Fails a case that hangs, takes much memory or raises, and shows its input."""
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(60)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        yield
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 500_000  # in KiB, with room for Numba
    except BaseException:
        print(data)
        raise
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


@pytest.fixture
def trial(tmp_path, capsys, monkeypatch, no_leaks):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # most cases rebuild
    return Trial(tmp_path, capsys)


@pytest.fixture
def rng(request):
    return random.Random(f"{os.environ.get('FUZZ_SEED', 0)} {request.node.name}")


def any_value(rng, manifest, paths):
    section = rng.choice(SECTIONS)
    manifest[section] = mutated(rng, manifest[section])


def an_outer_value(rng, manifest, paths):
    outer = {key: manifest.pop(key) for key in list(manifest) if key not in SECTIONS or rng.random() < 0.02}
    manifest.update(mutated(rng, outer))


def block_sizes(rng, manifest, paths):
    """They still add up to the tensor's."""
    blocks = rng.choice(list(manifest["tensors"].values()))["blocks"]
    if rng.random() < 0.5 or len(blocks) == 1:
        blocks.insert(rng.randint(0, len(blocks)), [0, blocks[0][1]])
    giver, taker = rng.sample(blocks, 2)
    amount = rng.choice([giver[0], -giver[0], 16, 32, 64, *NUMBERS])
    giver[0], taker[0] = giver[0] - amount, taker[0] + amount


def a_path_for_a_name(rng, manifest, paths):
    names = rng.choice([manifest["source"]["files"], manifest["tensors"], None])
    parent, key = (names, rng.choice(list(names))) if names else rng.choice(list(places(manifest)))
    if names:
        parent[rng.choice(paths)] = parent.pop(key)
    else:
        parent[key] = rng.choice(paths)


@pytest.mark.parametrize("change", [any_value, an_outer_value, block_sizes, a_path_for_a_name])
def test_manifests_that_match_their_checksum(trial, rng, change):
    for _ in range(CASES * (4 if change is any_value else 1)):
        manifest = json.loads(trial.files["manifest.json"])
        del manifest["checksum"]
        change(rng, manifest, trial.paths)
        with contextlib.suppress(TypeError):  # it holds what has no checksum, such as half a surrogate pair
            manifest["checksum"] = hash_value(manifest)
        if rng.random() < 0.5:  # so that the recorded ranges are read
            os.utime(rng.choice(sorted(trial.model.glob("*.safetensors"))))
        trial.run(rng, "manifest.json", json.dumps(manifest).encode())


def test_a_manifests_bytes(trial, rng):
    original = trial.files["manifest.json"]
    for _ in range(CASES):
        if trial.run(rng, "manifest.json", data := scrambled(rng, original)):
            assert json.loads(data) == json.loads(original)


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("kind", ["stamps", "source-"])
def test_stamps_never_decide_between_hit_and_miss(trial, rng, edited, kind):
    ((name, original),) = (file for file in trial.files.items() if file[0].startswith(kind))
    if edited:
        path = trial.model / "model-00002-of-00002.safetensors"
        norm = read_back(trial.model)["model.norm.weight"]
        path.write_bytes(path.read_bytes().replace(norm.tobytes(), norm[::-1].tobytes()))
    for number in range(CASES):
        known = json.loads(original)
        stamps = mutated(rng, [*known, rng.choice(trial.paths)] if kind == "stamps" else known)
        data = json.dumps(stamps).encode() if number % 3 else scrambled(rng, original)
        assert trial.run(rng, name, data) != edited, data
