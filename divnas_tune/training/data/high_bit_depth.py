"""Decoding of images with more than 8 bits per sample.

Pillow reduces their color channels to 8 bits, and opens few floating-point formats.
"""

import os
import struct
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from divnas_tune.training.data.pixel_range import FLOATING_POINT, HIGH_BIT_DEPTH_INTEGER, MAX_PIXEL_MAGNITUDE

UPRIGHT_ORIENTATION = 1
"""The EXIF orientation of an image that needs no rotation or reflection."""


class HighBitDepthImage(NamedTuple):
    """A decoded image with its original sample values."""

    pixels: np.ndarray
    """The samples, with shape (height, width, channels)."""
    alpha: np.ndarray | None
    """The opacity from 0 to 1, with shape (height, width, 1), or None if the image has no alpha channel."""
    orientation: int
    """The EXIF orientation, which has not been applied to `pixels`."""
    is_multipage: bool

    @property
    def kind(self) -> str:
        """The kind of file, as in `PixelRange.kind`."""
        return FLOATING_POINT if self.pixels.dtype.kind == "f" else HIGH_BIT_DEPTH_INTEGER


def decode_high_bit_depth(image: Image.Image, path: str | os.PathLike[str]) -> HighBitDepthImage | None:
    """Decode `image`, which Pillow opened from `path`. Return None if it has at most 8 bits per sample."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bit_depth = max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,)))
        return decode_tiff(path) if bit_depth > 8 else None
    if image.format == "PNG" and _has_16_bit_raw_mode(image):
        return _decode_png(image, path)
    if image.format == "PPM" and (samples := _decode_netpbm(image, path)) is not None:
        return _build_image(samples)
    if image.mode.startswith(("I", "F")):
        return _build_image(np.asarray(image), orientation=read_orientation(image))
    return None


def decode_tiff(path: str | os.PathLike[str]) -> HighBitDepthImage:
    """Decode the first page of the TIFF file at `path` without Pillow."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        samples = page.asarray()
        if page.axes == "SYX":
            samples = np.moveaxis(samples, 0, -1)
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u":
            samples = 2**page.bitspersample - 1 - samples
        return _build_image(
            samples,
            has_alpha=any(page.extrasamples),  # The value 0 marks an extra band that is not alpha.
            orientation=int(page.tags.valueof("Orientation", UPRIGHT_ORIENTATION)),
            is_multipage=len(file.pages) > 1,
        )


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`. As in image viewers, corrupt tags count as upright."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, UPRIGHT_ORIENTATION)
    except (struct.error, SyntaxError, ValueError, TypeError):
        return UPRIGHT_ORIENTATION


def _has_16_bit_raw_mode(image: Image.Image) -> bool:
    _, _, _, raw_mode = getattr(image, "tile")[0]  # noqa: B009
    return ";16" in raw_mode


def _decode_png(image: Image.Image, path: str | os.PathLike[str]) -> HighBitDepthImage:
    import imagecodecs

    with open(path, "rb") as file:
        samples = np.atleast_3d(imagecodecs.png_decode(file.read()))
    return _build_image(samples, has_alpha=samples.shape[2] in (2, 4), orientation=read_orientation(image))


def _decode_netpbm(image: Image.Image, path: str | os.PathLike[str]) -> np.ndarray | None:
    """Return the samples of a PGM or PPM file, or None if Pillow reads it correctly.

    Pillow would stretch gray values to 16 bits, and reduce color values to 8.
    """
    decoder_name, _, offset, decoder_arguments = getattr(image, "tile")[0]  # noqa: B009
    if not decoder_name.startswith("ppm"):
        return None
    max_value = decoder_arguments[-1]
    if not isinstance(max_value, int) or max_value < 256:
        return None
    with open(path, "rb") as file:
        content = file.read()[offset:]
    is_binary = decoder_name == "ppm"
    samples = (
        np.frombuffer(content, ">u2", len(content) // 2) if is_binary else np.array(content.split(), int)
    )
    shape = (image.height, image.width, len(image.getbands()))
    return samples[: np.prod(shape)].reshape(shape)


def _build_image(
    samples: np.ndarray,
    *,
    has_alpha: bool = False,
    orientation: int = UPRIGHT_ORIENTATION,
    is_multipage: bool = False,
) -> HighBitDepthImage:
    """Separate the alpha channel from `samples`. Raise ValueError if the other channels cannot be trained on."""
    pixels = np.atleast_3d(samples)
    alpha = None
    if has_alpha:
        max_alpha = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
        alpha = pixels[..., -1:] / max_alpha
        pixels = pixels[..., :-1]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or pixels.dtype.kind == "c":
        raise ValueError(
            f"it has {pixels.shape[-1]} bands; images other than grayscale and RGB need an .npz file"
        )
    if not (np.abs(pixels) < MAX_PIXEL_MAGNITUDE).all():
        raise ValueError("it contains NaN, an infinity or a no-data marker; fill those pixels")
    return HighBitDepthImage(pixels, alpha, orientation, is_multipage)
