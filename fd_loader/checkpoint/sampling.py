"""Telling one model from another by a thousand or so short reads.

A fine-tune or a merged adapter changes a matrix all over, so a few windows into it show the change. The sample takes
them from every tensor outside the routed experts, from every tensor of at least one expert in each layer, from a few
hundred more experts' tensors, and from both ends of every file. It does not see a change that is confined to the bytes
between its windows.
"""

from __future__ import annotations

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from zlib import crc32

from xxhash import xxh3_64_intdigest

from fd_loader.errors import LoaderError, os_errors
from fd_loader.storage.files import File, for_each_file
from fd_loader.tensor.lazy import LazyTensor, View, stored_views

_WINDOW = 512  # bytes
_WHOLE = 8 << 10  # a tensor up to this size, such as a norm or a KV scale, is read whole
_READS = 1024  # a model of few tensors gets more windows in each, up to this many in all
_EXPERTS = 64  # and a model of few layers gets more experts in each
_GLANCES = 384  # further tensors of experts, since a fine-tune may train only a few experts in each layer
_VOCABULARY = re.compile(r"embed|lm_head|token_embd")
_EXPERT = re.compile(r"(.*?experts\.)[0-9]+\.")

_Span = tuple[int, int]
"""An offset and a length."""


def sample(tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    """A hash for each sampled tensor. Equal tensors give equal hashes however the model is divided into files."""
    chosen, glanced = _by_name(sorted(tensors))
    inner = max(1, _READS // max(1, len(chosen)) - 2)
    hashes = {}
    files: dict[Path, File] = {}
    windows: defaultdict[Path, list[tuple[str, list[_Span]]]] = defaultdict(list)
    for name in dict.fromkeys([*chosen, *_ends_of_files(tensors), *glanced]):
        tensor = tensors[name]
        views = list(stored_views([tensor], File))
        hashes[name] = xxh3_64_intdigest(tensor.dtype.type.__name__.encode() if views else tensor.numpy().tobytes())
        for file, view in views:
            files[file.path] = file
            windows[file.path].append((name, _windows(view, inner, name)[: 1 if name in glanced else None]))
    for found in for_each_file(lambda path: _read(files[path], windows[path]), files):
        for name, data in found:
            hashes[name] = xxh3_64_intdigest(data, seed=hashes[name])
    return hashes


def _by_name(names: list[str]) -> tuple[list[str], dict[str, None]]:
    """Of sorted names, all but those of most experts; and single matrices of more experts, for one window each.

    There may be a million, so they are passed over by bisection.
    """
    chosen: list[str] = []
    glanced: list[str] = []
    layers: list[range] = []
    at = 0
    while at < len(names):
        if "experts." in names[at] and (expert := _EXPERT.match(names[at])):
            layers.append(range(at, at := bisect_left(names, expert[1] + ":", at)))  # a colon sorts after the digits
        else:
            chosen.append(names[at])
            at += 1
    for layer in layers:
        places = _spread(len(layer), max(1, _EXPERTS // len(layers)), names[layer[0]])
        for prefix in dict.fromkeys(found[0] for n in places if (found := _EXPERT.match(names[layer[n]]))):
            chosen += names[bisect_left(names, prefix) : bisect_left(names, prefix[:-1] + "/")]  # a slash follows a dot
        glanced += [names[layer[n]] for n in _spread(len(layer), max(1, _GLANCES // len(layers)), names[layer[-1]])]
    return chosen, dict.fromkeys(sorted(set(glanced).difference(chosen)))


def _ends_of_files(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """The first and the last tensor of each file."""
    first: dict[object, str] = {}
    last: dict[object, str] = {}
    for name, tensor in tensors.items():
        file = tensor.source if type(tensor) is View else None
        if type(file) is not File:
            file = next((file for file, _ in stored_views([tensor], File)), None)
        if file not in last:
            first[file] = name
        last[file] = name
    return [*first.values(), *last.values()]


def _windows(view: View, inner: int, name: str) -> list[_Span]:
    """The two ends reach the first and the last part of a fused matrix."""
    start, size = view.offset, view.extent
    if size <= _WHOLE:
        return [(start, size)]
    last = size - _WINDOW
    offsets = [0, *_spread(last, min(inner, size // _WHOLE), name), last]
    if _VOCABULARY.search(name):  # new tokens lie near the end, before any padding
        offsets += [last - back for step in range(1, 60) if (back := int(last * 0.8**step)) > _WHOLE]
    return [(start + offset, _WINDOW) for offset in offsets]


def _spread(size: int, count: int, name: str) -> list[int]:
    """Evenly spaced places below `size`. They shift with the name, so each layer is sampled somewhere else."""
    shift = crc32(name.encode(errors="replace")) * size >> 32
    return [(step * size + shift) // count for step in range(count)]


def _read(file: File, windows: list[tuple[str, list[_Span]]]) -> list[tuple[str, bytes]]:
    with os_errors("read", file.path), open(file.path, "rb", buffering=0) as stream:
        descriptor = stream.fileno()
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        # Asked for ahead, the windows that are not cached all arrive within a few trips to storage.
        for _, spans in windows:
            for offset, size in spans:
                os.posix_fadvise(descriptor, offset, size or 1, os.POSIX_FADV_WILLNEED)  # no size means all the rest
        found = [(name, b"".join([os.pread(descriptor, size, at) for at, size in spans])) for name, spans in windows]
        now = os.fstat(descriptor)
    if (now.st_size, now.st_mtime_ns) != (file.size, file.stat.st_mtime_ns):  # its header may no longer hold
        raise LoaderError(f"{file.path} was changed or replaced after the checkpoint was opened; open it again")
    return found
