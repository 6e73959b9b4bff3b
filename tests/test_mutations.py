"""Remove, rename, duplicate or reshape any one tensor of a model: a plan is then right, or it is refused."""

import functools
import json
import re
import tempfile
from pathlib import Path

import numpy as np
from checkpoints import loaded, read_back, write
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers_models import MODELS

import fd_loader as fd

PLACEMENTS = [
    {},
    {"tp_size": 2, "tp_rank": 1},
    {"ep_size": 2},
    {"tp_size": 2, "ep_size": 4, "ep_rank": 3},
    {"ep_size": 2, "ep_rank": 1, "redundant_experts": 2},
    {"pp_size": 2},
    {"pp_size": 2, "pp_rank": 1, "tp_size": 2},
    {"role": "attention"},
    {"role": "ffn", "ep_size": 2},
]
LAYOUTS = [{}, {"orientation": "paddle", "unfuse": True}, {"layout": "fastdeploy"}]
NAMES = {
    "another part": lambda name: f"{name}s",
    "another module": lambda name: re.sub(r"(\.\w+)$", r"_old\1", name),
    "another root": lambda name: f"module.{name}",
    "no root": lambda name: name.removeprefix("model."),
    "no part": lambda name: name.removesuffix(".weight"),
    "a later layer": lambda name: re.sub(r"layers\.\d+", "layers.2", name),
    "the other layer": lambda name: re.sub(r"layers\.(\d)", lambda found: f"layers.{1 - int(found[1])}", name),
    "a later expert": lambda name: re.sub(r"experts\.\d+", "experts.4", name),
}
SHAPES = {
    "flat": np.ravel,
    "one more axis": lambda array: array[None],
    "halved": lambda array: array[: len(array) // 2],
    "a column short": lambda array: array[..., :-1],
    "doubled": lambda array: np.concatenate([array, array]),
    "axes reversed": lambda array: array.reshape(array.shape[::-1]),
    "last axes swapped": lambda array: array.reshape(*array.shape[:-2], *array.shape[:-3:-1]),
    "folded": lambda array: array.reshape(2, -1),
    "empty": lambda array: array[:0],
}


@functools.cache
def stored(folder):
    return dict(sorted(read_back(folder).items())), json.loads((folder / "config.json").read_text())


def facts(array, exact=False):
    """Writers differ in the axes of length one that they give a bias."""
    return array.shape if exact else array.squeeze().shape, array.dtype, array.tobytes()


def outcome(folder, placement, layout):
    try:
        tensors = loaded(fd.plan(folder, fd.Placement(**placement), **layout))
    except fd.LoaderError:
        return None
    return {name: facts(array, exact=bool(layout.get("layout"))) for name, array in tensors.items()}


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(MODELS)), st.sampled_from(PLACEMENTS), st.sampled_from(LAYOUTS), st.data())
def test_a_model_with_one_tensor_changed_is_planned_rightly_or_refused(families, family, placement, layout, data):
    tensors, config = stored(families / family)
    name = data.draw(st.sampled_from(list(tensors)))
    change = data.draw(st.sampled_from(["remove", "rename", "duplicate", "reshape"]))
    changed, new_name, array = dict(tensors), None, tensors[name]
    if change == "reshape":
        changed[name] = SHAPES[data.draw(st.sampled_from(list(SHAPES)))](array if array.size > 1 else array.repeat(2))
        # Writers store a head and a router either way round, whatever they do with the other matrices.
        assume(changed[name].shape != array.shape[::-1] or not re.search(r"lm_head|\.gate\.|router", name))
    elif change != "duplicate":
        del changed[name]
    if change in ("rename", "duplicate"):
        new_name = NAMES[data.draw(st.sampled_from(list(NAMES)))](name)
        changed.setdefault(new_name, array)

    with tempfile.TemporaryDirectory() as folder:
        found = outcome(write(Path(folder), changed, config), placement, layout)
    if found is None:
        return
    expected = outcome(families / family, placement, layout)
    assert change != "remove"
    if not layout.get("layout") and new_name in found and new_name not in tensors:
        # The checkpoint layout keeps the file's names. A stranger among them is whole, or shared out as its twin is.
        stranger = found.pop(new_name)
        if change == "rename":
            assert stranger == expected.pop(name)
        else:
            assert stranger in (facts(array), expected.get(name))
    assert found == expected
