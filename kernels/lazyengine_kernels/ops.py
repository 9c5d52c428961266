"""Every op, bound to one of its two implementations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import ParamSpec, Protocol

from lazyengine_kernels.attention import decode as decode_attention
from lazyengine_kernels.attention import prefill as prefill_attention
from lazyengine_kernels.attention import rope_and_store
from lazyengine_kernels.deltanet import carry_hidden, conv1d
from lazyengine_kernels.deltanet import decode as decode_delta
from lazyengine_kernels.deltanet import fold as fold_delta
from lazyengine_kernels.deltanet import prefill as prefill_delta
from lazyengine_kernels.deltanet import verify as verify_delta
from lazyengine_kernels.fp8 import matmul as fp8_matmul
from lazyengine_kernels.fp8 import quantize as fp8_quantize
from lazyengine_kernels.linear import matmul, matvec
from lazyengine_kernels.lora import matmul as lora_matmul
from lazyengine_kernels.lora import matvec as lora_matvec
from lazyengine_kernels.moe import matmul as moe_matmul
from lazyengine_kernels.moe import matvec as moe_matvec
from lazyengine_kernels.moe import route
from lazyengine_kernels.pointwise import (
    add_norm,
    average_pool,
    clamp,
    copy,
    embedding_bag,
    gate,
    gather,
    layer_norm,
    rms_norm,
    scale_softcap,
)
from lazyengine_kernels.quant import act_order, unpack
from lazyengine_kernels.quant import matmul as quant_matmul
from lazyengine_kernels.quant import matvec as quant_matvec
from lazyengine_kernels.runtime.launcher import Launcher
from lazyengine_kernels.sampling import logprobs, penalties, sample, token_mask
from lazyengine_kernels.speculation import accept_drafts, centroid_logits, join, locate_draft, locate_rows

P = ParamSpec("P")


class _Op(Protocol[P]):
    """An op's module."""

    def reference(self, *args: P.args, **kwargs: P.kwargs) -> None: ...

    def launch(self, launcher: Launcher, /, *args: P.args, **kwargs: P.kwargs) -> None: ...


class Ops:
    """Triton kernels through ``launcher``, or the torch references if it is None.

    Ops write into their first argument. A variant depends on the number of rows only through the next
    power of two, so running each power of two once finds every variant.
    """

    def __init__(self, launcher: Launcher | None) -> None:
        def bind(op: _Op[P]) -> Callable[P, None]:
            return op.reference if launcher is None else partial(op.launch, launcher)

        self.accept_drafts = bind(accept_drafts)
        self.act_order_gather = bind(act_order)
        self.add_norm = bind(add_norm)
        self.average_pool = bind(average_pool)
        self.carry_hidden = bind(carry_hidden)
        self.centroid_logits = bind(centroid_logits)
        self.clamp = bind(clamp)
        self.conv1d = bind(conv1d)
        self.copy = bind(copy)
        self.decode_attention = bind(decode_attention)
        self.decode_delta = bind(decode_delta)
        self.embedding_bag = bind(embedding_bag)
        self.fold_delta = bind(fold_delta)
        self.fp8_matmul = bind(fp8_matmul)
        self.fp8_quantize = bind(fp8_quantize)
        self.gate = bind(gate)
        self.gather = bind(gather)
        self.join = bind(join)
        self.layer_norm = bind(layer_norm)
        self.locate_draft = bind(locate_draft)
        self.locate_rows = bind(locate_rows)
        self.logprobs = bind(logprobs)
        self.lora_matmul = bind(lora_matmul)
        self.lora_matvec = bind(lora_matvec)
        self.matmul = bind(matmul)
        self.matvec = bind(matvec)
        self.moe_matmul = bind(moe_matmul)
        self.moe_matvec = bind(moe_matvec)
        self.penalties = bind(penalties)
        self.prefill_attention = bind(prefill_attention)
        self.prefill_delta = bind(prefill_delta)
        self.quant_matmul = bind(quant_matmul)
        self.quant_matvec = bind(quant_matvec)
        self.rms_norm = bind(rms_norm)
        self.rope_and_store = bind(rope_and_store)
        self.route = bind(route)
        self.sample = bind(sample)
        self.scale_softcap = bind(scale_softcap)
        self.token_mask = bind(token_mask)
        self.unpack = bind(unpack)
        self.verify_delta = bind(verify_delta)
