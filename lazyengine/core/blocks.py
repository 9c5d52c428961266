"""Block names, and the device pages of one cache group."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field


def block_hash(parent: bytes, tokens: list[int] | tuple[int, ...]) -> bytes:
    """A link in a SHA-256 chain, whose root holds all but the tokens that decides a block's values."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


@dataclass(frozen=True)
class Block:
    """The keys and values of a run of tokens in one cache group. A sequence's last block may be short."""

    group: int
    name: bytes
    parent: bytes
    tokens: tuple[int, ...] = field(repr=False)
    priority: int


class PagePool:
    """Counts the users of each page. A named page that nobody uses stays findable until it is needed.

    ``grow(n)`` is asked for at least n more pages once all are in use, and returns the addresses of
    as many as it could get.
    """

    def __init__(self, grow: Callable[[int], list[int]]) -> None:
        self.capacity = 0
        self._grow = grow
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and unused, oldest first
        self._users: dict[int, int] = {}
        self._pages: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def make_room(self, count: int) -> bool:
        """Whether ``count`` pages can be taken now."""
        lacking = count - (self.capacity - self.used)
        if lacking > 0:
            added = self._grow(lacking)
            self._free += reversed(added)
            self.capacity += len(added)
        return count <= self.capacity - self.used

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._names.pop(page)]
        self._users[page] = 1
        return page

    def find(self, name: bytes) -> int | None:
        return self._pages.get(name)

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._names:
                self._idle[page] = None
            else:
                self._free.append(page)

    def name(self, page: int, name: bytes) -> None:
        """Make a full page findable, unless another one already holds that block."""
        if name not in self._pages:
            self._pages[name], self._names[page] = page, name

    def clear(self) -> None:
        """Forget every page. None may be in use."""
        assert not self._users
        self.capacity = 0
        for known in (self._free, self._idle, self._pages, self._names):
            known.clear()

    def check(self, users: dict[int, int]) -> None:
        """Assert the invariants, given who should be using what."""
        assert self._users == users
        assert len({*self._free, *self._idle, *self._users}) == self.capacity
        assert len(self._free) + len(self._idle) + len(self._users) == self.capacity
        assert {page: name for name, page in self._pages.items()} == self._names
        assert self._idle.keys() == self._names.keys() - self._users.keys()
