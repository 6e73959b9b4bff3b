"""Surviving a fork. The child has only the thread that forked, so a lock that another one held is never released."""

from __future__ import annotations

import logging  # noqa: F401  Its hook must come before ours, to take its lock after ours: an import may need that.
import os
import sys
import threading
import weakref
from abc import ABCMeta
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

_T = TypeVar("_T")

postponing_forks = threading.RLock()
"""Held around imports and compilations. Their locks are not ours to renew, so a fork waits for them to end."""

# By identity, since an owner may be a mapping, which has no hash.
_renewals: dict[int, tuple[weakref.ref[Any], Callable[[Any], object]]] = {}


def after_fork(owner: _T, renew: Callable[[_T], object]) -> None:
    """Call `renew(owner)` in each child that is forked while the owner lives."""
    key, forget = id(owner), _renewals.pop
    _renewals[key] = weakref.ref(owner, lambda _: forget(key, None)), renew


def _in_child() -> None:
    postponing_forks.release()
    for reference, renew in _renewals.copy().values():
        if (owner := reference()) is not None:
            renew(owner)
    if sys.version_info < (3, 12):
        _renew_cached_properties()


def _renew_cached_properties() -> None:
    """Before Python 3.12, each has one lock for all instances of its class."""
    modules = [module for name, module in list(sys.modules.items()) if module and name.startswith("fd_loader.")]
    for kind in {value for module in modules for value in vars(module).values() if type(value) in (type, ABCMeta)}:
        for member in vars(kind).values():
            if type(member) is cached_property:
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=postponing_forks.acquire, after_in_parent=postponing_forks.release, after_in_child=_in_child)
