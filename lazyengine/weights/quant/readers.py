"""How each maker lays a matrix's codes out on disk, and how to read some of its rows.

A word is 32 bits that hold eight codes, the first in its lowest four. Unpacking is in numpy, which leaves the
GIL and starts no threads beside the loader's.
"""

from __future__ import annotations

import mmap
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lazyengine.errors import InvalidRequest
from lazyengine.weights.quant.qweight import QuantizedRows, QuantizedTensor
from lazyengine.weights.tensors import TensorInMemory, TensorOnDisk

_IN_TURN = (0, 1, 2, 3, 4, 5, 6, 7)
# Which of a word's eight rows each of its codes belongs to.
_AWQ_TURNS = (0, 2, 4, 6, 1, 3, 5, 7)
_ONES = 0x11111111
# What a thread maps at a time.
_WINDOW_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class _Matrix(QuantizedTensor):
    """Rows from ``top`` on, of the matrix that ``codes`` and ``scales`` hold whole."""

    name: str
    top: int
    codes: TensorOnDisk
    scales: TensorOnDisk

    def rows(self, first: int, shape: tuple[int, ...]) -> TensorOnDisk:
        return replace(self, top=self.top + first, shape=shape)


@dataclass(frozen=True, eq=False)
class Fp8(_Matrix):
    """Codes are [outputs, inputs], and scales [blocks of rows, groups]. Experts may be stacked in front."""

    block_rows: int

    def read_codes(self, first_row: int, count: int) -> QuantizedRows:
        first = self.top + first_row
        height = self.codes.shape[-2]
        rows = torch.arange(first, first + count)
        # Each expert starts a block, though the last one of the expert before may be short.
        blocks = rows // height * -(-height // self.block_rows) + rows % height // self.block_rows
        low, high = int(blocks[0]), int(blocks[-1]) + 1
        scales = _read_rows(self.scales, low, high - low).float()
        return QuantizedRows(_read_rows(self.codes, first, count), scales[blocks - low])


@dataclass(frozen=True, eq=False)
class Nvfp4(_Matrix):
    """Codes are [outputs, inputs / 2] bytes, and scales [outputs, groups] in e4m3.

    Attributes:
        global_scale: One number for the whole matrix.
        divides: The scales are divided by it, as in compressed-tensors. ModelOpt multiplies.
    """

    global_scale: TensorOnDisk
    divides: bool

    def read_codes(self, first_row: int, count: int) -> QuantizedRows:
        first = self.top + first_row
        blocks = _read_rows(self.scales, first, count).float()
        factor = replace(self.global_scale, shape=(1, 1)).read().float()
        scales = blocks / factor if self.divides else blocks * factor
        if not (blocks.min() >= 0 and factor >= 0 and scales.max().isfinite()):
            raise InvalidRequest(
                f"{self.name} has scales that are negative or not finite. Download it again, or pass the "
                'original with quantization="nvfp4".'
            )
        values = torch.from_numpy(_unpack_across(_read_rows(self.codes, first, count).numpy()))
        return QuantizedRows(values, scales, None, (1 / factor if self.divides else factor).repeat(count, 1))


@dataclass(frozen=True, eq=False)
class _Integers(_Matrix):
    """``groups`` gives the group of each column, for a maker that may have taken them out of order."""

    zeros: TensorOnDisk | None
    groups: TensorOnDisk | None

    def read_order(self) -> Tensor | None:
        if self.groups is None:
            return None
        groups = self.groups.read().numpy()
        plain = np.arange(len(groups)) // self.scheme.group
        # compressed-tensors fills it with -1 until it has chosen an order.
        if np.array_equal(groups, plain) or (isinstance(self, Packed) and (groups == -1).all()):
            return None
        order = groups.argsort(kind="stable")
        if not np.array_equal(groups[order], plain):
            raise InvalidRequest(
                f"The g_idx of {self.name} does not make groups of {self.scheme.group} columns, as "
                'config.json says it does. Download it again, or pass the original with quantization="int4".'
            )
        return torch.from_numpy(order)

    def _sorted(self, values: np.ndarray, scales: Tensor, zeros: np.ndarray) -> QuantizedRows:
        if (order := self.read_order()) is not None:
            values = values.take(order.numpy(), axis=1)
        points = torch.from_numpy(zeros.astype(np.float32, order="C"))
        return QuantizedRows(torch.from_numpy(values), scales.float().contiguous(), points)


@dataclass(frozen=True, eq=False)
class Awq(_Integers):
    """Codes are [inputs, outputs / 8], zeros [groups, outputs / 8] and scales [groups, outputs]."""

    zeros: TensorOnDisk

    def read_codes(self, first_row: int, count: int) -> QuantizedRows:
        first = self.top + first_row
        words, rows = _covering(first, count)
        values = _unpack_down(_read_columns(self.codes, *words).numpy(), _AWQ_TURNS)[rows]
        zeros = _unpack_down(_read_columns(self.zeros, *words).numpy(), _AWQ_TURNS)[rows]
        return self._sorted(values, _read_columns(self.scales, first, count), zeros)


@dataclass(frozen=True, eq=False)
class Gptq(_Integers):
    """Codes are [inputs / 8, outputs], zeros [groups, outputs / 8] and scales [groups, outputs].

    Attributes:
        lowered: Each zero point is stored less one, as in the first version of the format.
        symmetric: config.json says that every zero point is 8.
    """

    zeros: TensorOnDisk
    lowered: bool
    symmetric: bool

    def read_codes(self, first_row: int, count: int) -> QuantizedRows:
        first = self.top + first_row
        words, rows = _covering(first, count)
        zeros = _read_columns(self.zeros, *words).numpy().view(np.uint32)
        if self.symmetric and (zeros == (8 if self.lowered else 7) * _ONES).all():
            raise InvalidRequest(
                f"The zero points of {self.name} are those of the other version of GPTQ's format. Set "
                f'checkpoint_format to "{"gptq_v2" if self.lowered else "gptq"}" in config.json.'
            )
        if self.lowered:
            # A word at a time, as GPTQModel subtracts: a zero point of 0 has borrowed from the next.
            zeros = zeros + np.uint32(_ONES)
        values = _unpack_across(_read_columns(self.codes, first, count).numpy())
        return self._sorted(values, _read_columns(self.scales, first, count), _unpack_down(zeros)[rows])


@dataclass(frozen=True, eq=False)
class Packed(_Integers):
    """compressed-tensors: codes are [outputs, inputs / 8] and scales [outputs, groups].

    Its numbers run from -8, and are raised by 8 when they are packed. Zeros are absent, packed as
    [outputs / 8, groups], or from its early versions int8 like the scales.
    """

    def read_codes(self, first_row: int, count: int) -> QuantizedRows:
        first = self.top + first_row
        scales = _read_rows(self.scales, first, count)
        if self.zeros is None:
            zeros = np.full(scales.shape, 8, np.uint8)
        elif self.zeros.dtype == torch.int8:
            zeros = _read_rows(self.zeros, first, count).numpy() + 8
        else:
            words, rows = _covering(first, count)
            zeros = _unpack_down(_read_rows(self.zeros, *words).numpy())[rows]
        return self._sorted(_unpack_across(_read_rows(self.codes, first, count).numpy()), scales, zeros)


def _covering(first: int, count: int) -> tuple[tuple[int, int], slice]:
    """The first and the number of the words that hold some rows, and where those are once unpacked."""
    return (first // 8, -(-(first % 8 + count) // 8)), slice(first % 8, first % 8 + count)


def _unpack_across(words: np.ndarray) -> np.ndarray:
    """[rows, n] words to [rows, 8 n] codes, or bytes to [rows, 2 n]."""
    pairs = words.view(np.uint8).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _unpack_down(words: np.ndarray, turns: tuple[int, ...] = _IN_TURN) -> np.ndarray:
    """[n, columns] words to [8 n, columns] codes."""
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for place, row in enumerate(turns):
        codes[:, row] = words >> 4 * place
    codes &= 15
    return codes.reshape(-1, words.shape[1])


def _read_rows(tensor: TensorOnDisk, first: int, count: int) -> Tensor:
    return tensor.rows(first, (count, tensor.shape[-1])).read()


def _read_columns(matrix: TensorOnDisk, first: int, count: int) -> Tensor:
    """Some columns of a matrix, as rows.

    They lie in thousands of short runs. A read for each would fight the other threads for the GIL, and
    reading all that lies between them would copy the matrix once for each piece. So this maps it, briefly.
    """
    if isinstance(matrix, TensorInMemory):
        whole = matrix.memory.view(matrix.dtype).view(matrix.shape)
        return whole[:, first : first + count].T.clone(memory_format=torch.contiguous_format)
    height, width = matrix.shape
    size = matrix.dtype.itemsize
    out = np.empty((count, height), f"i{size}")
    step = max(1, _WINDOW_BYTES // (width * size))
    with matrix.path.open("rb") as file:
        for top in range(0, height, step):
            start = matrix.offset + top * width * size
            rows = min(step, height - top)
            lead = start % mmap.ALLOCATIONGRANULARITY
            try:
                window = mmap.mmap(
                    file.fileno(), lead + rows * width * size, access=mmap.ACCESS_READ, offset=start - lead
                )
            except ValueError as error:
                raise InvalidRequest(
                    f"{matrix.path} was cut short while it was read. Download it again."
                ) from error
            with window:
                # Runs first: a transpose straight from the file would touch a page for each value.
                runs = np.ndarray((rows, width), out.dtype, window, lead)[:, first : first + count].copy()
            _transpose(runs, out[:, top : top + rows])
    return torch.from_numpy(out).view(matrix.dtype)


def _transpose(values: np.ndarray, out: np.ndarray) -> None:
    for top in range(0, len(values), 32):  # bands that stay in the cache
        out[:, top : top + 32] = values[top : top + 32].T
