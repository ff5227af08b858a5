"""Decoding of one image file as a viewer displays it: upright, on a white background, and at its full bit depth."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from divnas_tune.training.data.high_bit_depth import (
    UPRIGHT_ORIENTATION,
    HighBitDepthImage,
    decode_high_bit_depth,
    decode_tiff,
    read_orientation,
)
from divnas_tune.training.data.pixel_range import EIGHT_BIT, PixelRange

FilePath = str | os.PathLike[str]

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap an image's height and width."""
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)
"""The weights with which Pillow converts RGB to grayscale."""


class ImageMetadata(NamedTuple):
    """The properties of an image file. The height and width are those of the upright image."""

    height: int
    width: int
    channel_count: int
    kind: str
    """The kind of file, as in `PixelRange.kind`."""
    max_value: float
    """The largest sample value, or 255 for every 8-bit file."""
    is_multipage: bool


def read_metadata(path: FilePath) -> ImageMetadata:
    """Return the metadata of the image file at `path`."""
    with _open_image(path) as image:
        if isinstance(image, HighBitDepthImage):
            height, width, channel_count = image.pixels.shape
            max_value = float(image.pixels.max())
            metadata = ImageMetadata(height, width, channel_count, image.kind, max_value, image.is_multipage)
            orientation = image.orientation
        else:
            is_tiff = isinstance(image, TiffImagePlugin.TiffImageFile)
            # Whether a TIFF's `size` is already upright depends on Pillow's version.
            width, height = _read_stored_size(image) if is_tiff else image.size
            # Pillow decodes a whole PNG to find its tags, and a square's size does not depend on them.
            orientation = read_orientation(image) if width != height else UPRIGHT_ORIENTATION
            channel_count = 1 if _is_grayscale(image) else 3
            is_multipage = is_tiff and getattr(image, "is_animated", False)
            metadata = ImageMetadata(height, width, channel_count, EIGHT_BIT, 255, is_multipage)
    if orientation in TRANSPOSED_ORIENTATIONS:
        return metadata._replace(height=width, width=height)
    return metadata


def read_image(
    path: FilePath, image_size: Sequence[int], channel_count: int, pixel_range: PixelRange
) -> np.ndarray:
    """Return the image at `path` with shape (*image_size, channel_count), converted to `pixel_range`.

    An image of another size is scaled to cover `image_size`, and center-cropped.
    """
    with _open_image(path) as image:
        if isinstance(image, HighBitDepthImage):
            kind = image.kind
            max_value = float(image.pixels.max())
        else:
            kind = EIGHT_BIT
            max_value = 255
            request_reduced_decoding(image, image_size)
            image.load()  # This rotates a TIFF upright, and removes its orientation tag.
            pixels = fit_image(_apply_orientation(image, read_orientation(image)), image_size, channel_count)
    factor = _require_scale_factor(path, kind, max_value, pixel_range)
    if isinstance(image, HighBitDepthImage):
        pixels = _fit_high_bit_depth_image(image, image_size, channel_count, pixel_range.white_level / factor)
    if pixel_range.kind != EIGHT_BIT:
        return pixels * np.float32(factor)
    if kind == EIGHT_BIT:
        return pixels
    return (pixels * factor).round().clip(0, 255).astype(np.uint8)


def request_reduced_decoding(image: Image.Image, image_size: Sequence[int]) -> None:
    """Let a large JPEG `image` decode at a reduced size of at least twice `image_size`, which is much faster."""
    min_side = 2 * max(image_size)
    image.draft(None, (min_side, min_side))


def fit_image(image: Image.Image, image_size: Sequence[int], channel_count: int) -> np.ndarray:
    """Composite the 8-bit `image` on white, and scale and center-crop it to (*image_size, channel_count)."""
    height, width = image_size
    mode = "RGB" if channel_count == 3 else "L"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != mode or image.size != (width, height):
        image = ImageOps.fit(image.convert(mode), (width, height))
    return np.asarray(image).reshape(height, width, channel_count)


def _fit_high_bit_depth_image(
    image: HighBitDepthImage, image_size: Sequence[int], channel_count: int, white_level: float
) -> np.ndarray:
    """Composite `image` on `white_level`, and orient, scale and center-crop it to (*image_size, channel_count)."""
    height, width = image_size
    pixels = image.pixels.astype(np.float32)
    if image.alpha is not None:
        pixels = (pixels * image.alpha + white_level * (1 - image.alpha)).astype(np.float32)
    if pixels.shape[2] > channel_count:
        pixels = pixels @ _LUMA_WEIGHTS
    planes = [
        _apply_orientation(Image.fromarray(plane), image.orientation) for plane in pixels.transpose(2, 0, 1)
    ]
    resized = np.stack([np.asarray(ImageOps.fit(plane, (width, height))) for plane in planes], axis=2)
    return np.broadcast_to(resized.clip(pixels.min(), pixels.max()), (height, width, channel_count))


def _require_scale_factor(path: FilePath, kind: str, max_value: float, pixel_range: PixelRange) -> float:
    """Return the factor that converts the file at `path` to `pixel_range`, or raise ValueError if it is unknown."""
    factor = pixel_range.compute_scale_factor(kind, max_value)
    if factor is not None:
        return factor
    expected = pixel_range.kind
    if pixel_range.range is not None:
        minimum, maximum = pixel_range.range
        expected += f" from {minimum:g} to {maximum:g}"
    raise ValueError(
        f"{path} is {kind} with values up to {max_value:g}, but the training images are {expected}; "
        "save it in the same format"
    )


@contextmanager
def _open_image(path: FilePath) -> Iterator[Image.Image | HighBitDepthImage]:
    """Open the image at `path`, and turn decoding errors in the block into a ValueError that names the file."""
    # Passed a path, Pillow memory-maps an uncompressed TIFF, and corrupts it if its orientation is transposed.
    with open(path, "rb") as file:
        try:
            yield _identify_image(file, path)
        except Image.DecompressionBombError as error:
            raise ValueError(
                f"{path} has more than the {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels that an image may have; "
                "scale it down, or cut it into tiles"
            ) from error
        except (OSError, SyntaxError, ValueError, RuntimeError, LookupError, struct.error) as error:
            raise ValueError(
                f"cannot read the image {path} ({error}); remove it, or save it again"
            ) from error


def _identify_image(file: IO[bytes], path: FilePath) -> Image.Image | HighBitDepthImage:
    """Return the content of `file`, which was opened from `path`, as a Pillow image if it has 8 bits per sample."""
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        if not os.fspath(path).lower().endswith((".tif", ".tiff")):
            raise ValueError("its format is unknown") from None
        return decode_tiff(path)
    high_bit_depth_image = decode_high_bit_depth(image, path)
    return image if high_bit_depth_image is None else high_bit_depth_image


def _read_stored_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and height of the TIFF `image` before its orientation is applied."""
    tags = image.getexif()
    return tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        return image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    return image


def _is_grayscale(image: Image.Image) -> bool:
    """Return whether `image` has a grayscale mode, or a palette of which its visible pixels use only grays."""
    if image.mode not in ("P", "PA"):
        return Image.getmodebase(image.mode) == "L"
    rgba = np.asarray(image.convert("RGBA"))
    visible_colors = rgba[rgba[..., 3] > 0][:, :3]
    return not np.ptp(visible_colors, axis=1).any()
