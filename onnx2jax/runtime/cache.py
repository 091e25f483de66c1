"""The compile cache: bounded, thread-safe, and building each entry once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

Entry = TypeVar("Entry")


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


class CompileCache(Generic[Entry]):
    """Evicts the least recently used entry. A slow build delays only those who want its key."""

    def __init__(self, maxsize: int) -> None:
        self._maxsize = maxsize
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self._building: set[Hashable] = set()
        self._lock = threading.Lock()
        self._built = threading.Condition(self._lock)
        self._hits = self.misses = 0

    def find(self, key: Hashable) -> Entry | None:
        with self._lock:
            return self._hit(key)

    def peek(self, key: Hashable) -> Entry | None:
        """Like `find`, but it counts as no use."""
        return self._entries.get(key)

    def is_building(self, key: Hashable) -> bool:
        return key in self._building

    def get(
        self,
        key: Hashable,
        build: Callable[[], Entry],
        spare: Callable[[Entry], bool] = lambda entry: False,
    ) -> Entry:
        """A new entry evicts none that it should `spare`, even if it must then go itself."""
        with self._lock:
            while (entry := self._hit(key)) is None and key in self._building:
                self._built.wait()
            if entry is not None:
                return entry
            self._building.add(key)
        try:
            entry = build()
            with self._lock:
                self.misses += 1
                self._add(key, entry, spare)
            return entry
        finally:  # after a failure or an interrupt, a waiting thread builds it instead
            with self._lock:
                self._building.remove(key)
                self._built.notify_all()

    def put(self, key: Hashable, entry: Entry) -> None:
        with self._lock:
            self._add(key, entry, lambda entry: False)

    def info(self) -> CacheInfo:
        with self._lock:
            return CacheInfo(self._hits, self.misses, self._maxsize, len(self._entries))

    def _add(self, key: Hashable, entry: Entry, spare: Callable[[Entry], bool]) -> None:
        self._entries[key] = entry
        if len(self._entries) > self._maxsize:
            unspared = (old for old, x in self._entries.items() if not spare(x))
            del self._entries[next(unspared, key)]

    def _hit(self, key: Hashable) -> Entry | None:
        if (entry := self._entries.get(key)) is not None:
            self._hits += 1
            self._entries.move_to_end(key)
        return entry
