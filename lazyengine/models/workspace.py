"""What the parts of the decoder share: a step's inputs, the weights, and buffers at fixed addresses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lazyengine.device.base import Allocate
from lazyengine_kernels.attention.paging import CacheSlots, SequenceBatch
from lazyengine_kernels.fp8.matmul import MAX_UNROUNDED_ROWS
from lazyengine_kernels.fp8.quantize import Fp8Rows
from lazyengine_kernels.linear.matmul import Linear, LoraSite
from lazyengine_kernels.lora.common import AdapterMemory, LoraRows
from lazyengine_kernels.lora.matvec import MAX_LORA_MATVEC_ROWS
from lazyengine_kernels.ops import Ops
from lazyengine_kernels.packing.layout import PackedLayout
from lazyengine_kernels.pointwise.rms_norm import Norm
from lazyengine_kernels.quant.matmul import MAX_FUSED_DEQUANT_ROWS


class ImageRows(NamedTuple):
    """A step's tokens from ``row`` on, which are an image's.

    ``levels`` holds their embeddings, and then what is added to them after each of the first layers.
    """

    row: int
    levels: list[Tensor]


class StepImages(NamedTuple):
    """What a step needs besides, if any of its tokens is an image's."""

    rows: list[ImageRows]
    positions: Tensor  # [tokens, 3] for M-RoPE
    horizons: Tensor  # [tokens] see `SequenceBatch`


class StepAdapters(NamedTuple):
    """What a step needs besides, if any of its tokens has a live adapter."""

    memory: AdapterMemory
    addresses: Tensor  # [tokens] see `LoraRows`
    sites: int  # a bit for each that any of them changes


class StateLog(NamedTuple):
    """What each recurrent layer leaves of a step that verifies drafts, as [layers, rows, width]."""

    projected: Tensor
    updates: Tensor


@dataclass(frozen=True)
class ForwardBatch:
    """A step's tokens, as the decoder takes them. Each list has an entry for each cache group."""

    token_buffer: Tensor
    token_sources: Tensor  # the id of token t is token_buffer[token_sources[t]]
    positions: Tensor  # rows of rope's table
    slots: list[CacheSlots]
    sequences: list[SequenceBatch]
    images: StepImages | None = None
    log: StateLog | None = None


@dataclass(frozen=True)
class NamedWeights:
    """Those of a model's weights whose names start with ``prefix``."""

    tensors: dict[str, Tensor]
    packings: Mapping[str, PackedLayout]
    eps: float
    prefix: str = ""
    sites: Mapping[str, LoraSite] = field(default_factory=dict)
    fp8_inputs: frozenset[str] = frozenset()  # the matrices that take FP8 activations

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def get(self, name: str) -> Tensor | None:
        return self.tensors.get(self.prefix + name)

    def norm(self, name: str) -> Norm:
        return Norm(self[name], self.eps)

    def optional_norm(self, name: str) -> Norm | None:
        return None if self.get(name) is None else self.norm(name)

    def linear(self, name: str, activation: int = 0) -> Linear:
        full_name = self.prefix + name
        return Linear(
            self[name],
            self.get(f"{name}.bias"),
            activation,
            self.packings.get(full_name),
            self.get(f"{name}.order"),
            site=self.sites.get(full_name),
            fp8_inputs=full_name in self.fp8_inputs,
        )


class Buffer(NamedTuple):
    """A row of ``width`` for each token. Buffers of one name and type share their memory."""

    name: str
    width: int
    dtype: torch.dtype


class Workspace:
    """Reserve every buffer, ``allocate`` once, and ``begin`` each step. Indexing gives a buffer's rows."""

    def __init__(self, ops: Ops, hidden: int, dtype: torch.dtype) -> None:
        self.ops = ops
        self.dtype = dtype
        self._reserved: set[Buffer] = set()
        self._memory: dict[tuple[str, torch.dtype], Tensor] = {}
        self._rows: dict[Buffer, Tensor] = {}
        self._unpacked: Tensor | None = None
        self._count = 0
        self._adapters: StepAdapters | None = None
        self.normed = self.reserve("normed", hidden, dtype)

    def reserve(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> Buffer:
        self._reserved.add(buffer := Buffer(name, width, dtype))
        return buffer

    def allocate(self, allocate: Allocate, tokens: int, unpacked: int) -> None:
        """Room for ``tokens`` rows of each buffer, and for a dequantised matrix of ``unpacked`` weights."""
        if unpacked and tokens > MAX_FUSED_DEQUANT_ROWS:
            self._unpacked = allocate((unpacked,), self.dtype)
        for name, width, dtype in sorted(self._reserved, key=lambda buffer: (-buffer.width, buffer.name)):
            if (name, dtype) not in self._memory:
                self._memory[name, dtype] = allocate((tokens * width,), dtype)

    def reserve_for_adapters(self, gate_up: Linear) -> None:
        """An adapter's part is added before the activation, which a matmul otherwise fuses."""
        if gate_up.site is not None:
            self.reserve("gate_up", len(gate_up.weight), self.dtype)

    def reserve_for_fp8(self, inputs: int) -> None:
        """Room for the FP8 activations of a matrix with so many ``inputs``."""
        self.reserve("fp8_codes", inputs, torch.uint8)
        self.reserve("fp8_scales", 1)

    def begin(self, count: int, adapters: StepAdapters | None = None) -> None:
        self._adapters = adapters
        if count != self._count:
            self._count = count
            self._rows = {
                b: self._memory[b.name, b.dtype][: count * b.width].view(count, b.width)
                for b in self._reserved
            }

    def __getitem__(self, buffer: Buffer) -> Tensor:
        return self._rows[buffer]

    def norm_matmul(self, out: Tensor, x: Tensor, norm: Norm, linear: Linear) -> None:
        """``linear(norm(x))``. ``x`` may have fewer rows than the step."""
        if x.shape[0] == 1 and linear.packing is None:
            self._project(out, x, linear, norm, accumulate=False)
        else:
            normed = self._rows[self.normed][: x.shape[0]]
            self.ops.rms_norm(normed, x, norm)
            self.matmul(out, normed, linear)

    def matmul(self, out: Tensor, x: Tensor, linear: Linear, accumulate: bool = False) -> None:
        """``linear(x)``."""
        self._project(out, x, linear, None, accumulate)

    def _project(self, out: Tensor, x: Tensor, linear: Linear, norm: Norm | None, accumulate: bool) -> None:
        """The base model's result, and then what each row's adapter adds to it."""
        adapters = self._adapters
        site = linear.site
        if adapters is None or site is None or not adapters.sites >> site.number & 1:
            self._multiply(out, x, linear, norm, accumulate)
            return
        base = self._rows[Buffer("gate_up", len(linear.weight), self.dtype)] if linear.activation else out
        self._multiply(base, x, linear._replace(activation=0), norm, accumulate)
        add = self.ops.lora_matvec if len(x) <= MAX_LORA_MATVEC_ROWS else self.ops.lora_matmul
        add(out, base, x, LoraRows(adapters.memory, adapters.addresses, site), linear.activation, norm)

    def _multiply(self, out: Tensor, x: Tensor, linear: Linear, norm: Norm | None, accumulate: bool) -> None:
        """By the op that suits the number of rows and the weight's quantisation. Only one fuses a norm."""
        ops = self.ops
        rows = x.shape[0]
        if linear.order is not None:
            reordered = self._rows[Buffer("reordered", linear.inputs, self.dtype)][:rows]
            ops.act_order_gather(reordered, x, linear.order)
            x = reordered
        if linear.fp8_inputs and rows > MAX_UNROUNDED_ROWS:
            ops.fp8_matmul(out, self._round_to_fp8(x), linear, accumulate)
            return
        if rows > MAX_FUSED_DEQUANT_ROWS:
            linear = self._unpack(linear)
        if linear.packing is not None and rows == 1:
            ops.quant_matvec(out, x, linear, accumulate)
        elif linear.packing is not None:
            ops.quant_matmul(out, x, linear, accumulate)
        elif rows == 1:
            ops.matvec(out, x, linear, norm, accumulate)
        else:
            ops.matmul(out, x, linear, accumulate)

    def _round_to_fp8(self, x: Tensor) -> Fp8Rows:
        """A copy, so an adapter still reads ``x`` as it was."""
        rows, inputs = x.shape
        codes = self._rows[Buffer("fp8_codes", inputs, torch.uint8)]
        scales = self._rows[Buffer("fp8_scales", 1, torch.float32)]
        rounded = Fp8Rows(codes[:rows], scales[:rows])
        self.ops.fp8_quantize(rounded, x)
        return rounded

    def _unpack(self, linear: Linear) -> Linear:
        """The layer dequantised to 16 bits, if there is room. There is none for the LM head."""
        size = len(linear.weight) * linear.inputs
        if linear.packing is None or self._unpacked is None or size > len(self._unpacked):
            return linear
        weight = self._unpacked[:size].view(-1, linear.inputs)
        self.ops.unpack(weight, linear.weight, linear.packing)
        return linear._replace(weight=weight, packing=None)


class OutputProjection:
    """A mixer's or an MLP's last matmul, and the residual add. A sandwich ``norm`` comes between them."""

    def __init__(
        self, work: Workspace, linear: Linear, norm: Norm | None, scalar: Tensor | None = None
    ) -> None:
        assert scalar is None or norm is not None
        self._work = work
        self._linear = linear
        self._norm = norm
        self._scalar = scalar
        if norm is not None:
            self._branch = work.reserve("branch", len(linear.weight))

    def __call__(self, residual: Tensor, x: Tensor) -> None:
        work = self._work
        if self._norm is None:
            work.matmul(residual, x, self._linear, accumulate=True)
        else:
            work.matmul(work[self._branch], x, self._linear)
            work.ops.add_norm(residual, work[self._branch], self._norm, self._scalar)
