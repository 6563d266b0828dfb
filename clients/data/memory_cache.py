"""A cache for things of very different sizes."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Keeps the most recently used values whose sizes fit in a budget. Threads may share it."""

    def __init__(self, size_of: Callable[[T], int]) -> None:
        self._size_of, self._size = size_of, 0
        self._values: OrderedDict[object, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: object, make: Callable[[], T], room: int) -> T:
        """Return the value under `key`. Threads that make it at once all get the first one's."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        made = make()
        with self._lock:
            if (value := self._values.setdefault(key, made)) is made:
                self._size += self._size_of(made)
            while self._size > room and len(self._values) > 1:
                self._size -= self._size_of(self._values.popitem(last=False)[1])
            return value
