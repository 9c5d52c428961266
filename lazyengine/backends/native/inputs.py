"""What the decoder is told about a step, and how the host builds that from the scheduler's spans."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lazyengine.backends.native.entries import EntryInputs, build_entries
from lazyengine.backends.native.sizes import NativeSizes
from lazyengine.backends.native.vision.pieces import ImagePiece
from lazyengine.core.kv_cache import KvCache
from lazyengine.core.step import Span, Step
from lazyengine.engine.sampler_inputs import SamplerInputBuilder, SamplerInputs
from lazyengine.engine.step_inputs import InputCounts, words
from lazyengine_kernels.attention.paging import PAGE


@dataclass
class NativeInputs(SamplerInputs, EntryInputs):
    """Those of any drafts' entries, then the sampler's, and then the decoder's."""

    token_ids: Any = words(lambda n: n.tokens)  # 0 for a token that the host has not seen yet
    token_sources: Any = words(lambda n: n.tokens)  # where in `DeviceStep.token_buffer` each id is read
    positions: Any = words(lambda n: n.tokens)  # rows of rope's table
    grid_positions: Any = words(lambda n: 3 * n.image_step_tokens)  # for these two, see `StepImages`
    horizons: Any = words(lambda n: n.image_step_tokens)
    adapters: Any = words(lambda n: n.adapted_tokens)  # see `StepAdapters`
    slot_pages: Any = words(lambda n: n.cache_groups * n.tokens)  # a token's cache slot is a page
    slot_offsets: Any = words(lambda n: n.tokens)  # and an index in it, which is the same in every group
    logit_rows: Any = words(lambda n: n.samples)  # the tokens that the output head is run on
    lengths: Any = words(lambda n: n.sequences)  # for these four, see `SequenceBatch`
    starts: Any = words(lambda n: n.sequences + 1)
    tables: Any = words(lambda n: n.cache_groups * n.sequences)
    addresses: Any = words(None)


class _Tables(NamedTuple):
    """A step's block tables."""

    starts: list[int]  # group by group, where each sequence's table starts among the addresses
    addresses: np.ndarray


def build_inputs(
    step: Step, counts: InputCounts, sampler: SamplerInputBuilder, cache: KvCache, sizes: NativeSizes
) -> NativeInputs:
    """The inputs of a step, which will lie in the token buffer.

    A graph may have more rows than the step. Each row that pads it is a sequence of one token, on page 0.
    """
    spans = step.spans
    padding = counts.sequences - len(spans)
    zeros = [0] * padding
    widths = [span.stop - span.start for span in spans] + [1] * padding
    starts = [0, *itertools.accumulate(widths)]
    layout = NativeInputs.layout(counts)
    ids_start = sizes.token_places.inputs.start + layout["token_ids"].start
    token_ids, first_sources = _tokens(step, ids_start, sizes)
    # Within a span these count up by one. An index is a token's in its sequence.
    sources, positions, indices = _count_up(
        [
            first_sources + [ids_start] * padding,
            [sequence.rope_positions(start, stop).start for sequence, start, stop, _ in spans] + zeros,
            [span.start for span in spans] + zeros,
        ],
        widths,
        starts,
    )
    tables = _tables(spans, cache, zeros)
    return NativeInputs(
        **build_entries(step, counts, cache, sampler, tables.starts, layout["addresses"].start),
        **vars(sampler.build(spans, step.drafts, counts)),
        token_ids=token_ids + zeros,
        token_sources=sources,
        positions=positions,
        grid_positions=[],
        horizons=[],
        adapters=[],
        slot_pages=_slot_pages(spans, cache, tables, widths, indices),
        slot_offsets=indices % PAGE,
        logit_rows=[end - 1 for span, end in zip(spans, starts[1:], strict=False) if span.samples] + zeros,
        lengths=[span.stop for span in spans] + [1] * padding,
        starts=starts,
        tables=tables.starts,
        addresses=tables.addresses,
    )


def add_images(inputs: NativeInputs, step: Step, pieces: list[ImagePiece], pad_token: int) -> None:
    """Amend the inputs of a step without padding, which were built as if all its tokens were text."""
    positions = np.repeat(inputs.positions[:, None], 3, axis=1)
    horizons = np.concatenate([np.arange(span.start, span.stop) for span in step.spans])
    for piece in pieces:
        run = piece.run
        rows = slice(piece.row, piece.row + piece.stop - piece.start)
        inputs.token_ids[rows] = [pad_token] * (piece.stop - piece.start)
        horizons[rows] = piece.stop - 1
        if run.crop.columns:
            corner = piece.sequence.rope_positions(run.start, run.stop).start
            y, x = np.divmod(np.array(piece.embeddings), run.crop.columns)
            positions[rows] = corner + np.stack([np.zeros_like(y), y, x], axis=1)
            after = np.array(piece.sequence.rope_positions(run.stop, piece.span_stop), np.int64)
            positions[rows.stop : rows.stop + len(after)] = after[:, None]
    inputs.grid_positions = positions
    inputs.horizons = horizons


def _tokens(step: Step, ids_start: int, sizes: NativeSizes) -> tuple[list[int], list[int]]:
    """Each token's id, and each span's source: its ids among the inputs, or a token that the device has."""
    ids: list[int] = []
    sources: list[int] = []
    number = 0  # of a draft among its sequence's
    for index, (sequence, start, stop, _) in enumerate(step.spans):
        here = ids_start + len(ids)
        if index in step.drafts:
            token = step.drafts[index]
            number += 1
            ids.append(token or 0)
            sources.append(sizes.draft_place(sequence.slot or 0) + number - 1 if token is None else here)
            continue
        number = 0
        if start >= len(sequence.tokens):  # a step in flight is still sampling it
            ids.append(0)
            sources.append(sequence.slot or 0)
        else:
            ids += sequence.tokens[start:stop]
            sources.append(here)
    return ids, sources


def _count_up(firsts: list[list[int]], widths: list[int], starts: list[int]) -> np.ndarray:
    """From rows with a value for each span's first token, make rows with one for every token."""
    values = np.array(firsts, np.int64)
    if starts[-1] == len(widths):  # a step that only decodes
        return values
    return np.repeat(values - starts[:-1], widths, axis=1) + np.arange(starts[-1])


def _tables(spans: list[Span], cache: KvCache, zeros: list[int]) -> _Tables:
    starts: list[int] = []
    addresses = [0]  # the table of the rows that pad
    block_tables = [(span.sequence, cache.tables(span.sequence)) for span in spans]
    for index, group in enumerate(cache.groups):
        previous = None
        for sequence, own_tables in block_tables:
            if group.recurrent:  # its table is the page to read
                starts.append(len(addresses))
                addresses.append(cache.state_pages(sequence).source)
                continue
            table = own_tables[index]
            if sequence is not previous:  # its drafts share its table
                addresses += table.pages
            starts.append(len(addresses) - len(table.pages) - table.first)
            previous = sequence
        starts += zeros
    return _Tables(starts, np.array(addresses, np.int64))


def _slot_pages(
    spans: list[Span], cache: KvCache, tables: _Tables, widths: list[int], indices: np.ndarray
) -> np.ndarray:
    """For each group, the page that each token writes to."""
    starts = np.array(tables.starts).reshape(len(cache.groups), -1).repeat(widths, axis=1)
    if not cache.groups[-1].recurrent:
        return tables.addresses[starts + indices // PAGE]
    states = [cache.state_pages(span.sequence).page for span in spans] + [0] * (len(widths) - len(spans))
    return np.vstack([tables.addresses[starts[:-1] + indices // PAGE], np.repeat(states, widths)])
