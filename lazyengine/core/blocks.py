"""Block hashes, and the device pages of one cache group."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field


def block_hash(parent: bytes, keys: list[int] | tuple[int, ...]) -> bytes:
    """A link in a SHA-256 chain over cache keys. The chain's root covers all else that decides the KV."""
    return hashlib.sha256(parent + array("i", keys).tobytes()).digest()


@dataclass(frozen=True)
class Block:
    """Identifies the KV of a run of tokens in one cache group. A sequence's last block may be short.

    ``parent`` is the hash of the block before it, and ``keys`` are its tokens' cache keys.
    """

    group: int
    hash: bytes
    parent: bytes
    keys: tuple[int, ...] = field(repr=False)
    priority: int


class PagePool:
    """Counts the users of each page. A published page that nobody uses stays findable until it is needed.

    ``grow(n)`` is asked for at least n more pages once all are in use, and returns the addresses of
    as many as it could get.
    """

    def __init__(self, grow: Callable[[int], list[int]]) -> None:
        self.capacity = 0
        self._grow = grow
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unused, oldest first
        self._users: dict[int, int] = {}
        self._pages: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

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
            del self._pages[self._hashes.pop(page)]
        self._users[page] = 1
        return page

    def find(self, digest: bytes) -> int | None:
        """The page that holds the block with this hash."""
        return self._pages.get(digest)

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._hashes:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Make a full page findable by its block's hash, unless another one already holds that block."""
        if digest not in self._pages:
            self._pages[digest] = page
            self._hashes[page] = digest

    def clear(self) -> None:
        """Forget every page. None may be in use."""
        assert not self._users
        self.capacity = 0
        for known in (self._free, self._idle, self._pages, self._hashes):
            known.clear()

    def check(self, users: dict[int, int]) -> None:
        """Assert the invariants, given who should be using what."""
        assert self._users == users
        assert len({*self._free, *self._idle, *self._users}) == self.capacity
        assert len(self._free) + len(self._idle) + len(self._users) == self.capacity
        assert {page: digest for digest, page in self._pages.items()} == self._hashes
        assert self._idle.keys() == self._hashes.keys() - self._users.keys()
