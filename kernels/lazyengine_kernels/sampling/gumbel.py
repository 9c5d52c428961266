"""Gumbel noise that is a function of (seed, position, token) and nothing else.

The argmax of logits plus noise is a sample from their softmax (the Gumbel-max trick). Unlike inverse-CDF
sampling, it hardly ever changes when rounding moves the logits, so a resumed answer comes out the same.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lazyengine_kernels.runtime.language import jit, tl


def reference(seed: int, position: int, tokens: np.ndarray) -> np.ndarray:
    def mix(x: Any) -> Any:
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x2C1B3C6D)
        return x ^ x >> 16

    low, high, counter = np.array([[seed & 0xFFFFFFFF], [seed >> 32], [position]], np.uint32)
    first = mix(low + mix(counter))
    second = mix(high + mix(counter ^ first))
    bits = mix(mix(tokens.astype(np.uint32) + first) ^ second)
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * np.float32(2**-32), np.float32(1 - 2**-24))
    return -np.log(-np.log1p(-uniform))


@jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return x ^ (x >> 16)


@jit
def gumbel_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    counter = position.to(tl.uint32)
    first = _mix(seed.to(tl.uint32) + _mix(counter))
    second = _mix((seed >> 32).to(tl.uint32) + _mix(counter ^ first))
    bits = _mix(_mix(tokens.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # The winning tokens have the smallest `uniform`, which 1 - uniform would round away. Hence the series.
    series = uniform * (1 + uniform * (0.5 + uniform * (0.33333334 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))
