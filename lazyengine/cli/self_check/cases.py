"""Small models with random weights, and requests to them, that between them reach every op."""

from __future__ import annotations

import json
import random
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lazyengine.cli.self_check.random_adapter import save_random_adapter
from lazyengine.llm import LLM, client_of
from lazyengine.outputs import CompletionOutput
from lazyengine.sampling_params import SamplingParams
from lazyengine.structured_outputs import StructuredOutputsParams

LOGPROBS = 3
_ADAPTER = "adapter"
# The tokenizer has a token for each byte, and then these.
_IMAGE = "<image>"
_IMAGE_ID = 256
_NAMED_TOKENS = {"image_token": _IMAGE, "boi_token": "<boi>", "eoi_token": "<eoi>"}
_NAMED_TOKENS |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>")


@dataclass(frozen=True)
class Case:
    """A config.json, and further arguments of ``LLM``.

    Attributes:
        batches: The prompts' lengths in each call. The defaults reach the kernels for one row, for a few, for
            a tile of them and for a long prefill. A graph would pad a batch that is no power of two.
        drafts: Whether it speculates by prompt lookup when it runs at full speed. A head always drafts.
        assistant: The config.json of a draft model.
        image_processor: Its preprocessor_config.json, if it sees.
        adapter_rank: Unless it is 0, every other request has a live adapter of that rank.
    """

    name: str
    config: Mapping[str, Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    batches: tuple[tuple[int, ...], ...] = ((300, 1, 70, 9), (40,), (9,) * 16)
    drafts: bool = False
    assistant: Mapping[str, Any] | None = None
    image_processor: Mapping[str, Any] | None = None
    adapter_rank: int = 0

    def build(self, **arguments: Any) -> LLM:
        """Every engine of a case has the same weights."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.config))
            if self.image_processor is not None:
                Path(folder, "preprocessor_config.json").write_text(json.dumps(self.image_processor))
            _byte_tokenizer().save_pretrained(folder)
            if self.assistant is not None:
                (assistant := Path(folder, "assistant")).mkdir()
                (assistant / "config.json").write_text(json.dumps(self.assistant))
                arguments["speculative_config"] = {"model": assistant}
            if self.adapter_rank:
                adapter = save_random_adapter(Path(folder, _ADAPTER), self.config, self.adapter_rank)
                arguments["lora_modules"] = {_ADAPTER: adapter}
            return LLM(folder, load_format="dummy", **{**self.arguments, **arguments})

    def answer(self, llm: LLM) -> list[CompletionOutput]:
        """The same requests each time. Between them they use every stage of sampling."""
        params = partial(SamplingParams, max_tokens=4, logprobs=LOGPROBS, seed=0)
        styles = [
            params(ignore_eos=True, temperature=0.8, top_k=50, top_p=0.9),
            params(ignore_eos=True, temperature=0),
            params(ignore_eos=True, min_p=0.3, repetition_penalty=1.3, frequency_penalty=0.5),
        ]
        text_config = self.config.get("text_config", self.config)
        tokens = partial(random.Random(0).choices, range(text_config["vocab_size"]))
        calls: list[tuple[list[Any], list[SamplingParams]]] = [
            ([tokens(k=length) for length in batch], [styles[i % len(styles)] for i in range(len(batch))])
            for batch in self.batches
        ]
        # Alone, because a sequence sits out the steps for which its mask is late.
        calls.append(([tokens(k=2)], [params(structured_outputs=StructuredOutputsParams(regex="[a-z]{9}"))]))
        if self.drafts:  # an answer that repeats its prompt, so that drafts are made and accepted
            calls.append(([[7] * 8], [params(max_tokens=12, logit_bias={7: 100})]))
        elif client_of(llm).config.speculation is not None:
            # So hot that noise decides each token. A draft has the same noise, and is accepted.
            calls.append(([tokens(k=58)], [params(max_tokens=24, ignore_eos=True, temperature=1e4)]))
        prompter = client_of(llm).prompter
        if prompter is not None and prompter.sees_images:
            picture = Image.frombytes("RGB", (200, 130), random.Random(0).randbytes(3 * 200 * 130))
            calls.append(
                ([{"prompt": f"What is {_IMAGE}?", "multi_modal_data": {"image": picture}}], styles[1:2])
            )
        return [
            output.outputs[0]
            for prompts, each in calls
            for output in llm.generate(prompts, each, use_tqdm=False, lora_request=self._adapters(prompts))
        ]

    def _adapters(self, prompts: list[Any]) -> list[str | None]:
        return [_ADAPTER if self.adapter_rank and row % 2 == 0 else None for row in range(len(prompts))]


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_IMAGE])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", extra_special_tokens=_NAMED_TOKENS
    )


# Heads have published models' sizes, which decide a kernel's shared memory. Random weights repeat after 4,096
# rows of this width, and a larger vocabulary would have logits that tie.
_SMALL: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 4000,
    "max_position_embeddings": 1024,
}
_WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
_DENSE = {
    **_SMALL,
    **_WINDOW,
    "model_type": "qwen3",
    "use_sliding_window": True,
    "attention_bias": True,
    "intermediate_size": 6400,  # wide enough for the matmuls' widest tiles, and for split-K
}
_GEMMA = {
    **_SMALL,
    **_WINDOW,
    "model_type": "gemma4_text",
    "head_dim": 256,
    "global_head_dim": 512,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": _SMALL["vocab_size"],
}
_ASSISTANT = {
    "model_type": "gemma4_assistant",
    "text_config": {**_GEMMA, "hidden_size": 256, "hidden_size_per_layer_input": 0},
    "backbone_hidden_size": _SMALL["hidden_size"],
    "use_ordered_embeddings": True,
    "num_centroids": 125,
}
_DELTANET = {
    **_SMALL,
    **_EXPERTS,
    "model_type": "qwen3_5_moe_text",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": _EXPERTS["moe_intermediate_size"],
}
_DENSE_THEN_MOE = {**_SMALL, **_EXPERTS, "model_type": "qwen3_moe", "mlp_only_layers": [0]}
_TOWER = {"hidden_size": 144, "intermediate_size": 272}
_GEMMA_TOWER = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_GEMMA_TOWER |= {
    "head_dim": 72,
    "position_embedding_size": 64,
    "use_clipped_linears": True,
    "standardize": True,
}
_QWEN_TOWER = {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": _SMALL["hidden_size"]}


def _seeing(text: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
    kind = text["model_type"].removesuffix("_text")
    return {"model_type": kind, "text_config": text, "vision_config": vision, "image_token_id": _IMAGE_ID}


# A graph pads a step with drafts. That takes other kernels, whose rounding could change an expert's route.
_UNPADDED = {"enforce_eager": True}
CASES = (
    Case("Dense", _DENSE, drafts=True),
    Case(
        "Gemma",
        _seeing(_GEMMA, _GEMMA_TOWER),
        image_processor={"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
    ),
    Case(
        "DeltaNet, MoE",
        _seeing(_DELTANET, _QWEN_TOWER),
        image_processor={"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16},
    ),
    Case("fp8", _DENSE_THEN_MOE, {"quantization": "fp8"}),
    Case("int4", _DENSE_THEN_MOE, {"quantization": "int4"}),
    Case("nvfp4", _DENSE_THEN_MOE, {"quantization": "nvfp4"}),
    Case("Adapter", {**_SMALL, "model_type": "llama"}, batches=((70, 1, 9, 5), (9,) * 16), adapter_rank=24),
    Case("MTP head", {**_DELTANET, "mtp_num_hidden_layers": 1}, _UNPADDED, batches=((70, 9),)),
    Case("Assistant", _GEMMA, _UNPADDED, batches=((70, 9),), assistant=_ASSISTANT),
)
# For timing. A GPU's has 2 GiB of weights, far more than its L2 cache.
TIMED_ON_A_CPU = Case("Cold lease", {**_SMALL, "model_type": "llama"})
TIMED_ON_A_GPU = Case(
    "Cold lease",
    {**TIMED_ON_A_CPU.config, "num_hidden_layers": 20, "hidden_size": 2048, "intermediate_size": 8192},
)
