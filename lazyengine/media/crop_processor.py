"""Processes images one by one for the native backend, and remembers them for a chat's later turns."""

from __future__ import annotations

import copy
import hashlib
import inspect
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image, ImageOps

# In transformers 5.17, the package's own name for it is a stub unless torchvision is installed.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from lazyengine import limits
from lazyengine.core.media import Crop, Media, find_runs
from lazyengine.errors import InvalidRequest
from lazyengine.internals.transformers import check_transformers, processor_class
from lazyengine.media.images import ImageSource
from lazyengine.media.pixtral import PixtralProcessor
from lazyengine.media.processor import ImageProcessor, ImagePrompt
from lazyengine.validation import as_int, field_of, short_cause, wrong_value

# Pixtral's processors give an icon one token, on which its tower fails, and a line of text none.
_MIN_TOKENS = 2
_PADDED_SIDES = (56, 1024)


class ImageFormat(NamedTuple):
    """How a model takes images. Fields that are not described here are as in ``VisionFamily``.

    Attributes:
        token: The id of the tokens that embeddings take the place of.
        cut: Gives images' crops, from their processor's arrays, their number of such tokens, and a digest.
        longest_run: If the decoder attends both ways within a crop, the most tokens of one. Otherwise 0.
        startup_s: As in ``Media``.
    """

    processor: str
    image_processor: str | None
    around: tuple[str, str]
    max_pixels: int | None
    token: int
    cut: Callable[[Mapping[str, Any], int, bytes], list[Crop]]
    longest_run: int
    startup_s: float


class _Processed(NamedTuple):
    text: str  # which takes the marker's place
    crops: list[Crop]

    @property
    def size(self) -> int:
        return sum(crop.size for crop in self.crops)


class CropProcessor(ImageProcessor):
    def __init__(self, name: str, hub_options: dict[str, Any], tokenizer: Any, form: ImageFormat) -> None:
        super().__init__(name, hub_options, partial(_load, name, hub_options, tokenizer, form))
        self.around = form.around
        self._form = form
        self._recent: OrderedDict[bytes, _Processed] = OrderedDict()
        self._lock = threading.Lock()

    def check(self, options: object) -> dict[str, Any]:
        checked = super().check(options)
        return checked if self._form.max_pixels is None else _checked_bounds(checked)

    def process(self, given: ImagePrompt) -> tuple[list[int], Media]:
        self.require()
        form = self._form
        images = self._process_all(given)
        crops = [crop for image in images for crop in image.crops]
        needed = sum(crop.num_tokens for crop in crops)
        if isinstance(given.prompt, str):
            tokens = given.encode(self._expand_text(given, given.prompt, images))
        elif given.prompt.count(form.token) == needed:  # a processor has filled them out already
            tokens = given.prompt
        else:
            tokens = self._expand_ids(given, given.prompt, images)
        return tokens, self._place(tokens, crops, given.field)

    def adopt(self, tokens: list[int], arrays: Mapping[str, np.ndarray]) -> Media:
        self.require()
        try:
            crops = self._cut(arrays, tokens.count(self._form.token), b"")
        except Exception as error:  # the arrays can be anything
            raise InvalidRequest(
                f"The processor's arrays do not fit the model's vision tower ({short_cause(error)}). Pass "
                "all that the model's own processor gives.",
                field="pixel_values",
            ) from error
        return self._place(tokens, [replace(crop, digest=_digest(crop)) for crop in crops], "pixel_values")

    def _place(self, tokens: list[int], crops: list[Crop], field: str) -> Media:
        form = self._form
        needed = sum(crop.num_tokens for crop in crops)
        indices = [index for index, token in enumerate(tokens) if token == form.token]
        if len(indices) != needed:
            raise InvalidRequest(
                f"The images need {needed:,} image tokens, and the prompt has {len(indices):,}. Keep the "
                "model's image tokens out of system and assistant messages, and use its own tokenizer.",
                field=field,
            )
        runs = find_runs(indices, crops)
        bidirectional = form.longest_run > 0
        if any(run.first and (bidirectional or run.crop.columns) for run in runs):
            raise InvalidRequest(
                "The prompt has other tokens between the tokens of one image, which this model reads as a "
                f"whole. Write {str(self.marker).join(self.around)} once for each image.",
                field=field,
            )
        cost = sum(crop.cost for crop in crops)
        return Media(cost, runs=runs, startup_s=form.startup_s, bidirectional=bidirectional)

    def _process_all(self, given: ImagePrompt) -> list[_Processed]:
        """It stops at the first image that is too many."""
        images = []
        room = given.room
        for source in given.images:
            images.append(self._remembered(given, source))
            tokens = sum(crop.num_tokens for image in images for crop in image.crops)
            if room is not None and room.keep is None and tokens > room.context:
                raise InvalidRequest(
                    f"The images take {tokens:,} tokens or more, and max_model_len is {room.context:,}. "
                    f"Put fewer or smaller ones in {given.field}.",
                    field=given.field,
                )
        return images

    def _remembered(self, given: ImagePrompt, source: ImageSource) -> _Processed:
        try:
            # A hit shows in timing, so it is only for callers with the same salt.
            settings = pickle.dumps((repr(given.salt), sorted(given.options.items())))
        except Exception as error:  # an option can be any object
            raise given.failure(error) from error
        digest = hashlib.sha256(source.digest + settings).digest()
        with self._lock:
            processed = self._recent.get(digest)
        if processed is None:
            with self._turn_for(given, [source]):
                processed = self._process_one(given, source, digest)
        with self._lock:
            self._recent[digest] = processed
            self._recent.move_to_end(digest)
            size = sum(each.size for each in self._recent.values())
            while size > limits.IMAGE_CACHE_BYTES or len(self._recent) > limits.IMAGE_CACHE_ENTRIES:
                size -= self._recent.popitem(last=False)[1].size
        return processed

    def _process_one(self, given: ImagePrompt, source: ImageSource, digest: bytes) -> _Processed:
        image = source.open()
        try:
            text, count, arrays = self._run(image, given.options)
            if count < _MIN_TOKENS:
                text, count, arrays = self._run(_padded(image), given.options)
            return _Processed(text, self._cut(arrays, count, digest))
        except Exception as error:
            raise given.failure(error) from error

    def _run(self, image: Image.Image, options: dict[str, Any]) -> tuple[str, int, Mapping[str, Any]]:
        """The text that takes the marker's place, how many image tokens it has, and the arrays."""
        inputs = self.require()(
            text=[self.marker],
            images=[[image]],
            padding=False,
            return_text_replacement_offsets=True,
            **self._with_size(options),
        )
        ((replaced,),) = inputs.pop("text_replacement_offsets")
        return replaced["replacement"], list(inputs.pop("input_ids")[0]).count(self._form.token), inputs

    def _cut(self, arrays: Mapping[str, Any], count: int, digest: bytes) -> list[Crop]:
        form = self._form
        if not count:
            raise ValueError("it gave an image no tokens")
        crops = form.cut(arrays, count, digest)
        if (made := sum(crop.num_tokens for crop in crops)) != count:
            raise ValueError(f"it gave an image {count:,} tokens, and the tower would give it {made:,}")
        if 0 < form.longest_run < (longest := max(crop.num_tokens for crop in crops)):
            raise ValueError(f"an image may have {form.longest_run:,} tokens, and one has {longest:,}")
        return crops

    def _with_size(self, options: dict[str, Any]) -> dict[str, Any]:
        """Qwen's bounds on pixels, as the one option that every version of its processor takes."""
        if self._form.max_pixels is None:
            return options
        options = dict(options)
        saved = self.require().image_processor.size
        size = dict(options.pop("size", None) or {})
        least = options.pop("min_pixels", None) or size.get("shortest_edge")
        most = options.pop("max_pixels", None) or size.get("longest_edge")
        most = most or max(least or 0, min(saved["longest_edge"], self._form.max_pixels))
        least = least or min(saved["shortest_edge"], most)
        return options | {"size": {"shortest_edge": least, "longest_edge": most}}

    def _expand_text(self, given: ImagePrompt, text: str, images: list[_Processed]) -> str:
        first, *rest = text.split(self.marker)
        self._check_markers(given, len(rest))
        return first + "".join(image.text + after for image, after in zip(images, rest, strict=True))

    def _expand_ids(self, given: ImagePrompt, tokens: list[int], images: list[_Processed]) -> list[int]:
        marker = self.require().tokenizer.convert_tokens_to_ids(self.marker)
        self._check_markers(given, tokens.count(marker))
        expansions = (given.encoder.encode(image.text, add_special_tokens=False) for image in images)
        return [each for token in tokens for each in (next(expansions) if token == marker else [token])]

    def _check_markers(self, given: ImagePrompt, count: int) -> None:
        if count != len(given.images):
            remedy = "Keep it out of system and assistant messages, or pass another chat_template."
            if given.field != "messages":
                remedy = f"Write {str(self.marker).join(self.around)} once for each."
            raise InvalidRequest(
                f"The prompt holds {self.marker} {count} times, for {len(given.images)} images. {remedy}",
                field=given.field,
            )


def _padded(image: Image.Image) -> Image.Image:
    """On white, at a size that no processor rounds away."""
    least, most = _PADDED_SIDES
    width, height = (min(max(side, least), most) for side in image.size)
    return ImageOps.pad(image, (width, height), color="white")


def _checked_bounds(options: dict[str, Any]) -> dict[str, Any]:
    """Qwen's bounds on pixels as whole numbers, which its processor insists on only once it has an image."""
    field = "mm_processor_kwargs"
    bounds = {name: options.get(name) for name in ("min_pixels", "max_pixels")}
    options = dict(options)
    size = options.pop("size", None)
    edges = {name: field_of(size, name) for name in ("shortest_edge", "longest_edge")}
    size_matters = not all(bounds.values()) and options.get("do_resize") is not False
    if size and size_matters and not any(edges.values()):
        remedy = "Pass a dict of shortest_edge and longest_edge, or pass min_pixels and max_pixels."
        raise wrong_value(field, size, remedy, f"size in {field}")

    def whole(values: Mapping[str, object]) -> dict[str, int]:
        return {name: as_int(field, n, 1, what=f"{name} in {field}") for name, n in values.items() if n}

    return options | whole(bounds) | ({"size": whole(edges)} if size else {})


def _digest(crop: Crop) -> bytes:
    """Of what the tower reads, for a crop whose image is not at hand."""
    digest = hashlib.sha256(ascii([array[:3] for array in crop.arrays]).encode())
    for array in crop.arrays:
        digest.update(array.data)
    return digest.digest()


def _load(name: str, hub_options: dict[str, Any], tokenizer: Any, form: ImageFormat) -> Any:
    """The model's processor for images alone. Its parts for video and audio would need other packages."""
    check_transformers("crops")
    kind: Any = PixtralProcessor if form.processor == "PixtralProcessor" else processor_class(form.processor)

    class ImagesOnly(kind):  # type: ignore[misc]
        def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
            """The parts that it lacks are None."""

    if form.image_processor is None:
        images = AutoImageProcessor.from_pretrained(name, backend="pil", **hub_options)
    else:
        images = getattr(transformers, form.image_processor).from_pretrained(name, **hub_options)
    saved = kind.get_processor_dict(name, **hub_options)[0]
    settings = {key: saved[key] for key in inspect.signature(kind).parameters if key in saved}
    settings |= dict.fromkeys(kind.get_attributes())
    # A processor adds tokens to its tokenizer.
    return ImagesOnly(**settings | {"image_processor": images, "tokenizer": copy.deepcopy(tokenizer)})
