"""Which experts are in memory: least recently used ones leave, within a budget of bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fd_loader.errors import LoaderError
from fd_loader.host.forks import after_fork
from fd_loader.planning.by_expert import Key

ExpertWeights = dict[str, Any]


@dataclass
class ExpertStats:
    hits: int = 0
    """Uses of an expert that was in memory, or on its way there."""
    misses: int = 0
    """Uses that had to fetch their expert."""
    prefetches: int = 0
    """Experts fetched in the background."""
    evictions: int = 0
    fetched_bytes: int = 0
    resident_bytes: int = 0
    """Of the experts in memory or on their way there."""
    peak_bytes: int = 0


@dataclass(slots=True)
class _Entry:
    weights: ExpertWeights | None = None
    """None while it is being fetched."""
    users: int = 0


class ExpertCache:
    """Safe for any number of threads. Room is made before a fetch starts, so the budget holds at all times."""

    def __init__(self, sizes: Mapping[Key, int], budget: int, fetch: Callable[[Key], ExpertWeights]) -> None:
        self._sizes = sizes
        self._budget = budget
        self._fetch = fetch
        self._stats = ExpertStats()
        self._changed = threading.Condition()
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # least recently used first
        self._queued: dict[Key, None] = {}  # still to be prefetched, in order
        self._protected: set[Key] = set()  # the latest prefetch's experts, until they are used
        self._prefetching = False
        self._fetching = 0
        self._closed = False
        after_fork(self, ExpertCache._after_fork)

    def stats(self) -> ExpertStats:
        with self._changed:
            return replace(self._stats)

    def resident(self) -> list[Key]:
        with self._changed:
            return [key for key, entry in self._entries.items() if entry.weights is not None]

    def acquire(self, key: Key) -> ExpertWeights:
        """The expert's weights, which stay until as many calls of `release`."""
        with self._changed:
            entry = self._claim(key)
            entry.users += 1
            self._entries.move_to_end(key)
            self._queued.pop(key, None)
            self._protected.discard(key)
            if entry.weights is not None:
                self._stats.hits += 1
                return entry.weights
            self._stats.misses += 1
        return self._fill(key, entry)

    def release(self, key: Key) -> None:
        with self._changed:
            if entry := self._entries.get(key):  # closing drops even those in use
                entry.users = max(0, entry.users - 1)  # a fork forgets the uses under way
                self._start_prefetching()

    def prefetch(self, keys: Sequence[Key]) -> None:
        with self._changed:
            self._check_open()
            self._protected = set(keys)
            for key in keys:
                if key in self._entries:
                    self._entries.move_to_end(key)
                else:
                    self._queued[key] = None
            self._start_prefetching()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._prefetching)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queued.clear()
            self._changed.wait_for(lambda: not self._prefetching and not self._fetching)
            self._entries.clear()
            self._stats.resident_bytes = 0

    def _after_fork(self) -> None:
        """Keep the experts that had arrived. The threads that were fetching or using others are gone."""
        self._changed = threading.Condition()
        self._entries = OrderedDict(
            (key, _Entry(e.weights)) for key, e in self._entries.items() if e.weights is not None
        )
        self._stats.resident_bytes = sum(self._sizes[key] for key in self._entries)
        self._queued.clear()
        self._prefetching, self._fetching = False, 0

    def _check_open(self) -> None:
        if self._closed:
            raise LoaderError("this ExpertStore is closed")

    def _claim(self, key: Key) -> _Entry:
        """The expert's filled entry, or a new one for the caller to fill."""
        while True:
            self._check_open()
            if entry := self._entries.get(key):
                if entry.weights is not None:
                    return entry
            elif (victims := self._victims(key, urgent=True)) is not None:
                return self._admit(key, victims)
            elif not self._fetching:
                raise LoaderError(
                    f"expert {key[1]} of layer {key[0]} needs {self._sizes[key]} bytes, and the experts in use leave "
                    f"too little of the budget of {self._budget}; raise it, or use fewer experts at once"
                )
            self._changed.wait()

    def _victims(self, key: Key, urgent: bool) -> list[Key] | None:
        """The experts to evict for this one, or None if there cannot be room. Only `urgent` evicts protected ones."""
        lacking = self._stats.resident_bytes + self._sizes[key] - self._budget
        victims: list[Key] = []
        for protected in (False, True) if urgent else (False,):
            for other, entry in self._entries.items():
                if lacking <= 0:
                    break
                if entry.weights is not None and not entry.users and (other in self._protected) == protected:
                    victims.append(other)
                    lacking -= self._sizes[other]
        return victims if lacking <= 0 else None

    def _admit(self, key: Key, victims: Sequence[Key]) -> _Entry:
        for victim in victims:
            self._drop(victim)
        self._stats.evictions += len(victims)
        self._stats.resident_bytes += self._sizes[key]
        self._stats.peak_bytes = max(self._stats.peak_bytes, self._stats.resident_bytes)
        self._queued.pop(key, None)
        self._fetching += 1
        return self._entries.setdefault(key, _Entry())

    def _drop(self, key: Key) -> None:
        self._entries.pop(key).weights = None
        self._stats.resident_bytes -= self._sizes[key]

    def _fill(self, key: Key, entry: _Entry) -> ExpertWeights:
        weights = None
        try:
            weights = self._fetch(key)
            return weights
        finally:
            with self._changed:
                entry.weights = weights
                if weights is None:
                    self._drop(key)
                else:
                    self._stats.fetched_bytes += self._sizes[key]
                    self._stats.prefetches += not entry.users
                self._fetching -= 1
                self._changed.notify_all()

    def _next_queued(self) -> tuple[Key, list[Key]] | None:
        key = next(iter(self._queued), None)
        return None if key is None or (victims := self._victims(key, urgent=False)) is None else (key, victims)

    def _start_prefetching(self) -> None:
        """The thread lives only while it has work and room, so a store that is dropped leaves none behind."""
        if not self._prefetching and self._next_queued():
            threading.Thread(target=self._prefetch_queued, name="fd_loader prefetch").start()
            self._prefetching = True

    def _prefetch_queued(self) -> None:
        while True:
            with self._changed:
                if not (found := self._next_queued()):
                    self._prefetching = False
                    self._changed.notify_all()
                    return
                entry = self._admit(*found)
            with suppress(Exception):  # whoever uses the expert fetches it again, and is told
                self._fill(found[0], entry)
