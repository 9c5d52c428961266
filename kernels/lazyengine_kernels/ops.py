"""Every op, bound to one of its two implementations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec

from lazyengine_kernels.attention import decode as decode_attention
from lazyengine_kernels.attention import prefill as prefill_attention
from lazyengine_kernels.attention import rope_and_store
from lazyengine_kernels.deltanet import conv1d
from lazyengine_kernels.deltanet import decode as decode_delta
from lazyengine_kernels.deltanet import prefill as prefill_delta
from lazyengine_kernels.linear import matmul, matvec
from lazyengine_kernels.moe import matmul as moe_matmul
from lazyengine_kernels.moe import matvec as moe_matvec
from lazyengine_kernels.moe import route
from lazyengine_kernels.pointwise import add_norm, copy, gate, gather, rms_norm, scale_softcap
from lazyengine_kernels.quant import act_order, unpack
from lazyengine_kernels.quant import matmul as quant_matmul
from lazyengine_kernels.quant import matvec as quant_matvec
from lazyengine_kernels.runtime.launcher import Launcher
from lazyengine_kernels.sampling import logprobs, penalties, sample, token_mask

P = ParamSpec("P")


class Ops:
    """Triton kernels through ``gpu``, or the torch references if it is None.

    Ops write into their first argument. A variant depends on the number of rows only through the next
    power of two, so running each power of two once finds every variant.
    """

    def __init__(self, gpu: Launcher | None) -> None:
        def bind(
            reference: Callable[P, None], launch: Callable[Concatenate[Launcher, P], None]
        ) -> Callable[P, None]:
            return reference if gpu is None else partial(launch, gpu)

        self.act_order_gather = bind(act_order.reference, act_order.launch)
        self.add_norm = bind(add_norm.reference, add_norm.launch)
        self.conv1d = bind(conv1d.reference, conv1d.launch)
        self.copy = bind(copy.reference, copy.launch)
        self.decode_attention = bind(decode_attention.reference, decode_attention.launch)
        self.decode_delta = bind(decode_delta.reference, decode_delta.launch)
        self.gate = bind(gate.reference, gate.launch)
        self.gather = bind(gather.reference, gather.launch)
        self.logprobs = bind(logprobs.reference, logprobs.launch)
        self.matmul = bind(matmul.reference, matmul.launch)
        self.matvec = bind(matvec.reference, matvec.launch)
        self.moe_matmul = bind(moe_matmul.reference, moe_matmul.launch)
        self.moe_matvec = bind(moe_matvec.reference, moe_matvec.launch)
        self.penalties = bind(penalties.reference, penalties.launch)
        self.prefill_attention = bind(prefill_attention.reference, prefill_attention.launch)
        self.prefill_delta = bind(prefill_delta.reference, prefill_delta.launch)
        self.quant_matmul = bind(quant_matmul.reference, quant_matmul.launch)
        self.quant_matvec = bind(quant_matvec.reference, quant_matvec.launch)
        self.rms_norm = bind(rms_norm.reference, rms_norm.launch)
        self.rope_and_store = bind(rope_and_store.reference, rope_and_store.launch)
        self.route = bind(route.reference, route.launch)
        self.sample = bind(sample.reference, sample.launch)
        self.scale_softcap = bind(scale_softcap.reference, scale_softcap.launch)
        self.token_mask = bind(token_mask.reference, token_mask.launch)
        self.unpack = bind(unpack.reference, unpack.launch)
