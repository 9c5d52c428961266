"""The images of a request, checked against the limits and hashed. Pixels are made only when they are wanted.

``arrays`` and ``files`` do not know which image they read. Their errors start at the verb, as in "is empty",
and get their subject here.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile

from lazyengine import limits
from lazyengine.errors import InvalidRequest
from lazyengine.media import arrays, files
from lazyengine.media.parts import refuse_files, replace_images
from lazyengine.media.pixel_work import counted_pixels
from lazyengine.media.pixels import Appearance, as_viewed

__all__ = ["ImageSource", "open_images", "read_images", "refuse_files", "replace_images"]

_Decode = Callable[[], Image.Image]


@dataclass(frozen=True, eq=False, repr=False)
class ImageSource:
    """An image within the limits. ``digest`` is a SHA-256 of all that decides its pixels."""

    digest: bytes
    size: tuple[int, int]  # before it is turned upright
    _decode: _Decode
    _what: str
    _field: str

    def open(self) -> Image.Image:
        """In RGB, as a viewer shows it. It may be the caller's own object, so do not change it."""
        with _blaming(self._what, self._field):
            return as_viewed(self._decode())


def read_images(sources: Iterable[object], field: str = "messages") -> list[ImageSource]:
    """The images of one prompt, which came in the argument ``field``. Files are not decoded yet."""
    sources = list(sources)
    place = "the messages" if field == "messages" else field
    if len(sources) > limits.MAX_IMAGES:
        holder = "The messages hold" if field == "messages" else f"{field} holds"
        raise InvalidRequest(
            f"{holder} {len(sources):,} images, and the limit is {limits.MAX_IMAGES}. Send fewer.",
            field=field,
        )
    budget = _PixelBudget()
    images = []
    for number, source in enumerate(sources, 1):
        what = f"Image {number} of {place}"
        with _blaming(what, field):
            images.append(ImageSource(*_read(source, budget), what, field))
    return images


def open_images(sources: Iterable[object]) -> list[Image.Image]:
    return [image.open() for image in read_images(sources)]


class _PixelBudget:
    def __init__(self) -> None:
        self._left = limits.MAX_PROMPT_PIXELS

    def spend(self, width: int, height: int) -> None:
        if not width * height:
            raise InvalidRequest(f"is empty: it has {width} by {height} pixels. Check how it was cropped.")
        pixels = counted_pixels((width, height))
        if pixels > min(limits.MAX_IMAGE_PIXELS, self._left):
            raise Image.DecompressionBombError
        self._left -= pixels


def _read(source: object, budget: _PixelBudget) -> tuple[bytes, tuple[int, int], _Decode]:
    if isinstance(source, Image.Image):
        budget.spend(*source.size)
        if isinstance(source, ImageFile.ImageFile) and source.tile and source.fp is None:
            raise InvalidRequest(
                "was closed before its pixels were read. Call load() while its file is open."
            )
        header = ("image", Appearance.of(source), source.mode, source.size, source.getpalette("RGBA"))
        return _digest(header, source.tobytes()), source.size, lambda: source
    if arrays.is_array(source):
        array = arrays.channels_last(source)
        size = array.shape[1], array.shape[0]
        budget.spend(*size)
        values = np.ascontiguousarray(array).data
        return _digest(("array", array.dtype.str, array.shape), values), size, lambda: arrays.to_image(array)
    data, size = files.read_file(source)
    budget.spend(*size)
    return _digest(("file",), data), size, lambda: files.open_file(data)


def _digest(header: tuple[object, ...], data: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(repr(header).encode())
    digest.update(data)
    return digest.digest()


@contextlib.contextmanager
def _blaming(what: str, field: str) -> Iterator[None]:
    """Turns whatever goes wrong with an image into an error that names it."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{what} {error}", field=field) from error.__cause__
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequest(
            f"{what} is too large. The limits are {limits.MAX_IMAGE_PIXELS:,} pixels for one image, and "
            f"{limits.MAX_PROMPT_PIXELS:,} for all of a conversation, where a side counts as at least "
            f"{limits.MIN_COUNTED_SIDE}. Scale it down.",
            field=field,
        ) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise InvalidRequest(f"{what} {files.DAMAGED}", field=field) from error
