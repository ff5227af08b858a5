"""Describes the input that an exported model expects, as metadata, as a printed summary and as example code."""

import json
import os

from divnas_tune.training.data.pixel_range import EIGHT_BIT
from divnas_tune.training.model import Model

_CHANNEL_NAMES = {1: "grey", 3: "RGB"}


def build_input_metadata(model: Model) -> dict[str, str]:
    """Return the metadata that is stored in the exports of `model`. Values that are not prose are JSON."""
    channel_count = len(model.mean)
    return {
        "classes": json.dumps(model.classes),
        "input_layout": "float32 of shape (count, height, width, channels)",
        "input_size": json.dumps(model.input_shape[:2]),
        "input_channels": _CHANNEL_NAMES.get(
            channel_count, f"{channel_count}, in the training images' order"
        ),
        "input_range": json.dumps(model.scale.range),
        "input_mean": json.dumps(model.mean.tolist()),
        "input_scaling": "none: the model normalises its input itself",
        "input_cropping": "turn upright, put on white, scale (bicubic) to cover the size, and crop the middle",
    }


def format_input_summary(model: Model) -> str:
    """Return a table of the shape, channels, values and cropping that `model` expects, for printing."""
    metadata = build_input_metadata(model)
    height, width, channel_count = model.input_shape
    if model.scale.range:
        min_value, max_value = model.scale.range
        value_description = f"from {min_value:g} to {max_value:g}"
    else:
        value_description = f"with a mean of {model.mean.mean():.3g}"
    return (
        f"Input      float32 of shape (count, {height}, {width}, {channel_count})\n"
        f"Channels   {metadata['input_channels']}\n"
        f"Values     {value_description}, as in the training images; the model normalises them itself\n"
        f"Cropping   {metadata['input_cropping']}"
    )


def build_example_code(model: Model, path: str | os.PathLike[str]) -> str:
    """Return a script that classifies one file with the ONNX export of `model` at `path`.

    The script needs neither divnas-tune nor torch.
    """
    height, width, channel_count = model.input_shape
    scale_factor = model.scale.compute_scale_factor(EIGHT_BIT, 255)
    can_use_8_bit_files = scale_factor is not None and model.scale.white_level <= 255
    pillow_size = f"({width}, {height})"
    rescaling = ""
    if can_use_8_bit_files and channel_count in (1, 3):
        pillow_mode = "RGB" if channel_count == 3 else "L"
        loading_lines = [
            'image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGBA")',
            'image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)',
            f'image = ImageOps.fit(image.convert("{pillow_mode}"), {pillow_size})',
        ]
        if scale_factor != 1:
            rescaling = f" * {model.scale.white_level:g} / 255"
    elif channel_count == 1:
        loading_lines = [
            'image = ImageOps.exif_transpose(Image.open("scan.tif")).convert("F")  # Same bit depth as in training',
            f"image = numpy.clip(ImageOps.fit(image, {pillow_size}), *image.getextrema())",
        ]
    else:
        loading_lines = [
            f'image = numpy.load("image.npy")  # {height}x{width}, with the training images\' values'
        ]
    return "\n".join(
        [
            "import json, numpy, onnxruntime",
            "from PIL import Image, ImageOps",
            *loading_lines,
            f'images = numpy.asarray(image, "float32").reshape(1, {height}, {width}, {channel_count}){rescaling}',
            f"session = onnxruntime.InferenceSession({os.fspath(path)!r})",
            'classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])',
            'print(classes[session.run(None, {"images": images})[0].argmax()])',
        ]
    )
