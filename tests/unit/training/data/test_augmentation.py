"""Random shifts, flips, crops and erasing."""

import pytest
import torch

from divnas_tune.training.data.augmentation import (
    mix_examples,
    random_erase,
    random_resized_crop,
    random_shift_and_flip,
)

FILL_COLOR = torch.full((3,), 2.0)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def to_pixel_set(images):
    return {tuple(image.flatten().tolist()) for image in images}


@pytest.mark.parametrize("should_flip", [False, True])
def test_shift_and_flip_produces_exactly_the_padded_crops(should_flip):
    image = torch.arange(1, 8 * 16 * 3 + 1).view(8, 16, 3)
    padded_image = torch.nn.functional.pad(image, (0, 0, 2, 2, 1, 1))
    expected_images = [
        padded_image[row : row + 8, column : column + 16] for row in range(3) for column in range(5)
    ]
    if should_flip:
        expected_images += [crop.flip(1) for crop in expected_images]
    augmented_images = random_shift_and_flip(image.expand(600, -1, -1, -1), 1 / 8, should_flip)
    assert to_pixel_set(augmented_images) == to_pixel_set(expected_images)


def test_a_shift_of_strength_0_is_the_identity():
    images = torch.rand(50, 8, 12, 3)
    shifted_images = random_shift_and_flip(images, 0.25, should_flip=False, strength=torch.tensor(0.0))
    assert torch.equal(shifted_images, images)


def test_erasing_a_square_of_side_0_is_the_identity():
    images = torch.rand(50, 8, 12, 3)
    assert torch.equal(random_erase(images, torch.tensor(0.0), FILL_COLOR), images)


def test_the_erased_area_is_the_square_clipped_at_the_border():
    erased_images = random_erase(torch.rand(50, 8, 12, 3), torch.tensor(0.5), FILL_COLOR)
    erased_pixel_counts = (erased_images == FILL_COLOR).all(dim=3).sum(dim=(1, 2))
    assert erased_pixel_counts.min() >= 2 * 3
    assert erased_pixel_counts.max() == 4 * 6


def test_resized_crops_lie_inside_the_image_and_span_the_requested_areas():
    coordinates = torch.meshgrid(torch.linspace(0, 1, 60), torch.linspace(0, 1, 80), indexing="ij")
    coordinate_image = torch.stack(coordinates, dim=2)
    crops = random_resized_crop(coordinate_image.expand(400, -1, -1, -1), min_area=0.25)
    areas = (crops[:, -1, -1] - crops[:, 0, 0]).prod(dim=1)
    assert 0.23 < areas.min() < 0.3
    assert 0.9 < areas.max() <= 1
    # A crop that crossed the border would repeat the border's coordinate.
    assert (crops.diff(dim=1)[..., 0] > 0).all()
    assert (crops.diff(dim=2)[..., 1] > 0).all()


def test_mixup_blends_each_label_with_the_weight_of_its_image():
    torch.manual_seed(0)
    probabilities = torch.eye(6, dtype=torch.long)
    images, mixed_probabilities = mix_examples(probabilities[:, None, None].byte(), probabilities, 0.5)
    torch.testing.assert_close(images.flatten(1), mixed_probabilities)
    torch.testing.assert_close(mixed_probabilities.sum(dim=1), torch.ones(6))
    assert 0.5 <= mixed_probabilities.diagonal().min() < 0.9
