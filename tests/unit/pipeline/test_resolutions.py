"""The resolutions that a search gets for its time."""

from dataclasses import replace

import numpy as np
import pytest

from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.resolutions import attach_backbone_for_time, list_scratch_resolutions
from divnas_tune.training.backbones.attachment import load_backbone


def replace_image_size(dataset, height, width):
    images = np.broadcast_to(np.uint8(0), (len(dataset.train), height, width, 1))
    return replace(dataset, train=replace(dataset.train, images=images))


@pytest.mark.parametrize(
    ("image_size", "compute_cost", "is_size_relevant", "expected_resolutions"),
    [
        ((224, 224), 1.1e7, False, [64, 96, 48]),
        ((168, 224), 1.1e7, False, [48, 64, 32]),
        ((224, 224), 1e5, False, [32, 48]),
        ((200, 200), 1e9, False, [200, 160]),
        ((32, 32), 1e9, False, [32]),
        ((32, 32), 1e7, True, [32, 24, 16]),
        ((8, 8), 1e5, True, [8]),
    ],
)
def test_resolutions_from_scratch(digits, image_size, compute_cost, is_size_relevant, expected_resolutions):
    dataset = replace_image_size(digits, *image_size)
    resolutions = list_scratch_resolutions(dataset, compute_cost, is_size_relevant=is_size_relevant)
    assert resolutions == expected_resolutions


def test_the_stride_follows_the_default_resolution(digits):
    dataset = replace_image_size(digits, 224, 224)
    settings = build_settings(SearchRequest(), dataset, has_gpu=False, resolutions=[64, 96, 48])
    assert (settings.full_recipe.resolution, settings.full_recipe.stride) == (64, 4)
    assert settings.architecture_choices["stride"] == [4, 2]
    assert settings.list_resolutions() == [64, 96, 48]


def test_a_backbone_gets_lower_resolutions_for_less_time_and_then_an_error(digits, backbone_path):
    source = load_backbone(backbone_path, digits)

    def list_resolutions(speed):
        return list(attach_backbone_for_time(digits, source, speed=speed, seconds=100).backbone.graphs)

    assert list_resolutions(1e12) == [40, 32]
    assert list_resolutions(2e8) == [32]
    with pytest.raises(ValueError, match=r"test_resnet needs at least .* give a longer --time"):
        list_resolutions(1e6)
