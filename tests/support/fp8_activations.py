"""transformers with FP8 activations, as an oracle."""

import torch

from tests.support.rounding import INPUTS, OTHERS
from tests.support.tiny import oracle_logprobs


def rounding_the_first(count):
    """Like `oracle_logprobs`, with FP8 activations for so many tokens: those that were in large steps."""

    def round_inputs(module, arguments):
        x = arguments[0].float()
        scales = x.abs().amax(-1, keepdim=True) * (1 / 448)
        rounded = (x * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales
        return torch.cat([rounded[..., :count, :], x[..., count:, :]], -2).to(arguments[0].dtype)

    def logprobs(model, tokens):
        hooks = [
            module.register_forward_pre_hook(round_inputs)
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and _is_projection(name)
        ]
        try:
            return oracle_logprobs(model, tokens)
        finally:
            for hook in hooks:
                hook.remove()

    return logprobs


def _is_projection(name):
    """In a PEFT model that is the base layer, and not the adapter's factors."""
    weight = name.removesuffix(".base_layer") + ".weight"
    return INPUTS.search(weight) or OTHERS.search(weight)
