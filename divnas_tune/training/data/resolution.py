"""The resolution of a network: the length to which the shorter side of each image is scaled."""

from search_spaces.networks.layers import Size

RESOLUTIONS = (16, 24, 32, 48, 64, 96, 128, 160, 224)
"""The resolutions among which a search chooses."""


def scale_image_size(image_size: Size, resolution: int | None) -> Size:
    """Return `image_size` with its shorter side at `resolution` and the same aspect ratio. None keeps the size."""
    if resolution is None:
        return image_size
    height, width = (round(side * resolution / min(image_size)) for side in image_size)
    return height, width


def compute_input_size(image_size: Size, resolution: int | None) -> Size:
    """Return the size of the images that a model of `resolution` is trained on, and that its exports take.

    Images of `image_size` are reduced beforehand, but enlarged inside the model. Either way the input is the smaller.
    """
    return min(image_size, scale_image_size(image_size, resolution))
