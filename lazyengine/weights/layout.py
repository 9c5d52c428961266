"""Lays a model's tensors out in an arena, in the order and the form in which a device uses them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lazyengine.errors import InvalidRequest
from lazyengine.host.arena import HUGE_PAGE, Arena
from lazyengine.host.memory import usable_cores
from lazyengine.weights.changes import Change
from lazyengine.weights.quant.qweight import QuantizedTensor, QuantScheme
from lazyengine.weights.quant.rtn import quantize
from lazyengine.weights.tensors import TensorOnDisk
from lazyengine_kernels.packing.layout import PackedLayout

_ALIGNMENT = 256
# What one thread converts at a time. It bounds the memory that loading needs beyond the arena.
_PIECE_BYTES = 8 << 20
_UNWRITTEN_PIECES = 32

# What has a shape, and can be cut into runs of rows.
Divisible = TypeVar("Divisible", TensorOnDisk, Change)


@dataclass(frozen=True)
class WeightSpec:
    """A tensor of the layout.

    Attributes:
        parts: The checkpoint's tensors that make it up, each with its number of rows.
        interleaved: The parts come in pairs, whose two take turns row by row.
        compute: Fills some rows, given the number of the first, of a tensor that no checkpoint holds.
        convert: Changes rows in place after they are read from a checkpoint.
        packing: It is held as rows of bytes. Parts that are not codes already are quantised.
        is_late: The first token can do without it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: tuple[tuple[str, int], ...] = ()
    interleaved: bool = False
    compute: Callable[[Tensor, int], object] | None = None
    convert: Callable[[Tensor], object] | None = None
    packing: PackedLayout | None = None
    is_late: bool = False

    @property
    def role(self) -> str:
        """The name without its layer, such as "qkv"."""
        return self.name.rpartition(".")[2]

    @property
    def unpacked_shape(self) -> tuple[int, ...]:
        return self.shape if self.packing is None else (self.shape[0], self.packing.inputs)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class WeightLayout:
    """Where each weight lies in a run of bytes, on the host and on a device alike."""

    def __init__(self, weights: list[WeightSpec]) -> None:
        self.weights = {weight.name: weight for weight in weights}
        self.ends: dict[str, int] = {}
        self.size = 0
        for weight in weights:
            self.size += -self.size % _ALIGNMENT + weight.size
            self.ends[weight.name] = self.size

    @property
    def arena_size(self) -> int:
        """The bytes that are allocated for it, in whole huge pages."""
        return self.size + -self.size % HUGE_PAGE

    @property
    def late_start(self) -> float:
        """The byte from which all weights are late. It is infinite if none is."""
        if not any(weight.is_late for weight in self.weights.values()):
            return math.inf
        return max(self.ends[name] for name, weight in self.weights.items() if not weight.is_late)

    def views(self, memory: Tensor) -> dict[str, Tensor]:
        return {
            name: memory[self.ends[name] - weight.size : self.ends[name]]
            .view(weight.dtype)
            .view(weight.shape)
            for name, weight in self.weights.items()
        }


@dataclass(frozen=True)
class HostWeights:
    layout: WeightLayout
    arena: Arena
    on_huge_pages: bool


class _Piece(NamedTuple):
    fill: Callable[[Tensor, int], object]
    rows: Tensor
    first: int

    def load(self) -> int:
        self.fill(self.rows, self.first)
        return self.rows.nbytes


def load_weights(
    layout: WeightLayout, stored: dict[str, TensorOnDisk] | None, huge_pages: bool, folder: Path | None = None
) -> HostWeights:
    """Read a checkpoint into a new arena, or fill it with random values if ``stored`` is None.

    With a ``folder``, the arena is a file there.
    """
    if stored is not None:
        check_tensors(layout, stored)
    arena = Arena(layout.arena_size, folder)
    huge_pages = huge_pages and folder is None
    views = layout.views(torch.from_numpy(arena.bytes))
    noise = _Noise(layout) if stored is None else None
    pieces = [piece for w in layout.weights.values() for piece in _pieces(w, views[w.name], stored, noise)]
    threads = ThreadPoolExecutor(min(8, usable_cores()))
    bar = tqdm(total=sum(p.rows.nbytes for p in pieces), desc="Loading weights", unit="B", unit_scale=True)
    with threads, bar:
        if huge_pages:
            step = 32 * HUGE_PAGE
            huge = list(threads.map(lambda at: arena.prefault(at, at + step), range(0, len(arena), step)))
            huge_pages = sum(huge) >= 0.8 * len(huge)
        # Pages of a file that wait to be written count against a container's limit.
        batch = len(pieces) if folder is None else _UNWRITTEN_PIECES
        for first in range(0, len(pieces), batch):
            for size in threads.map(_Piece.load, pieces[first : first + batch]):
                bar.update(size)
            arena.flush()
    return HostWeights(layout, arena, huge_pages)


def check_tensors(layout: WeightLayout, stored: dict[str, TensorOnDisk]) -> None:
    """Raise ``InvalidRequest`` unless the layout can be read from them."""
    _refuse_strays(layout, stored)
    for weight in layout.weights.values():
        for name, rows in weight.parts:
            check_shape(stored, name, (rows, *weight.unpacked_shape[1:]))


def _refuse_strays(layout: WeightLayout, stored: dict[str, TensorOnDisk]) -> None:
    """Whole layers and heads may be left over, but a layer that we run must have no part that we skip."""

    def layer(name: str) -> tuple[str, ...]:
        return tuple(name.split(".")[:-1][:3])

    used = {name for weight in layout.weights.values() for name, _ in weight.parts}
    layers = {layer(name) for name in used}
    for name in sorted(stored.keys() - used):
        if layer(name) in layers and not _is_harmless(name, stored[name]):
            raise InvalidRequest(
                f"The checkpoint holds {name}, for which its config.json has no use. Use the config.json "
                "that was saved with these weights, or a model that needs no code of its own."
            )


def _is_harmless(name: str, tensor: TensorOnDisk) -> bool:
    """Older checkpoints hold rope's tables, and AutoGPTQ gave every layer a bias of zeros."""
    return ".rotary_emb." in name or (name.endswith(".bias") and not tensor.read().any())


def rows_of_parts(weight: WeightSpec, view: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each part's name, and its rows among those of ``view``, which lie as the weight's do."""
    top = 0
    for number, (name, rows) in enumerate(weight.parts or [(weight.name, len(view))]):
        start = top - number % 2 * (rows - 1)
        yield name, view[start : start + 2 * rows : 2] if weight.interleaved else view[top : top + rows]
        top += rows


def _pieces(
    weight: WeightSpec, view: Tensor, stored: dict[str, TensorOnDisk] | None, noise: _Noise | None
) -> Iterator[_Piece]:
    for name, part in rows_of_parts(weight, view):
        rows = len(part)
        if weight.compute is not None:
            fill = weight.compute
        elif stored is not None:
            fill = partial(_read, check_shape(stored, name, (rows, *weight.unpacked_shape[1:])), weight)
        else:
            assert noise is not None
            fill = partial(_randomise, noise.like(weight), name)
        step = max(
            1, _PIECE_BYTES // (part[0].nbytes if weight.packing is None else 4 * weight.packing.inputs)
        )
        for first in range(0, rows, step):
            yield _Piece(fill, part[first : first + step], first)


def _read(tensor: TensorOnDisk, weight: WeightSpec, out: Tensor, first: int) -> None:
    if (packing := weight.packing) is None:
        tensor.read_into(out, first)
        if weight.convert is not None:
            weight.convert(out)
    elif isinstance(tensor, QuantizedTensor):
        packing.pack(out, *tensor.read_codes(first, len(out)))
    else:
        tensor.read_into(rows := torch.empty(len(out), packing.inputs), first)
        _quantize(packing, out, rows)


def _quantize(packing: PackedLayout, out: Tensor, rows: Tensor) -> None:
    packing.pack(out, *quantize(rows, QuantScheme(packing.bits, packing.group)))


def check_shape(stored: dict[str, Divisible], name: str, shape: tuple[int, ...]) -> Divisible:
    if name not in stored:
        raise InvalidRequest(
            f"The checkpoint has no tensor {name}, which its config.json calls for. "
            "Pass a complete checkpoint."
        )
    if stored[name].shape != shape:
        raise InvalidRequest(
            f"{name} has the shape {stored[name].shape}, but config.json calls for {shape}. "
            "Use the config.json that was saved with these weights."
        )
    return stored[name]


class _Noise:
    """Random rows, twice as many as a piece has. Each form is made once, so that loading is a copy."""

    def __init__(self, layout: WeightLayout) -> None:
        largest = max(math.prod(weight.unpacked_shape) for weight in layout.weights.values() if weight.parts)
        count = 2 * min(largest, _PIECE_BYTES)
        self._values = torch.randn(count, generator=torch.Generator().manual_seed(0)) * 0.02
        self._forms: dict[object, Tensor] = {}

    def like(self, weight: WeightSpec) -> Tensor:
        packing = weight.packing
        if (form := packing or weight.dtype) not in self._forms:
            if packing is None:
                self._forms[form] = self._values.to(weight.dtype)
            else:
                count = min(len(self._values), _PIECE_BYTES // 2) // packing.inputs
                self._forms[form] = torch.zeros(count, weight.shape[1], dtype=weight.dtype)
                _quantize(
                    packing, self._forms[form], self._values[: count * packing.inputs].view(count, -1).clone()
                )
        return self._forms[form]


def _randomise(noise: Tensor, name: str, out: Tensor, first: int) -> None:
    if not out.is_floating_point() and out.ndim == 1:  # an order
        torch.arange(first, first + len(out), out=out)
    elif out.ndim == 1:
        out.fill_(0 if name.endswith("bias") else -1 if name.endswith("_min") else 1)
    else:
        start = zlib.crc32(f"{name} {first}".encode()) % (len(noise) // 2)
        out.copy_(noise[start:].flatten()[: out.numel()].view(out.shape))
