"""Decoding of image files of every bit depth, color mode and orientation."""

import struct
import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from divnas_tune.training import load_dataset
from divnas_tune.training.data.image_folder import read_image_chunks
from divnas_tune.training.data.image_io import read_metadata
from divnas_tune.training.data.pixel_range import HIGH_BIT_DEPTH_INTEGER, PixelRange
from tests.helpers import concatenate_images, write_noise_images

GRADIENT = np.linspace(0, 1, 6 * 8 * 3).reshape(6, 8, 3)
TWELVE_BIT_RANGE = PixelRange(HIGH_BIT_DEPTH_INTEGER, {HIGH_BIT_DEPTH_INTEGER: 4095}, (0, 4095))

PATTERN = np.zeros((16, 24, 3), np.uint8)
"""An image that no rotation or reflection maps to itself."""
PATTERN[:8] = 100
PATTERN[:, :8] = 255


def write_png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def write_netpbm(path, pixels):
    magic_number = "P6" if pixels.ndim == 3 else "P5"
    header = f"{magic_number} {pixels.shape[1]} {pixels.shape[0]} 4095\n"
    path.write_bytes(header.encode() + pixels.astype(">u2").tobytes())


def write_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack", **options)


def write_rotated_pattern(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PATTERN)).save(path, exif=exif, quality=100)


def write_transparent_pattern(path):
    """Write `PATTERN` with transparent black in place of white."""
    rgba = np.dstack([PATTERN, np.full(PATTERN.shape[:2], 255, np.uint8)])
    rgba[PATTERN[..., 0] == 255] = 0
    Image.fromarray(rgba).save(path)


def write_oversized_png(path):
    def build_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    path.with_suffix(".png").write_bytes(b"\x89PNG\r\n\x1a\n" + build_chunk(header) + build_chunk(b"IDAT"))


def write_shuffled_copies(root, write_image, pixels, extension):
    """Write and return 40 permutations of `pixels` in two classes, the second at half the brightness."""
    rng = np.random.default_rng(0)
    images = []
    for index in range(40):
        label = index % 2
        directory = root / "ab"[label]
        directory.mkdir(exist_ok=True)
        image = (rng.permuted(pixels) / (1 + label)).astype(pixels.dtype)
        write_image(directory / f"{index}.{extension}", image)
        images.append(image)
    return np.array(images)


def read_single_image(path, image_size, channel_count, pixel_range=None):
    return next(read_image_chunks([path], image_size, channel_count, pixel_range))[0]


def read_size(path):
    metadata = read_metadata(path)
    return metadata.height, metadata.width


@pytest.mark.parametrize(
    ("name", "write_image"),
    [
        ("plain.BMP", lambda path: Image.fromarray(PATTERN).save(path)),
        ("gray.png", lambda path: Image.fromarray(PATTERN[..., 0]).save(path)),
        ("16_bit.png", lambda path: Image.fromarray(PATTERN[..., 0].astype(np.uint16) * 257).save(path)),
        ("palette.gif", lambda path: Image.fromarray(PATTERN).quantize().save(path)),
        ("cmyk.JPG", lambda path: Image.fromarray(PATTERN).convert("CMYK").save(path, quality=100)),
        ("rotated.jpeg", write_rotated_pattern),
        ("alpha.png", write_transparent_pattern),
    ],
)
def test_an_image_is_decoded_as_a_viewer_displays_it(tmp_path, name, write_image):
    write_image(tmp_path / name)
    np.testing.assert_allclose(read_single_image(tmp_path / name, (16, 24), 3), PATTERN, atol=2)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("write_image", "extension", "dtype", "minimum", "maximum"),
    [
        (write_png, "png", "u2", 0, 4095),
        (write_png, "png", "u2", 0, 255),
        (write_netpbm, "ppm", "u2", 0, 4000),
        (partial(write_tiff, compression="lzw"), "tif", "u2", 0, 1023),
        (partial(write_tiff, byteorder=">"), "TIFF", "u2", 30_000, 34_000),
        (write_tiff, "tif", "i2", -1024, 3000),
        (write_tiff, "tif", "i4", 0, 10**6),
        (write_tiff, "tif", "f4", 0, 1),
        (write_tiff, "tif", "f8", -1e-6, 1e-6),
    ],
)
def test_high_bit_depth_images_keep_their_values(
    tmp_path, channel_count, write_image, extension, dtype, minimum, maximum
):
    gradient = GRADIENT if channel_count == 3 else GRADIENT[..., 0]
    pixels = (minimum + (maximum - minimum) * gradient).astype(dtype)
    expected = write_shuffled_copies(tmp_path, write_image, pixels, extension).astype(np.float32)
    dataset = load_dataset(tmp_path)
    assert {image.tobytes() for image in concatenate_images(dataset)} == {
        image.tobytes() for image in expected
    }
    assert dataset.scale.range == (expected.min(), expected.max())
    assert dataset.channels == channel_count


@pytest.mark.parametrize(("twelve_bit_count", "expected_white_level"), [(3, 255), (30, 4095)])
def test_mixed_bit_depths_are_scaled_to_the_more_common_one(tmp_path, twelve_bit_count, expected_white_level):
    def generate_black_and_white(rng, white_level, dtype):
        return (white_level * rng.randint(0, 2, (8, 8))).astype(dtype)

    write_noise_images(tmp_path / "a", 20, partial(generate_black_and_white, white_level=255, dtype="u1"))
    write_noise_images(
        tmp_path / "b", twelve_bit_count, partial(generate_black_and_white, white_level=4095, dtype="u2")
    )
    dataset = load_dataset(tmp_path)
    np.testing.assert_allclose(np.unique(concatenate_images(dataset).round(2)), [0, expected_white_level])
    assert "Scaled" in dataset.describe()


def test_transparency_becomes_white_at_high_bit_depth(tmp_path):
    gray = np.array([[7, 100], [2000, 7]], np.uint16)
    alpha = np.where(gray == 7, 0, 65535).astype(np.uint16)
    Image.fromarray(gray).save(tmp_path / "color_key.png", transparency=7)
    write_png(tmp_path / "alpha.png", np.dstack([gray, alpha]))
    write_tiff(tmp_path / "alpha.tif", np.dstack([gray, gray, gray, alpha]), extrasamples=["unassalpha"])
    for image in next(read_image_chunks(list(tmp_path.iterdir()), (2, 2), 1, TWELVE_BIT_RANGE)):
        np.testing.assert_allclose(image[..., 0], [[4095, 100], [2000, 4095]], rtol=1e-5)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize(("dtype", "pixel_range"), [("u1", PixelRange()), ("u2", TWELVE_BIT_RANGE)])
def test_every_exif_orientation_is_applied_exactly_once(tmp_path, orientation, extension, dtype, pixel_range):
    stored_pixels = (255 * GRADIENT[..., 0]).astype("u1")
    tagged_image = Image.fromarray(stored_pixels)
    tagged_image.getexif()[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"image.{extension}"
    Image.fromarray(stored_pixels.astype(dtype)).save(path, exif=tagged_image.getexif())
    expected = np.asarray(ImageOps.exif_transpose(tagged_image))
    assert read_size(path) == expected.shape
    assert np.array_equal(read_single_image(path, expected.shape, 1, pixel_range)[..., 0], expected)


ROTATED_ORIENTATION_FIELD = struct.pack("<HHIHH", ExifTags.Base.Orientation, 3, 1, 6, 0)
CORRUPT_FIELD = struct.pack("<HHI4s", ExifTags.Base.ResolutionUnit, 2, 4, b"bad\0")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("exif", "expected_size"),
    [
        (b"II*\0\x08\0\0\0\x02\0" + ROTATED_ORIENTATION_FIELD + CORRUPT_FIELD + bytes(4), (8, 6)),
        (b"II*", (6, 8)),
    ],
    ids=["corrupt field", "truncated header"],
)
def test_corrupt_exif_data_does_not_prevent_decoding(tmp_path, exif, expected_size):
    path = tmp_path / "image.jpg"
    Image.new("L", (8, 6), 90).save(path, exif=b"Exif\0\0" + exif)
    assert read_size(path) == expected_size
    assert (read_single_image(path, expected_size, 1) == 90).all()


@pytest.mark.parametrize(("palette_index", "expected_channel_count"), [(1, 1), (2, 3)])
def test_a_palette_image_is_grayscale_if_it_uses_only_grays(tmp_path, palette_index, expected_channel_count):
    image = Image.fromarray(np.array([[0, palette_index]], np.uint8)).convert("P")
    image.putpalette([9, 9, 9, 200, 200, 200, 255, 0, 0])
    image.save(tmp_path / "image.png")
    assert read_metadata(tmp_path / "image.png").channel_count == expected_channel_count


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
@pytest.mark.parametrize(
    ("write_image", "message"),
    [
        (write_oversized_png, "pixels that an image may have; scale it down"),
        (lambda path: write_tiff(path, np.full((4, 4), np.nan, "f4")), "contains NaN"),
        (lambda path: write_tiff(path, np.full((4, 4), -3.4e38, "f4")), "no-data marker"),
        (lambda path: path.write_bytes(b"II*\0 cut"), "cannot read the image"),
        (
            lambda path: tifffile.imwrite(
                path, np.ones((6, 6, 5), "u2"), photometric="minisblack", planarconfig="contig"
            ),
            "5 bands",
        ),
    ],
)
def test_an_unusable_file_is_rejected_with_its_name_and_the_cause(tmp_path, write_image, message):
    write_noise_images(tmp_path / "a")
    write_noise_images(tmp_path / "b")
    write_image(tmp_path / "a" / "invalid.tif")
    with pytest.raises(ValueError, match=message) as error:
        load_dataset(tmp_path)
    assert "invalid." in str(error.value)


@pytest.mark.parametrize(
    ("max_value", "pixel_range", "message"),
    [
        (4095, PixelRange(), "up to 4095, but the training images are 8-bit from 0 to 255"),
        (65535, TWELVE_BIT_RANGE, "up to 65535, but the training images are deep integer from 0 to 4095"),
    ],
)
def test_a_file_that_cannot_be_converted_to_the_pixel_range_is_rejected(
    tmp_path, max_value, pixel_range, message
):
    write_png(tmp_path / "scan.png", (max_value * GRADIENT).astype("u2"))
    with pytest.raises(ValueError, match=message):
        read_single_image(tmp_path / "scan.png", (6, 8), 3, pixel_range)
