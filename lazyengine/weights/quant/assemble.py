"""Checks the tensors that stand for each quantised matrix, and joins them into one ``QuantizedTensor``."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from lazyengine.errors import InvalidRequest
from lazyengine.weights.checkpoint import TEXT_TENSOR
from lazyengine.weights.quant.qweight import GRAIN, NVFP4, QuantizedTensor, QuantScheme
from lazyengine.weights.quant.readers import Awq, Fp8, Gptq, Nvfp4, Packed
from lazyengine.weights.tensors import TensorOnDisk

_SCALES = (torch.float16, torch.bfloat16, torch.float32)
_WORDS, _INDICES = (torch.int32,), (torch.int32, torch.int64)
# Any of these makes a module a quantised one.
_SIGNS = frozenset(
    {"qweight", "qzeros", "g_idx"}
    | {"weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx"}
    | {"weight_scale_2", "weight_global_scale"}
)
# Activations and the KV cache stay in 16 bits, so their scales have no use.
_UNUSED = re.compile(r"(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)")
# Stacked experts are parameters of one module, and their scales are told apart by a suffix.
_STACKED = re.compile(r"(.*\.experts\.\w+?_proj)(?:_(\w+))?")


def refusal(name: str, what: str) -> InvalidRequest:
    return InvalidRequest(
        f"{name} {what}, which lazyengine cannot read. Pass an unquantised copy of the model with "
        'quantization="fp8" or "int4", or a checkpoint in 4-bit AWQ (GEMM), 4-bit GPTQ, compressed-tensors '
        "(W4A16, NVFP4 or FP8), ModelOpt (NVFP4 or FP8) or FP8 (e4m3)."
    )


class CheckpointScheme(NamedTuple):
    """One way in which config.json says that matrices are quantised."""

    bits: int
    columns: int  # that share a scale, or 0 for all
    rows: int = 1  # likewise
    symmetric: bool = True
    reordered: bool = False  # so that a matrix cannot be read without its g_idx


NVFP4_SCHEME = CheckpointScheme(*NVFP4)


@dataclass(frozen=True)
class CheckpointFormat:
    """What config.json says of a quantised checkpoint.

    Attributes:
        schemes: The usual one first. Each matrix has to fit one of them.
        lowered: GPTQ's zero points are stored less one.
        layers: How many the text model runs. Any more predict further tokens.
    """

    name: str
    method: str
    schemes: tuple[CheckpointScheme, ...]
    lowered: bool = False
    layers: float = math.inf

    @property
    def scheme(self) -> QuantScheme:
        """That of most matrices, with a group of 0 for a whole row."""
        return QuantScheme(self.schemes[0].bits, self.schemes[0].columns)

    def assemble(
        self, stored: dict[str, TensorOnDisk], runs: Callable[[str], bool] | None = None
    ) -> dict[str, TensorOnDisk]:
        """The tensors with one ``QuantizedTensor`` for each quantised module that ``runs``.

        Without it, those are the text model's.
        """
        runs = runs or self._is_text
        modules: defaultdict[str, dict[str, tuple[str, TensorOnDisk]]] = defaultdict(dict)
        for name, tensor in stored.items():
            module, part = _split(name)
            if not _UNUSED.fullmatch(part):
                modules[module][part] = name, tensor
        assembled: dict[str, TensorOnDisk] = {}
        for module, named in modules.items():
            parts = {part: tensor for part, (_, tensor) in named.items()}
            if _SIGNS.isdisjoint(parts) and ("weight" not in parts or parts["weight"].is_float):
                assembled.update((name, tensor) for name, tensor in named.values() if tensor.is_float)
            elif runs(module):
                name = module if _STACKED.fullmatch(module) else f"{module}.weight"
                reader = _Module(self, module, parts)
                if bias := reader.take_optional("bias", _SCALES):
                    assembled[named["bias"][0]] = bias
                assembled[name] = reader.matrix()
        return assembled

    def _is_text(self, module: str) -> bool:
        text = TEXT_TENSOR.match(module)
        return text is not None and int(text[1] or 0) < self.layers


def _split(name: str) -> tuple[str, str]:
    """A tensor's module, and what a linear layer would call it."""
    if stacked := _STACKED.fullmatch(name):
        part = stacked[2] or "weight"
        return stacked[1], f"weight_{part}" if f"weight_{part}" in _SIGNS or part == "shape" else part
    module, _, part = name.rpartition(".")
    return module, part


@dataclass
class _Module:
    """Takes a module's tensors one by one, and refuses any that is amiss or left over."""

    format: CheckpointFormat
    name: str
    parts: dict[str, TensorOnDisk]

    def matrix(self) -> QuantizedTensor:
        method = self.format.method
        if method in ("awq", "gptq"):
            matrix = self._transposed()
        elif self._is_nvfp4():
            matrix = self._nvfp4()
        elif method == "compressed-tensors" and "weight_packed" in self.parts:
            matrix = self._stacked_packed() if _STACKED.fullmatch(self.name) else self._packed()
        else:
            matrix = self._fp8()
        if self.parts:
            raise self._refusal(f"{min(self.parts)} beside its codes")
        return matrix

    def _transposed(self) -> QuantizedTensor:
        is_awq = self.format.method == "awq"
        codes = self.take("qweight", _WORDS, (None, None))
        scales = self.take("scales", _SCALES, (None, None))
        height, width = codes.shape
        rows, columns = (8 * width, height) if is_awq else (width, 8 * height)
        zeros = self.take("qzeros", _WORDS, (scales.shape[0], -(-rows // 8)))
        schemes = self._fitting(4, (rows, columns), scales.shape[::-1])
        common = self._common((rows, columns), schemes[0], codes, scales)
        if is_awq:
            return Awq(*common, zeros, None)
        groups = self._groups("g_idx", schemes, columns)
        return Gptq(*common, zeros, groups, self.format.lowered, all(each.symmetric for each in schemes))

    def _packed(self) -> QuantizedTensor:
        codes = self.take("weight_packed", _WORDS, (None, None))
        rows, columns = codes.shape[0], 8 * codes.shape[1]
        scales = self.take("weight_scale", _SCALES, (rows, None))
        schemes = self._fitting(4, (rows, columns), scales.shape)
        self.take_optional("weight_shape", _INDICES, (2,))  # the loader holds ours against config.json
        zeros = self.parts.get("weight_zero_point")
        if zeros is not None and zeros.dtype == torch.int8:
            self.take("weight_zero_point", (torch.int8,), scales.shape)
        elif zeros is not None or not any(scheme.symmetric for scheme in schemes):
            self.take("weight_zero_point", _WORDS, (-(-rows // 8), scales.shape[1]))
        groups = self._groups("weight_g_idx", schemes, columns)
        return Packed(*self._common((rows, columns), schemes[0], codes, scales), zeros, groups)

    def _stacked_packed(self) -> QuantizedTensor:
        """Rows are packed one by one, so the experts' are one tall matrix. Only symmetric ones are known."""
        codes = self.take("weight_packed", _WORDS, (None, None, None))
        experts, rows, words = codes.shape
        scales = self.take("weight_scale", _SCALES, (experts, rows, None))
        schemes = self._fitting(4, (rows, 8 * words), scales.shape[1:])
        if not all(scheme.symmetric and not scheme.reordered for scheme in schemes):
            raise self._refusal("stacked experts with zero points or act-order")
        self.take_optional("weight_shape", _INDICES)
        return Packed(*self._common((experts, rows, 8 * words), schemes[0], codes, scales), None, None)

    def _is_nvfp4(self) -> bool:
        """Its codes are bytes and it has a global scale. Either will do, so a fault in the other is named."""
        codes = self.parts.get("weight" if self.format.method == "modelopt" else "weight_packed")
        has_bytes = codes is not None and codes.dtype == torch.uint8
        has_global_scale = "weight_scale_2" in self.parts or "weight_global_scale" in self.parts
        return NVFP4_SCHEME in self.format.schemes and (has_bytes or has_global_scale)

    def _nvfp4(self) -> QuantizedTensor:
        is_modelopt = self.format.method == "modelopt"
        codes = self.take("weight" if is_modelopt else "weight_packed", (torch.uint8,), (None, None))
        rows, columns = codes.shape[0], 2 * codes.shape[1]
        scales = self.take("weight_scale", (torch.float8_e4m3fn,), (rows, -(-columns // NVFP4.group)))
        part = "weight_scale_2" if is_modelopt else "weight_global_scale"
        if math.prod((global_scale := self.take(part, _SCALES)).shape) != 1:
            raise self._refusal(f"{part} of the shape {global_scale.shape}")
        return Nvfp4(
            *self._common((rows, columns), NVFP4_SCHEME, codes, scales), global_scale, not is_modelopt
        )

    def _fp8(self) -> QuantizedTensor:
        stack = (None,) if _STACKED.fullmatch(self.name) else ()
        codes = self.take("weight", (torch.float8_e4m3fn,), (*stack, None, None))
        *experts, rows, columns = codes.shape
        # Despite its name, it is multiplied by like the other.
        is_inverse = self.format.method == "fp8" and "weight_scale" not in self.parts
        part = "weight_scale_inv" if is_inverse else "weight_scale"
        scales = self.take(part, (*_SCALES, torch.float8_e8m0fnu))
        grid = scales.shape[len(experts) :]
        grid = (1, 1) if grid in ((), (1,)) else grid
        if list(scales.shape[: len(experts)]) != experts:
            raise self._refusal(f"{part} of the shape {scales.shape} for {experts[0]} experts")
        # Where each matrix has one scale, an expert's gate and up may keep their own.
        halves = bool(experts) and self.name.endswith("gate_up_proj") and grid == (2, 1) and rows % 2 == 0
        if halves and CheckpointScheme(8, 0, 0) in self.format.schemes:
            scheme = CheckpointScheme(8, 0, rows // 2)
        else:
            scheme = self._fitting(8, (rows, columns), grid)[0]
        if (zeros := self.parts.pop("weight_zero_point", None)) and zeros.read().float().any():
            raise self._refusal("FP8 with zero points")
        scales = replace(scales, shape=(math.prod(experts) * grid[0], grid[1]))
        return Fp8(*self._common(codes.shape, scheme, codes, scales), scheme.rows or rows)

    def _fitting(self, bits: int, shape: tuple[int, int], grid: tuple[int, ...]) -> list[CheckpointScheme]:
        """The schemes that give a matrix this many scales each way. They agree on what each one serves."""
        fitting: defaultdict[tuple[int, ...], list[CheckpointScheme]] = defaultdict(list)
        for scheme in self.format.schemes:
            if scheme == NVFP4_SCHEME:  # whose bits are no integers
                continue
            block = tuple(
                min(size or n, n) for size, n in zip((scheme.rows, scheme.columns), shape, strict=True)
            )
            if scheme.bits == bits and grid == tuple(
                -(-n // size) for size, n in zip(block, shape, strict=True)
            ):
                fitting[block].append(scheme)
        if len(fitting) != 1:
            how = "in more than one way" if fitting else "in no way"
            raise self._refusal(f"{grid} scales for {shape} {bits}-bit weights, fitting config.json {how}")
        return next(iter(fitting.values()))

    def _groups(self, part: str, schemes: list[CheckpointScheme], columns: int) -> TensorOnDisk | None:
        needed = all(scheme.reordered and 0 < scheme.columns < columns for scheme in schemes)
        return (self.take if needed else self.take_optional)(part, _INDICES, (columns,))

    def _common(
        self, shape: tuple[int, ...], scheme: CheckpointScheme, codes: TensorOnDisk, scales: TensorOnDisk
    ) -> tuple[Path, int, torch.dtype, tuple[int, ...], QuantScheme, str, int, TensorOnDisk, TensorOnDisk]:
        """The fields that every layout starts with."""
        group = min(scheme.columns or shape[-1], shape[-1])
        assert group == shape[-1] or group % GRAIN == 0 or scheme == NVFP4_SCHEME
        held = QuantScheme(scheme.bits, group)
        return codes.path, codes.offset, torch.float32, shape, held, self.name, 0, codes, scales

    def take(
        self, part: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...] | None = None
    ) -> TensorOnDisk:
        """In ``shape``, None stands for any size."""
        if (tensor := self.parts.pop(part, None)) is None:
            raise self._refusal(f"no {part}")
        if tensor.dtype not in dtypes:
            raise self._refusal(f"{part} as {tensor.dtype}")
        wanted = (None,) * len(tensor.shape) if shape is None else shape
        if len(wanted) != len(tensor.shape) or not all(
            size and expected in (None, size) for expected, size in zip(wanted, tensor.shape, strict=True)
        ):
            raise self._refusal(f"{part} of the shape {tensor.shape}")
        return tensor

    def take_optional(
        self, part: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...] | None = None
    ) -> TensorOnDisk | None:
        return self.take(part, dtypes, shape) if part in self.parts else None

    def _refusal(self, what: str) -> InvalidRequest:
        return refusal(self.format.name, f"is marked as {self.format.method}, but {self.name} has {what}")
