"""Data sets that a file of format 2 or 3 refers to."""

import pytest

from divnas_tune.pipeline.migrations import load_versioned_dataset
from tests.helpers import write_version_3_directory

RELEASED_FINGERPRINT = "74c70efac168eb70"
"""The fingerprint that version 0.5.0 stored for the directory."""


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return {"source": str(write_version_3_directory(tmp_path_factory.mktemp("data") / "photos"))}


@pytest.mark.parametrize("format_version", [2, 3])
def test_an_earlier_format_keeps_its_images_and_splits(arguments, format_version):
    assert load_versioned_dataset(arguments, format_version).fingerprint == RELEASED_FINGERPRINT


def test_format_4_keeps_the_aspect_ratio_of_mixed_sizes(arguments):
    assert load_versioned_dataset(arguments, 4).dataset.image_size == (8, 16)
