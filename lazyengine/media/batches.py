"""Deals a processor's arrays for a padded batch out to its prompts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from lazyengine.errors import InvalidRequest

Arrays = dict[str, np.ndarray]


def is_per_token(name: str) -> bool:
    """Whether the array of that name is [prompts, tokens, ...], and so holds no image."""
    return name.endswith("token_type_ids") or name in ("cross_attention_mask", "image_attention_mask")


def split_batch(
    ids: np.ndarray, mask: np.ndarray, arrays: Mapping[str, np.ndarray], image_token: int | None
) -> Iterator[tuple[list[int], Arrays]]:
    """Each prompt's tokens, and the arrays that it would have had alone. A text alone has none."""
    per_token = {name: array for name, array in arrays.items() if is_per_token(name)}
    of_images = {name: array for name, array in arrays.items() if name not in per_token}
    if len(ids) == 1 or not of_images:
        shares = [of_images] * len(ids)
    else:
        shares = _deal(of_images, ids == image_token)
    for row, (kept, share) in enumerate(zip(mask, shares, strict=True)):
        if share:
            share = share | {name: array[row, kept][None] for name, array in per_token.items()}
        yield ids[row, kept].tolist(), share


def _deal(arrays: Arrays, is_image: np.ndarray) -> list[Arrays]:
    """An array has an entry for each image, tile or prompt, or else Qwen's: one for each patch."""
    grids = arrays.get("image_grid_thw")
    entries = len(next(iter(arrays.values())) if grids is None else grids)
    bounds = _bounds(entries, is_image, arrays)
    bounds_by_length = {entries: bounds}
    if grids is not None:
        patches = np.cumsum([0, *grids.prod(1)])
        bounds_by_length[patches[-1]] = patches[bounds]
    if any(len(array) not in bounds_by_length for array in arrays.values()):
        raise _cannot_split()
    parts = {name: np.split(array, bounds_by_length[len(array)][1:-1]) for name, array in arrays.items()}
    blind = [is_image.any() and not row.any() for row in is_image]
    return [{} if blind[row] else {name: parts[name][row] for name in parts} for row in range(len(blind))]


def _bounds(entries: int, is_image: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Where each prompt's entries start, and the last one's stop, by the first rule that comes out right.

    A wrong one would give a prompt more or fewer embeddings than it has image tokens, which is refused.
    """
    sizes = arrays.get("image_sizes")
    if sizes is None and entries == len(is_image) and any(array.ndim > 4 for array in arrays.values()):
        return np.arange(entries + 1)
    tokens = is_image.sum(1)
    runs = (np.diff(is_image.astype(int), prepend=0) == 1).sum(1)
    for counts in (np.minimum(tokens, 1), runs):
        if counts.sum() == entries:
            return np.cumsum([0, *counts])
    # An entry's tokens are in proportion to its area.
    areas = np.cumsum([0, *(np.ones(entries, int) if sizes is None else sizes.prod(-1))])
    wanted = np.cumsum([0, *tokens]) * areas[-1]
    if not tokens.any() or not np.isin(wanted, areas * tokens.sum()).all():
        raise _cannot_split()
    return np.searchsorted(areas * tokens.sum(), wanted)


def _cannot_split() -> InvalidRequest:
    return InvalidRequest(
        "The processor's arrays do not show which images belong to which prompt. Pass one prompt a call.",
        field="pixel_values",
    )
