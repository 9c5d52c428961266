"""A tower that our own encoder runs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyengine.backends.native.vision.base import CropInputs, RunningTower, Tower
from lazyengine.core.media import Array, Crop
from lazyengine.device.base import Allocate, Device, Upload, allocate_meta
from lazyengine.media.plain_arrays import as_numpy, pack
from lazyengine.models.vision.encoder import PatchBatch, Segments, VisionEncoder
from lazyengine.models.vision.families import VisionFamily
from lazyengine.models.vision.patches import arrange
from lazyengine.models.vision.spec import Conversion, TowerSpec
from lazyengine.models.vision.weight_map import list_tower_weights
from lazyengine.weights.layout import WeightSpec
from lazyengine_kernels.attention.paging import PAGE, CacheSlots, Pages, SequenceBatch
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.runtime.language import power_of_two
from lazyengine_kernels.runtime.launcher import Recorder, Target

# Crops share a pass up to so many patches. That fills a GPU, and bounds the memory of many images.
_PASS_PATCHES = 8192

# Puts a host array on the device.
_Send = Callable[[np.ndarray], Tensor]


class KernelTower(Tower):
    def __init__(self, family: VisionFamily, config: Any) -> None:
        super().__init__(family, config)
        assert family.tower is not None
        self.spec = spec = family.tower(config)
        if spec.outputs != (hidden := config.get_text_config().hidden_size):
            raise ValueError(f"its tower gives {spec.outputs} values a token, and its decoder takes {hidden}")
        self.levels = 1 + len(spec.deepstack)
        bounds = [name for w in self.weights(torch.float32) if "_bounds" in w.name for name, _ in w.parts]
        self.conversions = {**spec.conversions, **dict.fromkeys(bounds, Conversion(()))}
        # Sizes that do not go together should fail now, while the model can still do without its tower.
        self._run_on_meta(Ops(Recorder(Target(90))), allocate_meta, torch.float32, tokens=1)

    def weights(self, dtype: torch.dtype) -> list[WeightSpec]:
        return list_tower_weights(self.spec, dtype)

    def workspace_bytes(self, dtype: torch.dtype) -> int:
        tensors: list[Tensor] = []

        def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            tensors.append(allocate_meta(shape, dtype))
            return tensors[-1]

        tokens = _PASS_PATCHES // self.spec.patches_per_token
        self._run_on_meta(Ops(Recorder(Target(90))), allocate, dtype, tokens)
        return sum(tensor.nbytes for tensor in tensors)

    def cut(self, inputs: Mapping[str, Any], num_tokens: int, dtype: torch.dtype) -> list[CropInputs]:
        crops = []
        for crop in self.spec.cut(inputs):
            rows, columns = crop.shape[:2]
            arrays = arrange(self.spec, crop)
            packed = tuple(
                pack(name, each, dtype if name == "pixels" else None) for name, each in arrays.items()
            )
            crops.append(CropInputs(packed, rows * columns, self.spec.flops(rows * columns), columns))
        return crops

    def dry_run(self, ops: Ops, dtype: torch.dtype) -> None:
        """A variant depends on the next power of two of the patches, or of the tokens, up to a full pass."""
        per_token = self.spec.patches_per_token
        powers = [1 << power for power in range(_PASS_PATCHES.bit_length())]
        for tokens in {*powers, *(max(1, power // per_token) for power in powers)}:
            self._run_on_meta(ops, allocate_meta, dtype, tokens)

    def start(self, weights: dict[str, Tensor], device: Device, ops: Ops, upload: Upload) -> RunningTower:
        return _Passes(self.spec, weights, device, ops, upload)

    def _run_on_meta(self, ops: Ops, allocate: Allocate, dtype: torch.dtype, tokens: int) -> None:
        spec = self.spec
        patches = tokens * spec.patches_per_token
        arrays = {"positions": np.zeros((patches, 2), np.int64)}
        if spec.table is not None:
            arrays["table_rows"] = np.zeros((patches, spec.table.taps), np.int64)
            arrays["table_weights"] = np.zeros((patches, spec.table.taps), np.float32)
        if spec.window:
            arrays |= {"order": np.arange(tokens), "windows": np.array([patches])}

        def send(array: np.ndarray) -> Tensor:
            return allocate(array.shape, getattr(torch, array.dtype.name))

        batch = _patch_batch(spec, allocate((patches, spec.patch_values), dtype), [arrays], send, allocate)
        weights = {weight.name: allocate_meta(weight.shape, weight.dtype) for weight in self.weights(dtype)}
        VisionEncoder(spec, weights, ops, allocate, batch).run()


class _Passes:
    def __init__(
        self, spec: TowerSpec, weights: dict[str, Tensor], device: Device, ops: Ops, upload: Upload
    ) -> None:
        self._spec = spec
        self._weights = weights
        self._device = device
        self._upload = upload
        self._ops = ops

    def encode(self, crops: list[Crop]) -> list[list[Tensor]]:
        return [levels for group in self._group(crops) for levels in self._run(group)]

    def close(self) -> None:
        pass

    def _group(self, crops: list[Crop]) -> Iterator[list[Crop]]:
        most = _PASS_PATCHES // self._spec.patches_per_token
        group: list[Crop] = []
        for crop in crops:
            if group and sum(each.num_tokens for each in (*group, crop)) > most:
                yield group
                group = []
            group.append(crop)
        yield group

    def _run(self, crops: list[Crop]) -> list[list[Tensor]]:
        borrow = self._device.borrow
        self._device.heartbeat.beat()
        named = [{array.name: array for array in crop.arrays} for crop in crops]
        pixels = self._send_pixels([arrays.pop("pixels") for arrays in named])
        others = [{name: as_numpy(array) for name, array in arrays.items()} for arrays in named]
        batch = _patch_batch(self._spec, pixels, others, self._send, borrow)
        self._upload.require_all()
        levels = VisionEncoder(self._spec, self._weights, self._ops, borrow, batch).run()
        split = (level.split([crop.num_tokens for crop in crops]) for level in levels)
        return [list(own) for own in zip(*split, strict=True)]

    def _send_pixels(self, arrays: list[Array]) -> Tensor:
        patches = sum(array.shape[0] for array in arrays)
        shape = (power_of_two(patches), self._spec.patch_values)
        pixels = self._device.borrow(shape, getattr(torch, arrays[0].dtype))[:patches]
        pointer = pixels.data_ptr()
        for array in arrays:
            address = ctypes.cast(array.data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
            self._device.copy_in(pointer, address, len(array.data))
            pointer += len(array.data)
        return pixels

    def _send(self, array: np.ndarray) -> Tensor:
        array = np.ascontiguousarray(array)
        tensor = self._device.borrow(array.shape, getattr(torch, array.dtype.name))
        self._device.copy_in(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        return tensor


def _patch_batch(
    spec: TowerSpec, pixels: Tensor, crops: list[dict[str, np.ndarray]], send: _Send, allocate: Allocate
) -> PatchBatch:
    """Join the arrays of some crops, which ``arrange`` has made."""
    joined = {name: np.concatenate([crop[name] for crop in crops]) for name in crops[0]}
    lengths = np.array([len(crop["positions"]) for crop in crops])
    runs = {"crops": lengths} if spec.blocks else {}
    if spec.window:
        runs["windows"] = joined.pop("windows")
        tokens = lengths // spec.patches_per_token
        joined["order"] += np.repeat(tokens.cumsum() - tokens, tokens)
    fields: dict[str, Any] = {name: send(array) for name, array in joined.items()}
    for name, each in runs.items():
        count = int((-(-each // PAGE)).sum())
        slab = allocate((power_of_two(count), 1, 2, spec.kv_heads, PAGE, spec.head_size), pixels.dtype)
        fields[name] = _segments(each, slab[:count], send)
    return PatchBatch(pixels, **fields)


def _segments(lengths: np.ndarray, slab: Tensor, send: _Send) -> Segments:
    """Each run of patches starts on a page of its own."""
    pages = Pages(slab[0])
    addresses = np.array(pages.add(slab))
    starts = np.concatenate([[0], lengths.cumsum()])
    counts = -(-lengths // PAGE)
    tables = counts.cumsum() - counts
    within = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    slot_pages = addresses[np.repeat(tables, lengths) + within // PAGE]
    parts = [slot_pages, within % PAGE, np.repeat(lengths - 1, lengths), lengths, starts, tables, addresses]
    sent = send(np.concatenate(parts)).split([len(part) for part in parts])
    batch = SequenceBatch(sent[3], sent[4], sent[5], sent[6], 0, int(lengths.max()), horizons=sent[2])
    return Segments(pages, CacheSlots(sent[0], sent[1]), batch)
