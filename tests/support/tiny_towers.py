"""Random models that see images, with a tokenizer of bytes, and transformers as the oracle for them."""

import copy
import importlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.utils import is_torchvision_available

from lazyengine import SamplingParams
from lazyengine.internals.transformers import processor_class
from lazyengine.models.vision.families import VISION_FAMILIES
from tests.support import tiny_families as text
from tests.support.published_shapes import with_tower
from tests.support.tiny import SHAPE, randomise

VOCABULARY = 320
_CONTROLS = [
    *("<pad>", "<end>", "<turn>", "<image>", "<video>", "<|video|>", "<boi>", "<eoi>", "<row>", "<audio>"),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
]
IDS = {token: 256 + index for index, token in enumerate(_CONTROLS)}
# Like Qwen's with its reasoning, it opens an answer with something that later turns leave out.
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant:Hm.{% endif %}"
)
# transformers would take these tokens of an answer for further images.
NO_MEDIA = {IDS[token]: -100 for token in ("<image>", "<|image_pad|>", "<|video_pad|>")}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5, logit_bias=NO_MEDIA)


class Recipe(NamedTuple):
    """``image`` is what the template writes for one, and ``tokens`` the tokenizer's named ones."""

    kind: str
    text: dict
    vision: dict
    whole: dict
    image_processor: str
    pixels: dict
    image: str = "<image>"
    processor: Mapping = MappingProxyType({})
    tokens: Mapping = MappingProxyType({})


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(sections)}}


_WIDTH = SHAPE["hidden_size"]
_VIT = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_VIT = {"hidden_size": 24, "intermediate_size": 40, "depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 25, "out_hidden_size": _WIDTH}
_QWEN3_VL = Recipe(
    "qwen3_vl",
    {"num_hidden_layers": 3, "head_dim": 16, **_mrope(4, 2, 2)},
    _QWEN3_VIT | {"deepstack_visual_indexes": [0, 1]},
    {"image_token_id": IDS["<|image_pad|>"], "video_token_id": IDS["<|video_pad|>"]},
    "Qwen2VLImageProcessor",
    {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1 << 24}},
    "<|vision_start|><|image_pad|><|vision_end|>",
)
_GEMMA_TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_GEMMA_TOKENS |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>")
_GEMMA4_VIT = _VIT | {
    "num_key_value_heads": 2,
    "head_dim": 12,
    "patch_size": 2,
    "position_embedding_size": 200,
}
_GEMMA4 = Recipe(
    "gemma4",
    text.GEMMA4_MOE,
    _GEMMA4_VIT | {"standardize": True},
    {"image_token_id": IDS["<image>"]},
    "Gemma4ImageProcessor",
    {"patch_size": 2, "max_soft_tokens": 140},
    tokens=_GEMMA_TOKENS,
)
_IDEFICS3 = Recipe(
    "idefics3",
    {"model_type": "llama"},
    _VIT | {"image_size": 32, "patch_size": 4},
    {"image_token_id": IDS["<image>"], "scale_factor": 2, "pad_token_id": IDS["<pad>"]},
    "Idefics3ImageProcessor",
    {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    processor={"image_seq_len": 16},
)
_CLIP = _VIT | {"model_type": "clip_vision_model", "image_size": 36, "patch_size": 4}
_CLIP_PIXELS = {"size": {"shortest_edge": 36}, "crop_size": {"height": 36, "width": 36}}
_LLAVA = Recipe(
    "llava",
    {"model_type": "llama"},
    _CLIP,
    {"image_token_index": IDS["<image>"]},
    "CLIPImageProcessor",
    _CLIP_PIXELS,
    processor={
        "patch_size": 4,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    },
)
_PINPOINTS = {"image_grid_pinpoints": [[36, 72], [72, 36]]}
_MISTRAL3 = Recipe(
    "mistral3",
    text.MINISTRAL3 | {"model_type": "ministral3"},
    _VIT | {"model_type": "pixtral", "head_dim": 12, "image_size": 128, "patch_size": 4},
    {"image_token_index": IDS["<image>"]},
    "PixtralImageProcessor",
    {"size": {"longest_edge": 128}, "patch_size": 4},
    processor={"patch_size": 4, "spatial_merge_size": 2}
    | {"image_token": "<image>", "image_break_token": "<row>", "image_end_token": "<eoi>"},
)

NATIVE_TOWERS = {
    "qwen2.5-vl": _QWEN3_VL._replace(
        kind="qwen2_5_vl",
        text=_mrope(2, 2, 2),
        vision=_QWEN_VIT | {"out_hidden_size": _WIDTH, "window_size": 24, "fullatt_block_indexes": [1]},
    ),
    "qwen3-vl": _QWEN3_VL,
    "qwen3-vl-moe": _QWEN3_VL._replace(
        kind="qwen3_vl_moe", text=_QWEN3_VL.text | text.EXPERTS | {"moe_intermediate_size": 20}
    ),
    "qwen3.5": _QWEN3_VL._replace(kind="qwen3_5", text=text.QWEN3_5, vision=_QWEN3_VIT),
    "qwen3.5-moe": _QWEN3_VL._replace(kind="qwen3_5_moe", text=text.QWEN3_5_MOE, vision=_QWEN3_VIT),
    "gemma3": Recipe(
        "gemma3",
        text.GEMMA3 | {"final_logit_softcapping": None},
        _VIT | {"image_size": 72, "patch_size": 4},
        {"image_token_index": IDS["<image>"], "mm_tokens_per_image": 81},
        "Gemma3ImageProcessor",
        {"size": {"height": 72, "width": 72}},
        "<boi>",
        {"image_seq_length": 81},
        _GEMMA_TOKENS,
    ),
    "gemma4": _GEMMA4,
    "gemma4-small": _GEMMA4._replace(
        text=text.GEMMA4_SMALL
        | {"use_bidirectional_attention": None, "vocab_size_per_layer_input": VOCABULARY},
        vision=_GEMMA4_VIT | {"use_clipped_linears": True},
    ),
    "gemma4-unified": _GEMMA4._replace(
        kind="gemma4_unified",
        text=text.GEMMA4 | text.KEYS_AS_VALUES,
        vision={"mm_embed_dim": 24, "output_proj_dims": 24, "patch_size": 2, "mm_posemb_size": 70},
    ),
    "idefics3": _IDEFICS3,
    # Like SmolVLM2's 384 and 14, its sizes leave pixels over and make its positions round.
    "smolvlm": _IDEFICS3._replace(
        kind="smolvlm",
        vision=_VIT | {"image_size": 55, "patch_size": 2},
        whole=_IDEFICS3.whole | {"scale_factor": 3},
        image_processor="SmolVLMImageProcessor",
        pixels={"size": {"longest_edge": 55}, "max_image_size": {"longest_edge": 55}},
        processor={"image_seq_len": 81},
    ),
}
MODULE_TOWERS = {
    "llava": _LLAVA,
    "vipllava": _LLAVA._replace(kind="vipllava", whole=_LLAVA.whole | {"vision_feature_layers": [-1, 1]}),
    "llava-next": _LLAVA._replace(
        kind="llava_next",
        text={"model_type": "mistral", "sliding_window": 70},
        whole=_LLAVA.whole | _PINPOINTS,
        image_processor="LlavaNextImageProcessor",
        pixels=_CLIP_PIXELS | _PINPOINTS,
    ),
    "mistral3": _MISTRAL3,
    # As mistral-community/pixtral-12b is published.
    "pixtral": _MISTRAL3._replace(
        kind="llava",
        text={"model_type": "mistral"},
        whole=_MISTRAL3.whole | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        processor=_MISTRAL3.processor | {"spatial_merge_size": 1},
    ),
    "lighton-ocr": _MISTRAL3._replace(
        kind="lighton_ocr",
        text={"model_type": "qwen3", "head_dim": 16},
        whole={"image_token_id": IDS["<image>"]},
        processor={"patch_size": 4, "spatial_merge_size": 2},
        tokens={"image_token": "<image>", "image_break_token": "<row>", "image_end_token": "<eoi>"},
    ),
    "internvl": Recipe(
        "internvl",
        {"model_type": "qwen2"},
        _VIT | {"image_size": 32, "patch_size": 4},
        {"image_token_id": IDS["<image>"]},
        "GotOcr2ImageProcessor",
        {"size": {"height": 32, "width": 32}, "max_patches": 6},
        processor={"image_seq_length": 16},
        tokens={"context_image_token": "<image>", "video_token": "<video>"}
        | {"start_image_token": "<boi>", "end_image_token": "<eoi>"},
    ),
}
TOWERS = NATIVE_TOWERS | MODULE_TOWERS

# For each of the published towers: the recipe with the same tokens, and its processors' real settings.
_QWEN3_PIXELS = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 1 << 24}}
_PUBLISHED_PROCESSORS = {
    "qwen3.5": (_QWEN3_VL, _QWEN3_PIXELS, {}),
    "qwen3-vl": (_QWEN3_VL, _QWEN3_PIXELS, {}),
    "qwen2.5-vl": (_QWEN3_VL, {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}, {}),
    "gemma-3": (TOWERS["gemma3"], {"size": {"height": 896, "width": 896}}, {}),
    "gemma-4": (_GEMMA4, {}, {}),
    "gemma-4-e2b": (_GEMMA4, {}, {}),
    "gemma-4-unified": (_GEMMA4, {}, {}),
    "smolvlm2": (
        TOWERS["smolvlm"],
        {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}},
        {"image_seq_len": 81},
    ),
}


def published_recipe(name, text, depth=None):
    """A published tower at its real width, before the text model with those settings."""
    tiny, pixels, processor = _PUBLISHED_PROCESSORS[name]
    config = with_tower(name, text, depth)
    kind, text, vision = (config.pop(key) for key in ("model_type", "text_config", "vision_config"))
    ids = {key: value for key, value in tiny.whole.items() if "token_i" in key}
    return tiny._replace(
        kind=kind, text=text, vision=vision, whole=ids | config, pixels=pixels, processor=processor
    )


def byte_tokenizer(recipe):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_CONTROLS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        pad_token="<pad>",
        extra_special_tokens=dict(recipe.tokens),
        chat_template=TEMPLATE.replace("IMAGE", recipe.image),
    )


def save_processor(folder, recipe):
    byte_tokenizer(recipe).save_pretrained(folder)
    settings = {"image_processor_type": recipe.image_processor, **recipe.pixels}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    Path(folder, "processor_config.json").write_text(json.dumps(dict(recipe.processor)))


def config_of(recipe):
    return AutoConfig.for_model(
        recipe.kind,
        text_config=copy.deepcopy(SHAPE | {"vocab_size": VOCABULARY} | recipe.text),
        vision_config=copy.deepcopy(recipe.vision),
        **copy.deepcopy(recipe.whole),
    )


def random_model(recipe):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config_of(recipe)).eval()
    randomise(model)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.ndim > 3:  # a convolution
            tensor.data.normal_(0, tensor[0].numel() ** -0.5)
        elif name.endswith(("_min", "_max")):  # tight enough to clip many values
            tensor.data.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.data.normal_(1, 0.3)
    return model


def save_seeing(folder, recipe):
    """Save a model in fp32, with its tokenizer and processor, and return the oracle for it."""
    model = random_model(recipe)
    model.save_pretrained(folder)
    save_processor(folder, recipe)
    return Oracle(model, recipe)


class Oracle:
    """transformers' processor, on a whole conversation at once, and then one pass through its model."""

    def __init__(self, model, recipe):
        self.model = model
        self._kind = recipe.kind
        is_pixtral = (recipe.kind, recipe.vision.get("model_type")) == ("llava", "pixtral")
        kind = _processor_class("PixtralProcessor" if is_pixtral else VISION_FAMILIES[recipe.kind].processor)
        lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *arguments: None})
        self._tokenizer = byte_tokenizer(recipe)
        images = getattr(transformers, f"{recipe.image_processor}Pil")(**recipe.pixels)
        parts = dict.fromkeys(kind.get_attributes()) | {
            "image_processor": images,
            "tokenizer": self._tokenizer,
        }
        self._processor = lenient(**parts, **recipe.processor)

    def inputs(self, messages, **options):
        return self.batch([messages], **options)

    def batch(self, conversations, **options):
        """The processor's outputs, padded on the left if there are several."""
        prompts = self._tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, tokenize=False
        )
        images = [_images_in(messages) for messages in conversations]
        if not any(images):
            return dict(self._tokenizer(prompts, return_tensors="pt"))
        if len(prompts) > 1:
            options |= {"padding": True, "padding_side": "left"}
        inputs = dict(self._processor(text=prompts, images=images, return_tensors="pt", **options))
        return _with_large_patches(inputs) if self._kind == "gemma4_unified" else inputs

    @torch.inference_mode()
    def logprobs(self, inputs, answer, model=None):
        """Row i is the distribution of token i + 1 of the prompt and the ``answer``."""
        if self._kind == "smolvlm" and transformers.__version__.startswith("5.20."):
            pytest.skip(
                "This version of transformers needs an image's tokens to be a multiple of patch_size."
            )
        model = model or self.model
        inputs = {name: tensor for name, tensor in inputs.items() if name != "attention_mask"}
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer], dtype=torch.int64)], 1)
        for name, tensor in inputs.items():
            if name.endswith("token_type_ids"):
                tensor = torch.nn.functional.pad(tensor, (0, len(answer)))
            inputs[name] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        if self._kind == "gemma4_unified" and "pixel_values" in inputs:
            inputs["attention_mask"] = _unified_masks(model.config, inputs["mm_token_type_ids"][0])
        return model(**inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()

    def error(self, messages, output, **options):
        """The most by which a log-probability that ``output`` reports differs."""
        inputs = self.inputs(messages, **options)
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        completion = output.outputs[0]
        reported = (output.prompt_logprobs or [None])[1:] + completion.logprobs
        expected = self.logprobs(inputs, completion.token_ids[:-1])[-len(reported) :].tolist()
        return max(
            abs(entry.logprob - row[token])
            for entries, row in zip(reported, expected, strict=True)
            for token, entry in entries.items()
        )


def _images_in(messages):
    parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
    return [part["image"] for part in parts if part["type"] == "image"]


def _processor_class(name):
    if name == "Idefics3Processor" and transformers.__version__.startswith("5.17."):
        pytest.importorskip("torchvision")  # later versions can do with Pillow
    if name != "PixtralProcessor" or is_torchvision_available():
        return processor_class(name)
    # It imports torchvision for one function, which it does not call here.
    package = "transformers.models.pixtral"
    with mock.patch.dict(sys.modules, {f"{package}.image_processing_pixtral": mock.Mock()}):
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def _unified_masks(config, is_image):
    """Its ``forward`` opens an image in all layers. Its documentation, and ``generate``, in sliding ones."""
    at = torch.arange(len(is_image), device=is_image.device)
    run = (is_image.diff(prepend=is_image[:1] * 0) > 0).cumsum(0) * is_image
    causal = at[None, :] <= at[:, None]
    same_image = (run[None, :] == run[:, None]) & (run > 0)
    near = at[None, :] > at[:, None] - config.text_config.sliding_window
    return {
        "full_attention": causal[None, None],
        "sliding_attention": ((causal | same_image) & near)[None, None],
    }


def _with_large_patches(inputs):
    """Each square of nine patches as one, by the unified processor's own function where that imports."""
    patches, positions = inputs["pixel_values"], inputs["image_position_ids"]
    large = torch.zeros(len(patches), patches.shape[1] // 9, 9 * patches.shape[2])
    places = torch.full((*large.shape[:2], 2), -1)
    for index, (own, at) in enumerate(zip(patches, positions, strict=True)):
        width, height = (at.max(0).values + 1).tolist()
        own, at, count = own[: width * height], at[: width * height], width * height // 9
        if is_torchvision_available():
            from transformers.models.gemma4_unified.image_processing_gemma4_unified import patches_merge

            (large[index, :count],), (places[index, :count],) = patches_merge(own[None], at[None], count)
            continue
        side = round((own.shape[1] / 3) ** 0.5)
        picture = own.view(height, width, side, side, 3).transpose(1, 2).reshape(height * side, -1, 3)
        large[index, :count] = torch.stack(
            [square.flatten() for band in picture.split(3 * side) for square in band.split(3 * side, 1)]
        )
        places[index, :count] = torch.cartesian_prod(
            torch.arange(height // 3), torch.arange(width // 3)
        ).flip(1)
    return inputs | {"pixel_values": large, "image_position_ids": places}
