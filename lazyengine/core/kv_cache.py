"""Block tables: which page holds which tokens of which sequence, and what moves to and from the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lazyengine.core.blocks import Block, BlockLoad, BlockTable, CacheGroup, HostBlocks, block_hash
from lazyengine.core.prefix_hit import PrefixHit
from lazyengine.core.recurrent_state import STATE_PAGES, Snapshot, StatePages, next_turn_boundary
from lazyengine.core.sequence import Sequence

# A call's priority is its time in nanoseconds. This puts a block ahead of all others of its own sequence,
# and still behind those of a later call.
_NEXT_TURN_BONUS = 1 << 16


class BlockSave(NamedTuple):
    """A finished block for the host. Its page is held until ``KvCache.saved`` is called."""

    block: Block
    page: int


@dataclass
class _Entry:
    chain: list[bytes]  # the root, then the hash of each full block
    tables: list[BlockTable] = field(default_factory=list)  # for each group that is not recurrent
    state_pages: StatePages | None = None
    num_published: int = 0  # blocks that other sequences can find
    num_offered: int = 0  # blocks that were offered to the host
    num_with_pages: int = 0  # so many tokens are known to have them, which spares most steps the look


def pages_needed(length: int, window: int, max_step_tokens: int, block_size: int) -> int:
    """The most pages that ``length`` tokens hold at once in a group, in steps of that size."""
    whole = -(-length // block_size)
    return min(whole, -(-(window + max_step_tokens) // block_size) + 2) if window else whole


class KvCache:
    """Gives sequences their pages, and is the prefix cache. Without ``reuse``, no block is shared or saved.

    Once a sequence is longer than ``longrope_threshold``, unless that is 0, rope changes for all its tokens.
    Its KV is then computed again, under other hashes.
    """

    def __init__(
        self,
        groups: list[CacheGroup],
        block_size: int,
        host: HostBlocks | None,
        reuse: bool = True,
        longrope_threshold: int = 0,
    ) -> None:
        self.groups = groups
        self.block_size = block_size
        self._paged = [group for group in groups if not group.recurrent]
        self._longrope_threshold = longrope_threshold
        self._host = host if reuse else None
        self._reuse = reuse
        self._entries: dict[Sequence, _Entry] = {}
        self._saves: list[BlockSave] = []
        self._saving: Counter[tuple[int, int]] = Counter()
        self._refused: tuple[Sequence, list[int]] | None = None  # with the pages then in use

    @property
    def saving(self) -> bool:
        return bool(self._saving)

    def tables(self, sequence: Sequence) -> list[BlockTable]:
        return self._entries[sequence].tables

    def state_pages(self, sequence: Sequence) -> StatePages:
        state_pages = self._entries[sequence].state_pages
        assert state_pages is not None
        return state_pages

    @property
    def has_longrope(self) -> bool:
        return self._longrope_threshold > 0

    def is_stale(self, sequence: Sequence, length: int) -> bool:
        """Whether growing to ``length`` crosses longrope's threshold. The sequence must then start again."""
        return 0 < self._longrope_threshold < length and not sequence.rope_offset

    def reach(self, sequence: Sequence) -> int:
        """How many tokens of a sequence may be scheduled before it is stale. Its very last never is."""
        last = sequence.request.stops.max_length - 1
        return self._longrope_threshold if self.is_stale(sequence, last) else last

    def limit(self, sequence: Sequence, stop: int) -> int:
        """How far towards ``stop`` a sequence's next step may go."""
        state_pages = self._entries[sequence].state_pages
        return (
            stop if state_pages is None else state_pages.limit(sequence.num_scheduled, stop, sequence.length)
        )

    def open(self, sequence: Sequence, max_step_tokens: int) -> list[BlockLoad] | None:
        """Give a sequence the longest prefix that every group can serve, if there is room to go on.

        It returns the blocks to load from the host, or None without room. No token counts as committed before
        the first step has ended, since the loads may never arrive.
        """
        if self._still_refused(sequence):
            return None
        sequence.load_tokens()
        if is_long := 0 < self._longrope_threshold < len(sequence.tokens):
            sequence.rope_offset = self._longrope_threshold
        entry = _Entry([block_hash(sequence.request.salt, (1,) if is_long else ())])
        self._extend_chain(entry, sequence)
        reusable = sequence.num_reusable // self.block_size if self._reuse else 0
        hit = PrefixHit(self.groups, self.block_size, self._host, sequence, entry.chain[: 1 + reusable])
        if not all(
            group.pool.make_room(
                self._pages_to_go_on(group, sequence, hit.blocks, max_step_tokens) - len(pages)
            )
            for group, pages in zip(self.groups, hit.pages, strict=True)
        ):
            hit.release()
            self._refused = sequence, [group.pool.used for group in self.groups]
            return None
        entry.tables, loads = hit.take()
        sequence.num_scheduled = hit.length
        if self.groups[-1].recurrent:
            self._open_state_pages(sequence, entry, hit.branch)
        self._entries[sequence] = entry
        self._refused = None
        return loads

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Give a sequence pages for ``length`` tokens, which the step being planned will compute."""
        entry = self._entries[sequence]
        size = self.block_size
        if entry.state_pages is not None and not entry.state_pages.make_room():
            return False
        if length > entry.num_with_pages and not self._add_pages(entry, length):
            return False
        if entry.state_pages is not None:
            entry.state_pages.advance(length)
        # Each layer stores a whole step's KV before it attends, so this step may already share prompt blocks.
        # Generated tokens wait for their commit: until then a cache slot may hold a wrong draft.
        if (
            length // size > entry.num_published
            and self._reuse
            and sequence.num_scheduled < len(sequence.tokens)
        ):
            self._publish(entry, sequence, min(length, len(sequence.tokens)))
        return True

    def extend_for_drafts(self, stops: dict[Sequence, int], depth: int) -> bool:
        """Give all these sequences pages for a step that verifies drafts, or say that there is no room.

        Each ends at its stop at the latest, and a draft head then goes on for ``depth`` tokens.
        """
        for sequence, stop in stops.items():
            if not self._add_pages(
                self._entries[sequence], min(stop + depth, sequence.request.stops.max_length)
            ):
                return False
        if not self.groups[-1].recurrent:
            return True
        pool = self.groups[-1].pool
        states = [self.state_pages(sequence) for sequence in stops]
        if not all(each.make_room() for each in states) or not pool.make_room(
            sum(each.moves for each in states)
        ):
            return False
        for each in states:
            each.start_step()
        for (sequence, stop), each in zip(stops.items(), states, strict=True):
            if each.wants_spare(sequence.num_scheduled, stop):
                each.take_spare(sequence.num_scheduled, self._states_owed() - each.owed)
        return True

    def publish_full_blocks(self, sequence: Sequence) -> None:
        """Offer the blocks that are now whole to the host, and let go of those behind the window."""
        entry = self._entries[sequence]
        self._publish(entry, sequence, sequence.num_committed)
        for block in range(entry.num_offered, sequence.num_committed // self.block_size):
            self._offer(sequence, entry, block)
        entry.num_offered = sequence.num_committed // self.block_size
        self._share_states(sequence, entry, closing=False)
        for group, table in zip(self._paged, entry.tables, strict=True):
            while table.first < group.first_needed(entry.num_offered * self.block_size, self.block_size):
                group.pool.release(table.pages.pop(0))
                table.first += 1

    def close(self, sequence: Sequence) -> None:
        """Offer a sequence's last, short block to the host, and take back its pages."""
        entry = self._entries.pop(sequence)
        if entry.state_pages is not None:
            self._share_states(sequence, entry, closing=True)
            for page in entry.state_pages.holds():
                self.groups[-1].pool.release(page)
        block, rest = divmod(sequence.num_committed, self.block_size)
        # Beside recurrent layers a short block is of use only with a state, as an image's end has.
        if rest and (entry.state_pages is None or 0 < sequence.images_end - block * self.block_size <= rest):
            self._offer(sequence, entry, block)
        for group, table in zip(self._paged, entry.tables, strict=True):
            for page in reversed(table.pages):  # a prefix should outlive what follows it
                group.pool.release(page)
        sequence.num_scheduled = sequence.num_committed = 0
        sequence.drop_tokens()

    def loaded(self, loads: Iterable[BlockLoad]) -> None:
        for load in loads:
            assert self._host is not None
            self._host.release(load.group, [load.slot])

    def take_saves(self) -> list[BlockSave]:
        saves, self._saves = self._saves, []
        return saves

    def saved(self, saves: Iterable[BlockSave]) -> None:
        """Note that these saves are over, whether they were written or dropped."""
        for block, page in saves:
            self.groups[block.group].pool.release(page)
            self._saving[block.group, page] -= 1
            if not self._saving[block.group, page]:
                del self._saving[block.group, page]

    def check(self) -> None:
        """Assert that every page is accounted for."""
        for index, group in enumerate(self.groups):
            users: Counter[int] = Counter()
            for sequence, entry in self._entries.items():
                users.update(
                    self.state_pages(sequence).holds() if group.recurrent else entry.tables[index].pages
                )
            users.update({page: count for (owner, page), count in self._saving.items() if owner == index})
            group.pool.check(dict(users))

    def _add_pages(self, entry: _Entry, length: int) -> bool:
        table = entry.tables[0]
        if (lacking := -(-length // self.block_size) - table.first - len(table.pages)) > 0:
            if not all(group.pool.make_room(lacking) for group in self._paged):
                return False
            for group, table in zip(self._paged, entry.tables, strict=True):
                table.pages += [group.pool.take() for _ in range(lacking)]
        entry.num_with_pages = (table.first + len(table.pages)) * self.block_size
        return True

    def _still_refused(self, sequence: Sequence) -> bool:
        """Spares a full pool the hashing and the search of a whole prompt at every step."""
        if self._refused is None or self._refused[0] is not sequence or not self._entries:
            return False
        return all(g.pool.used >= used for g, used in zip(self.groups, self._refused[1], strict=True))

    def _pages_to_go_on(self, group: CacheGroup, sequence: Sequence, hit: int, max_step_tokens: int) -> int:
        if group.recurrent:
            return STATE_PAGES + self._states_owed()
        behind = group.first_needed(hit * self.block_size, self.block_size) * self.block_size
        return pages_needed(len(sequence.tokens) - behind, group.window, max_step_tokens, self.block_size)

    def _states_owed(self) -> int:
        return sum(self.state_pages(sequence).owed for sequence in self._entries)

    def _extend_chain(self, entry: _Entry, sequence: Sequence) -> None:
        size = self.block_size
        for start in range((len(entry.chain) - 1) * size, len(sequence.tokens) - size + 1, size):
            entry.chain.append(block_hash(entry.chain[-1], sequence.cache_keys(start, start + size)))

    def _open_state_pages(self, sequence: Sequence, entry: _Entry, branch: int) -> None:
        pages = entry.tables.pop().pages
        start = Snapshot(sequence.num_scheduled, pages[0]) if pages else None
        entry.state_pages = StatePages(self.groups[-1].pool, self.block_size, start, self._reuse)
        prompt_length = sequence.request.prompt_length
        entry.state_pages.request_snapshots(prompt_length, sequence.images_end, branch * self.block_size)

    def _share_states(self, sequence: Sequence, entry: _Entry, closing: bool) -> None:
        for position, page in (
            entry.state_pages.share(sequence.num_committed, closing) if entry.state_pages else ()
        ):
            block = (position - 1) // self.block_size
            index = len(self._paged)
            parent = entry.chain[block]
            keys = tuple(sequence.cache_keys(block * self.block_size, position))
            digest = block_hash(parent, keys)
            self.groups[index].pool.publish(page, digest)
            if self._host is not None:
                self._save(Block(index, digest, parent, keys, sequence.priority + block + 1), page)

    def _save(self, block: Block, page: int) -> None:
        self.groups[block.group].pool.hold(page)
        self._saving[block.group, page] += 1
        self._saves.append(BlockSave(block, page))

    def _publish(self, entry: _Entry, sequence: Sequence, length: int) -> None:
        """Let other sequences find the whole blocks among the first ``length`` tokens."""
        blocks = length // self.block_size
        if self._reuse and blocks > entry.num_published:
            self._extend_chain(entry, sequence)
            for group, table in zip(self._paged, entry.tables, strict=True):
                for block in range(max(entry.num_published, table.first), blocks):
                    group.pool.publish(table.pages[block - table.first], entry.chain[block + 1])
            entry.num_published = blocks

    def _rank(self, group: CacheGroup, block: int, prompt_length: int) -> int:
        """Which of a sequence's blocks the host should keep longest."""
        if not group.window:  # a block is useless without those before it
            return -block
        # The next turn may drop the answer's reasoning, and then needs the window at the prompt's end.
        first = group.first_needed(next_turn_boundary(prompt_length, self.block_size), self.block_size)
        if first <= block <= prompt_length // self.block_size:
            return block + _NEXT_TURN_BONUS
        return block

    def _offer(self, sequence: Sequence, entry: _Entry, block: int) -> None:
        if self._host is None:
            return
        start = block * self.block_size
        keys = tuple(sequence.cache_keys(start, min(start + self.block_size, sequence.num_committed)))
        parent = entry.chain[block]
        digest = entry.chain[block + 1] if len(keys) == self.block_size else block_hash(parent, keys)
        for index, (group, table) in enumerate(zip(self._paged, entry.tables, strict=True)):
            if block >= table.first:
                priority = sequence.priority + self._rank(group, block, sequence.request.prompt_length)
                self._save(Block(index, digest, parent, keys, priority), table.pages[block - table.first])
