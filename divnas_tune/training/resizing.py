"""Resizes batches of images, in the same way for training, prediction and export."""

from torch import Tensor
from torch.nn.functional import interpolate

from search_spaces.networks.layers import Size


def resize_images(images: Tensor, size: Size) -> Tensor:
    """Return the floating-point `images`, of shape (count, channels, height, width), at `size`.

    A reduction matches Pillow's bicubic filter.
    """
    current_size = tuple(images.shape[2:])
    if current_size == size:
        return images
    if current_size < size:
        return enlarge_images(images, size)
    return interpolate(images, size, mode="bicubic", antialias=True)


def enlarge_images(images: Tensor, size: Size) -> Tensor:
    """Return `images` enlarged to `size` by bilinear interpolation, which every ONNX runtime does quickly."""
    return interpolate(images, size, mode="bilinear")
