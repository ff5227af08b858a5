"""The exported form of a model."""

import pytest
import torch

from divnas_tune.training import Model
from divnas_tune.training.export.inference_model import InferenceModel

PNAS_CELL = "sep3(0)+max(1)"
NB201_CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|none~1|avg_pool_3x3~2|"


@pytest.mark.parametrize(
    ("cell", "preset"),
    [(PNAS_CELL, "compact"), (PNAS_CELL, "cifar"), (PNAS_CELL, "mobile"), (NB201_CELL, "cifar")],
)
def test_the_logits_equal_those_of_the_unchanged_model(cell, preset):
    torch.manual_seed(0)
    model = Model(
        cell,
        classes="abc",
        mean=(90.0, 120.0, 150.0),
        std=(10.0, 40.0, 70.0),
        image_size=(36, 40),
        shape={"preset": preset, "width": 8, "depth": 3},
    )
    images = 255 * torch.rand(4, *model.input_shape)
    for _ in range(
        10
    ):  # The running statistics of a new network would make its logits independent of the images.
        model(images)
    expected_logits = model.logits(images)
    torch.testing.assert_close(InferenceModel(model)(images), expected_logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.logits(images), expected_logits, atol=0, rtol=0)
